"""Kills or freezes one side under load, brings it back, and prints what each connector did."""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import requests

from pairs import SETUPS, Pair, tokens
from rig.servers import Server, until
from services import Fleet

CLIENTS, SEATS, PROMPT, DECODED = 8, 2, 256, 32
LONGEST_OUTAGE = 60
FLAGS = f"--kv-cache-memory-bytes {256 << 20}"
Answers = dict[tuple[int, ...], list[int]]


def answers_of(single: Server) -> Answers:
    prompts = [tuple(random.choices(range(512), k=PROMPT)) for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as threads:
        replies = threads.map(single.complete, prompts, [DECODED] * CLIENTS)
        return dict(zip(prompts, map(tokens, replies), strict=True))


def ask(pair: Pair, answers: Answers) -> str:
    """Does a router's work for one request, with no retry."""
    prompt, timeout = random.choice(list(answers)), 2 * LONGEST_OUTAGE
    try:
        params = pair.prefill.server.prefill(prompt, timeout=timeout)
        reply = pair.decode.server.post(prompt, DECODED, params, timeout)
    except requests.Timeout:
        return "hung"
    except (requests.ConnectionError, AssertionError):
        return "failed"
    if not reply.ok:
        return "failed"
    return "right" if tokens(reply.json()) == answers[prompt] else "WRONG"


def seconds_until(condition: Callable[[], object], since: float) -> str:
    while not condition():
        if time.monotonic() - since > LONGEST_OUTAGE:
            return f"over {LONGEST_OUTAGE}"
        time.sleep(0.1)
    return f"{time.monotonic() - since:.1f}"


def outage(pair: Pair, answers: Answers, side: str, fault: str) -> tuple[list[str], bool]:
    """The table's cells, and whether the pair then works and holds no block."""
    servers = dict(prefill=pair.prefill.server, decode=pair.decode.server)
    victim = servers.pop(side)
    [survivor] = servers.values()
    struck, served = threading.Event(), []

    def client() -> tuple[str, float]:
        """What became of the request that was open when the fault struck, and when."""
        while True:
            served.append(outcome := ask(pair, answers))
            if struck.is_set():
                return outcome, time.monotonic()
            assert outcome == "right"

    def is_empty() -> bool:
        try:
            return bool(survivor.metric("kv_cache_usage_perc") == 0)
        except requests.ConnectionError:
            return True

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client) for _ in range(CLIENTS)]
        until(lambda: len(served) >= CLIENTS, "the load is steady")
        until(
            lambda: pair.decode.server.metric("num_requests_waiting") == CLIENTS - SEATS,
            "all queue",
        )
        struck.set()
        began = time.monotonic()
        victim.kill() if fault == "killed" else victim.signal(signal.SIGSTOP)
        held = seconds_until(is_empty, began)
        victim.start() if fault == "killed" else victim.signal(signal.SIGCONT)
        outcomes = [it.result() for it in clients]
    try:
        requests.get(survivor.url + "/health", timeout=LONGEST_OUTAGE).raise_for_status()
    except requests.RequestException:
        held = f"it crashed after {held}"
        survivor.kill()
        survivor.start()
    for server in (victim, survivor):
        server.ready()
    after = Counter(ask(pair, answers) for _ in range(CLIENTS))
    holds_blocks = any(it.metric("kv_cache_usage_perc") for it in (victim, survivor))
    slowest = f"{max(at for _, at in outcomes) - began:.1f}"
    cells = [listed(Counter(it for it, _ in outcomes)), slowest, held, listed(after)]
    return cells, after["right"] == CLIENTS and not holds_blocks


def listed(counts: Counter[str]) -> str:
    return ", ".join(
        f"{count} {outcome}" for outcome, count in sorted(counts.items(), reverse=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=["kvferry tcp", "NIXL tcp"])
    names = parser.parse_args().setups

    print("| Connector | Fault | Open requests | Last reply, s | Blocks held, s | Afterwards |")
    print("|---" * 6 + "|")
    for name in names:
        faults = list(product(("frozen", "killed"), ("prefill", "decode")))
        while faults:
            with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
                pair = Pair(fleet, name, fleet.model("gqa"), FLAGS, f"--max-num-seqs {SEATS}")
                answers, recovered = answers_of(pair.prefill.server), True
                # A pair that has not recovered would spoil the next row.
                while faults and recovered:
                    fault, side = faults.pop(0)
                    cells, recovered = outage(pair, answers, side, fault)
                    print(f"| {name} | {side} {fault} |", " | ".join(cells), "|", flush=True)
    print("Load average:", *os.getloadavg())


if __name__ == "__main__":
    main()
