//! Converts Python values, and names the one that does not fit.

use std::ops::Range;
use std::time::Duration;

use kvferry::{Aux, Config, Readiness, Secret};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyRange, PyRangeMethods};

use crate::error::{Result, invalid};

pub type Object<'py> = Bound<'py, PyAny>;

pub fn named<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Object<'py>) -> Result<T> {
    value.extract().map_err(|why: T::Error| {
        let (py, why): (_, PyErr) = (value.py(), why.into());
        if why.is_instance_of::<PyOverflowError>(py) {
            invalid(format!("{name}: a number is negative or too large"))
        } else if why.is_instance_of::<PyTypeError>(py) {
            PyTypeError::new_err(format!("{name}: {}", why.value(py))).into()
        } else {
            why.into()
        }
    })
}

pub fn field<'py, T: FromPyObjectOwned<'py>>(object: &Object<'py>, name: &str) -> Result<T> {
    named(name, &object.getattr(name)?)
}

/// An infinite or huge time becomes the longest, which kvferry cuts to a year.
pub fn duration(name: &str, seconds: f64) -> Result<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(invalid(format!("{name} is {seconds}, not a number of seconds")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

pub fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    seconds.map(|seconds| duration("timeout", seconds)).transpose()
}

pub fn range(name: &str, value: &Bound<'_, PyRange>) -> Result<Range<u32>> {
    match (u32::try_from(value.start()?), u32::try_from(value.stop()?), value.step()?) {
        (Ok(start), Ok(stop), 1) => Ok(start..stop),
        _ => Err(invalid(format!("{name} is {value}: it must count up by one from 0 or more"))),
    }
}

pub fn aux(value: Option<Object<'_>>) -> Result<Option<Aux>> {
    let Some(value) = value else { return Ok(None) };
    let mut aux = Aux::default();
    aux.first_tokens = field(&value, "first_tokens")?;
    aux.draft_tokens = field(&value, "draft_tokens")?;
    aux.opaque = field::<PyBackedBytes>(&value, "opaque")?.to_vec();
    Ok(Some(aux))
}

/// A GPU's ordinal, and the handle of one of its streams.
pub type Stream = Option<(u32, usize)>;

pub fn readiness(py: Python<'_>, stream: Stream) -> Result<Option<Readiness>> {
    // SAFETY: the package takes the handle from a stream object of that GPU, which it holds
    // during the call, or from a caller who vouches for it.
    let after = |(device, raw)| py.detach(|| unsafe { Readiness::after_cuda_stream(device, raw) });
    Ok(stream.map(after).transpose()?)
}

/// A field that is `None` keeps its default.
pub fn config(from: &Object<'_>) -> Result<Config> {
    let mut config = Config::default();
    macro_rules! copy {
        ($($name:ident)*) => {$(
            if let Some(value) = field(from, stringify!($name))? {
                config.$name = value;
            }
        )*};
    }
    macro_rules! copy_seconds {
        ($($name:ident)*) => {$(
            if let Some(seconds) = field(from, stringify!($name))? {
                config.$name = duration(stringify!($name), seconds)?;
            }
        )*};
    }
    copy!(listen allow_unauthenticated checksums staging_bytes gpu_share);
    copy!(max_requests max_unclaimed_asks max_peers max_half_open);
    copy_seconds!(kv_transfer_timeout kv_transfer_sender_future_timeout kv_transfer_poll_interval);
    copy_seconds!(peer_timeout drain_timeout agreement_timeout spin);
    config.advertise = field(from, "advertise")?;
    config.secret = field::<Option<PyBackedBytes>>(from, "secret")?.map(Secret::new).transpose()?;
    if let Some(names) = field::<Option<Vec<String>>>(from, "backends")? {
        config.backends = names.iter().map(|name| name.parse()).collect::<kvferry::Result<_>>()?;
    }
    config.validate()?;
    Ok(config)
}
