"""Tells Megatron which modules make each kind of layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from rl_core.model.families.family import in_megatron
from rl_core.model.source import ModelSpec
from rl_core.trainer.attention import attend_padded
from rl_core.trainer.kernels.choice import Kernels
from rl_core.trainer.kernels.layers import FusedMlp, FusedSelfAttention
from rl_core.trainer.kernels.proofs import plain_swiglu
from rl_core.trainer.layers.attention import Attend, EagerSelfAttention, LatentAttention, PackedAttention
from rl_core.trainer.layers.gemma4.stack import stack_spec
from rl_core.trainer.layers.mixture import Mixture, MixtureLayer, MixtureParts, expert_products, gated
from rl_core.trainer.layers.norm import Norm
from rl_core.trainer.layers.recurrent import DeltaNet, Mamba, Recurrence, convolve
from rl_core.trainer.rows import sum_rows
from rl_core.trainer.scan import scan


def layer_specs(model: ModelSpec, config: Any, kernels: Kernels) -> Any:
    """Returns the spec of the whole stack. `config` is Megatron's."""
    add = _residual_add(model.family.multipliers(model.config).residual)
    attend = Attend(
        full=kernels.first_of("flash4", "attention", plain=attend_padded),
        with_window_or_sinks=kernels.first_of("flash4", "windows", plain=attend_padded),
    )
    mixture_parts = _mixture_parts(model, config, kernels)
    if has_variants(model):
        return stack_spec(model, attend, layer_windows(model), mixture_parts)
    recurrence = {"recurrence": Recurrence(kernels.fused.get("convolution", convolve), kernels.fused.get("scan", scan))}
    gpt_layer = get_gpt_layer_local_submodules(normalization="RMSNorm")

    layer_class = _NormedOutputLayer if has_output_norms(model) else TransformerLayer

    def mixing_layer(mixer: Any) -> Any:
        parts = TransformerLayerSubmodules(input_layernorm=Norm, self_attention=mixer, self_attn_bda=add)
        return ModuleSpec(layer_class, submodules=parts)

    def mlp_layer(mlp: Any, module: Any = layer_class) -> Any:
        return ModuleSpec(module, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=mlp, mlp_bda=add))

    delta_norm = ModuleSpec(Norm, params={"centred": False})
    delta_parts = GatedDeltaNetSubmodules(ColumnParallelLinear, delta_norm, RowParallelLinear)
    mamba = ModuleSpec(Mamba, recurrence, MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear))
    layers = HybridStackSubmodules(
        attention_layer=mixing_layer(
            _attention(
                gpt_layer.self_attention, partial(PackedAttention, attend, layer_windows(model)), config, kernels
            )
        ),
        mla_layer=mixing_layer(ModuleSpec(LatentAttention, params={"attend": attend})),
        gdn_layer=mixing_layer(ModuleSpec(DeltaNet, recurrence, delta_parts)),
        mamba_layer=ModuleSpec(MambaLayer, submodules=MambaLayerSubmodules(Norm, mamba, add)),
        mlp_layer=mlp_layer(_mlp(gpt_layer.mlp, kernels)),
        moe_layer=mlp_layer(partial(Mixture, mixture_parts) if mixture_parts else IdentityOp, MixtureLayer),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


class _NormedOutputLayer(TransformerLayer):  # type: ignore[misc]
    """A layer that normalises its output before it adds it to the residual stream."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.output_norm = Norm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        setattr(self, "self_attn_bda" if isinstance(self.mlp, IdentityOp) else "mlp_bda", lambda *_: self._add)

    def _add(self, output_and_bias: tuple[Tensor, None], residual: Tensor, _dropout: float) -> Any:
        return residual + self.output_norm(output_and_bias[0])


def has_variants(model: ModelSpec) -> bool:
    """Tells whether the model has layers for which Megatron has no symbol. Those of `gemma4/` then make it up."""
    pattern = model.family.layer_pattern(model.config)
    return pattern != in_megatron(pattern)


def has_output_norms(model: ModelSpec) -> bool:
    return any(rule.megatron == "output_norm" for rule in model.family.weights)


def layer_windows(model: ModelSpec) -> list[int | None]:
    """Returns the sliding window of each of Megatron's layers."""
    layers = model.family.layers(model.config)
    return [model.family.window(model.config, number) for number, symbols in enumerate(layers) for _ in symbols]


def _attention(spec: Any, core: Any, config: Any, kernels: Kernels) -> Any:
    spec.module = EagerSelfAttention
    spec.submodules.core_attention = core
    if config.qk_layernorm:
        spec.submodules.q_layernorm = Norm
        spec.submodules.k_layernorm = Norm
    if rope := kernels.fused.get("rope"):
        spec.module = FusedSelfAttention
        spec.params["rope"] = rope
    return spec


def _mlp(builder: Any, kernels: Kernels) -> Any:
    if swiglu := kernels.fused.get("swiglu"):
        return FusedMlp.builder(swiglu, builder.keywords["submodules"])
    return builder


def _mixture_parts(model: ModelSpec, config: Any, kernels: Kernels) -> MixtureParts | None:
    if not model.experts:
        return None
    if model.experts.clamped_swiglu:
        activation: Any = partial(_weighted, partial(_clamped_swiglu, *model.experts.clamped_swiglu))
    elif config.activation_func is torch.nn.functional.silu:
        activation = kernels.fused.get("swiglu", plain_swiglu)
    elif config.gated_linear_unit:
        activation = partial(_weighted, partial(gated, config.activation_func))
    else:
        activation = partial(_weighted, config.activation_func)
    return MixtureParts(
        experts=model.experts,
        pattern=model.family.layer_pattern(model.config),
        product=kernels.first_of("expert_gradients", "experts", plain=expert_products),
        activation=activation,
        sum_rows=kernels.fused.get("rows", sum_rows),
    )


def _weighted(activation: Callable[[Tensor], Tensor], inner: Tensor, weights: Tensor) -> Tensor:
    return activation(inner) * weights


def _clamped_swiglu(sharpness: float, limit: float, joined: Tensor) -> Tensor:
    gate = joined[:, 0::2].clamp(max=limit)
    return (joined[:, 1::2].clamp(-limit, limit) + 1) * gate * (sharpness * gate).sigmoid()


def _residual_add(multiplier: float) -> Callable[..., Any]:
    """Returns what Megatron calls a bias-dropout-add. No family with a multiplier has a bias there."""

    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, _dropout: float) -> Tensor:
        return torch.add(residual, output_and_bias[0], alpha=multiplier)

    return get_bias_dropout_add if multiplier == 1 else lambda *_: add
