"""Tells checkpoints apart by their contents, wherever they lie and however they are sharded."""

import hashlib
import json
import re
from itertools import groupby
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_MAX_TENSORS = 2048
_SAMPLE_BYTES = 1024


def checkpoint(source: str, revision: str | None, cache: str | None) -> str:
    """Names the weights in a folder or a hub's repository: by content, if they are on this host."""
    folder = Path(source)
    if not folder.is_dir() and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", source):
        folder = _in_hub_cache(source, cache, revision) or folder
    return fingerprint(folder) or (f"{source}@{revision}" if revision else source)


def fingerprint(folder: Path) -> str | None:
    """Digests a sample of each tensor in a folder's safetensors files. None if it has none.

    Of more than `_MAX_TENSORS` tensors, an evenly spread choice is read.
    """
    tensors = sorted(it for file in folder.glob("*.safetensors") for it in _tensors(file))
    if not tensors:
        return None
    digest = hashlib.sha256()
    chosen = tensors[:: -(-len(tensors) // _MAX_TENSORS)]
    for file, run in groupby(chosen, key=lambda it: it[1]):
        with file.open("rb", buffering=0) as opened:
            for name, _, start, end in run:
                # The middle, since the first rows of an embedding are often unused.
                opened.seek(at := (start + end) // 2)
                digest.update(f"{name} {end - start} ".encode())
                digest.update(opened.read(min(_SAMPLE_BYTES, end - at)))
    return digest.hexdigest()[:16]


def _tensors(file: Path) -> list[tuple[str, Path, int, int]]:
    """Each tensor's name, its file, and where its bytes start and end."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        base = opened.tell()
    header.pop("__metadata__", None)
    spans = {name: it["data_offsets"] for name, it in header.items()}
    return [(name, file, base + start, base + end) for name, (start, end) in spans.items()]


def _in_hub_cache(repository: str, cache: str | None, revision: str | None) -> Path | None:
    for name in ("model.safetensors.index.json", "model.safetensors"):
        file = try_to_load_from_cache(repository, name, cache_dir=cache, revision=revision)
        if isinstance(file, str):
            return Path(file).parent
    return None
