"""Real vLLM servers and vllm-router, on loopback."""

import json
import socket
import sys
from pathlib import Path

import requests
from prometheus_client.parser import text_string_to_metric_families

import services

PATIENCE = 300


def until(condition, what):
    return services.until(condition, what, PATIENCE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def kvferry(role, policy="fail", **settings):
    """The value of --kv-transfer-config. The rig's attention keeps tokens apart, unlike vLLM's."""
    return dict(
        kv_connector="KvferryConnector",
        kv_connector_module_path="kvferry.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config={"token_axis_backends": ["CPU_ATTN"]} | settings,
    )


class Service(services.Service):
    """It serves completions."""

    patience = PATIENCE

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
