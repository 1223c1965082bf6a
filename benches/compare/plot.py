"""Plots the fragment workloads of compare.py's results: plot.py GPU.json HOST.json OUT.svg."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

COLOURS = {
    "cuda": "tab:blue",
    "shm": "tab:blue",
    "ucx": "tab:cyan",
    "tcp": "tab:green",
    "nixl": "tab:red",
    "nixl-packed": "tab:orange",
    "mooncake": "tab:purple",
}
OURS = ("cuda", "shm", "ucx", "tcp")


def draw(axes: Any, title: str, results: dict[str, dict[str, list[float]]]) -> None:
    cases = {name.split(" fragments")[0]: it for name, it in results.items() if "fragments" in name}
    for name in next(iter(cases.values())):
        rounds = [case[name] for case in cases.values()]
        medians = [statistics.median(rates) for rates in rounds]
        if name in COLOURS:
            label = f"kvferry {name}" if name in OURS else name
            axes.plot(list(cases), medians, "o-", color=COLOURS[name], label=label)
            low, high = list(map(min, rounds)), list(map(max, rounds))
            axes.fill_between(list(cases), low, high, color=COLOURS[name], alpha=0.2, linewidth=0)
        elif name in ("cuda ceiling", "shm ceiling"):
            axes.plot(list(cases), medians, "--", color="grey", label="plain copy")
    axes.set(title=title, yscale="log", xlabel="fragment", ylabel="GB/s")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize="small")


def main() -> None:
    gpu, host, out = map(Path, sys.argv[1:])
    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    draw(left, "Device memory, two processes on one GPU", json.loads(gpu.read_text()))
    draw(right, "Host memory, loopback", json.loads(host.read_text()))
    figure.savefig(out)


if __name__ == "__main__":
    main()
