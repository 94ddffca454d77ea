"""A mixture of experts. Each token goes to the ranks that hold its experts, and none is dropped.

Without Transformer Engine, Megatron runs experts one by one and waits for the GPU in every layer. Here a rank's experts
are two stacked matrices, which a grouped product can take whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, all_to_all
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor
from torch.nn.functional import linear, pad

from rl_core.model.families.family import MIXTURE, Experts
from rl_core.trainer.layers.router import Router, count_choices
from rl_core.trainer.layers.whole import WholeLinear
from rl_core.trainer.layout import PackLayout, Routing
from rl_core.trainer.rows import Moves, SumRows

GROUPED_ALIGNMENT = 8
"""A grouped product in bfloat16 needs every size but the number of rows to be a multiple of this."""


@dataclass(frozen=True)
class MixtureParts:
    """What every mixture of a model is built from."""

    experts: Experts
    pattern: str
    product: Callable[[Tensor, Tensor, Tensor], Tensor]
    """It has the arguments of `expert_products`."""
    activation: Callable[[Tensor, Tensor], Tensor]
    """It takes the first product and the rows' weights, by which it multiplies its result."""
    sum_rows: SumRows


class MixtureLayer(TransformerLayer):  # type: ignore[misc]
    """A layer with nothing but a norm and a mixture, to which it passes the pack's routes."""

    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any) -> tuple[Tensor, None]:
        output = self.mlp(self.pre_mlp_layernorm(hidden_states), packed_seq_params.routing)
        add_to_residual = self.mlp_bda(self.training, False)
        return add_to_residual((output, None), hidden_states, 0.0), None


class Mixture(MegatronModule):  # type: ignore[misc]
    router_class = Router

    def __init__(self, parts: MixtureParts, *, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self.parts = parts
        self.groups = pg_collection
        self.tp_group = pg_collection.tp
        self.router = self.router_class(config, pg_collection, parts.experts)
        self.experts = StackedExperts(config, pg_collection, parts)
        self.fc1_latent_proj: torch.nn.Module = torch.nn.Identity()
        self.fc2_latent_proj: torch.nn.Module = torch.nn.Identity()
        if latent_width := parts.experts.latent_width:
            self.fc1_latent_proj = WholeLinear(config, config.hidden_size, latent_width)
            self.fc2_latent_proj = WholeLinear(config, latent_width, config.hidden_size)
        self.shared_experts = None
        if parts.experts.shared_width:
            linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
            self.shared_experts = SharedExpertMLP(config, linears, parts.experts.shared_gate, pg_collection)

    def set_layer_number(self, layer_number: int) -> None:
        """Megatron calls this with the layer's place in the whole pattern, counted from 1."""
        self.router.number = self.parts.pattern[: layer_number - 1].count(MIXTURE)

    def forward(self, hidden: Tensor, routing: Routing) -> Tensor:
        output: Tensor = self.fc2_latent_proj(self.route(self.fc1_latent_proj(hidden), hidden, routing))
        return output if self.shared_experts is None else output + self.shared_experts(hidden)

    def route(self, hidden: Tensor, for_router: Tensor, routing: Routing) -> Tensor:
        """Returns the weighted sum of what each token's experts make of `hidden`. `for_router` chooses them."""
        tokens = hidden.flatten(0, 1)
        chosen, weights = self.router(for_router.flatten(0, 1), routing)
        is_alone = self.groups.ep.size() == 1
        choices = Moves.sorting(chosen.flatten(), spare_rows=int(is_alone))
        moves = choices.grouped(chosen.shape[1], self.parts.sum_rows)
        row_weights = choices.spread(weights.view(-1, 1).to(tokens.dtype))
        counts = count_choices(chosen, self.parts.experts.count)
        compute = self.experts if is_alone else self._compute_on_all_ranks
        return moves.collect(compute(moves.spread(tokens), row_weights, counts)).view(hidden.shape)

    def _compute_on_all_ranks(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Sends rows that are sorted by expert to their experts' ranks, and returns the results in the same order."""
        group = self.groups.ep
        sent = counts.view(group.size(), -1)
        received = torch.empty_like(sent)  # [rank that sends, own expert]
        dist.all_to_all_single(received, sent, group=group)
        sent_sizes, received_sizes = torch.stack([sent.sum(1), received.sum(1)]).tolist()  # This waits for the GPU.
        rows, weights = (all_to_all(group, tensor, received_sizes, sent_sizes) for tensor in (rows, weights))

        own_experts = torch.arange(received.shape[1], device=rows.device).repeat(group.size())
        moves = Moves.sorting(own_experts.repeat_interleave(received.flatten(), output_size=len(rows)), spare_rows=1)
        outputs = self.experts(moves.spread(rows), moves.spread(weights), received.sum(0))
        returned: Tensor = all_to_all(group, moves.collect(outputs), sent_sizes, received_sizes)
        return returned


class StackedExperts(MegatronModule):  # type: ignore[misc]
    """This rank's routed experts. Tensor parallelism does not split them."""

    def __init__(self, config: Any, pg_collection: Any, parts: MixtureParts) -> None:
        super().__init__(config)
        self.groups = pg_collection
        self.parts = parts
        width = parts.experts.width
        depth = parts.experts.latent_width or config.hidden_size
        self.weight1 = self._parameter(width * (2 if config.gated_linear_unit else 1), depth)
        self.weight2 = self._parameter(depth, width)
        # Megatron spares a parameter from weight decay if its name is `bias`.
        self.first = torch.nn.ParameterDict()
        self.second = torch.nn.ParameterDict()
        if config.add_bias_linear:
            self.first["bias"] = self._parameter(self.weight1.shape[1])
            self.second["bias"] = self._parameter(depth)
        self.adapters: Any = torch.nn.ModuleDict()

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Takes rows that are sorted by expert, with their routing weights and the number of rows of each expert.

        One spare row comes last. torch's grouped product asks for it, and it serves a rank that got no other.
        """
        inner = self._multiply(rows, "weight1", counts)
        if self.first:
            inner = inner + self._biases(self.first["bias"], torch.ones_like(weights), counts)
        output = self._multiply(self.parts.activation(inner, weights), "weight2", counts)
        if self.second:
            output = output + self._biases(self.second["bias"], weights, counts)
        return output

    def _biases(self, biases: Tensor, factors: Tensor, counts: Tensor) -> Tensor:
        """Returns each row's bias times its factor. As a product, it sums the gradient in float32."""
        zeros = (0, GROUPED_ALIGNMENT - 1)
        return self.parts.product(pad(factors, zeros), pad(biases[..., None], zeros), counts)

    def _multiply(self, rows: Tensor, name: str, counts: Tensor) -> Tensor:
        product = self.parts.product
        output = product(rows, getattr(self, name), counts)
        if name not in self.adapters or not self.adapters[name].enabled:
            return output
        a, b = self.adapters[name].factors()
        if self.adapters[name].dim % GROUPED_ALIGNMENT:
            product = expert_products
        return output + product(product(rows, a, counts) * self.adapters[name].scale, b, counts)

    def sharded_state_dict(self, prefix: str = "", *_: Any, **__: Any) -> dict[str, Any]:
        share = (0, self.groups.ep.rank(), self.groups.ep.size())
        replica = (0, 0, self.groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, tensor, share, replica_id=replica)
            for name, tensor in self.state_dict(keep_vars=True).items()
        }

    def _parameter(self, *shape: int) -> Any:
        count = self.parts.experts.count // self.groups.ep.size()
        parameter: Any = torch.nn.Parameter(torch.empty(count, *shape, dtype=self.config.params_dtype))
        # If false, Megatron sums the gradient over the ranks that hold the same experts, not over data-parallel ones.
        parameter.allreduce = self.groups.ep.size() == self.groups.tp.size() == 1
        return parameter


def gated(activation: Callable[[Tensor], Tensor], joined: Tensor) -> Tensor:
    """Applies a gated activation to the output of an MLP's first matrix."""
    gate, value = joined.chunk(2, dim=-1)
    return activation(gate) * value


def expert_products(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Multiplies the rows of each expert by its matrix, of [experts, outputs, inputs]. This is the plain path.

    The last row is spare. Its result and its gradient may be anything.
    """
    *by_expert, _ = torch.split(rows, [*counts.tolist(), 1])
    products = [linear(own_rows, matrix) for own_rows, matrix in zip(by_expert, matrices.unbind(), strict=True)]
    return torch.cat([*products, rows.new_zeros(1, matrices.shape[1])])
