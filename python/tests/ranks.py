"""What each process of an accuracy test does. Caches pass between one side's ranks as files."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import kvferry
import models
from kvferry.torch import TorchAllGather

BLOCKS = 64
state = {}


@dataclass(frozen=True)
class Job:
    model: str
    device: str
    folder: Path
    grouped: bool
    ctx: tuple[int, int]
    gen: tuple[int, int]

    @property
    def config(self):
        return kvferry.Config(backends=["tcp"] if self.device == "cpu" else None)


class Pages:
    """A rank's shard in a tensor for each layer: head-major on ctx, token-major on gen."""

    def __init__(self, job, side, rank, shape, dtype):
        (tp, pp), (layers, roles, total, self.tokens, width) = getattr(job, side), shape
        stage, t = divmod(rank, tp)
        first = t * total // tp
        self.heads = range(first, max((t + 1) * total // tp, first + 1))
        self.layers = range(stage * layers // pp, (stage + 1) * layers // pp)
        self.sizes = ((16, 8) if side == "ctx" else (8, 32))[: 1 + job.grouped]
        self.tables = [torch.randperm(BLOCKS)[: -(-self.tokens // size)] for size in self.sizes]
        self.group = {it: int(job.grouped and models.in_second_group(it)) for it in self.layers}
        self.pages, tensors = {}, []
        for layer, group in self.group.items():
            inner = [len(self.heads), self.sizes[group]][:: 1 if side == "ctx" else -1]
            pages = torch.zeros(roles, BLOCKS, *inner, width, dtype=dtype, device=job.device)
            self.pages[layer] = pages.transpose(2, 3) if side == "ctx" else pages
            tensor = kvferry.Tensor(
                self.pages[layer],
                "role block token head element",
                layers=layer,
                roles="latent" if roles == 1 else None,
                heads=self.heads,
                total_heads=total,
                group=group,
            )
            tensors.append(tensor)
        window = models.WINDOW if job.model.endswith("+window") else None
        groups = [kvferry.Group(), kvferry.Group(window=window)]
        self.pool = kvferry.Pool(tensors, groups[: len(self.sizes)])

    def slots(self, layer):
        position, group = torch.arange(self.tokens), self.group[layer]
        size = self.sizes[group]
        return slice(None), self.tables[group][position // size], position % size

    def write(self, cache):
        for layer, pages in self.pages.items():
            shard = cache[layer, :, self.heads.start : self.heads.stop]
            pages[self.slots(layer)] = shard.transpose(1, 2).to(pages.device)

    def read(self):
        return [self.pages[it][self.slots(it)].transpose(1, 2).cpu() for it in self.layers]

    def corrupt_one_block(self):
        for layer in (it for it in self.layers if self.group[it] == 0):
            block = self.pages[layer][:, int(self.tables[0][1])]
            block.copy_(8 * torch.randn(block.shape, generator=torch.Generator().manual_seed(0)))


def start(device, runs_model):
    torch.set_num_threads(1)
    torch.zeros(1, device=device)
    if runs_model:
        models.prefill("llama", device)


def join_gloo(store, rank, size):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def prefill(job):
    cache, tokens = models.prefill(job.model, job.device)
    torch.save((cache.cpu(), tokens[0]), job.folder / "cache")
    return cache.shape, cache.dtype, tokens


def start_ctx(job, rank):
    cache, _ = torch.load(job.folder / "cache")
    pages = Pages(job, "ctx", rank, cache.shape, cache.dtype)
    team = TorchAllGather(dist.new_group(backend="gloo")) if job.ctx != (1, 1) else None
    state.update(pages=pages, transceiver=kvferry.Transceiver(pages.pool, job.config, team=team))


def listen():
    state["rendezvous"] = kvferry.Rendezvous()
    return state["rendezvous"].address


def start_gen(job, rank, shape, dtype, address):
    pages, size = Pages(job, "gen", rank, shape, dtype), job.gen[0] * job.gen[1]
    if rank == 0:
        team = state.pop("rendezvous").accept(size)
    else:
        team = kvferry.TcpAllGather.join(address, rank, size)
    state.update(pages=pages, transceiver=kvferry.Transceiver(pages.pool, job.config, team=team))


def send(job, rank, id, corrupt):
    pages, (cache, first) = state["pages"], torch.load(job.folder / "cache")
    pages.write(cache)
    if corrupt and rank == 0:
        pages.corrupt_one_block()
    ctx, aux = state["transceiver"], kvferry.Aux(first_tokens=[first])
    return ctx.respond_and_send_async(id, pages.tokens, pages.tables, aux=aux).ticket


def sent():
    return state["transceiver"].check_context_transfer_status(None)


def receive(job, rank, ticket, synchronous):
    pages, gen = state["pages"], state["transceiver"]
    if synchronous:
        received = gen.request_and_receive_sync(ticket, pages.tokens, pages.tables)
    else:
        receiving = gen.request_and_receive_async(ticket, pages.tokens, pages.tables)
        gen.check_gen_transfer_status(None)
        received = receiving.wait()
    place = pages.layers.start, pages.heads.start
    torch.save((place, torch.stack(pages.read())), job.folder / f"shard{rank}")
    return received


def decode(job, shape, dtype, first):
    cache = torch.zeros(shape, dtype=dtype)
    # Where ranks hold copies, rank 0's is used.
    for path in sorted(job.folder.glob("shard*"), reverse=True):
        (layer, head), shard = torch.load(path)
        cache[layer : layer + len(shard), :, head : head + shard.shape[2]] = shard
    return models.decode(job.model, job.device, cache, first)


def stop():
    state.pop("transceiver").shutdown()
    state.clear()
