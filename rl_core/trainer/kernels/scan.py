"""Runs the recurrent layers' scan in the kernels of flash-linear-attention. The plain path is `trainer/scan.py`.

A call takes all segments of one depth in the pack's tree, and starts each from its parent's last state.
"""

from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment
from rl_core.trainer.rows import Moves

_OLDEST_FLA = "0.6.2"
_HOPPER = 9


@dataclass(frozen=True)
class _Wave:
    """The segments of one call."""

    offsets: Tensor
    offsets_on_host: Tensor
    parents: Tensor | None
    """For each segment, the number of the segment in the wave before that it continues."""


def scan(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, layout: PackLayout) -> Tensor:
    _check_versions(query.device)
    inputs = {"q": query, "k": key, "v": value, "g": decay}
    if beta is None:
        kernel = import_module("fla.ops.simple_gla").chunk_simple_gla
    else:
        kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        inputs["beta"] = beta
    waves, sizes, moves = layout.derived(_waves)
    by_wave = {name: torch.split(moves.spread(tensor)[None], sizes, dim=1) for name, tensor in inputs.items()}
    outputs = []
    states: list[Tensor] = []
    for number, wave in enumerate(waves):
        output, last_states = kernel(
            **{name: parts[number] for name, parts in by_wave.items()},
            scale=1.0,
            initial_state=None if wave.parents is None else states.pop().index_select(0, wave.parents),
            output_final_state=True,
            cu_seqlens=wave.offsets,
            cu_seqlens_cpu=wave.offsets_on_host,
        )
        outputs.append(output.squeeze(0))
        states.append(last_states)
    return moves.collect(torch.cat(outputs))


def _check_versions(device: torch.device) -> None:
    """Raises at once what flash-linear-attention would raise in its backward pass, after minutes of tuning."""
    version = import_module("fla").__version__
    if TorchVersion(version) < _OLDEST_FLA:
        raise RuntimeError(f"fla-core {version} is installed, and {_OLDEST_FLA} or later is needed")
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == _HOPPER
    is_refused = is_hopper and TorchVersion(triton.__version__) < "3.7.1"
    if is_refused and not import_module("fla.backends").TileLangBackend.is_available():
        raise RuntimeError(
            f"on Hopper, fla-core needs Triton 3.7.1 or tilelang with nvcc, and Triton is {triton.__version__}"
        )


def _waves(layout: PackLayout) -> tuple[list[_Wave], list[int], Moves]:
    """Returns the waves, the number of tokens in each, and the moves into their order."""
    by_depth: dict[int, list[Segment]] = defaultdict(list)
    for segment in layout.segments:
        by_depth[len(segment.lineage)].append(segment)
    waves = []
    tokens = []
    numbers: dict[Segment, int] = {}
    for _, segments in sorted(by_depth.items()):
        tokens.append(np.concatenate([np.arange(segment.own.start, segment.own.stop) for segment in segments]))
        offsets = np.cumsum([0, *(len(segment.own) for segment in segments)])
        parents = [numbers[segment.parent] for segment in segments if segment.parent]
        waves.append(
            _Wave(layout.tensor(offsets), torch.from_numpy(offsets), layout.tensor(parents) if parents else None)
        )
        numbers = {segment: number for number, segment in enumerate(segments)}
    order = np.concatenate(tokens)
    return waves, list(map(len, tokens)), Moves(layout.tensor(order), layout.tensor(order.argsort()[:, None]))
