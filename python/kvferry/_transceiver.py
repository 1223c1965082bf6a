"""One rank's sender and receiver."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, Literal

from . import _logging, _native
from ._book import Book
from ._config import Config
from ._errors import InvalidInput
from ._handles import Receiving, Sending, Streaming
from ._outcomes import Aux, Prepared, Received, Report, Sent
from ._pool import Blocks, Pool, Stream, tables
from ._team import AllGather, Relay, TcpAllGather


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
                this at about the same time. A request then completes on all of them or on none.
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
        self._sends = Book(self._native, True, lambda id, _, shipments: Sent(id, shipments))
        self._receives = Book(self._native, False, Received)
        held = (self._sends, self._receives)
        weakref.finalize(self, _finalize, os.getpid(), self._native, relay, held)

    @property
    def address(self) -> str:
        """The `host:port` at which gen finds this rank's team."""
        return self._native.address()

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
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Sending:
        """Offers a request's blocks to whichever gen team asks with its ticket.

        Args:
            id: From 0 to 2**64 - 1, and the same on every rank of the team.
            tokens: The request's length.
            blocks: The block at each position, or None where this rank has none. With several
                groups, one such table for each. Other sends may share the blocks.
            aux: Values that arrive with the cache.
            timeout: The deadline in seconds from now, in place of the configured one.
            stream: Nothing is offered until the work queued on this CUDA stream has finished.
                Default: the current one.
        """
        terms = (tokens, tables(blocks), timeout, self._pool._stream(stream))
        entry = self._sends.open(id, self._native.send, id, terms, aux, False)
        return Sending(self, self._sends, entry)

    def respond_and_stream(
        self, id: int, tokens: int, blocks: Blocks, *, timeout: float | None = None
    ) -> Streaming:
        """Opens a send whose layers or tokens are marked ready as prefill produces them."""
        terms = (tokens, tables(blocks), timeout, None)
        entry = self._sends.open(id, self._native.send, id, terms, None, True)
        return Streaming(self, self._sends, entry)

    def request_and_receive_async(
        self,
        ticket: str,
        tokens: int,
        blocks: Blocks,
        *,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Receiving:
        """Starts receiving a ticket's request, under the id that ctx gave it.

        Args:
            ticket: From ctx, or `f"{address}/{id}"` if that id is never reused.
            tokens: As many as ctx sends.
            blocks: The block for each position, or None where this rank wants none, such as in
                a cached prefix. With several groups, one such table for each.
            timeout: The deadline in seconds from now, in place of the configured one.
            stream: Nothing is written until the work queued on this CUDA stream has finished.
                Default: the current one.
        """
        terms = (tokens, tables(blocks), timeout, self._pool._stream(stream))
        id = self._native.id_of(ticket)
        entry = self._receives.open(id, self._native.receive, ticket, terms)
        return Receiving(self, self._receives, entry)

    def request_and_receive_sync(
        self,
        ticket: str,
        tokens: int,
        blocks: Blocks,
        *,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Received:
        """Receives a ticket's request, and returns or raises with its final state.

        In a team, every rank must call this. Ctrl-C cancels the request, whose blocks stay in use
        until a poll reports it.
        """
        receiving = self.request_and_receive_async(
            ticket, tokens, blocks, timeout=timeout, stream=stream
        )
        try:
            return receiving.wait()
        finally:
            receiving.cancel()

    def check_context_transfer_status(
        self, at_least: int | None = 0, *, timeout: float | None = None
    ) -> Report[Sent]:
        """Reports the sends that have ended, except those that a wait has reported.

        In a team, every rank must make the same polls in the same order.

        Args:
            at_least: Wait until this many have ended or none is open. None waits for all.
            timeout: The longest wait in seconds, in place of the configured one.
        """
        return self._sends.poll(at_least, timeout)

    def check_gen_transfer_status(
        self, at_least: int | None = 0, *, timeout: float | None = None
    ) -> Report[Received]:
        """Reports the receives that have ended, on the same terms."""
        return self._receives.poll(at_least, timeout)

    def prepare_context_requests(self, ids: Sequence[int], *, timeout: float = 0) -> Prepared:
        """Says which of these unsubmitted requests gen has asked for or given up.

        It waits up to `timeout` seconds for the first. In a team it is a poll too.
        """
        return Prepared(*self._native.prepare(ids, timeout))

    def cancel_request(self, side: Literal["ctx", "gen"], id: int) -> bool:
        """Cancels an open send ("ctx") or receive ("gen"), and says whether there was one.

        Its blocks stay in use until a wait or a poll reports it.
        """
        if side not in ("ctx", "gen"):
            raise InvalidInput(f"{InvalidInput.cause}: side is {side!r}, not 'ctx' or 'gen'")
        return self._native.cancel(side == "ctx", id)

    def decline(self, ticket: str) -> None:
        """On gen: tells ctx that this ticket will never be received, which ends its send."""
        self._native.decline(ticket)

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


def _finalize(pid: int, native: _native.Transceiver, relay: Relay | None, held: object) -> None:
    if pid == os.getpid():
        _shut_down(native, relay)
    else:
        # A forked child has the parent's locks and sockets, but not its threads.
        _native.leak((native, held))
