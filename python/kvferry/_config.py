"""A transceiver's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import _native


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings, checked when they are used. Times are in seconds, and None keeps the default.

    Attributes:
        listen: The `host:port` to listen on; port 0 takes a free one. Any address but loopback
            needs a secret. Default `127.0.0.1:0`.
        advertise: The `host` or `host:port` at which peers reach this rank, if that differs.
            A wildcard such as `0.0.0.0` is refused.
        secret: At least 16 random bytes, which both ends of a connection prove that they know.
        allow_unauthenticated: Listen beyond loopback with no secret. Whoever can connect can
            then read the cache.
        allowed_peers: The networks that this rank may dial, each an address or a CIDR such as
            "10.0.0.0/8". They apply after name resolution. Default: all.
        model: Names the weights and the page format, in 1 to 512 bytes. If both sides give one,
            they must be equal, or a receive raises `Incompatible`.
        independent_ranks: A team's ranks never vote, and each reports its own outcome. All of
            them must set it alike.
        backends: Those that may be used, in the order that gen tries them. Default
            `["cuda", "shm", "ucx", "tcp"]`.
        kv_transfer_timeout: A request's deadline, from its submission. Default 60.
        kv_transfer_sender_future_timeout: The longest wait of a ctx poll. Default 1.
        kv_transfer_poll_interval: The longest wait of a gen poll. Default 5.
        max_hold_time: How long holds may keep a send, from the first. Default 3,600.
        peer_timeout: A peer that is silent for this long is lost. Default 10.
        idle_timeout: A link that no request or hold has needed for this long closes. Default 600.
        drain_timeout: How long a failed request waits for its own copies to stop before its
            blocks go to quarantine. Default 5.
        agreement_timeout: How long one all-gather waits for the team's other ranks. Default 60.
        spin: How long a thread polls before it sleeps. Default 0.002 with 8 cores, else 1e-4.
        checksums: Compare checksums of ctx's pool and gen's.
        staging_bytes: The most scratch memory. At least 64 MiB; default 384 MiB.
        tcp_sockets: How many sockets carry a `tcp` link's large chunks, 1 to 16. If both sides
            set it, the smaller counts. Default 6 if either pool is on a device, else 1.
        gpu_share: The share of the GPU's multiprocessors that copies may use. Default 1.
        max_requests: The most open requests. Default 65,536.
        max_unclaimed_asks: The most asks from one peer that wait for sends. Default 16,384.
        max_holds: The most holds that this rank makes, and the most that it grants. Default 65,536.
        max_peers: The most links; idle ones give way. Default 2,048.
        max_half_open: The most connections that have not authenticated yet. Default 256.
    """

    listen: str | None = None
    advertise: str | None = None
    secret: bytes | None = field(default=None, repr=False)
    allow_unauthenticated: bool | None = None
    allowed_peers: Sequence[str] | None = None
    model: str | None = None
    independent_ranks: bool | None = None
    backends: Sequence[str] | None = None
    kv_transfer_timeout: float | None = None
    kv_transfer_sender_future_timeout: float | None = None
    kv_transfer_poll_interval: float | None = None
    max_hold_time: float | None = None
    peer_timeout: float | None = None
    idle_timeout: float | None = None
    drain_timeout: float | None = None
    agreement_timeout: float | None = None
    spin: float | None = None
    checksums: bool | None = None
    staging_bytes: int | None = None
    tcp_sockets: int | None = None
    gpu_share: float | None = None
    max_requests: int | None = None
    max_unclaimed_asks: int | None = None
    max_holds: int | None = None
    max_peers: int | None = None
    max_half_open: int | None = None


def probe(backend: str) -> str:
    """Says what a back end would run on here, or raises `Unavailable` with the reason."""
    return _native.probe(backend)
