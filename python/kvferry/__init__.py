"""Moves an LLM's paged KV cache from prefill (ctx) ranks to decode (gen) ranks.

Describe the engine's cache with `Tensor` and `Pool`, and start a `Transceiver` on it.
`kvferry.torch` has an all-gather over `torch.distributed`.
"""

from . import _native
from ._arrays import UnsafeMemory, shared_memory
from ._config import Config, probe
from ._errors import (
    BackendError,
    BlockInUse,
    Busy,
    Cancelled,
    ChecksumMismatch,
    Declined,
    DuplicateId,
    Error,
    Gap,
    Incompatible,
    InvalidInput,
    OutOfBlocks,
    Overloaded,
    PeerLost,
    ProtocolError,
    RankLate,
    RankLost,
    ShutDown,
    StaleTicket,
    TimedOut,
    Unauthenticated,
    Unavailable,
    Unreachable,
    UsageError,
)
from ._handles import Hold, Receiving, Sending, Streaming
from ._outcomes import Aux, Prepared, Received, Report, Sent, Shipment, State
from ._pool import Group, Pool, Tensor
from ._team import AllGather, Rendezvous, TcpAllGather
from ._transceiver import Transceiver, any_of, ticket

__version__: str = _native.VERSION

__all__ = [
    "AllGather",
    "Aux",
    "BackendError",
    "BlockInUse",
    "Busy",
    "Cancelled",
    "ChecksumMismatch",
    "Config",
    "Declined",
    "DuplicateId",
    "Error",
    "Gap",
    "Group",
    "Hold",
    "Incompatible",
    "InvalidInput",
    "OutOfBlocks",
    "Overloaded",
    "PeerLost",
    "Pool",
    "Prepared",
    "ProtocolError",
    "RankLate",
    "RankLost",
    "Received",
    "Receiving",
    "Rendezvous",
    "Report",
    "Sending",
    "Sent",
    "Shipment",
    "ShutDown",
    "StaleTicket",
    "State",
    "Streaming",
    "TcpAllGather",
    "Tensor",
    "TimedOut",
    "Transceiver",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "UnsafeMemory",
    "UsageError",
    "any_of",
    "probe",
    "shared_memory",
    "ticket",
]
