"""Figures for vLLM's log and its Prometheus endpoint. Each worker counts its own share."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._errors import Error
from ._worker import Ended

_COMPLETED = "completed"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Stats(KVConnectorStats):
    """`data["ended"]` has the side, outcome, seconds and bytes by back end of each transfer."""

    data: dict[str, list[tuple[str, str, float, dict[str, int]]]]

    def record(self, ended: Iterable[Ended]) -> None:
        for _, is_send, outcome in ended:
            side, moved = "send" if is_send else "receive", dict[str, int]()
            if isinstance(outcome, Error):
                record = (side, outcome.cause, 0.0, moved)
            else:
                for it in outcome.shipments:
                    moved[it.backend] = moved.get(it.backend, 0) + it.bytes
                record = (side, _COMPLETED, outcome.duration, moved)
            self.data.setdefault("ended", []).append(record)

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # Not in place: vLLM gives the same lists to its log and to Prometheus.
        self.data = {"ended": [*self.data.get("ended", ()), *other.data.get("ended", ())]}
        return self

    def reduce(self) -> dict[str, int | float]:
        ended = self.data.get("ended", [])
        counts = Counter(f"{side}s {outcome}" for side, outcome, _, _ in ended)
        summary: dict[str, int | float] = dict(sorted(counts.items()))
        for side in ("send", "receive"):
            if done := [it for it in ended if it[0] == side and it[1] == _COMPLETED]:
                seconds = sorted(it[2] for it in done)
                summary[f"{side} MB"] = round(sum(sum(it[3].values()) for it in done) / 1e6, 3)
                summary[f"{side} median ms"] = round(1e3 * seconds[len(seconds) // 2], 2)
                summary[f"{side} max ms"] = round(1e3 * seconds[-1], 2)
        return summary


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transfers = self._counter_cls(
            name="vllm:kvferry_transfers",
            documentation="Transfers that have ended on a worker: completed, or why not.",
            labelnames=[*self._labelnames, "side", "outcome"],
        )
        self._bytes = self._counter_cls(
            name="vllm:kvferry_bytes",
            documentation="Bytes of completed transfers.",
            labelnames=[*self._labelnames, "side", "backend"],
        )
        self._seconds = self._histogram_cls(
            name="vllm:kvferry_transfer_seconds",
            documentation="Time from a transfer's submission on a worker until it completed.",
            labelnames=[*self._labelnames, "side"],
            buckets=_SECONDS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for side, outcome, seconds, moved in transfer_stats_data.get("ended", ()):
            self._transfers.labels(*engine, side, outcome).inc()
            if outcome == _COMPLETED:
                self._seconds.labels(*engine, side).observe(seconds)
            for backend, size in moved.items():
                self._bytes.labels(*engine, side, backend).inc(size)
