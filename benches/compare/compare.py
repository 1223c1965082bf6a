"""Measures kvferry beside its peers, interleaved, and prints a table of GB/s.

It needs numpy and nixl-cu13, with mooncake-transfer-engine-non-cuda on the host and cupy on a GPU.
docs/performance.md has the commands.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LLAMA = "--model llama-3-70b --ctx tp2pp2 --gen tp4"


@dataclass(frozen=True)
class Case:
    """`flags` make kvferry's workload; a peer moves as many bytes, in runs of `fragment`."""

    name: str
    fragment: int
    total: int
    flags: str


def plain(fragment: int, total: int) -> Case:
    size = next(
        f"{fragment // n} {u}" for n, u in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if fragment >= n
    )
    flags = f"--fragment {fragment} --total {total}"
    return Case(f"{size} fragments, {total // MIB} MiB", fragment, total, flags)


def models(tokens: int) -> list[Case]:
    llama, nhd = tokens * 320 * KIB, "--ctx-layout nhd --gen-layout nhd"
    mla = f"--model deepseek-v3 --ctx tp1 --gen tp1 --tokens {tokens}"
    return [
        Case(f"llama-3-70b HND, {tokens} tokens", 8 * KIB, llama, f"{LLAMA} --tokens {tokens}"),
        Case(f"llama-3-70b NHD, {tokens} tokens", 512, llama, f"{LLAMA} --tokens {tokens} {nhd}"),
        Case(f"deepseek-v3, {tokens} tokens", 18 * KIB, tokens * 61 * 1152, mla),
    ]


class Peer:
    """A peer library's two processes, idle between its turns."""

    def __init__(self, name: str, on_gpu: bool, most_bytes: int, most_fragments: int) -> None:
        self.name, self.most_bytes, self.most_fragments = name, most_bytes, most_fragments
        script = Path(__file__).with_name("peer.py")
        command = [sys.executable, str(script), name, f"--pool-bytes={2 * most_bytes}"]
        self.process = subprocess.Popen(
            command + ["--gpu"] * on_gpu, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def measure(self, case: Case, runs: int) -> float:
        assert self.process.stdin and self.process.stdout
        count = min(min(case.total, self.most_bytes) // case.fragment, self.most_fragments)
        total = count * case.fragment
        order = {"fragment": case.fragment, "total": total, "runs": runs}
        print(json.dumps(order), file=self.process.stdin, flush=True)
        seconds: list[float] = json.loads(self.process.stdout.readline())["seconds"]
        return total / statistics.median(seconds) / 1e9


def bench(binary: str, backend: str, on_gpu: bool, case: Case, runs: int) -> dict[str, float]:
    """A name such as `shm-heap` keeps the pools in the engine's own memory."""
    name, on_heap = backend.removesuffix("-heap"), backend.endswith("-heap")
    command = [binary, "bench", "--json", f"--backend={name}", f"--runs={runs}"]
    command += ["--engine-memory"] * on_heap
    command += [f"--memory={'cuda' if on_gpu else 'host'}", *case.flags.split()]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {backend: result["gbps"], f"{backend} ceiling": result["ceiling_gbps"]}


def spread(rates: list[float]) -> str:
    def short(rate: float) -> str:
        return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"

    return f"{short(statistics.median(rates))} ({short(min(rates))}-{short(max(rates))})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", default="target/release/kvferry")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--backends", nargs="*", help="default: cuda, or shm shm-heap ucx tcp")
    parser.add_argument("--peers", nargs="*", help="default: nixl, and nixl-packed or mooncake")
    parser.add_argument("--fragments", type=int, nargs="*", default=[256, 4 * KIB, 32 * KIB, MIB])
    parser.add_argument("--tokens", type=int, nargs="*", default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=5, help="timed runs in each turn")
    parser.add_argument("--json", type=Path, help="write each round's median here")
    args = parser.parse_args()
    os.environ.update(UCX_NET_DEVICES="lo", OPENBLAS_NUM_THREADS="1", NIXL_LOG_LEVEL="ERROR")
    # A peer that pays for each fragment gets fewer of them, which leaves its rate as it is.
    if args.gpu:
        total, backends = GIB, args.backends or ["cuda"]
        most_fragments = {"nixl": 1 << 13, "nixl-packed": total}
    else:
        total, backends = 256 * MIB, args.backends or ["shm", "shm-heap", "ucx", "tcp"]
        most_fragments = {"nixl": 1 << 16, "mooncake": 1 << 13}
    names = args.peers or list(most_fragments)
    if unknown := set(names) - set(most_fragments):
        parser.error(f"no peer {unknown.pop()} here: choose from {', '.join(most_fragments)}")
    adapters = [name for _, name in socket.if_nameindex() if name.startswith(("e", "w", "ib"))]
    if adapters and "mooncake" in names:
        sys.exit("Mooncake listens on every address: use a network namespace with only lo")
    peers = [Peer(name, args.gpu, total, most_fragments[name]) for name in names]
    cases = [plain(fragment, total) for fragment in args.fragments]
    cases += [case for tokens in args.tokens for case in models(tokens)]
    results: dict[str, dict[str, list[float]]] = {}
    for case in cases:
        rates = results[case.name] = defaultdict(list)
        for _ in range(args.rounds):
            for peer in peers:
                rates[peer.name].append(peer.measure(case, args.runs))
            for backend in backends:
                for name, rate in bench(args.kvferry, backend, args.gpu, case, args.runs).items():
                    rates[name].append(rate)
        if len(results) == 1:
            print("| Workload | " + " | ".join(rates) + " |\n" + "|---" * (1 + len(rates)) + "|")
        print(f"| {case.name} | " + " | ".join(map(spread, rates.values())) + " |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    for peer in peers:
        peer.process.communicate()


if __name__ == "__main__":
    main()
