"""Prints, for each connector, the time from decode's admission to loaded, and its CPU time.

Connectors take turns request by request, and every reply must have a single server's tokens.
Servers are stopped between their turns, since NIXL's spin while idle.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import defaultdict
from statistics import median

from pairs import SETUPS, Pair, tokens
from rig.servers import Server
from services import Fleet

FLAGS = f"--max-model-len 4096 --kv-cache-memory-bytes {256 << 20}"
PROMPTS, DECODED = 3, 12
COLUMNS = (
    "Admission to loaded, ms",
    "Decode's costliest step, µs",
    "Decode's other steps, µs",
    "Decode for the request, µs",
    "Prefill for the request, µs",
)


def measure(pair: Pair, prompt: list[int], expected: list[int]) -> tuple[float, ...]:
    prefill, decode = pair.prefill.server, pair.decode.server
    pair.signal(signal.SIGCONT)
    # Lets the servers' timers, which came due meanwhile, run first.
    time.sleep(0.05)
    assert tokens(decode.complete(prompt, DECODED, prefill.prefill(prompt))) == expected
    prefill.until_empty()
    decode.until_empty()
    pair.signal(signal.SIGSTOP)
    steps = pair.decode.new_steps()
    [(at, seconds)] = [(at, it) for at, (_, it) in enumerate(steps) if it is not None]
    cpu = [1e6 * it for it, _ in steps]
    on_prefill = 1e6 * sum(it for it, _ in pair.prefill.new_steps())
    return 1e3 * seconds, max(cpu), median(cpu[at + 1 :]), sum(cpu), on_prefill


def show(length: int, figures: dict[str, list[tuple[float, ...]]]) -> None:
    """Prints each setup's medians, and kvferry's over the lowest of NIXL's in each column."""
    rows = {name: list(map(median, zip(*it, strict=True))) for name, it in figures.items()}
    cells = {name: [f"{it[0]:.1f}", *(f"{us:,.0f}" for us in it[1:])] for name, it in rows.items()}
    nixl = [it for name, it in rows.items() if name.startswith("NIXL")]
    if nixl and "kvferry" in rows:
        columns = zip(rows["kvferry"], *nixl, strict=True)
        cells["kvferry / NIXL's best"] = [f"{ours / min(theirs):.2f}" for ours, *theirs in columns]
    for name, row in cells.items():
        print(f"| {length} | {name} |", " | ".join(row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 512, 2048])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
        model = fleet.model("wide")
        single = fleet.start(Server, "single", model, FLAGS).ready()
        prompts = {
            length: [random.choices(range(512), k=length) for _ in range(PROMPTS)]
            for length in arguments.tokens
        }
        expected = {
            length: [tokens(single.complete(it, DECODED)) for it in prompts[length]]
            for length in prompts
        }
        single.kill()
        pairs = {}
        for name in arguments.setups:
            pairs[name] = Pair(fleet, name, model, FLAGS)
            pairs[name].signal(signal.SIGSTOP)

        print("| Tokens | Connector |", " | ".join(COLUMNS), "|")
        print("|---" * (2 + len(COLUMNS)) + "|")
        for length in prompts:
            figures = defaultdict(list)
            # The first rounds connect, and fill prefill's prefix cache.
            for round in range(PROMPTS + arguments.rounds):
                for name in random.sample(list(pairs), len(pairs)):
                    at = round % PROMPTS
                    figures[name].append(
                        measure(pairs[name], prompts[length][at], expected[length][at])
                    )
            show(length, {name: figures[name][PROMPTS:] for name in pairs})
        print("Load average:", *os.getloadavg())


if __name__ == "__main__":
    main()
