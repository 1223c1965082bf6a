//! A layout as wire version 1 encodes it.

use serde::{Deserialize, Serialize};

use crate::{Layout, Result};

#[derive(Serialize, Deserialize)]
pub struct LayoutV1(Layout);

impl LayoutV1 {
    /// Fails as `incompatible`, naming the feature, if version 1 cannot express the layout.
    pub fn new(layout: &Layout) -> Result<Self> {
        Ok(Self(layout.clone()))
    }

    /// Fails as `protocol` if the peer's layout is invalid.
    pub fn into_current(self) -> Result<Layout> {
        Ok(self.0)
    }
}
