"""The peer libraries, each driven in the fastest way that we know. Only `pull` is timed."""

import importlib
import os
from abc import ABC, abstractmethod
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from pools import Pool, Workload


class Library(ABC):
    def __init__(self, pool: Pool, side: str) -> None:
        self.pool, self.side = pool, side

    @abstractmethod
    def card(self) -> Any:
        """What the other side needs to reach this one."""

    @abstractmethod
    def meet(self, card: Any) -> None:
        """Connects to the other side."""

    def prepare(self, workload: Workload) -> None:
        self.workload = workload
        self.source, self.destination = workload.slots()

    @abstractmethod
    def pull(self, pipe: Connection) -> None:
        """On gen: returns once every byte has landed."""

    def finish(self, pipe: Connection) -> None:
        pipe.send(None)

    def assist(self, pipe: Connection) -> None:
        """On ctx: does its part until gen has finished."""
        pipe.recv()


class Nixl(Library):
    """One descriptor for each fragment, from lists that were prepared for the whole pool."""

    def __init__(self, pool: Pool, side: str) -> None:
        super().__init__(pool, side)
        if pool.on_gpu:
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        else:
            # On a machine with a GPU, NIXL insists on a transport for it.
            os.environ.setdefault("UCX_TLS", "posix,self,cuda_copy")
            os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
        api = importlib.import_module("nixl_cu13._api")
        settings = api.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self.agent = api.nixl_agent(side, settings)
        self.kind = "VRAM" if pool.on_gpu else "DRAM"
        self.exposed = self.expose()
        self.agent.register_memory([(*self.exposed, 0, "")], self.kind)
        self.lists: dict[tuple[int, int], tuple[Any, Any]] = {}

    def expose(self) -> tuple[int, int]:
        return self.pool.address, self.pool.size

    def card(self) -> Any:
        return self.agent.get_agent_metadata(), self.exposed[0]

    def meet(self, card: Any) -> None:
        self.peer, self.peer_address = self.agent.add_remote_agent(card[0]), card[1]

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        self.prepare_lists(workload.fragment, 2 * workload.count)

    def prepare_lists(self, length: int, count: int) -> None:
        def prepared(agent: str, address: int) -> Any:
            descriptors = np.zeros((count, 3), np.uint64)
            descriptors[:, 0] = address + length * np.arange(count)
            descriptors[:, 1] = length
            return self.agent.prep_xfer_dlist(agent, descriptors, self.kind)

        if self.side == "gen" and (length, count) not in self.lists:
            local = prepared("NIXL_INIT_AGENT", self.exposed[0])
            self.lists[length, count] = local, prepared(self.peer, self.peer_address)
        self.chosen = length, count

    def read(self, source: Any, destination: Any) -> None:
        local, remote = self.lists[self.chosen]
        self.handle = self.agent.make_prepped_xfer("READ", local, destination, remote, source)
        state = self.agent.transfer(self.handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(self.handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")

    def pull(self, pipe: Connection) -> None:
        self.read(self.source, self.destination)

    def finish(self, pipe: Connection) -> None:
        self.agent.release_xfer_handle(self.handle)
        super().finish(pipe)

    def assist(self, pipe: Connection) -> None:
        # Spinning here beats NIXL's progress thread.
        while not pipe.poll():
            for _ in range(100):
                self.agent.get_new_notifs()
        pipe.recv()


SHUFFLE = """
extern "C" __global__ void shuffle(uint4* pool, uint4* packed, const int* slots, unsigned width,
                                   unsigned length, int packing) {
  #pragma unroll 4
  for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < length;
       at += gridDim.x * blockDim.x) {
    uint4* paged = pool + (size_t)slots[at / width] * width + at % width;
    if (packing) packed[at] = *paged; else *paged = packed[at];
  }
}"""


class PackedNixl(Nixl):
    """A kernel packs on ctx, NIXL moves one buffer, and a kernel unpacks on gen."""

    def expose(self) -> tuple[int, int]:
        self.bounce = self.pool.arrays.zeros(self.pool.size // 2, np.uint8)
        self.kernel = self.pool.arrays.RawKernel(SHUFFLE, "shuffle")
        return self.bounce.data.ptr, self.bounce.size

    def prepare(self, workload: Workload) -> None:
        Library.prepare(self, workload)
        self.prepare_lists(workload.total, 1)

    def shuffle(self, slots: Any, packing: bool) -> None:
        width, length = (np.uint32(n // 16) for n in (self.workload.fragment, self.workload.total))
        arguments = self.pool.words, self.bounce, slots, width, length, np.int32(packing)
        self.kernel((2048,), (512,), arguments)
        self.pool.settle()

    def pull(self, pipe: Connection) -> None:
        pipe.send_bytes(b"pack")
        destination = self.pool.arrays.asarray(self.destination)
        spin_for_word(pipe)
        self.read(np.zeros(1, np.int32), np.zeros(1, np.int32))
        self.shuffle(destination, packing=False)

    def assist(self, pipe: Connection) -> None:
        source = self.pool.arrays.asarray(self.source)
        spin_for_word(pipe)
        self.shuffle(source, packing=True)
        pipe.send_bytes(b"packed")
        super().assist(pipe)


def spin_for_word(pipe: Connection) -> None:
    while not pipe.poll():
        pass
    pipe.recv_bytes()


class Mooncake(Library):
    """Over TCP, with its connection pool on. It listens on every address that it can see."""

    BATCH = 1024  # Its queue refuses much more.

    def __init__(self, pool: Pool, side: str) -> None:
        super().__init__(pool, side)
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1")
        os.environ.update(MC_TCP_BIND_ADDRESS="127.0.0.1", MC_LOG_LEVEL="ERROR")
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        succeed(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        succeed(self.engine.register_memory(pool.address, pool.size))

    def card(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.address

    def meet(self, card: Any) -> None:
        self.peer, self.peer_address = card

    def prepare(self, workload: Workload) -> None:
        super().prepare(workload)
        local = (self.destination.astype(np.int64) * workload.fragment + self.pool.address).tolist()
        remote = (self.source.astype(np.int64) * workload.fragment + self.peer_address).tolist()
        lists = local, remote, [workload.fragment] * workload.count
        starts = range(0, workload.count, self.BATCH)
        self.batches = [[part[at : at + self.BATCH] for part in lists] for at in starts]

    def pull(self, pipe: Connection) -> None:
        for batch in self.batches:
            succeed(self.engine.batch_transfer_sync_read(self.peer, *batch))


def succeed(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned {status}")


LIBRARIES: dict[str, type[Library]] = {
    "nixl": Nixl,
    "nixl-packed": PackedNixl,
    "mooncake": Mooncake,
}
