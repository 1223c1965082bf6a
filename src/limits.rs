//! Fixed limits. Input beyond one is refused with an error that names it. The limits that can be
//! changed are fields of [`Config`](crate::Config). A later release may raise any of these.

/// Tokens in a request.
pub const MAX_TOKENS: u32 = 1 << 24;
/// Blocks in a layer group.
pub const MAX_BLOCKS: u32 = 1 << 26;
/// Layer groups in a layout.
pub const MAX_GROUPS: usize = 256;
/// Buffers in a layout, and regions in a pool.
pub const MAX_BUFFERS: usize = 4096;
/// Bytes of one head and token.
pub const MAX_HEAD_BYTES: u32 = 1 << 20;
/// Head ranges that one gen rank takes from one ctx rank.
pub const MAX_LEGS: usize = 1 << 16;
/// Ranks in a team.
pub const MAX_TEAM: u32 = 1024;
/// Pieces that one send is marked ready in, counting the last. Further marks take effect when
/// the stream is finished.
pub const MAX_PARTS: u32 = 1 << 16;
/// Bytes of a request's [`Aux`](crate::Aux) data, counting four for each token.
pub const MAX_AUX_BYTES: usize = 1 << 20;
/// Bytes of [`Config::model`](crate::Config::model).
pub const MAX_MODEL_BYTES: usize = 512;
/// Receivers that one send may wait for.
pub const MAX_RECEIVERS: u32 = 1024;
/// Receives of one send that are under way or have failed. Further ones are refused as busy.
pub const MAX_RECEIVES: usize = 4096;
/// Ctx teams that one [ticket](crate::Ticket::any_of) may name.
pub const MAX_CANDIDATES: usize = 1024;
/// Bytes in a frame from an authenticated peer, unless its layout allows longer block tables.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
/// Bytes in a frame before authentication.
pub const MAX_GREETING_BYTES: usize = 1024;
/// Bytes of frames that may wait for a peer. Beyond them ctx reads nothing more from that peer, and
/// either side closes the link if the peer takes no byte for a peer timeout.
pub const MAX_BACKLOG_BYTES: usize = 128 << 20;
/// Ended sends that ctx remembers. A ticket issued further back than this is stale, unless its
/// send or an ask with it is already open.
pub const TICKET_HISTORY: usize = 1 << 16;

/// The most data sockets of one `tcp` link.
pub const MAX_TCP_SOCKETS: u32 = 16;
