"""Runs one peer library between two processes, for compare.py.

Each line of standard input is {"fragment", "total", "runs"}; each reply is {"seconds": [...]}.
Every run takes fresh random slots in pools of twice the payload, and checks every byte.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

from libraries import LIBRARIES, Library
from pools import Pool, Workload


def serve(pipe: Connection, name: str, on_gpu: bool, pool_bytes: int) -> None:
    """The ctx side: holds the data, and helps with a run if the library needs it to."""
    library = LIBRARIES[name](Pool(on_gpu, pool_bytes), "ctx")
    library.pool.number_words()
    pipe.send(library.card())
    library.meet(pipe.recv())
    while (workload := pipe.recv()) is not None:
        library.prepare(workload)
        pipe.send(None)
        library.assist(pipe)


def timed_run(library: Library, pipe: Connection, workload: Workload) -> float:
    library.pool.clear(workload)
    library.prepare(workload)
    pipe.send(workload)
    pipe.recv()
    start = time.perf_counter()
    library.pull(pipe)
    seconds = time.perf_counter() - start
    library.finish(pipe)
    if not library.pool.holds(workload):
        sys.exit("the peer delivered wrong bytes")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--pool-bytes", type=int, required=True)
    args = parser.parse_args()
    # The libraries log to standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    arguments = (theirs, args.library, args.gpu, args.pool_bytes)
    ctx = spawn.Process(target=serve, args=arguments, daemon=True)
    ctx.start()
    theirs.close()
    library = LIBRARIES[args.library](Pool(args.gpu, args.pool_bytes), "gen")
    library.meet(pipe.recv())
    pipe.send(library.card())
    seeds = itertools.count()
    for line in sys.stdin:
        order = json.loads(line)
        seconds = []
        for seed in itertools.islice(seeds, 1 + order["runs"]):
            workload = Workload(order["fragment"], order["total"] // order["fragment"], seed)
            seconds.append(timed_run(library, pipe, workload))
        print(json.dumps({"seconds": seconds[1:]}), file=replies, flush=True)
    pipe.send(None)
    ctx.join(10)


if __name__ == "__main__":
    main()
