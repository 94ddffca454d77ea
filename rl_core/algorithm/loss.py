"""The policy loss and its diagnostics, over the generated tokens of trained samples laid end to end."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rl_core.algorithm.updates import Denominators, Row, Update
from rl_core.config.algorithm import Loss
from rl_core.samples.sample import Floats

_EPSILON = 1e-8


class PolicyLoss:
    """These rows' share of an update's loss. Shares from any split of the update add up to the whole."""

    def __init__(self, current: Tensor, rows: Sequence[Row], denominators: Denominators, config: Loss) -> None:
        self.current, self.rows, self.denominators, self.config = current, rows, denominators, config
        self.lengths = torch.tensor([len(row.advantages) for row in rows], device=current.device)
        self.owners = torch.repeat_interleave(self.lengths)
        self.advantages = self._join([row.advantages for row in rows])
        self.generation = self._join([row.generation for row in rows])
        previous = [row.previous for row in rows if row.previous is not None]
        self.previous = self._join(previous) if previous and not config.force_on_policy_ratio else current.detach()

    @cached_property
    def value(self) -> Tensor:
        surrogate = self._surrogate()
        if self.config.use_importance_sampling_correction:
            surrogate = surrogate * self._importance[0]
        loss = self._average(surrogate)
        return loss + self.config.kl_in_loss * self._kl if self.config.kl_in_loss else loss

    def metrics(self) -> dict[str, float]:
        config, kind = self.config, self.config.reference_policy_kl_type
        gap = self.previous - self.generation
        midpoint = torch.logaddexp(self.previous, self.generation) - np.log(2)
        divergence = _estimate_kl(self.previous - midpoint, "k3") + _estimate_kl(self.generation - midpoint, "k3")
        weights, outside = self._importance
        over_weights = self._over_samples if config.sequence_level_importance_ratios else self._over_tokens
        metrics = {
            "loss": self.value,
            "kl_penalty": self._kl if config.kl_in_loss else torch.zeros(()),
            "token_mult_prob_error": self._over_tokens(gap.abs().double().exp()),
            "gen_kl_error": self._over_tokens(_estimate_kl(gap, kind)),
            "policy_kl_error": self._over_tokens(_estimate_kl(-gap, kind)),
            "js_divergence_error": self._over_tokens(divergence) / 2,
            "sampling_importance_ratio": over_weights(weights),
            "approx_entropy": -self._over_tokens((self.current - self.generation).exp() * self.current),
        }
        if outside is not None:
            by_sample = config.truncated_importance_sampling_type == "seq-mask-tis"
            metrics["is_oob_ratio"] = (self._over_samples if by_sample else self._over_tokens)(outside.float())
        for name, ratio in zip(("probs_ratio", "probs_ratio_clamped"), self._ratios, strict=True):
            metrics |= {name: self._over_tokens(ratio), f"{name}_min": ratio.min(), f"{name}_max": ratio.max()}
        return {name: value.item() for name, value in metrics.items()}

    @cached_property
    def _ratios(self) -> tuple[Tensor, Tensor]:
        """The probability ratio, and the same after clipping."""
        config, gap = self.config, self.current - self.previous
        if config.force_on_policy_ratio:
            return gap.exp(), gap.exp()
        if config.disable_ppo_ratio:
            return self.current, self.current
        ratio = (self._sample_mean(gap) if config.sequence_level_importance_ratios else gap).exp()
        return ratio, ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)

    def _surrogate(self) -> Tensor:
        ratio, clipped = self._ratios
        if self.config.use_cispo:
            return -self.advantages * clipped.detach() * self.current
        loss = torch.maximum(-self.advantages * ratio, -self.advantages * clipped)
        if self.config.ratio_clip_c is None:
            return loss
        return torch.where(self.advantages < 0, torch.minimum(loss, -self.advantages * self.config.ratio_clip_c), loss)

    @cached_property
    def _importance(self) -> tuple[Tensor, Tensor | None]:
        """Each token's importance weight after truncation, and whether it was out of bounds."""
        config, gap = self.config, self.previous - self.generation
        weights = (self._sample_sum(gap) if config.sequence_level_importance_ratios else gap).exp()
        weights = weights.nan_to_num(nan=0, posinf=0)
        kind, high = config.truncated_importance_sampling_type, config.truncated_importance_sampling_ratio
        if kind is None or high is None:
            return weights, None
        low = config.truncated_importance_sampling_ratio_min or 0.0
        tested = self._sample_mean(gap).exp() if kind == "seq-mask-tis" else weights
        outside = (tested < low) | (tested > high)
        return weights.clamp(low, high) if kind == "tis" else weights.masked_fill(outside, 0), outside

    @cached_property
    def _kl(self) -> Tensor:
        config = self.config
        gap = self._join([row.reference for row in self.rows if row.reference is not None]) - self.current
        # Even where it equals 1, this weight carries the score-function part of the KL's gradient.
        weight = (
            self.current - (self.generation if config.use_on_policy_kl_approximation else self.current.detach())
        ).exp()
        if (limit := config.kl_input_clamp_value) is not None:
            weight, gap = torch.where(gap.abs() > limit, weight.detach(), weight), gap.clamp(-limit, limit)
        kl = weight * _estimate_kl(gap, config.reference_policy_kl_type)
        if (limit := config.kl_output_clamp_value) is not None:
            kl = kl.clamp(-limit, limit)
        return self._average(kl)

    def _average(self, values: Tensor) -> Tensor:
        return self._over_tokens(values) if self.config.token_level_loss else self._over_samples(values)

    def _over_tokens(self, values: Tensor) -> Tensor:
        return values.sum(dtype=torch.float64) / (self.denominators.tokens + _EPSILON)

    def _over_samples(self, values: Tensor) -> Tensor:
        return (values / self.lengths[self.owners]).sum(dtype=torch.float64) / (self.denominators.samples + _EPSILON)

    def _sample_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its sample."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.owners, values)[self.owners]

    def _sample_mean(self, values: Tensor) -> Tensor:
        return self._sample_sum(values) / self.lengths[self.owners]

    def _join(self, arrays: Sequence[Floats]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self.current)


def has_gradient(row: Row, config: Loss) -> bool:
    """False only if the row's gradient is exactly zero, so that its backward pass can be left out."""
    return config.kl_in_loss > 0 or bool(row.advantages.any())


def update_metrics(update: Update, current: Sequence[Floats], config: Loss) -> dict[str, float]:
    """An update without tokens has a loss of 0, and no errors or ratios."""
    tokens, samples = update.denominators.tokens, update.denominators.samples
    metrics = {"loss": 0.0, "global_valid_toks": tokens, "global_valid_seqs": samples, "num_valid_samples": samples}
    if update.rows:
        joined = torch.from_numpy(np.concatenate(current))
        metrics |= PolicyLoss(joined, list(update.rows.values()), update.denominators, config).metrics()
    return metrics


def _estimate_kl(gap: Tensor, kind: str) -> Tensor:
    match kind:
        case "k1":
            return -gap
        case "k2":
            return gap**2 / 2
    return torch.expm1(gap) - gap
