"""The router of a mixture of experts. It chooses as transformers does, or replays the generator's choice."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import router as megatron_router
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from rl_core.model.families.family import Experts
from rl_core.trainer.layout import Routing


class Router(megatron_router.Router):  # type: ignore[misc]
    """Megatron's `TopKRouter` ranks groups of experts in another way than the models were trained with."""

    def __init__(self, config: Any, pg_collection: Any, experts: Experts) -> None:
        super().__init__(config, pg_collection)
        self.experts = experts
        self.number = 0
        """Its place among the routers of the whole model."""
        self.register_buffer("expert_bias", torch.empty(experts.count) if experts.score == "sigmoid" else None)
        self.tally: Tensor | None = None
        """Since it was last cleared: each expert's tokens, the replayed tokens, and those that replay rerouted."""

    def forward(self, tokens: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their weights, both as [tokens, top k]."""
        logits = self.gating(tokens)
        scores = logits.sigmoid() if self.experts.score == "sigmoid" else logits.softmax(-1)
        own_choice = self.routing(scores.detach())
        chosen = own_choice if routing.replayed is None else routing.replayed[:, self.number].long()
        weights = self._weigh(logits, scores, chosen)
        if torch.is_grad_enabled():  # This holds once for each pack of an update, with activation checkpointing too.
            self._count(chosen, own_choice, routing)
            if routing.aux_loss_weight:
                weights = MoEAuxLossAutoScaler.apply(weights, self._aux_loss(scores, chosen, routing))
        return chosen, weights

    def routing(self, scores: Tensor) -> Tensor:
        """Returns the experts that this router chooses by itself, in ascending order."""
        experts = self.experts
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if experts.groups > 1:
            by_group = torch.unflatten(scores, 1, (experts.groups, -1))
            group_scores = by_group.topk(2).values.sum(-1)
            best_groups = group_scores.topk(experts.top_groups).indices
            is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
            scores = by_group.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
        return scores.topk(experts.top_k).indices.sort().values

    def _weigh(self, logits: Tensor, scores: Tensor, chosen: Tensor) -> Tensor:
        if not self.experts.normalised:
            weights = scores.gather(1, chosen)
        elif self.experts.score == "softmax":
            weights = logits.gather(1, chosen).softmax(-1)
        else:
            weights = scores.gather(1, chosen)
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.experts.scale

    def _count(self, chosen: Tensor, own_choice: Tensor, routing: Routing) -> None:
        """Adds the pack's real tokens to the tally. A shared token counts for each of its sequences."""
        real = slice(routing.real_tokens)
        times = torch.ones_like(chosen[real, 0]) if routing.sequences is None else routing.sequences
        counts = times.new_zeros(self.experts.count)
        counts.index_add_(0, chosen[real].flatten(), times[:, None].expand_as(chosen[real]).flatten())
        replayed = times.sum(0, keepdim=True) * (routing.replayed is not None)
        is_rerouted = (chosen[real].sort().values != own_choice[real]).any(-1)
        tally = torch.cat([counts, replayed, (times * is_rerouted).sum(0, keepdim=True)])
        self.tally = tally if self.tally is None else self.tally + tally

    def _aux_loss(self, scores: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        """Returns these tokens' part of: experts × Σ (an expert's share of the pack's choices × its mean score)."""
        counts = count_choices(chosen[: routing.real_tokens], self.experts.count)
        dist.all_reduce(counts, group=self.tp_cp_group)
        load = counts / counts.sum().clamp(min=1)
        real_scores = scores[: routing.real_tokens]
        probabilities = real_scores / (real_scores.sum(-1, keepdim=True) + 1e-20)
        loss: Tensor = routing.aux_loss_weight * self.experts.count * (probabilities.sum(0) @ load)
        return loss


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """Counts how often each expert was chosen. Unlike `bincount`, it does not wait for a GPU."""
    flat = chosen.flatten()
    return flat.new_zeros(experts).index_add_(0, flat, torch.ones_like(flat))
