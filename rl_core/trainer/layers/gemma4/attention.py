"""Attention whose heads differ by layer, and which may use the keys and values of an earlier layer."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.ssm.utils import _split_tensor_factory
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.nn.functional import rms_norm

from rl_core.model.source import ModelSpec
from rl_core.trainer.attention import attend_padded
from rl_core.trainer.layers.attention import Attend, PackedAttention
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layout import PackLayout


class AttentionLayer(MegatronModule):  # type: ignore[misc]
    def __init__(
        self,
        model: ModelSpec,
        attend: Attend,
        windows: Sequence[int | None],
        *,
        config: Any,
        layer_number: int,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number
        self.tp_group = pg_collection.tp
        symbol = model.family.layer_pattern(model.config)[layer_number - 1]
        if model.family.heads(model.config, symbol).size != config.kv_channels:
            # The fused kernels are proved for one size of head, and take none as large as these.
            attend = Attend(attend_padded, attend_padded)
        core = PackedAttention(attend, windows, config=config, layer_number=layer_number)
        self.input_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention = _Attention(model, symbol, core, config, self.tp_group)
        self.output_norm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, shared: Tensor | None, layout: PackLayout) -> tuple[Tensor, Tensor]:
        """Returns the new hidden state, and the keys and values that it attended to, in the form of `shared`.

        That is [2, tokens, this rank's key heads, head size], before RoPE.
        """
        output, keys_and_values = self.self_attention(self.input_layernorm(hidden), shared, layout)
        return hidden + self.output_norm(output), keys_and_values


class _Attention(MegatronModule):  # type: ignore[misc]
    def __init__(self, model: ModelSpec, symbol: str, core: PackedAttention, config: Any, group: Any) -> None:
        super().__init__(config)
        self.tp_group = group
        self.heads = model.family.heads(model.config, symbol)
        rule = model.family.rule_for("self_attention.linear_qkv", symbol)
        query_width = config.num_attention_heads * self.heads.size
        key_widths = [self.heads.keys * self.heads.size] * (len(rule.hf) - 1)
        self.own_widths = [width // group.size() for width in (query_width, *key_widths)]
        options = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": group}
        self.linear_qkv = tensor_parallel.ColumnParallelLinear(config.hidden_size, rule.width(model.config), **options)
        self.q_layernorm = Norm(config, self.heads.size, config.layernorm_epsilon)
        if key_widths:
            self.k_layernorm = Norm(config, self.heads.size, config.layernorm_epsilon)
        self.core_attention = core
        self.linear_proj = tensor_parallel.RowParallelLinear(
            query_width, config.hidden_size, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(self, hidden: Tensor, shared: Tensor | None, layout: PackLayout) -> tuple[Tensor, Tensor]:
        joined, _ = self.linear_qkv(hidden)
        query, *projections = joined.split(self.own_widths, dim=-1)
        query = self.q_layernorm(query.reshape(len(query), -1, self.heads.size))
        keys_and_values = self._keys_and_values(projections) if shared is None else shared
        attended = self.core_attention(query, *keys_and_values, packed_seq_params=layout)
        output, _ = self.linear_proj(attended.reshape(len(attended), 1, -1))
        return output, keys_and_values

    def _keys_and_values(self, projections: Sequence[Tensor]) -> Tensor:
        """With only one projection, the values are the keys under another norm."""
        heads = [self._own_heads(projection) for projection in projections]
        values = rms_norm(heads[-1], [self.heads.size], eps=self.config.layernorm_epsilon)
        return torch.stack([self.k_layernorm(heads[0]), values])

    def _own_heads(self, projection: Tensor) -> Tensor:
        """With more ranks than key heads, each has projected a piece of a head, and needs the whole of it."""
        ranks = self.tp_group.size()
        if ranks > self.heads.keys:
            whole = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(projection, self.tp_group)
            projection = whole.chunk(self.heads.keys, dim=-1)[self.tp_group.rank() * self.heads.keys // ranks]
        return projection.reshape(len(projection), -1, self.heads.size)

    def sharded_state_dict(self, prefix: str = "", *arguments: Any, **options: Any) -> dict[str, Any]:
        """Stores each projection as a tensor of its own, so that another number of ranks can read it."""
        state: dict[str, Any] = super().sharded_state_dict(prefix, *arguments, **options)
        name = f"{prefix}linear_qkv.weight"
        parts = ["query", "key", "value"][: len(self.own_widths)]
        return state | {name: _split_tensor_factory(state[name], self.own_widths, parts, 0)}
