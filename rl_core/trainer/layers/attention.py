"""Attention over a pack: the core that replaces Megatron's, and latent attention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad

from rl_core.trainer.layers.context import by_heads, by_tokens, own_heads
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layers.whole import WholeLinear
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.vision.attention import with_whole_images


@dataclass(frozen=True)
class Attend:
    """The functions that compute attention. Both have the arguments of `attend_padded`."""

    full: Callable[..., Tensor]
    with_window_or_sinks: Callable[..., Tensor]


_LATENT_NORM_EPSILON = 1e-6  # transformers does not apply the config's `rms_norm_eps` to these norms.


class PackedAttention(torch.nn.Module):
    """Replaces Megatron's `core_attention`. It applies RoPE too, because positions in a pack follow no simple rule."""

    def __init__(
        self, attend: Attend, windows: Sequence[int | None] = (), *, config: Any, layer_number: int = 1, **_: Any
    ) -> None:
        """`windows` has an entry for each of Megatron's layers, which it counts from 1."""
        super().__init__()
        self.attend = attend
        self.scale = config.softmax_scale
        self.window = windows[layer_number - 1] if windows else None
        self.sinks: Any = None
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.sinks = torch.nn.Parameter(torch.empty(heads, dtype=config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.sinks, True, 0, 1)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        """Takes and returns [tokens, heads, head size]."""
        layout = packed_seq_params
        if self.window and layout.windowed:
            layout = layout.windowed
        copies = math.lcm(key.shape[1], parallel_state.get_context_parallel_world_size()) // key.shape[1]
        if copies > 1:  # Each context-parallel rank needs the key heads of its query heads.
            key, value = (heads.repeat_interleave(copies, dim=1) for heads in (key, value))
        query, key, value = map(by_heads, (query, key, value))
        return by_tokens(self.attend_rotated(layout.rotate(query), layout.rotate(key), value, layout))

    def attend_rotated(self, query: Tensor, key: Tensor, value: Tensor, layout: PackLayout) -> Tensor:
        if self.scale is not None:  # The kernels divide by the root of the head size.
            query = query * (self.scale * math.sqrt(query.shape[-1]))
        window = self.window if self.window and self.window < layout.derived(_longest_sequence) else None
        if window is None and self.sinks is None:
            causal = self.attend.full(query, key, value, layout)
        else:
            sinks = None if self.sinks is None else own_heads(self.sinks)
            causal = self.attend.with_window_or_sinks(query, key, value, layout, window, sinks)
        return with_whole_images(causal, query, key, value, layout, window)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        groups = {"tp_group": parallel_state.get_tensor_model_parallel_group(), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"sinks": 0}, sharded_offsets, **groups)


def _longest_sequence(layout: PackLayout) -> int:
    return max(segment.prefix_length + len(segment.own) for segment in layout.segments)


class EagerSelfAttention(SelfAttention):  # type: ignore[misc]
    """Megatron compiles its output gate, which would need a C++ compiler wherever the trainer runs."""

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        return output * gate.reshape(output.shape).sigmoid()


class LatentAttention(MegatronModule):  # type: ignore[misc]
    """Multi-head latent attention. Every tensor-parallel rank computes the latents, and expands them to its own heads.

    Megatron's own needs Transformer Engine. Without it, the key's rotary part gets a wrong gradient on several ranks.
    """

    def __init__(self, config: Any, *, attend: Attend, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self.tp_group = pg_collection.tp
        heads = config.num_attention_heads
        options = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": self.tp_group}
        expansion = tensor_parallel.ColumnParallelLinear
        if config.q_lora_rank:
            self.linear_q_down_proj = WholeLinear(config, config.hidden_size, config.q_lora_rank)
            self.q_layernorm = Norm(config, config.q_lora_rank, _LATENT_NORM_EPSILON)
            self.linear_q_up_proj = expansion(config.q_lora_rank, heads * config.kv_channels, **options)
        else:
            self.linear_q_proj = expansion(config.hidden_size, heads * config.kv_channels, **options)
        self.linear_kv_down_proj = WholeLinear(
            config, config.hidden_size, config.kv_lora_rank + config.qk_pos_emb_head_dim
        )
        self.kv_layernorm = Norm(config, config.kv_lora_rank, _LATENT_NORM_EPSILON)
        self.linear_kv_up_proj = expansion(
            config.kv_lora_rank, heads * (config.qk_head_dim + config.v_head_dim), **options
        )
        self.core_attention = PackedAttention(attend, config=config)
        self.linear_proj = tensor_parallel.RowParallelLinear(
            heads * config.v_head_dim, config.hidden_size, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> Any:
        config = self.config
        query_plain, query_rotary = self._queries(hidden).split([config.qk_head_dim, config.qk_pos_emb_head_dim], -1)
        latent, key_rotary = self.linear_kv_down_proj(hidden).split(
            [config.kv_lora_rank, config.qk_pos_emb_head_dim], -1
        )
        expanded, _ = self.linear_kv_up_proj(self.kv_layernorm(latent))
        key_plain, value = expanded.view(*query_plain.shape[:2], -1).split([config.qk_head_dim, config.v_head_dim], -1)
        key_rotary = self._for_all_heads(key_rotary.contiguous()).expand_as(query_rotary)

        # The kernels want one head size, and a head's rotary part first, as two halves.
        size = max(config.kv_channels, config.v_head_dim)
        query = torch.cat([query_rotary[..., 0::2], query_rotary[..., 1::2], query_plain], -1)
        key = torch.cat([key_rotary[..., 0::2], key_rotary[..., 1::2], key_plain], -1)
        padded = [pad(heads, (0, size - heads.shape[-1])) for heads in (query, key, value)]
        output = self.core_attention(*padded, packed_seq_params=packed_seq_params)[..., : config.v_head_dim]
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def _queries(self, hidden: Tensor) -> Tensor:
        if self.config.q_lora_rank:
            joined, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))
        else:
            joined, _ = self.linear_q_proj(hidden)
        heads: Tensor = joined.view(len(joined), -1, self.config.kv_channels)
        return heads

    def _for_all_heads(self, shared: Tensor) -> Any:
        """Hands a tensor to every rank's heads, so that the backward pass sums its gradient over the ranks."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(shared, group=self.tp_group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(shared, self.tp_group)
