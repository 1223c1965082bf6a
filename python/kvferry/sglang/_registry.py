"""How decode finds prefill: through SGLang's own bootstrap server, an HTTP registry.

Each DP rank of prefill enters as a single rank, since kvferry finds the rest of its team.
"""

import re
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import requests
from sglang.srt.runtime_context import get_parallel, get_serving

from .._errors import Error, Incompatible, Unreachable
from .._handles import Hold
from .._transceiver import Transceiver, ticket

_TIMEOUT = 5
# The registry starts in another process, at about the same time as the ranks.
_START_TIMEOUT = 60
_THREADS = 32


def call(method: str, url: str, timeout: float = _TIMEOUT, **terms: Any) -> requests.Response:
    try:
        reply = requests.request(method, url, timeout=timeout, allow_redirects=False, **terms)
        reply.raise_for_status()
    except (requests.RequestException, ValueError) as error:
        raise Unreachable(f"{Unreachable.cause}: {error}") from error
    return reply


def publish(registry: str, ferry: Transceiver, dp_rank: int, page_size: int) -> None:
    """On one rank of a prefill team."""
    row = {
        **{f"{axis}_size": 1 for axis in ("attn_tp", "attn_cp", "pp", "system_dp")},
        **{f"{axis}_rank": 0 for axis in ("attn_tp", "attn_cp", "pp", "system_dp")},
        "attn_dp_size": get_parallel().num_dp_ranks,
        "attn_dp_rank": dp_rank,
        # The one field for text. With the instance, a send that has ended is stale at once.
        "rank_ip": f"kvferry/{ferry.instance}/{ferry.address}",
        "rank_port": 0,
        "page_size": page_size,
        "kv_cache_dtype": None,
        "load_balance_method": get_parallel().load_balance_method,
        "prefill_http_port": get_serving().port,
    }
    deadline = time.monotonic() + _START_TIMEOUT
    while True:
        try:
            call("PUT", f"http://{registry}/route", json=row)
            return
        except Unreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def publish_room(registry: str, room: int, dp_rank: int) -> None:
    """Says which DP rank has a request, where decode cannot work that out."""
    row = {"bootstrap_room": room, "dp_rank": dp_rank}
    call("POST", f"http://{registry}/register_dp_rank", json=row)


class Prefill(NamedTuple):
    """A prefill server.

    Attributes:
        teams: The address and instance of each DP rank.
        follows_rooms: A request's DP rank is its room, modulo their number.
        watch: A hold on a send that never comes. It ends when the server dies or restarts.
    """

    teams: Sequence[tuple[str, int]]
    follows_rooms: bool
    http_port: int
    watch: Hold


class Directory:
    """Decode's view of the prefill servers. It asks on threads, so no scheduler step waits."""

    def __init__(self, ferry: Transceiver) -> None:
        self._ferry = ferry
        self._threads = ThreadPoolExecutor(_THREADS, "kvferry-registry")
        self._servers: dict[str, Future[Prefill]] = {}

    def find(self, registry: str) -> Future[Prefill]:
        if (known := self._servers.get(registry)) is None or _is_stale(known):
            self._servers = {name: it for name, it in self._servers.items() if not _is_stale(it)}
            known = self._servers[registry] = self._threads.submit(self._read, registry)
        return known

    def find_dp_rank(self, registry: str, room: int) -> Future[int | None]:
        """The answer is None until prefill has the request."""
        return self._threads.submit(_read_dp_rank, registry, room)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _read(self, registry: str) -> Prefill:
        def route(dp_rank: int, others: int) -> Any:
            axes = dict.fromkeys(("prefill_cp_rank", "target_tp_rank", "target_pp_rank"), others)
            query = {"prefill_dp_rank": dp_rank, **axes}
            return call("GET", f"http://{registry}/route", params=query).json()

        try:
            server = route(-1, -1)
            teams = [_team(route(it, 0)["rank_ip"]) for it in range(server["dp_size"])]
            follows_rooms, port = server["follow_bootstrap_room"], int(server["prefill_http_port"])
            # No request has room 0.
            return Prefill(teams, follows_rooms, port, self._ferry.hold(ticket(*teams[0], 0)))
        except Error:
            raise
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise _not_ours(registry) from error


def _team(text: str) -> tuple[str, int]:
    if not (parts := re.fullmatch(r"kvferry/(\d{1,20})/(.+)", text)):
        raise ValueError("it is another back end's address")
    return parts[2], int(parts[1])


def _read_dp_rank(registry: str, room: int) -> int | None:
    reply = call("POST", f"http://{registry}/query_dp_ranks", json={"bootstrap_rooms": [room]})
    try:
        dp_rank = reply.json().get(str(room))
        return None if dp_rank is None else int(dp_rank)
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise _not_ours(registry) from error


def _not_ours(registry: str) -> Incompatible:
    return Incompatible(f"{Incompatible.cause}: {registry} is no prefill server that uses kvferry")


def _is_stale(server: Future[Prefill]) -> bool:
    return server.done() and bool(server.exception() or server.result().watch.error)
