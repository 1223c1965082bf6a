//! A send whose cache is still being computed.

use std::ops::Range;
use std::sync::Arc;

use super::handle::RequestHandle;
use super::{Sending, State};
use crate::error::ensure;
use crate::limits::MAX_AUX_BYTES;
use crate::pool::BlockSet;
use crate::proto::{Input, Part};
use crate::{Aux, Filled, Lifetime, Readiness, RequestId, Result, Role, Ticket};

/// A send that is marked ready piece by piece, so that gen copies while prefill goes on.
/// Dropping it cancels it.
///
/// ```
#[doc = include_str!("two_ranks.txt")]
/// let mut stream = ctx.respond_and_stream(SendRequest::unfilled(7, ctx.pool().allocate(100)?))?;
/// let request = ReceiveRequest::new(stream.ticket().clone(), decode.pool().allocate(100)?);
/// let receiving = decode.request_and_receive_async(request)?;
///
/// let values = vec![1; 4 * 100 * 64 * 2]; // heads, tokens, head size, bytes
/// for layer in 0..2 {
///     stream.write(layer, Role::Key, 0..100, &values)?;
///     stream.write(layer, Role::Value, 0..100, &values)?;
///     stream.mark_ready(layer..layer + 1, 100, None);
/// }
/// let sending = stream.finish(None, None);
/// assert_eq!(receiving.wait()?.blocks().read(1, Role::Value)?, values);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a handle cancels its request"]
pub struct Streaming {
    pub(crate) handle: RequestHandle,
    pub(super) ticket: Ticket,
    pub(super) aux: Option<Aux>,
    /// The blocks, if this send alone holds them and may write them.
    pub(super) writer: Option<Arc<BlockSet>>,
    /// For each layer that this rank holds, the tokens below this have been marked ready.
    pub(super) marks: std::collections::BTreeMap<u32, u32>,
}

pub(super) fn check_aux(aux: Option<&Aux>) -> Result<()> {
    let bytes = aux.map_or(0, Aux::bytes);
    ensure!(
        bytes <= MAX_AUX_BYTES,
        InvalidInput,
        "{bytes} bytes of aux data: the limit is {MAX_AUX_BYTES}"
    );
    Ok(())
}

impl Streaming {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.handle.id
    }

    /// What gen needs to receive this request. Any rank's ticket serves the whole team.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    /// The state now. A stream can fail before it is finished, for example if gen cancels.
    pub fn state(&self) -> State {
        self.handle.state()
    }

    /// Writes some tokens of a buffer, as [`Lease::write`](crate::Lease::write) does. Refused if
    /// they have been marked ready, if the stream is not of a [`SendRequest::unfilled`](crate::SendRequest::unfilled),
    /// or once it has [added blocks](Self::add_blocks).
    ///
    /// # Errors
    /// [`BlockInUse`](crate::Cause::BlockInUse) for those refusals, and the errors of
    /// [`Lease::write`](crate::Lease::write).
    pub fn write(
        &mut self,
        layer: u32,
        role: Role,
        tokens: Range<u32>,
        values: &[u8],
    ) -> Result<()> {
        let Some(set) = &self.writer else {
            return Err(crate::error::error!(BlockInUse, "this send's blocks are shared"));
        };
        let layout = set.pool.layout();
        let mark = self.marks.get(&layer).copied().unwrap_or(0);
        let unsent = match layout.buffer(layer, role).map(|it| layout.group_of(it).lifetime) {
            Some(Lifetime::Recurrent) => mark < set.tokens,
            _ => mark <= tokens.start,
        };
        ensure!(unsent, BlockInUse, "layer {layer} is marked ready up to token {mark}");
        // SAFETY: this send alone holds the blocks, and no copy reads tokens that are not marked.
        unsafe { set.write(layer, role, Some(tokens), values) }
    }

    /// Gives the send blocks that it had none for, as chunked prefill allocates them.
    ///
    /// Such a send begins with tables for its whole length, with `None` where a block is still to
    /// come. `blocks` may be for fewer tokens and may repeat earlier entries. Add a block before
    /// marking its tokens ready: a mark vouches for a block that comes later too, and a copy that
    /// finds none fails the request as a [`Gap`](crate::Cause::Gap).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if the blocks are another pool's, are for more
    /// tokens than the send, or would replace one of its blocks. The send is then unchanged.
    pub fn add_blocks(&mut self, blocks: &Filled) -> Result<()> {
        self.handle.team.shared.update(|state| state.add_blocks(self.handle.attempt, &blocks.0))?;
        // A write would skip the added blocks in silence, and gen would get their old contents.
        self.writer = None;
        Ok(())
    }

    /// Says that `layers`, by global number, are final for the first `tokens` tokens once `after`
    /// has fired. Marks add up, and take effect in order. Recurrent state is final with the
    /// request's last token.
    pub fn mark_ready(&mut self, layers: Range<u32>, tokens: u32, after: Option<Readiness>) {
        let mut news = false;
        for (_, mark) in self.marks.range_mut(layers.start..layers.end.max(layers.start)) {
            news |= *mark < tokens;
            *mark = tokens.max(*mark);
        }
        // Only `finish` may send the last part.
        let part = Part { layers, tokens: tokens.min(crate::limits::MAX_TOKENS) };
        if news || after.is_some() {
            self.ready(news.then_some(part), None, after);
        }
    }

    /// Says that everything is final once `after` has fired. `aux` replaces the request's; over
    /// the limit, it fails the send.
    pub fn finish(mut self, aux: Option<Aux>, after: Option<Readiness>) -> Sending {
        let aux = aux.or(self.aux.take());
        if let Err(error) = check_aux(aux.as_ref()) {
            self.handle.team.shared.step(Input::Fail { attempt: self.handle.attempt, error });
        }
        // Even a send that has failed keeps its blocks until the event.
        self.ready(Some(Part::ALL), aux.map(Arc::new), after);
        Sending { handle: self.handle, ticket: self.ticket }
    }

    /// Fails the send, and returns a handle that gives the blocks back.
    pub fn cancel(self) -> Sending {
        self.handle.cancel();
        Sending { handle: self.handle, ticket: self.ticket }
    }

    fn ready(&self, part: Option<Part>, aux: Option<Arc<Aux>>, after: Option<Readiness>) {
        let attempt = self.handle.attempt;
        let input = part.map(|part| Input::Ready { attempt, part, aux });
        self.handle.team.shared.update(|state| state.step_after(attempt, after, input));
    }
}
