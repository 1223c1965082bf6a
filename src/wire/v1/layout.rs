//! A layout as wire version 1 encodes it: without whole blocks, entries or kernel blocks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::bounded::at_most;
use crate::error::{ensure, error};
use crate::layout::Pages;
use crate::limits::{MAX_BUFFERS, MAX_GROUPS};
use crate::{Buffer, Element, Group, Layout, Lifetime, Result, Role, Stripe};

#[derive(Serialize, Deserialize)]
pub struct LayoutV1 {
    #[serde(deserialize_with = "at_most::<MAX_GROUPS, _, _, _>")]
    groups: Vec<GroupV1>,
    #[serde(deserialize_with = "at_most::<MAX_BUFFERS, _, _, _>")]
    buffers: Vec<BufferV1>,
}

/// Declares a record with the fields that version 1 has of a current one, and converts both ways.
macro_rules! record {
    ($name:ident of $current:ident or $defaults:expr; $($field:ident: $type:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        struct $name {
            $($field: $type,)*
        }

        impl From<$current> for $name {
            fn from($current { $($field,)* .. }: $current) -> Self {
                Self { $($field,)* }
            }
        }

        impl From<$name> for $current {
            fn from($name { $($field,)* }: $name) -> Self {
                Self { $($field,)* ..$defaults }
            }
        }
    };
}

record! {
    GroupV1 of Group or Group::new(0, 0);
    blocks: u32,
    tokens_per_block: u32,
    lifetime: Lifetime,
    stripe: Stripe,
    shares_blocks_with: Option<u32>,
}

record! {
    BufferV1 of Buffer or Buffer::new(0, Role::Key, Element::U8, 0);
    layer: u32,
    role: Role,
    element: Element,
    head_dim: u32,
    heads: Range<u32>,
    total_heads: u32,
    group: u32,
    region: u32,
    offset: u64,
    block_stride: u64,
    head_stride: u64,
    token_stride: u64,
}

impl LayoutV1 {
    /// Fails as `incompatible`, naming the feature, if version 1 cannot express the layout.
    pub fn new(layout: &Layout) -> Result<Self> {
        for buffer in layout.buffers() {
            let pages = Pages::of(buffer, layout.group_of(buffer));
            for (feature, used) in [
                ("whole_blocks", pages.whole),
                ("tokens_per_entry", pages.tokens_per_row > 1),
                ("kernel blocks", pages.per_block > 1),
            ] {
                ensure!(
                    !used,
                    Incompatible,
                    "{buffer} uses {feature}, which a peer on wire version 1 lacks"
                );
            }
        }
        Ok(Self {
            groups: layout.groups().iter().cloned().map(Into::into).collect(),
            buffers: layout.buffers().iter().cloned().map(Into::into).collect(),
        })
    }

    /// Fails as `protocol` if the peer's layout is invalid.
    pub fn into_current(self) -> Result<Layout> {
        let groups = self.groups.into_iter().map(Into::into).collect();
        Layout::new(groups, self.buffers.into_iter().map(Into::into).collect())
            .map_err(|why| error!(Protocol, "the peer's layout is invalid: {}", why.detail()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cause;
    use crate::wire::{decode, encode};

    fn layout(group: fn(Group) -> Group, buffer: fn(Buffer) -> Buffer) -> Layout {
        let window = Group::new(8, 4).with_lifetime(Lifetime::Window { tokens: 6, sinks: 1 });
        let values = Buffer::new(2, Role::Value, Element::F16, 3).with_heads(4..6, 8);
        Layout::new(vec![group(window)], vec![buffer(values.with_strides(48, 24, 6))]).unwrap()
    }

    #[test]
    fn a_plain_layout_has_the_bytes_of_the_first_release() {
        let plain = layout(|it| it, |it| it);
        let mut bytes = [1, 8, 4, 1, 6, 1, 0, 1, 0, 1, 2, 1, 1, 3, 4, 6, 8, 0, 0, 0, 48, 24, 6];
        assert_eq!(encode(&LayoutV1::new(&plain).unwrap()).unwrap(), bytes);
        assert_eq!(decode::<LayoutV1>(&bytes).unwrap().into_current(), Ok(plain));
        bytes[2] = 0;
        let empty_blocks = decode::<LayoutV1>(&bytes).unwrap().into_current();
        assert_eq!(empty_blocks.unwrap_err().cause(), Cause::Protocol);
    }

    #[test]
    fn what_version_1_lacks_is_refused_by_name() {
        for (layout, name) in [
            (layout(Group::with_whole_blocks, |it| it), "whole_blocks"),
            (layout(|it| it.with_tokens_per_entry(2), |it| it), "tokens_per_entry"),
            (layout(|it| it, |it| it.with_tokens_per_entry(2)), "tokens_per_entry"),
            (layout(|it| it, |it| it.with_kernel_blocks(2, 12)), "kernel blocks"),
        ] {
            let error = LayoutV1::new(&layout).err().unwrap();
            assert!(
                error.cause() == Cause::Incompatible && error.detail().contains(name),
                "{error}"
            );
        }
    }
}
