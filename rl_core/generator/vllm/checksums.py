"""Predicts the checksums that vLLM reports for its own fused and sharded parameters, and compares them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rl_core.generator.protocol import Checksums
from rl_core.model.families.family import Fusion, WeightRule
from rl_core.model.naming import full_name, locate
from rl_core.model.source import ModelSpec

_VOCABULARY_MULTIPLE = 64
"""vLLM pads the embedding and the output layer to a multiple of this many rows."""
_HASHING_THREADS = 4


@dataclass(frozen=True)
class _Parameter:
    """One of vLLM's parameters, with the checkpoint's tensors that it fuses."""

    name: str
    rule: WeightRule
    parts: list[Tensor]


class _Fuser:
    """Collects a checkpoint's tensors, in any order, into vLLM's parameters."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self._waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add(self, hf_name: str, tensor: Tensor) -> _Parameter | None:
        """Returns the parameter that this tensor completes, if there is one."""
        place = locate(self.model.family, self.model.config, hf_name)
        assert place and place.part is not None
        rule = place.rule
        name = full_name(rule.vllm, "model", place.layer) + place.suffix
        self._waiting[name][rule.hf[place.part]] = tensor
        if len(self._waiting[name]) < len(rule.hf):
            return None
        parts = self._waiting.pop(name)
        return _Parameter(name, rule, [parts[module] for module in rule.hf])


class BackgroundChecksums:
    """Computes checksums on other threads while the caller goes on. It holds only a few parameters at a time."""

    def __init__(self, model: ModelSpec, server_sizes: Sequence[int]) -> None:
        self.model = model
        self.server_sizes = server_sizes
        self._fuser = _Fuser(model)
        self._threads = ThreadPoolExecutor(_HASHING_THREADS)
        self._running: set[Future[dict[str, str]]] = set()
        self._checksums: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add(self, hf_name: str, tensor: Tensor) -> None:
        """Copies a tensor to main memory, so that the caller may reuse it at once."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)
        if parameter := self._fuser.add(hf_name, copy):
            self._collect(leave=_HASHING_THREADS)
            self._running.add(self._threads.submit(self._hash, parameter))

    def result(self) -> dict[str, str]:
        """Waits for all checksums, and returns them in a form for JSON, which `for_server_size` reads."""
        self._collect(leave=0)
        return self._checksums

    def _collect(self, leave: int) -> None:
        while len(self._running) > leave:
            done, self._running = wait(self._running, return_when=FIRST_COMPLETED)
            for future in done:
                self._checksums |= future.result()

    def _hash(self, parameter: _Parameter) -> dict[str, str]:
        return {
            f"{ranks}:{rank}:{parameter.name}": _checksum(parameter, rank, ranks, self.model)
            for ranks in self.server_sizes
            for rank in range(ranks)
        }


def for_server_size(checksums: Mapping[str, str], ranks: int) -> dict[tuple[int, str], str]:
    """Picks the checksum of each (rank, parameter) on a server of this size from those of `BackgroundChecksums`."""
    picked = {}
    for key, checksum in checksums.items():
        size, rank, name = key.split(":")
        if int(size) == ranks:
            picked[int(rank), name] = checksum
    return picked


def predict_checksums(
    tensors: Iterable[tuple[str, Tensor]], model: ModelSpec, ranks: int
) -> dict[tuple[int, str], str]:
    """Returns the checksum of each (rank, parameter) on a server with this many tensor-parallel ranks."""
    fuser = _Fuser(model)
    checksums = {}
    for hf_name, tensor in tensors:
        if parameter := fuser.add(hf_name, tensor):
            for rank in range(ranks):
                checksums[rank, parameter.name] = _checksum(parameter, rank, ranks, model)
    return checksums


def tensor_parallel_size(reported: Mapping[str, str]) -> int:
    """Returns the tensor-parallel size of the server that reported these checksums."""
    return 1 + max((rank for rank, _ in map(_shard_of, reported)), default=0)


def find_mismatches(reported: Mapping[str, str], checksums: Checksums) -> list[str]:
    """Returns the parameters that a server holds wrongly or not at all."""
    shards = {key: _shard_of(key) for key in reported}
    expected = checksums(tensor_parallel_size(reported))
    wrong = [key for key, shard in shards.items() if expected.get(shard) != reported[key]]
    missing = {name for _, name in expected.keys() - shards.values()}
    return wrong + sorted(missing)


def _shard_of(key: str) -> tuple[int, str]:
    """Returns the rank and the parameter in a key that vLLM reports, such as `dp0:pp0:pcp0:tp1:model.norm.weight`."""
    *_, rank, name = key.split(":")
    return int(rank.removeprefix("tp")), name


def _checksum(parameter: _Parameter, rank: int, ranks: int, model: ModelSpec) -> str:
    digest = hashlib.sha256()
    for piece in _shards(parameter.rule, parameter.parts, rank, ranks, model):
        digest.update(piece.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _shards(rule: WeightRule, parts: list[Tensor], rank: int, ranks: int, model: ModelSpec) -> list[Tensor]:
    """Returns the piece of each part that this rank holds."""
    if rule.split_dim is None:
        return parts
    if rule.split_unit == "vocab_size":
        parts = list(map(_pad_vocabulary, parts))
    if rule.fusion is Fusion.BY_QUERY_GROUP:
        query, key, value = parts
        pieces = min(ranks, model.config.num_key_value_heads)  # With more ranks than heads, neighbours share a head.
        piece = rank * pieces // ranks
        return [query.chunk(ranks)[rank], key.chunk(pieces)[piece], value.chunk(pieces)[piece]]
    return [part.chunk(ranks, rule.split_dim)[rank] for part in parts]


def _pad_vocabulary(matrix: Tensor) -> Tensor:
    if len(matrix) % _VOCABULARY_MULTIPLE == 0:
        return matrix
    padding = matrix.new_zeros(-len(matrix) % _VOCABULARY_MULTIPLE, matrix.shape[1])
    return torch.cat([matrix, padding])
