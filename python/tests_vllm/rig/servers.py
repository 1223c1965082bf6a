"""Real vLLM servers and vllm-router, on loopback."""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["rig.launcher"])


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _call(function, *arguments):
    pkgutil.resolve_name(function)(*arguments)


def _die_with_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _call_logged(log, environment, function, *arguments):
    os.setsid()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(environment)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(file, 1)
    os.dup2(file, 2)
    _call(function, *arguments)


def save_model(kind, folder, seed=0):
    process = forks.Process(target=_call, args=("rig.models:save", kind, folder, seed))
    process.start()
    process.join()
    assert process.exitcode == 0
    return Path(folder)


def kvferry(role, policy="fail", **settings):
    """The value of --kv-transfer-config. The rig's attention keeps tokens apart, unlike vLLM's."""
    return dict(
        kv_connector="KvferryConnector",
        kv_connector_module_path="kvferry.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config={"token_axis_backends": ["CPU_ATTN"]} | settings,
    )


class Service:
    """A group of processes that serves completions. It starts at once; `ready` waits for it."""

    def __init__(self, log, port, environment, *call):
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        self._terms = (log, environment, *call)
        self.start()

    def start(self):
        self._process = forks.Process(target=_call_logged, args=self._terms)
        self._process.start()

    def is_healthy(self):
        assert self._process.is_alive(), self.log.read_text()[-6000:]
        with contextlib.suppress(requests.RequestException):
            return requests.get(self.url + "/health", timeout=PATIENCE).ok

    def ready(self):
        until(self.is_healthy, f"{self.log.stem} is up")
        return self

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process.is_alive():
            self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._process.join()

    def post(self, prompt, tokens=12, params=None, timeout=PATIENCE, rank=None, **more):
        body = dict(
            model="tiny",
            prompt=" ".join(f"w{it}" for it in prompt),
            max_tokens=tokens,
            temperature=0,
            ignore_eos=True,
            logprobs=0,
            return_token_ids=True,
        )
        if params is not None:
            body["kv_transfer_params"] = params
        url, stream = self.url + "/v1/completions", more.get("stream", False)
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return requests.post(url, json=body | more, headers=headers, timeout=timeout, stream=stream)

    def complete(self, *arguments, **more):
        reply = self.post(*arguments, **more)
        assert reply.ok, reply.text
        return reply.json()


class Server(Service):
    def __init__(self, log, model, flags="", connector=None, **environment):
        port = free_port()
        arguments = f"""
            --model {model} --served-model-name tiny --host 127.0.0.1 --port {port}
            --worker-cls rig.kernels.Worker --dtype float32 --enforce-eager
            --compilation-config {{"custom_ops":["none"]}} --no-async-scheduling
            --max-model-len 1024 --max-num-seqs 16 --block-size 16
            --kv-cache-memory-bytes {32 << 20} --disable-uvicorn-access-log {flags}
        """.split()
        if connector:
            arguments += ["--kv-transfer-config", json.dumps(connector)]
        super().__init__(log, port, environment, "rig.launcher:serve", arguments)

    def prefill(self, prompt, **more):
        """Does the first half of a router's work, and returns what decode is to be given."""
        return self.complete(prompt, 1, {"do_remote_decode": True}, **more)["kv_transfer_params"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        page = requests.get(self.url + "/metrics", timeout=PATIENCE).text
        lines = "".join(it for it in page.splitlines(True) if it.startswith(f"vllm:{name}{{"))
        samples = (it for each in text_string_to_metric_families(lines) for it in each.samples)
        return sum(it.value for it in samples if labels.items() <= it.labels.items())

    def until_empty(self):
        until(lambda: self.metric("kv_cache_usage_perc") == 0, f"{self.log.stem} holds no block")


class Router(Service):
    def __init__(self, log, prefill, decode, flags=""):
        port, program = free_port(), str(Path(sys.executable).with_name("vllm-router"))
        arguments = f"""
            --vllm-pd-disaggregation --prefill {prefill.url} --decode {decode.url}
            --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1
            --prometheus-port {free_port()} --worker-startup-check-interval 1 {flags}
        """.split()
        super().__init__(log, port, {}, "subprocess:run", [program, *arguments])


class Fleet(contextlib.ExitStack):
    """Starts services with their logs in one folder, and kills them at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def model(self, kind, seed=0):
        folder = self.folder / f"{kind}-{seed}"
        return folder if folder.exists() else save_model(kind, folder, seed)

    def start(self, kind, name, *arguments, **more):
        service = kind(self.folder / f"{name}.log", *arguments, **more)
        self.callback(service.kill)
        return service
