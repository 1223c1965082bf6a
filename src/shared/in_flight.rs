//! The lease that the product gives the core.

use std::sync::Arc;

use crate::Result;
use crate::pool::BlockSet;
use crate::proto::Tables;

/// Blocks that the core holds. Only the core's own outputs give them back: one that is merely
/// dropped may still be under a copy, so it keeps its blocks and their memory for good.
#[derive(Debug)]
pub struct InFlight(pub(super) Option<Arc<BlockSet>>);

impl InFlight {
    pub(super) fn into_quiet(mut self) -> Option<Arc<BlockSet>> {
        self.0.take()
    }

    /// Makes it cover `more` as well, and returns the tables of the whole.
    pub(super) fn add(&mut self, more: &Arc<BlockSet>) -> Result<Arc<Tables>> {
        let whole = self.0.as_ref().map_or_else(|| Ok(more.clone()), |own| own.union(more))?;
        Ok(self.0.insert(whole).tables.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}
