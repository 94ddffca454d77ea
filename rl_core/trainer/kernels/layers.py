"""Megatron's attention and MLP with a fused kernel between their projections. Their parameters stay the same."""

from collections.abc import Callable
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from rl_core.trainer.layout import PackLayout


class FusedSelfAttention(SelfAttention):  # type: ignore[misc]
    def __init__(self, *arguments: Any, rope: Callable[..., tuple[Tensor, Tensor, Tensor]], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rope = rope

    def forward_pre_attn_and_core_attn(
        self, hidden_states: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        joined, _ = self.linear_qkv(hidden_states)
        tokens = len(joined)
        joined = joined.view(tokens, self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head)
        weights = [getattr(norm, "weight", None) for norm in (self.q_layernorm, self.k_layernorm)]
        heads = self.rope(joined, *weights, self.config.layernorm_epsilon, packed_seq_params)
        output: Tensor = self.core_attention.attend_rotated(*heads, packed_seq_params)
        return output.reshape(tokens, 1, -1)


class FusedMlp(MLP):  # type: ignore[misc]
    swiglu: Callable[[Tensor], Tensor]

    @classmethod
    def builder(cls, swiglu: Callable[[Tensor], Tensor], submodules: Any) -> Callable[..., Any]:
        """Returns the function that a layer's spec takes as its `mlp`."""

        def build(**options: Any) -> Any:
            mlp = cls.as_mlp_submodule(submodules=submodules, **options)
            mlp.swiglu = swiglu
            return mlp

        return build

    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        joined, bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(self.swiglu(joined if bias is None else joined + bias))
