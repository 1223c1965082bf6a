"""Starts and kills an engine's servers. `rig` is the package of the engine under test."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from pathlib import Path

import requests

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["rig.launcher"])


def until(condition, what, patience):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def _call(function, *arguments):
    pkgutil.resolve_name(function)(*arguments)


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _call_logged(log, environment, *call):
    os.setsid()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(environment)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(file, 1)
    os.dup2(file, 2)
    _call(*call)


class Service:
    """A group of processes. It starts at once; `ready` waits for it, for `patience` seconds."""

    health = "/health"
    patience: float

    def __init__(self, log, port, environment, *call):
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self.environment, self._call = environment, call
        self.start()

    def start(self):
        terms = (self.log, self.environment, *self._call)
        self.process = forks.Process(target=_call_logged, args=terms)
        self.process.start()

    def is_healthy(self):
        assert self.process.is_alive(), self.log.read_text()[-6000:]
        with contextlib.suppress(requests.RequestException):
            return requests.get(self.url + self.health, timeout=self.patience).ok

    def ready(self):
        until(self.is_healthy, f"{self.log.stem} is up", self.patience)
        return self

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.is_alive():
            self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.join()


class Fleet(contextlib.ExitStack):
    """Starts services with their logs in one folder, and kills them at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def model(self, kind, seed=0):
        folder = self.folder / f"{kind}-{seed}"
        if not folder.exists():
            process = forks.Process(target=_call, args=("rig.models:save", kind, folder, seed))
            process.start()
            process.join()
            assert process.exitcode == 0
        return folder

    def start(self, kind, name, *arguments, **more):
        service = kind(self.folder / f"{name}.log", *arguments, **more)
        self.callback(service.kill)
        return service
