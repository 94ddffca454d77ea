"""Gated delta and Mamba-2 layers: Megatron's parameters and sharding, with a forward pass that follows the pack.

A shared prefix is scanned once, and whatever continues it starts from its last state. Megatron's own forward passes
take no initial state.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, common
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from rl_core.trainer.layers.context import by_heads, by_tokens, own_heads
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment
from rl_core.trainer.scan import Sequences

type Scan = Callable[..., tuple[Tensor, Tensor]]


class DeltaNet(GatedDeltaNet):  # type: ignore[misc]
    def __init__(self, *arguments: Any, scan: Scan, **options: Any) -> None:
        with patch.object(common, "HAVE_FLA", True):  # Megatron asks for these kernels even where it calls none.
            super().__init__(*arguments, **options)
        self.scan = scan

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        layout = packed_seq_params
        sections = self.in_proj_split_sections
        projected, _ = self.in_proj(hidden)
        *unfiltered, gate, beta, alpha = projected.squeeze(1).split(sections, -1)
        filters = zip(unfiltered, self.conv1d.weight.split(sections[:3]), strict=True)
        query, key, value = (_convolve(by_heads(part), own_heads(taps), None, layout) for part, taps in filters)

        copies = self.num_value_heads // self.num_key_heads
        query = _unit_heads(query, self.key_head_dim, self.key_head_dim**-0.5).repeat_interleave(copies, 1)
        key = _unit_heads(key, self.key_head_dim, 1.0).repeat_interleave(copies, 1)
        value = _heads(value, self.value_head_dim)
        decay = -own_heads(self.A_log).exp() * softplus(by_heads(alpha).float() + own_heads(self.dt_bias))
        output = by_tokens(_scan_pack(self.scan, [query, key, value, decay, by_heads(beta).sigmoid()], layout))
        return self.out_proj((self.out_norm(output).flatten(1) * silu(gate))[:, None])


class Mamba(mamba_mixer.MambaMixer):  # type: ignore[misc]
    def __init__(self, config: Any, *arguments: Any, scan: Scan, **options: Any) -> None:
        with patch.multiple(mamba_mixer, HAVE_MAMBA_SSM=True, ExtendedRMSNorm=_GroupNorm):
            super().__init__(config, *arguments, **options)
        self.norm.eps = config.layernorm_epsilon  # Megatron fixes it at 1e-5.
        self.sections = self.in_proj.weight.partition_sizes
        self.scan = scan

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        """Mamba-2's C is the query, B the key, and its input times its time step the value."""
        layout = packed_seq_params
        sections = self.sections
        projected, _ = self.in_proj(hidden)
        gate, *unfiltered, step = projected.squeeze(1).split(sections, -1)
        filters = zip(
            unfiltered, self.conv1d_weight.split(sections[1:4]), self.conv1d_bias.split(sections[1:4]), strict=True
        )
        inputs, key, query = (
            _convolve(by_heads(part), own_heads(taps), own_heads(bias), layout) for part, taps, bias in filters
        )

        inputs = _heads(inputs, self.headdim)
        query, key = (
            _heads(part, self.d_state).repeat_interleave(self.nheads // self.ngroups, 1) for part in (query, key)
        )
        step = softplus(by_heads(step).float() + own_heads(self.dt_bias))
        value = (inputs * step[..., None]).to(inputs.dtype)
        decay = -own_heads(self.A_log).exp() * step
        output = _scan_pack(self.scan, [query, key, value, decay, None], layout)
        output = by_tokens((output + own_heads(self.D)[:, None] * inputs).to(inputs.dtype))
        return self.out_proj(self.norm(output.flatten(1) * silu(gate))[:, None])


class _GroupNorm(torch.nn.Module):
    """Takes the place of mamba-ssm's RMSNorm, which normalises each group of heads on its own."""

    tp_group: Any

    def __init__(self, size: int, *, eps: float, group_size: int, dtype: torch.dtype, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.group_size = group_size
        self.weight = torch.nn.Parameter(torch.empty(size, dtype=dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        groups = torch.nn.functional.rms_norm(_heads(hidden, self.group_size), [self.group_size], None, self.eps)
        return self.weight * groups.flatten(1)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)


def _heads(joined: Tensor, size: int) -> Tensor:
    return torch.unflatten(joined, 1, (-1, size))


def _unit_heads(joined: Tensor, size: int, length: float) -> Tensor:
    """Cuts [tokens, width] into heads, and scales each head to this length."""
    heads = _heads(joined, size).float()
    return (heads * (length * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt())).to(joined.dtype)


def _convolve(inputs: Tensor, taps: Tensor, bias: Tensor | None, layout: PackLayout) -> Tensor:
    """Applies a causal filter to each channel of [tokens, channels], and then SiLU."""
    places, output_places = layout.derived(_filter_places, taps.shape[-1])
    with_history = pad(inputs, (0, 0, 0, 1)).index_select(0, places)
    filtered = torch.nn.functional.conv1d(with_history.T[None], taps, bias, groups=len(taps))
    return silu(filtered[0].T.index_select(0, output_places))


def _filter_places(layout: PackLayout, width: int) -> tuple[Tensor, Tensor]:
    """Lays out each segment after the `width - 1` tokens before it, and finds each token in the filter's output.

    Before the start of a sequence, those tokens are a row of zeros one past the pack.
    """
    zeros = np.full(width - 1, len(layout.cos))
    places = []
    output_places = []
    for number, segment in enumerate(layout.segments):
        places.append(np.concatenate([zeros, segment.visible])[segment.prefix_length :])
        output_places.append(np.arange(segment.own.start, segment.own.stop) + number * (width - 1))
    return layout.tensor(np.concatenate(places)), layout.tensor(np.concatenate(output_places))


@dataclass(frozen=True)
class _Wave:
    """Segments that one call of the scan can take together."""

    places: Tensor
    sequences: Sequences
    parents: Tensor | None
    """For each segment, the number of the segment in the wave before that it continues."""


def _waves(layout: PackLayout) -> tuple[list[_Wave], Tensor]:
    """Returns the segments by their depth in the tree, and each token's index in the joined outputs."""
    by_depth: dict[int, list[Segment]] = defaultdict(list)
    for segment in layout.segments:
        by_depth[len(segment.lineage)].append(segment)
    waves = []
    order = []
    numbers: dict[Segment, int] = {}
    for _, segments in sorted(by_depth.items()):
        order.append(np.concatenate([np.arange(segment.own.start, segment.own.stop) for segment in segments]))
        sequences = Sequences([len(segment.own) for segment in segments], layout.cos.device)
        parents = [numbers[segment.parent] for segment in segments if segment.parent]
        waves.append(_Wave(layout.tensor(order[-1]), sequences, layout.tensor(parents) if parents else None))
        numbers = {segment: number for number, segment in enumerate(segments)}
    return waves, layout.tensor(np.concatenate(order).argsort())


def _scan_pack(scan: Scan, inputs: list[Tensor | None], layout: PackLayout) -> Tensor:
    waves, output_places = layout.derived(_waves)
    outputs = []
    states = None
    for wave in waves:
        if states is not None and wave.parents is not None:
            states = states.index_select(0, wave.parents)
        selected = [None if tensor is None else tensor.index_select(0, wave.places) for tensor in inputs]
        output, states = scan(*selected, states, wave.sequences)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, output_places)
