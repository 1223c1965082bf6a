//! Turns kvferry's errors into the package's exception classes.

use kvferry::{Cause, Error, Origin};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Raised>;

/// Becomes an exception only on its way out, so it can be made without the GIL.
pub enum Raised {
    Ours(Error),
    Python(PyErr),
}

pub fn invalid(detail: String) -> Raised {
    Raised::Ours(Error::new(Cause::InvalidInput, detail))
}

/// An error's cause, message, origin and rank, as `_errors.from_native` takes them.
#[derive(IntoPyObject)]
pub struct ErrorParts(&'static str, String, &'static str, Option<u32>);

impl ErrorParts {
    pub fn new(error: &Error) -> Self {
        let (origin, rank) = match error.origin() {
            Origin::Peer => ("peer", None),
            Origin::Rank(rank) => ("rank", Some(rank)),
            _ => ("local", None),
        };
        Self(error.cause().name(), error.to_string(), origin, rank)
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    py.import("kvferry._errors")?.call_method1("from_native", (ErrorParts::new(error),))
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl<B> From<kvferry::Failed<B>> for Raised {
    fn from(refusal: kvferry::Failed<B>) -> Self {
        Self::Ours(refusal.into())
    }
}

impl From<std::io::Error> for Raised {
    fn from(error: std::io::Error) -> Self {
        Self::Ours(Error::new(Cause::Backend, error.to_string()))
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        match raised {
            Raised::Python(error) => error,
            Raised::Ours(error) => {
                Python::attach(|py| exception(py, &error).map_or_else(|it| it, Self::from_value))
            }
        }
    }
}
