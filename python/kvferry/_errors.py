"""One exception class for each cause of failure."""

from typing import ClassVar, Literal

Origin = Literal["local", "peer", "rank"]
ErrorParts = tuple[str, str, Origin, int | None]


class Error(Exception):
    """A failure. Catch a subclass to match its cause; the message is for people.

    Attributes:
        cause: A stable snake_case name, fit for a metric label.
        origin: Where it was first seen: here, on the other side, or on a rank of this team.
        rank: That rank, if the origin is "rank".
        quarantined: A copy, or work on the request's stream, could not be shown to have stopped,
            so its blocks must not be reused yet. A later poll reports it once they can be.
        duration: Seconds from the request's submission to its failure. Zero for any other error.
    """

    cause: ClassVar[str] = "unknown"
    origin: Origin = "local"
    rank: int | None = None
    quarantined: bool = False
    duration: float = 0.0


class UsageError(RuntimeError):
    """A handle was used in a state that rules the call out. Its request is unaffected.

    It is no `Error`, so a handler that frees a failed request's blocks does not catch it.
    """


class InvalidInput(Error, ValueError):
    """An argument, tensor or setting is invalid."""

    cause = "invalid_input"


class DuplicateId(Error):
    """A request with this id is open, or has not been reported yet."""

    cause = "duplicate_id"


class BlockInUse(Error):
    """A block is held in a way that excludes this use."""

    cause = "block_in_use"


class OutOfBlocks(Error):
    """The pool has too few free blocks."""

    cause = "out_of_blocks"


class Busy(Error):
    """A stated limit on requests, holds, asks or peers was reached. Try again later."""

    cause = "busy"


class Cancelled(Error):
    """The request was cancelled."""

    cause = "cancelled"


class Declined(Error):
    """One side turned the request down without starting it."""

    cause = "declined"


class TimedOut(Error):
    """The request's deadline passed."""

    cause = "timed_out"


class StaleTicket(Error):
    """The ticket's send has ended, or its instance has restarted."""

    cause = "stale_ticket"


class Incompatible(Error):
    """The two sides disagree on a field, which the message names."""

    cause = "incompatible"


class Gap(Error):
    """Gen wants tokens that ctx does not hold."""

    cause = "gap"


class ChecksumMismatch(Error):
    """The bytes that landed differ from the bytes that were offered."""

    cause = "checksum_mismatch"


class Unreachable(Error):
    """No connection could be made."""

    cause = "unreachable"


class PeerLost(Error):
    """The connection to a peer broke, or the peer went silent."""

    cause = "peer_lost"


class Unauthenticated(Error):
    """The two sides do not share a secret."""

    cause = "unauthenticated"


class ProtocolError(Error):
    """Another process broke the protocol."""

    cause = "protocol"


class Unavailable(Error):
    """A back end cannot be used here, for example because its library is missing."""

    cause = "unavailable"


class BackendError(Error):
    """A back end or the operating system failed."""

    cause = "backend"


class RankLate(Error):
    """A rank of this team had not submitted the request by its deadline."""

    cause = "rank_late"


class RankLost(Error):
    """The team's all-gather failed. The transceiver takes no more requests."""

    cause = "rank_lost"


class ShutDown(Error):
    """The transceiver was shut down."""

    cause = "shut_down"


class Overloaded(Error):
    """At the present load the transfer could not have ended by its deadline, so it failed early."""

    cause = "overloaded"


_BY_CAUSE = {kind.cause: kind for kind in Error.__subclasses__()}


def from_native(parts: ErrorParts) -> Error:
    """Builds the exception for an error of the Rust library."""
    cause, message, origin, rank = parts
    error = _BY_CAUSE.get(cause, Error)(message)
    error.origin, error.rank = origin, rank
    return error
