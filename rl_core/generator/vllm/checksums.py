"""Predicts the checksums that vLLM reports for its own fused and sharded parameters, and compares them.

A prediction is a string that holds each acceptable checksum. There are two where vLLM's choice of dtype varies.
"""

import hashlib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

from rl_core.generator.protocol import Checksums, Sharding
from rl_core.generator.vllm.parameters import Fuser, Parameter, distinct_shards, is_checked, shard, unfused
from rl_core.model.source import ModelSpec

_HASHING_THREADS = 8
_BACKLOG_BYTES = 2**30
"""The caller waits while the parameters that are not hashed yet are larger than this, not counting the newest."""
_REPORTED_KEY = re.compile(r"dp(\d+):.*:tp(\d+):(.+)")


class BackgroundChecksums:
    """Computes checksums on other threads while the caller goes on. It holds only a few parameters at a time."""

    def __init__(self, model: ModelSpec, shardings: Sequence[Sharding]) -> None:
        self.model = model
        self.shardings = shardings
        self._fuser = Fuser(model)
        self._threads = ThreadPoolExecutor(_HASHING_THREADS)
        self._backlog: deque[tuple[int, dict[str, Future[str]]]] = deque()
        self._checksums: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add_copy(self, hf_name: str, tensor: Tensor) -> None:
        """Copies a tensor to main memory, so that the caller may reuse it at once."""
        pinned = tensor.is_cuda and tensor.nbytes <= _BACKLOG_BYTES  # torch never gives pinned memory back.
        self.add(hf_name, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned).copy_(tensor))

    def add(self, hf_name: str, tensor: Tensor) -> None:
        """Takes a tensor in main memory, which must not change until it is hashed."""
        for parameter in self._fuser.add(hf_name, tensor):
            while sum(size for size, _ in self._backlog) > _BACKLOG_BYTES:
                self._collect_oldest()
            self._backlog.append((parameter.nbytes, self._submit(parameter, hf_name)))

    def result(self) -> dict[str, str]:
        """Waits for all checksums, and returns them in a form for JSON, which `for_sharding` reads."""
        while self._backlog:
            self._collect_oldest()
        return self._checksums

    def _collect_oldest(self) -> None:
        _, futures = self._backlog.popleft()
        self._checksums |= {key: future.result() for key, future in futures.items()}

    def _submit(self, parameter: Parameter, hf_name: str) -> dict[str, Future[str]]:
        futures = {}
        for sharding in self.shardings:
            for held in [parameter] if sharding.fuses else unfused(parameter, hf_name):
                count = distinct_shards(held, sharding)
                shards = [self._threads.submit(_checksum, held, rank, sharding, self.model) for rank in range(count)]
                for rank in range(sharding.ranks):
                    futures[f"{_label(sharding)}:{rank}:{held.name}"] = shards[rank % count]
        return futures


def for_sharding(checksums: Mapping[str, str], sharding: Sharding) -> dict[tuple[int, str], str]:
    """Picks the prediction for each (rank, parameter) on such a server from those of `BackgroundChecksums`."""
    picked = {}
    for key, checksum in checksums.items():
        label, rank, name = key.split(":")
        if label == _label(sharding):
            picked[int(rank), name] = checksum
    return picked


def predict_checksums(
    tensors: Mapping[str, Tensor], model: ModelSpec, sharding: Sharding
) -> dict[tuple[int, str], str]:
    """Returns the prediction for each (rank, parameter) on such a server."""
    with BackgroundChecksums(model, [sharding]) as background:
        for name in sorted(tensors):  # A module's tensors then follow one another, whichever files they are in.
            background.add(name, tensors[name])
        return for_sharding(background.result(), sharding)


def read_sharding(reported: Mapping[str, str], *, whole_experts: bool) -> Sharding:
    """Returns the sharding of the server that reported these checksums. They do not show `whole_experts`."""
    workers = [_parse(key) for key in reported]
    return Sharding(
        tensor=1 + max((tensor_rank for _, tensor_rank, _ in workers), default=0),
        data=1 + max((data_rank for data_rank, _, _ in workers), default=0),
        whole_experts=whole_experts,
        fuses=not any(name.endswith(".self_attn.k_proj.weight") for _, _, name in workers),
    )


def find_mismatches(
    reported: Mapping[str, str], checksums: Checksums, model: ModelSpec, *, whole_experts: bool
) -> list[str]:
    """Returns the parameters that a server holds wrongly or not at all, and those that nothing predicts."""
    sharding = read_sharding(reported, whole_experts=whole_experts)
    expected = checksums(sharding)
    wrong = []
    missing = set(expected)
    for key, checksum in reported.items():
        data_rank, tensor_rank, name = _parse(key)
        place = (data_rank * sharding.tensor + tensor_rank, name)
        missing.discard(place)
        if is_checked(name, model) and checksum not in expected.get(place, "").split():
            wrong.append(key)
    return wrong + sorted({name for _, name in missing})


def _parse(key: str) -> tuple[int, int, str]:
    """Returns the data rank, the tensor rank and the name in a key such as `dp0:pp0:pcp0:tp1:model.norm.weight`."""
    match = _REPORTED_KEY.fullmatch(key)
    assert match, key
    return int(match[1]), int(match[2]), match[3]


def _label(sharding: Sharding) -> str:
    return (
        f"{sharding.tensor}x{sharding.data}" + ("e" if sharding.whole_experts else "") + ("" if sharding.fuses else "u")
    )


def _checksum(parameter: Parameter, rank: int, sharding: Sharding, model: ModelSpec) -> str:
    dtypes = {model.dtype}
    if parameter.rule.float32 or parameter.rule.vllm_may_widen:
        dtypes.add(torch.float32)
    if parameter.is_quantised:
        dtypes = {parameter.experts[0][0].tensor.dtype}
    checksums = []
    for dtype in dtypes:
        digest = hashlib.sha256()
        for piece in shard(parameter, rank, sharding, model):
            digest.update(piece.to(dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
        checksums.append(digest.hexdigest())
    return " ".join(sorted(checksums))
