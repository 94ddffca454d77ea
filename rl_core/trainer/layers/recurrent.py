"""Gated delta and Mamba-2 layers: Megatron's parameters and sharding, with a forward pass that follows the pack.

A shared prefix is scanned once, and whatever continues it starts from its last state. Megatron's own forward passes
take no initial state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from rl_core.system.imports import hiding
from rl_core.trainer.layers.context import by_heads, by_tokens, own_heads
from rl_core.trainer.layout import PackLayout

with hiding("fla"):  # Megatron would spend seconds on importing it, for kernels that these layers replace.
    from megatron.core.ssm import mamba_mixer
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, common


@dataclass(frozen=True)
class Recurrence:
    """The functions in which a recurrent layer's tokens see one another."""

    convolve: Callable[[Tensor, Tensor, Tensor | None, PackLayout], Tensor]
    scan: Callable[..., Tensor]
    """It has the arguments of `scan.scan`."""

    def filtered(
        self, parts: Sequence[Tensor], taps: Tensor, bias: Tensor | None, layout: PackLayout
    ) -> Sequence[Tensor]:
        """Filters this rank's heads of all parts in one call. `taps` and `bias` have the parts' channels in order."""
        widths = [part.shape[1] for part in parts]
        traded = [by_heads(part) for part in parts]
        own_bias = None if bias is None else _own_channels(bias, widths)
        joined = self.convolve(torch.cat(traded, 1), _own_channels(taps, widths), own_bias, layout)
        return torch.split(joined, [part.shape[1] for part in traded], 1)


class DeltaNet(GatedDeltaNet):  # type: ignore[misc]
    def __init__(self, *arguments: Any, recurrence: Recurrence, **options: Any) -> None:
        with patch.object(common, "HAVE_FLA", True):  # Megatron asks for these kernels even where it calls none.
            super().__init__(*arguments, **options)
        self.recurrence = recurrence

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        layout = packed_seq_params
        sections = self.in_proj_split_sections
        projected, _ = self.in_proj(hidden)
        *unfiltered, gate, beta, alpha = projected.squeeze(1).split(sections, -1)
        query, key, value = self.recurrence.filtered(unfiltered, self.conv1d.weight, None, layout)

        copies = self.num_value_heads // self.num_key_heads
        query = _repeated(_unit_heads(query, self.key_head_dim, self.key_head_dim**-0.5), copies)
        key = _repeated(_unit_heads(key, self.key_head_dim, 1.0), copies)
        value = _heads(value, self.value_head_dim)
        decay = -own_heads(self.A_log).exp() * softplus(by_heads(alpha).float() + own_heads(self.dt_bias))
        output = by_tokens(self.recurrence.scan(query, key, value, decay, by_heads(beta).sigmoid(), layout))
        return self.out_proj((self.out_norm(output).flatten(1) * silu(gate))[:, None])


class Mamba(mamba_mixer.MambaMixer):  # type: ignore[misc]
    def __init__(self, config: Any, *arguments: Any, recurrence: Recurrence, **options: Any) -> None:
        with patch.multiple(mamba_mixer, HAVE_MAMBA_SSM=True, ExtendedRMSNorm=_GroupNorm):
            super().__init__(config, *arguments, **options)
        self.norm.eps = config.layernorm_epsilon  # Megatron fixes it at 1e-5.
        self.sections = self.in_proj.weight.partition_sizes
        self.recurrence = recurrence

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        """Mamba-2's C is the query, B the key, and its input times its time step the value."""
        layout = packed_seq_params
        sections = self.sections
        projected, _ = self.in_proj(hidden)
        gate, *unfiltered, step = projected.squeeze(1).split(sections, -1)
        inputs, key, query = self.recurrence.filtered(unfiltered, self.conv1d_weight, self.conv1d_bias, layout)

        inputs = _heads(inputs, self.headdim)
        query, key = (_repeated(_heads(part, self.d_state), self.nheads // self.ngroups) for part in (query, key))
        step = softplus(by_heads(step).float() + own_heads(self.dt_bias))
        value = (inputs * step[..., None]).to(inputs.dtype)
        decay = -own_heads(self.A_log).exp() * step
        output = self.recurrence.scan(query, key, value, decay, None, layout)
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
    normalised = torch.nn.functional.rms_norm(_heads(joined, size), [size], None, 1e-6 / size)
    return normalised * (length / math.sqrt(size))


def _repeated(heads: Tensor, copies: int) -> Tensor:
    return heads if copies == 1 else heads.repeat_interleave(copies, 1)


def _own_channels(parameter: Tensor, widths: list[int]) -> Tensor:
    own = [own_heads(part) for part in torch.split(parameter, widths)]
    return parameter if len(own[0]) == widths[0] else torch.cat(own)


def convolve(inputs: Tensor, taps: Tensor, bias: Tensor | None, layout: PackLayout) -> Tensor:
    """Applies a causal filter to each channel of [tokens, channels], and then SiLU. This is the plain path."""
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
