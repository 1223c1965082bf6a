"""One rank's sender and receiver."""

import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

from . import _logging, _native
from ._config import Config
from ._errors import Error, InvalidInput
from ._handles import Hold, Receiving, Sending, Streaming
from ._outcomes import Aux, Prepared, Received, Report, Sent, build_outcome, build_report
from ._pool import Blocks, Pool, Stream, tables
from ._team import AllGather, Relay, TcpAllGather

os.register_at_fork(after_in_child=_native.note_fork)


def ticket(address: str, instance: int, id: int) -> str:
    """Makes a ticket with no transceiver, from ctx's `address` and `instance`.

    It is for ids that are never reused. A receive waits if the send has not begun, and raises
    `StaleTicket` at once if the send has ended or ctx has restarted.
    """
    return _native.ticket(address, instance, id)


def any_of(tickets: Iterable[str]) -> str:
    """Makes one ticket for a request that any of several ctx teams may prefill, as DP groups do.

    It takes a ticket of each team, all with the same id. Its receive asks them all. The first to
    offer the cache serves it, and the others forget it. Until then, a failure of any fails it.
    """
    if isinstance(tickets, str):
        raise TypeError("tickets: give a list of tickets, not one")
    return _native.any_of(list(tickets))


class Transceiver:
    """Sends and receives one pool's blocks, on a thread of its own. Threads may share it.

    Submitting never waits for the network. A refused submission raises, and holds nothing. An
    accepted one holds its blocks until a wait or a poll reports it, even if its handle is dropped.
    Calls that block release the GIL and answer Ctrl-C.

    It shuts down at the end of a `with` block, when it and its handles are gone, or at exit.
    """

    def __init__(
        self,
        pool: Pool,
        config: Config | None = None,
        *,
        team: AllGather | TcpAllGather | None = None,
    ) -> None:
        """Starts a rank.

        Args:
            pool: The cache that it serves.
            config: Its settings.
            team: The ranks that each hold a shard of the same requests, all of which must call
                this at about the same time. A request then completes on all of them or on none,
                unless `config` says that they are independent.
        """
        if not isinstance(pool, Pool):
            raise TypeError(f"pool is a {type(pool).__name__}, not a kvferry.Pool")
        if not isinstance(team, AllGather | TcpAllGather | None):
            raise TypeError(f"team is a {type(team).__name__}, not a kvferry.AllGather")
        _logging.start()
        relay, communicator = None, None
        if isinstance(team, AllGather):
            relay = Relay(team)
            communicator = relay.communicator
        elif team is not None:
            communicator = team._communicator
        try:
            self._native = _native.Transceiver(pool._native, config or Config(), communicator)
        except BaseException:
            if relay:
                relay.close()
            raise
        self._pool, self._relay = pool, relay
        weakref.finalize(self, _finalize, os.getpid(), self._native, relay)

    @property
    def address(self) -> str:
        """The `host:port` at which gen finds this rank's team."""
        return self._native.address()

    @property
    def instance(self) -> int:
        """A random number that the team's ranks share, new at every start. See `kvferry.ticket`."""
        return self._native.instance()

    @property
    def pool(self) -> Pool:
        """The pool that it serves."""
        return self._pool

    def ticket(self, id: int) -> str:
        """A ticket for a request that may not have been submitted yet, so gen can ask first."""
        return self._native.ticket(id)

    def respond_and_send_async(
        self,
        id: int,
        tokens: int,
        blocks: Blocks,
        *,
        aux: Aux | None = None,
        receivers: int | None = None,
        timeout: float | None = None,
        ask_timeout: float | None = None,
        stream: Stream = None,
    ) -> Sending:
        """Offers a request's blocks to whichever gen team asks with its ticket.

        Args:
            id: From 0 to 2**64 - 1, and the same on every rank of the team.
            tokens: The request's length.
            blocks: The block at each position, or None where this rank has none. With several
                groups, one such table for each. Other sends may share the blocks.
            aux: Values that arrive with the cache.
            receivers: From 1 to 1,024. The send then outlives failed receives, and ends once this
                many have completed or declined. By default the first receive ends it, either way.
            timeout: The deadline in seconds from now, in place of the configured one.
            ask_timeout: The seconds that gen has to ask on all its ranks, for every receiver.
                `timeout` then starts only once it has.
            stream: Nothing is offered until the work queued on this CUDA stream has finished.
                Default: the current one.
        """
        terms = (tokens, tables(blocks), timeout, self._pool._stream(stream))
        return Sending(self, self._native.send(id, terms, aux, receivers, ask_timeout, False))

    def respond_and_stream(
        self,
        id: int,
        tokens: int,
        blocks: Blocks,
        *,
        receivers: int | None = None,
        timeout: float | None = None,
        ask_timeout: float | None = None,
    ) -> Streaming:
        """Opens a send whose layers or tokens are marked ready as prefill produces them.

        Tables may be shorter than the request, and grow through `Streaming.add_blocks`.
        """
        terms = (tokens, tables(blocks), timeout, None)
        return Streaming(self, self._native.send(id, terms, None, receivers, ask_timeout, True))

    def request_and_receive_async(
        self,
        ticket: str,
        tokens: int,
        blocks: Blocks,
        *,
        id: int | None = None,
        prefix: bool = False,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Receiving:
        """Starts receiving a ticket's request.

        Args:
            ticket: From ctx, or from `kvferry.ticket`.
            tokens: As many as ctx sends, unless `prefix` is set.
            blocks: The block for each position, or None where this rank wants none, such as in
                a cached prefix. With several groups, one such table for each.
            id: The receive's own id, the same on every rank of the team. Default: the ticket's.
            prefix: Take only the first `tokens` of the send. Recurrent state has no prefix.
            timeout: The deadline in seconds from now, in place of the configured one.
            stream: Nothing is written until the work queued on this CUDA stream has finished.
                Default: the current one.
        """
        self._native.expect_receive(ticket)
        terms = (tokens, tables(blocks), timeout, self._pool._stream(stream))
        return Receiving(self, self._native.receive(ticket, terms, id, prefix))

    def request_and_receive_sync(
        self,
        ticket: str,
        tokens: int,
        blocks: Blocks,
        *,
        id: int | None = None,
        prefix: bool = False,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Received:
        """Receives a ticket's request, and returns or raises with its final state.

        In a voting team, every rank must call this. Ctrl-C cancels the request, whose blocks stay
        in use until a poll reports it.
        """
        self._native.expect_receive(ticket)
        # `_handles` explains this shape.
        taken = _native.Receipts()
        try:
            terms = (tokens, tables(blocks), timeout, self._pool._stream(stream))
            outcome = build_outcome(self._native.receive_and_wait(ticket, terms, id, prefix, taken))
            if not isinstance(outcome, Error):
                return cast("Received", outcome)
        except BaseException:
            taken.hand_back()
            raise
        try:
            raise outcome
        finally:
            del outcome

    def check_context_transfer_status(
        self, at_least: int | None = 0, *, timeout: float | None = None
    ) -> Report[Sent]:
        """Reports the sends that have ended, except those that a wait has reported.

        In a voting team, every rank must make the same polls in the same order.

        Args:
            at_least: Wait until this many have ended or none is open. None waits for all.
            timeout: The longest wait in seconds, in place of the configured one.
        """
        taken = _native.Receipts()
        try:
            return build_report(self._native.poll(True, at_least, timeout, taken))
        except BaseException:
            taken.hand_back()
            raise

    def check_gen_transfer_status(
        self, at_least: int | None = 0, *, timeout: float | None = None
    ) -> Report[Received]:
        """Reports the receives that have ended, on the same terms."""
        taken = _native.Receipts()
        try:
            return build_report(self._native.poll(False, at_least, timeout, taken))
        except BaseException:
            taken.hand_back()
            raise

    def prepare_context_requests(self, ids: Sequence[int], *, timeout: float = 0) -> Prepared:
        """Says which of these unsubmitted requests gen has asked for or given up.

        It waits up to `timeout` seconds for the first. In a voting team it is a poll too.
        """
        return Prepared(*self._native.prepare(ids, timeout))

    def cancel_request(self, side: Literal["ctx", "gen"], id: int) -> bool:
        """Cancels an open send ("ctx") or receive ("gen"), and says whether there was one.

        Its blocks stay in use until a wait or a poll reports it.
        """
        if side not in ("ctx", "gen"):
            raise InvalidInput(f"{InvalidInput.cause}: side is {side!r}, not 'ctx' or 'gen'")
        return self._native.cancel(side == "ctx", id)

    def hold(self, ticket: str, id: int | None = None) -> Hold:
        """On gen: keeps a ticket's send alive until this rank can receive it. It needs no blocks.

        The send need not have begun, and one rank's hold serves its team.

        Args:
            ticket: From ctx, or from `kvferry.ticket`.
            id: Only the receive or decline with this id ends the hold. Default: any of the ticket.
        """
        return Hold(self, self._native.hold(ticket, id))

    def decline(self, ticket: str, id: int | None = None) -> None:
        """On gen: tells ctx that this team will not receive the ticket, which frees ctx's blocks.

        Repeating it is harmless. While this rank has a receive of the ticket open, it waits.

        Args:
            ticket: From ctx, or from `kvferry.ticket`.
            id: That of the receive which it stands for. A send with `receivers` counts each once.
        """
        self._native.decline(ticket, id)

    def reject(self, id: int) -> None:
        """On every ctx rank: says that this id will get no send, which fails its receives."""
        self._native.reject(id)

    def status(self) -> dict[str, Any]:
        """What each open request waits for, and which back end each link uses and why."""
        return self._native.status()

    def metrics(self) -> dict[str, Any]:
        """Counters since the start, and gauges."""
        return self._native.metrics()

    def shutdown(self) -> None:
        """Fails every open request, and waits until no copy or peer touches the pool.

        Waits and polls still report those requests. If it raises, something may still touch the
        tensors, which are then never freed. Later calls do nothing.
        """
        _shut_down(self._native, self._relay)

    def __enter__(self) -> "Transceiver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<kvferry.Transceiver at {self.address}>"


def _shut_down(native: _native.Transceiver, relay: Relay | None) -> None:
    try:
        native.shutdown()
    finally:
        if relay:
            relay.close()


def _finalize(pid: int, native: _native.Transceiver, relay: Relay | None) -> None:
    if pid == os.getpid():
        _shut_down(native, relay)
    else:
        # A forked child has the parent's locks and sockets, but not its threads.
        _native.leak(native)
