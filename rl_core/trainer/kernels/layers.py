"""Puts fused kernels into Megatron's layers. Their parameters stay the same."""

from collections.abc import Callable, Container
from functools import partial
from itertools import batched, pairwise
from types import SimpleNamespace
from typing import Any

from megatron.core.tensor_parallel import layers as linear_layers
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from rl_core.trainer.layers.norm import AddAndNormalise, Norm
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


def fuse_weight_gradients(network: Any, add_gradient: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Turns on Megatron's `gradient_accumulation_fusion`, with `add_gradient` in the place of Apex's kernel."""
    linear_layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_gradient)
    for module in network.decoder.modules():
        if isinstance(module, linear_layers.ColumnParallelLinear | linear_layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True


_ADDITION_BY_NORM = {"input_layernorm": "self_attn_bda", "pre_mlp_layernorm": "mlp_bda", "norm": "mamba_bda"}
"""Megatron's names for the norm with which a kind of layer begins, and for the addition with which it ends."""


def fuse_additions_with_norms(network: Any, fused: AddAndNormalise, apart: Container[Any] = ()) -> None:
    """Gives each layer's residual addition to the next layer's norm, unless recomputation runs the two apart.

    The layers in `apart` keep theirs, because something else is added to their output.
    """
    layers = list(network.decoder.layers)
    for together in batched(layers, network.config.recompute_num_layers or len(layers)):
        for layer, following in pairwise(together):
            if layer in apart:
                continue
            add = partial(getattr(following, _first_norm(following)).add_input, fused)
            setattr(layer, _ADDITION_BY_NORM[_first_norm(layer)], lambda *_, add=add, **__: add)


def _first_norm(layer: Any) -> str:
    (name,) = (name for name in _ADDITION_BY_NORM if isinstance(getattr(layer, name, None), Norm))
    return name
