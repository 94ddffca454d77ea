"""Predicts the checksums that vLLM reports for its own fused and sharded parameters, and compares them.

A prediction is a string that holds each acceptable checksum: one of each kind, and two where vLLM's dtype varies.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from rl_core.generator.protocol import ChecksumRequest, Checksums, Sharding
from rl_core.generator.vllm.parameters import Fuser, Parameter, distinct_shards, is_checked, shard, unfused
from rl_core.model.source import ModelSpec
from rl_core.vllm_plugin.fingerprints import Fingerprints, as_bytes

_HASHING_THREADS = 8
_BACKLOG_BYTES = 2**30
"""The caller waits while the copies that are not hashed yet are larger than this, not counting the newest."""
_REPORTED_KEY = re.compile(r"dp(\d+):.*:tp(\d+):(.+)")

type _Places = tuple[str, ...]
"""Each sharding, rank and parameter that holds the same bytes."""
type _Key = tuple[_Places, torch.dtype]


class _Sha256:
    """vLLM's own checksums, which are the plain twin of the fingerprints. Other threads hash copies in main memory."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._backlog: deque[tuple[_Key, int, Future[str]]] = deque()
        self._digests: dict[_Key, str] = {}

    def add(self, key: _Key, tensor: Tensor) -> None:
        while sum(size for _, size, _ in self._backlog) > _BACKLOG_BYTES:
            self._collect_oldest()
        copy = tensor.to("cpu", copy=True)  # Once NumPy has seen a tensor's memory, an offload cannot free it.
        self._backlog.append((key, copy.nbytes, self._threads.submit(_sha256, copy)))

    def result(self) -> dict[_Key, str]:
        while self._backlog:
            self._collect_oldest()
        return self._digests

    def _collect_oldest(self) -> None:
        key, _, digest = self._backlog.popleft()
        self._digests[key] = digest.result()


def predict_checksums(
    tensors: Iterable[tuple[str, Tensor]], model: ModelSpec, request: ChecksumRequest
) -> dict[str, str]:
    """Returns the predictions in a form for JSON, which `for_sharding` reads. It holds few parameters at a time."""
    acceptable = defaultdict(list)
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        kinds = [_Sha256(threads) if kind == "sha256" else Fingerprints[_Key]() for kind in request.kinds]
        for places, parameter, pieces in _shards(tensors, model, request.shardings):
            for dtype in _possible_dtypes(parameter, model):
                parts = [as_bytes(piece.to(dtype)) for piece in pieces if piece.numel()]
                joined = parts[0] if len(parts) == 1 else torch.cat(parts)
                for kind in kinds:
                    kind.add((places, dtype), joined)
        for kind in kinds:
            for (places, _), checksum in kind.result().items():
                acceptable[places].append(checksum)
    return {place: " ".join(checksums) for places, checksums in acceptable.items() for place in places}


def for_sharding(predictions: Mapping[str, str], sharding: Sharding) -> dict[tuple[int, str], str]:
    """Picks the prediction for each (rank, parameter) on such a server."""
    wanted = _label(sharding)
    picked = {}
    for place, checksum in predictions.items():
        label, rank, name = place.split(":")
        if label == wanted:
            picked[int(rank), name] = checksum
    return picked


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
        if checksum not in expected.get(place, "").split() and is_checked(name, model):
            wrong.append(key)
    return wrong + sorted({name for _, name in missing})


def _shards(
    tensors: Iterable[tuple[str, Tensor]], model: ModelSpec, shardings: Iterable[Sharding]
) -> Iterator[tuple[_Places, Parameter, list[Tensor]]]:
    """Yields the pieces of each distinct shard of each of vLLM's parameters."""
    fuser = Fuser(model)
    for hf_name, tensor in tensors:
        for fused in fuser.add(hf_name, tensor):
            for sharding in shardings:
                for parameter in [fused] if sharding.fuses else unfused(fused, hf_name):
                    count = distinct_shards(parameter, sharding)
                    for first in range(count):
                        ranks = range(first, sharding.ranks, count)
                        places = tuple(f"{_label(sharding)}:{rank}:{parameter.name}" for rank in ranks)
                        yield places, parameter, list(shard(parameter, first, sharding, model))


def _possible_dtypes(parameter: Parameter, model: ModelSpec) -> set[torch.dtype]:
    if parameter.is_quantised:
        return {parameter.experts[0][0].tensor.dtype}
    if parameter.rule.float32 or parameter.rule.vllm_may_widen:
        return {model.dtype, torch.float32}
    return {model.dtype}


def _sha256(data: Tensor) -> str:
    return hashlib.sha256(data.numpy().data).hexdigest()


def _parse(key: str) -> tuple[int, int, str]:
    """Returns the data rank, the tensor rank and the name in a key such as `dp0:pp0:pcp0:tp1:model.norm.weight`."""
    match = _REPORTED_KEY.fullmatch(key)
    assert match, key
    return int(match[1]), int(match[2]), match[3]


def _label(sharding: Sharding) -> str:
    return (
        f"{sharding.tensor}x{sharding.data}" + ("e" if sharding.whole_experts else "") + ("" if sharding.fuses else "u")
    )
