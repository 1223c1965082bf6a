"""Holds one side's requests until their outcomes have been reported."""

import copy
import threading
from collections.abc import Callable, Set
from typing import Generic

from . import _native
from ._errors import DuplicateId, Error
from ._outcomes import Aux, Done, Report, Shipment


class Entry(Generic[Done]):
    """A request, and its outcome once that has been taken from the library."""

    outcome: Done | Error | None = None
    quarantined: Set[tuple[int, int]] = frozenset()

    def __init__(self, request: _native.Request) -> None:
        self.request = request


class Book(Generic[Done]):
    """The engine owns the blocks, so no outcome may be lost, repeated or early."""

    def __init__(
        self,
        native: _native.Transceiver,
        sends: bool,
        completed: Callable[[int, Aux, tuple[Shipment, ...]], Done],
    ) -> None:
        self._native, self._sends = native, sends
        self._completed: Callable[[int, Aux, tuple[Shipment, ...]], Done] = completed
        self._lock = threading.RLock()
        self._unreported: dict[int, Entry[Done]] = {}
        self._in_quarantine: set[int] = set()
        self._was_interrupted = False

    def open(self, id: int, submit: Callable[..., _native.Request], *terms: object) -> Entry[Done]:
        with self._lock:
            if id in self._unreported:
                detail = f"request {id} is open, or no wait or poll has reported it yet"
                raise DuplicateId(f"{DuplicateId.cause}: {detail}")
            entry: Entry[Done] = Entry(submit(*terms))
            self._unreported[entry.request.id] = entry
            return entry

    def hand_over(self, entry: Entry[Done]) -> Done:
        """Gives an ended request's outcome to its handle, in place of a poll."""
        with self._lock:
            outcome, id = self._settle(entry), entry.request.id
            assert outcome is not None
            if self._unreported.get(id) is entry and not entry.quarantined:
                del self._unreported[id]
        if isinstance(outcome, Error):
            # A copy, so that the entry does not keep the traceback's frames.
            raise copy.copy(outcome)
        return outcome

    def poll(self, at_least: int | None, timeout: float | None) -> Report[Done]:
        try:
            ended = self._native.poll(self._sends, at_least, timeout)
        except BaseException:
            # The interrupted poll runs on, and the ids that it takes are in no later one.
            self._was_interrupted = True
            raise
        report: Report[Done] = Report({}, {})
        with self._lock:
            for id in list(self._unreported) if self._was_interrupted else ended:
                if (entry := self._unreported.get(id)) and self._settle(entry) is not None:
                    self._report(entry, report)
            if self._in_quarantine:
                self._release_quarantined(report)
        return report

    def _settle(self, entry: Entry[Done]) -> Done | Error | None:
        id = entry.request.id
        match entry.request.take():
            case (Error() as error, tables):
                entry.outcome, error.quarantined = error, tables is not None
                for group, table in enumerate(tables or ()):
                    entry.quarantined |= {(group, block) for block in table if block is not None}
                if entry.quarantined:
                    self._in_quarantine.add(id)
            case ((first, draft, opaque), list() as shipments):
                aux = Aux(tuple(first), tuple(draft), opaque)
                entry.outcome = self._completed(id, aux, tuple(Shipment(*it) for it in shipments))
        return entry.outcome

    def _report(self, entry: Entry[Done], report: Report[Done]) -> None:
        if entry.quarantined or entry.outcome is None:
            return
        id = entry.request.id
        del self._unreported[id]
        if isinstance(entry.outcome, Error):
            entry.outcome.quarantined = False
            report.failed[id] = entry.outcome
        else:
            report.completed[id] = entry.outcome

    def _release_quarantined(self, report: Report[Done]) -> None:
        held = set(self._native.quarantined())
        for id in sorted(self._in_quarantine):
            entry = self._unreported[id]
            entry.quarantined &= held
            if not entry.quarantined:
                self._in_quarantine.remove(id)
                self._report(entry, report)
