//! The connect info of `tcp`, by which a link's ends agree on its data sockets.

use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::limits::MAX_TCP_SOCKETS;
use crate::{Result, wire};

/// With data sockets, both ends prefer chunks of at least this size.
pub const DATA_CHUNK: u32 = 4 << 20;

/// A device's chunks are staged anyway, and one socket's thread is slower than the device.
const FOR_A_DEVICE: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketTerms {
    /// This end's `tcp_sockets`.
    pub wish: Option<u32>,
    pub on_device: bool,
    /// Ctx's names the link to its data sockets. Gen's is 0.
    pub token: u64,
}

impl SocketTerms {
    /// How many data sockets the link has, and the peer's token, unless it has none.
    pub fn agree(&self, connect_info: &[u8]) -> Result<Option<(u32, u64)>> {
        if connect_info.is_empty() {
            return Ok(None);
        }
        let theirs: Self = wire::decode(connect_info)?;
        let allowed = theirs.wish.is_none_or(|it| (1..=MAX_TCP_SOCKETS).contains(&it));
        ensure!(allowed, Protocol, "the peer wants other than 1 to {MAX_TCP_SOCKETS} sockets");
        let default = if self.on_device || theirs.on_device { FOR_A_DEVICE } else { 1 };
        let count = self.wish.into_iter().chain(theirs.wish).min().unwrap_or(default);
        Ok((count > 1).then_some((count, theirs.token)))
    }
}

#[test]
fn the_smaller_wish_counts_and_a_device_has_a_default() {
    let agree = |ours: (_, _), theirs: (_, _)| {
        let [ours, theirs] =
            [ours, theirs].map(|(wish, on_device)| SocketTerms { wish, on_device, token: 7 });
        ours.agree(&wire::encode(&theirs).unwrap()).map(|it| it.map(|(count, _)| count))
    };
    for (one, other, count) in [
        ((None, false), (None, false), None),
        ((None, false), (None, true), Some(6)),
        ((Some(8), false), (None, false), Some(8)),
        ((Some(8), true), (Some(2), true), Some(2)),
        ((Some(1), false), (None, true), None),
    ] {
        assert_eq!([agree(one, other), agree(other, one)], [Ok(count), Ok(count)]);
    }
    for wish in [0, MAX_TCP_SOCKETS + 1] {
        let refused = agree((None, false), (Some(wish), false));
        assert_eq!(refused.unwrap_err().cause(), crate::Cause::Protocol);
    }
    assert_eq!(SocketTerms { wish: Some(4), on_device: true, token: 0 }.agree(&[]), Ok(None));
}
