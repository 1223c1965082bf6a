//! Converts Python values, and names the one that does not fit.

use std::ops::Range;
use std::time::Duration;

use kvferry::limits::MAX_TOKENS;
use kvferry::{Aux, Config, Layout, Secret};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyList, PyRange, PyRangeMethods};

use crate::error::{Result, invalid};

pub type Object<'py> = Bound<'py, PyAny>;

/// The blocks of each group, by position.
pub type Tables = Vec<Vec<Option<u32>>>;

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

pub fn tables(value: &Object<'_>) -> Result<Tables> {
    let table = |it: &Object<'_>| plain_table(it).map_or_else(|| named("blocks", it), Ok);
    named::<Vec<Object<'_>>>("blocks", value)?.iter().map(table).collect()
}

/// A list of only `int` and `None`. It takes half the time of the general conversion.
fn plain_table(value: &Object<'_>) -> Option<Vec<Option<u32>>> {
    let (list, none) = (value.cast_exact::<PyList>().ok()?, value.py().None());
    let mut table = Vec::with_capacity(list.len());
    for index in 0..list.len() {
        // SAFETY: the GIL is held and no Python code runs here, so the list keeps its length and
        // its items. An exact `int` converts without raising: overflow gives -1.
        let block = unsafe {
            match ffi::PyList_GetItem(list.as_ptr(), index as isize) {
                item if item == none.as_ptr() => None,
                item if ffi::PyLong_CheckExact(item) == 0 => return None,
                item => Some(u32::try_from(ffi::PyLong_AsLongAndOverflow(item, &mut 0)).ok()?),
            }
        };
        table.push(block);
    }
    Some(table)
}

/// Fills a stream's short tables up with `None`. Whatever else is wrong, the pool refuses.
pub fn pad(tables: &mut Tables, layout: &Layout, tokens: u32) {
    for (table, group) in tables.iter_mut().zip(layout.groups()).filter(|_| tokens <= MAX_TOKENS) {
        table.resize(table.len().max(group.positions(tokens) as usize), None);
    }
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
    if !value.hasattr("first_tokens")? {
        return Err(PyTypeError::new_err("aux: give a kvferry.Aux").into());
    }
    let mut aux = Aux::default();
    aux.first_tokens = field(&value, "first_tokens")?;
    aux.draft_tokens = field(&value, "draft_tokens")?;
    aux.opaque = field::<PyBackedBytes>(&value, "opaque")?.to_vec();
    Ok(Some(aux))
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
    copy!(max_requests max_unclaimed_asks max_peers max_half_open max_holds independent_ranks);
    copy_seconds!(kv_transfer_timeout kv_transfer_sender_future_timeout kv_transfer_poll_interval);
    copy_seconds!(peer_timeout idle_timeout drain_timeout agreement_timeout spin max_hold_time);
    config.advertise = field(from, "advertise")?;
    config.model = field(from, "model")?;
    config.tcp_sockets = field(from, "tcp_sockets")?;
    config.allowed_peers = field(from, "allowed_peers")?;
    config.secret = field::<Option<PyBackedBytes>>(from, "secret")?.map(Secret::new).transpose()?;
    if let Some(names) = field::<Option<Vec<String>>>(from, "backends")? {
        config.backends = names.iter().map(|name| name.parse()).collect::<kvferry::Result<_>>()?;
    }
    config.validate()?;
    Ok(config)
}
