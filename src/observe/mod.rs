//! What operators see: a status dump, and counters.
#![forbid(unsafe_code)]

mod metrics;
mod status;
mod survey;

pub use metrics::{Histogram, Metrics, SideMetrics};
pub use status::{LinkStatus, RequestStatus, Shipment, Status};
pub use survey::Survey;
