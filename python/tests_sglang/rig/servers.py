"""Real SGLang servers and SGLang's router, on loopback."""

import contextlib
import json
import math
import multiprocessing
import os
import pkgutil
import random
import re
import shutil
import signal
import socket
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

PATIENCE = 120

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["rig.launcher"])
_clients = ThreadPoolExecutor(64)
# Below the ephemeral range, since SGLang takes further ports at fixed distances from some.
_ports = iter(range(random.randrange(10_000, 20_000, 20), 32_000, 20))


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _call(function, *arguments):
    pkgutil.resolve_name(function)(*arguments)


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _call_logged(log, environment, *call):
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    store = f"file://{log}.{uuid.uuid4().hex}"
    os.environ.update(environment, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=store)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(file, 1)
    os.dup2(file, 2)
    _call(*call)


class Service:
    """A group of processes that generates. It starts at once; `ready` waits for it."""

    health = "/health"

    def __init__(self, log, port, environment, *call):
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self._terms = (log, environment, *call)
        self.start()

    def start(self):
        self.process = _forks.Process(target=_call_logged, args=self._terms)
        self.process.start()

    def ready(self):
        def is_healthy():
            assert self.process.is_alive(), self.log.read_text()[-6000:]
            with contextlib.suppress(requests.RequestException):
                return requests.get(self.url + self.health, timeout=PATIENCE).ok

        until(is_healthy, f"{self.log.stem} is up")
        return self

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.is_alive():
            self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.join()

    def call(self, path, **body):
        reply = requests.post(self.url + path, json=body, timeout=PATIENCE)
        assert reply.ok, reply.text
        return reply

    def post(self, prompt, tokens=8, **more):
        """Starts a request, and returns the future of its reply."""
        sampling = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        body = dict(input_ids=prompt, sampling_params=sampling, return_logprob=True) | more
        return _clients.submit(requests.post, self.url + "/generate", json=body, timeout=PATIENCE)


class Server(Service):
    def __init__(self, log, model, mode=None, flags="", settings=None, **environment):
        port, self.bootstrap_port = free_port(), free_port()
        self._gate, self._probe = Path(log).with_suffix(".gate"), Path(log).with_suffix(".probe")
        self._ranks = math.prod(map(int, re.findall(r"--[tp]p-size (\d+)", flags)))
        arguments = f"""
            --model-path {model} --host 127.0.0.1 --port {port} --device cpu --dtype float32
            --attention-backend torch_native --disable-overlap-schedule --max-total-tokens 2048
            --context-length 1024 --max-running-requests 8 --grammar-backend none
            --max-mamba-cache-size 32
            --mem-fraction-static 0.99 --log-level-http warning --nccl-port {free_port()}
        """
        if mode:
            arguments += f"""
                --disaggregation-mode {mode} --disaggregation-transfer-backend kvferry
                --disaggregation-bootstrap-port {self.bootstrap_port}
                --disaggregation-decode-retraction-backup none
            """
            # Long enough that no test passes because a deadline freed its pages.
            settings = dict(kv_transfer_timeout=3600, peer_timeout=120) | (settings or {})
            environment = {"KVFERRY_SGLANG": json.dumps(settings)} | environment
        environment |= {
            "RIG_GATE": str(self._gate),
            "RIG_PROBE": str(self._probe),
            "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "3600",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        }
        super().__init__(log, port, environment, "rig.launcher:serve", (arguments + flags).split())

    def room(self):
        """What a router adds to a request for this prefill server and a decode server."""
        room = random.getrandbits(62) + 1
        place = dict(bootstrap_host="127.0.0.1", bootstrap_port=self.bootstrap_port)
        return place | dict(bootstrap_room=room, rid=f"request-{room}")

    @contextlib.contextmanager
    def stopping_after(self, tokens):
        """No forward pass goes further. It yields a function that waits until one would."""
        reached, draft = self._gate.with_suffix(".reached"), self._gate.with_suffix(".draft")
        reached.unlink(missing_ok=True)
        draft.write_text(str(tokens))
        draft.rename(self._gate)
        try:
            yield lambda: until(reached.exists, f"{self.log.stem} has computed {tokens} tokens")
        finally:
            self._gate.unlink()

    def ranks(self):
        """Each rank's account of itself, from `rig.launcher`."""

        def have_answered():
            assert self.process.is_alive(), self.log.read_text()[-6000:]
            return len(list(self._probe.glob("*.json"))) == self._ranks

        self._probe.mkdir()
        until(have_answered, f"the ranks of {self.log.stem} answer")
        # A rank would answer again as soon as its file was gone.
        done = self._probe.rename(self._probe.with_suffix(".probed"))
        accounts = [json.loads(it.read_text()) for it in sorted(done.glob("*.json"))]
        shutil.rmtree(done)
        return accounts

    def until_idle(self):
        """No rank has a request, or a page that is neither free nor in its prefix cache."""
        until(lambda: all(it["is_idle"] for it in self.ranks()), f"{self.log.stem} is idle")
        assert [it["taken"] for it in self.ranks()] == [0] * self._ranks


class Router(Service):
    health = "/readiness"

    def __init__(self, log, prefill, decode):
        port = free_port()
        arguments = f"""
            -m sglang_router.launch_router --pd-disaggregation --host 127.0.0.1 --port {port}
            --prefill {prefill.url} {prefill.bootstrap_port} --decode {decode.url}
            --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
            --worker-startup-check-interval 1
        """.split()
        super().__init__(log, port, {}, "subprocess:run", [sys.executable, *arguments])


class Fleet(contextlib.ExitStack):
    """Starts services with their logs in one folder, and kills them at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def model(self, kind, seed=0):
        folder = self.folder / f"{kind}-{seed}"
        if not folder.exists():
            process = _forks.Process(target=_call, args=("rig.models:save", kind, folder, seed))
            process.start()
            process.join()
            assert process.exitcode == 0
        return folder

    def start(self, kind, name, *arguments, **more):
        service = kind(self.folder / f"{name}.log", *arguments, **more)
        self.callback(service.kill)
        return service
