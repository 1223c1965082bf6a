"""Real SGLang servers and SGLang's router, on loopback."""

import contextlib
import json
import math
import random
import re
import shutil
import signal
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

import services

PATIENCE = 120

_clients = ThreadPoolExecutor(64)
# Below the ephemeral range, since SGLang takes further ports at fixed distances from some.
_ports = iter(range(random.randrange(10_000, 20_000, 20), 32_000, 20))


def until(condition, what):
    return services.until(condition, what, PATIENCE)


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Service(services.Service):
    """It generates."""

    patience = PATIENCE

    def start(self):
        store = f"file://{self.log}.{uuid.uuid4().hex}"
        self.environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store
        super().start()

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
        self._faults = Path(log).with_suffix(".faults")
        self._ranks = math.prod(map(int, re.findall(r"--[tp]p-size (\d+)", flags)))
        arguments = f"""
            --model-path {model} --host 127.0.0.1 --port {port} --device cpu --dtype float32
            --attention-backend torch_native --max-total-tokens 2048
            --context-length 1024 --max-running-requests 8 --grammar-backend none
            --max-mamba-cache-size 32
            --mem-fraction-static 0.99 --log-level-http warning --nccl-port {free_port()}
        """
        if mode:
            arguments += f"""
                --disaggregation-mode {mode} --disaggregation-transfer-backend kvferry
                --disaggregation-bootstrap-port {self.bootstrap_port}
                --disaggregation-decode-retraction-backup none --num-reserved-decode-tokens 16
            """
            # Long enough that no test passes because a deadline freed its pages.
            settings = dict(kv_transfer_timeout=3600, peer_timeout=120) | (settings or {})
            ours = {"KVFERRY_SGLANG": json.dumps(settings), "RIG_FAULTS": str(self._faults)}
            environment = ours | environment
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

    @contextlib.contextmanager
    def suffering(self, fault, room, rank=0):
        """One rank has this fault of `rig.faults`, for one request.

        It yields a function that waits until the rank has reached a fault that stops it.
        """
        self._faults.mkdir(exist_ok=True)
        file = self._faults / f"{fault}-{room['bootstrap_room']}-{rank}"
        file.touch()
        try:
            yield lambda: until(file.with_suffix(".reached").exists, f"{file.name} is reached")
        finally:
            file.unlink()

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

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

    def until_queued(self):
        until(lambda: not any(it["is_idle"] for it in self.ranks()), "the request is queued")

    def slots(self):
        """For each rank, a sum of each slot of its pool."""
        return [it["slots"] for it in self.ranks()]

    def until_written(self, before, tokens):
        """Waits until each rank has had exactly this many of its `slots` rewritten."""

        def written():
            ranks = zip(before, self.slots(), strict=True)
            return [sum(a != b for a, b in zip(*it, strict=True)) for it in ranks]

        until(lambda: written() == [tokens] * self._ranks, f"{tokens} tokens have landed")

    def until_holding(self, tokens):
        """Waits until each rank has exactly this many slots that it can neither give nor evict."""
        until(
            lambda: [it["taken"] for it in self.ranks()] == [tokens] * self._ranks,
            f"each rank of {self.log.stem} holds {tokens} tokens",
        )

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
