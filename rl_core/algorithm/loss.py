"""The policy loss and its diagnostics, over the generated tokens of trained samples laid end to end."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rl_core.algorithm.updates import Denominators, Row, Update, split_logprobs
from rl_core.algorithm.zeroed import Zeroed
from rl_core.config.algorithm import Loss
from rl_core.samples.sample import Floats, Ints

_EPSILON = 1e-8


class PolicyLoss:
    """The part of an update's loss that comes from `rows`.

    The parts from any split of the update add up to the whole.

    `current` holds the logprobs under the weights being trained, `previous` those from before the step's first
    update, and `generation` the generator's. These and `advantages` have the shape [generated tokens].
    `upload` makes a tensor from an array. The trainer passes one that reaches a GPU without waiting for it.
    """

    def __init__(
        self,
        current: Tensor,
        rows: Sequence[Row],
        denominators: Denominators,
        config: Loss,
        upload: Callable[[NDArray[Any]], Tensor] = torch.from_numpy,
    ) -> None:
        current, untruncated = split_logprobs(current)
        self.current = current
        self.untruncated = current if untruncated is None else untruncated
        self.rows = rows
        self.denominators = denominators
        self.config = config
        self._upload = upload
        lengths = np.array([len(row.advantages) for row in rows], dtype=np.int64)
        self.lengths = upload(lengths).to(current.device)
        self.row_of_token = upload(np.repeat(np.arange(len(rows)), lengths)).to(current.device)
        self.advantages = self._join([row.advantages for row in rows])
        previous = [row.previous for row in rows if row.previous is not None]
        if previous and not config.force_on_policy_ratio:
            self.previous = self._join(previous)
        else:
            self.previous = current.detach()

    @cached_property
    def generation(self) -> Tensor:
        return self._join([row.generation for row in self.rows if row.generation is not None])

    @cached_property
    def value(self) -> Tensor:
        surrogate = self._surrogate()
        if self.config.use_importance_sampling_correction:
            weights, _ = self._importance
            surrogate = surrogate * weights
        loss = self._average(surrogate)
        if self.config.kl_loss_coefficient:
            return loss + self.config.kl_loss_coefficient * self._kl
        return loss

    def metrics(self) -> dict[str, float]:
        """Stored samples have only a loss, because the diagnostics compare the trainer with a generator."""
        if self.rows[0].generation is None:
            return {"loss": self.value.item()}
        config = self.config
        kind = config.reference_policy_kl_type
        gap = self.previous - self.generation
        midpoint = torch.logaddexp(self.previous, self.generation) - np.log(2)
        divergence = _estimate_kl(self.previous - midpoint, "k3") + _estimate_kl(self.generation - midpoint, "k3")
        weights, out_of_bounds = self._importance
        average_weights = self._mean_over_samples if config.sequence_level_importance_ratios else self._mean_over_tokens
        metrics = {
            "loss": self.value,
            "kl_penalty": self._kl if config.kl_loss_coefficient else torch.zeros(()),
            "token_mult_prob_error": self._mean_over_tokens(gap.abs().double().exp()),
            "gen_kl_error": self._mean_over_tokens(_estimate_kl(gap, kind)),
            "policy_kl_error": self._mean_over_tokens(_estimate_kl(-gap, kind)),
            "js_divergence_error": self._mean_over_tokens(divergence) / 2,
            "sampling_importance_ratio": average_weights(weights),
            "approx_entropy": -self._mean_over_tokens((self.current - self.generation).exp() * self.current),
        }
        if out_of_bounds is not None:
            by_sample = config.truncated_importance_sampling_type == "seq-mask-tis"
            average_flags = self._mean_over_samples if by_sample else self._mean_over_tokens
            metrics["is_oob_ratio"] = average_flags(out_of_bounds.float())
        for name, ratio in zip(("probs_ratio", "probs_ratio_clamped"), self._ratios, strict=True):
            metrics[name] = self._mean_over_tokens(ratio)
            metrics[f"{name}_min"] = ratio.min()
            metrics[f"{name}_max"] = ratio.max()
        return {name: value.item() for name, value in metrics.items()}

    def zeroed_tokens(self) -> dict[str, Ints]:
        """Counts, by reason and row, the tokens that have an advantage and get no gradient from it."""
        config = self.config
        causes = {}
        if config.use_importance_sampling_correction:
            weights, out_of_bounds = self._importance
            if out_of_bounds is not None and config.truncated_importance_sampling_type != "tis":
                causes[str(config.truncated_importance_sampling_type)] = out_of_bounds
            causes["importance_weight"] = weights == 0  # It has overflowed or underflowed.
        if not config.use_cispo:
            ratio, _ = self._ratios
            causes["ratio_clip"] = self._surrogate() != -self.advantages * ratio
        remaining = (self.advantages != 0) & self.current.isfinite()
        counts = {}
        for reason, is_zeroed in causes.items():
            rows = self.row_of_token[is_zeroed & remaining]
            counts[reason] = rows.bincount(minlength=len(self.rows)).numpy()
            remaining = remaining & ~is_zeroed
        return counts

    @cached_property
    def _ratios(self) -> tuple[Tensor, Tensor]:
        """Each token's probability ratio, before and after clipping."""
        config = self.config
        gap = self.current - self.previous
        if config.force_on_policy_ratio:
            return gap.exp(), gap.exp()
        if config.disable_ppo_ratio:
            return self.current, self.current
        if config.sequence_level_importance_ratios:
            gap = self._sample_mean(gap)
        ratio = gap.exp()
        return ratio, ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)

    def _surrogate(self) -> Tensor:
        """Returns each token's loss: CISPO's, or PPO's clipped surrogate with an optional dual clip."""
        ratio, clipped = self._ratios
        if self.config.use_cispo:
            return -self.advantages * clipped.detach() * self.current
        loss = torch.maximum(-self.advantages * ratio, -self.advantages * clipped)
        if self.config.ratio_clip_c is None:
            return loss
        dual_clipped = torch.minimum(loss, -self.advantages * self.config.ratio_clip_c)
        return torch.where(self.advantages < 0, dual_clipped, loss)

    @cached_property
    def _importance(self) -> tuple[Tensor, Tensor | None]:
        """Each token's importance weight after truncation, and whether it was out of bounds."""
        config = self.config
        gap = self.previous - self.generation
        log_weights = self._sample_sum(gap) if config.sequence_level_importance_ratios else gap
        weights = log_weights.exp().nan_to_num(nan=0, posinf=0)
        kind = config.truncated_importance_sampling_type
        high = config.truncated_importance_sampling_ratio
        if kind is None or high is None:
            return weights, None
        low = config.truncated_importance_sampling_ratio_min or 0.0
        tested = self._sample_mean(gap).exp() if kind == "seq-mask-tis" else weights
        out_of_bounds = (tested < low) | (tested > high)
        if kind == "tis":
            return weights.clamp(low, high), out_of_bounds
        return weights.masked_fill(out_of_bounds, 0), out_of_bounds

    @cached_property
    def _kl(self) -> Tensor:
        """The average KL divergence from the reference policy, before its coefficient is applied."""
        config = self.config
        reference = self._join([row.reference for row in self.rows if row.reference is not None])
        gap = reference - self.untruncated
        sampled_from = self.generation if config.use_on_policy_kl_approximation else self.untruncated.detach()
        # Even where it equals 1, this weight carries the score-function part of the KL's gradient.
        weight = (self.untruncated - sampled_from).exp()
        input_limit = config.kl_input_clamp_value
        if input_limit is not None:
            weight = torch.where(gap.abs() > input_limit, weight.detach(), weight)
            gap = gap.clamp(-input_limit, input_limit)
        kl = weight * _estimate_kl(gap, config.reference_policy_kl_type)
        output_limit = config.kl_output_clamp_value
        if output_limit is not None:
            kl = kl.clamp(-output_limit, output_limit)
        return self._average(kl)

    def _average(self, values: Tensor) -> Tensor:
        return self._mean_over_tokens(values) if self.config.token_level_loss else self._mean_over_samples(values)

    def _mean_over_tokens(self, values: Tensor) -> Tensor:
        """Returns these rows' part of the mean over all tokens of the update."""
        return values.sum(dtype=torch.float64) / (self.denominators.tokens + _EPSILON)

    def _mean_over_samples(self, values: Tensor) -> Tensor:
        """Returns these rows' part of the mean, over all samples of the update, of each sample's own mean."""
        shares = values / self.lengths[self.row_of_token]
        return shares.sum(dtype=torch.float64) / (self.denominators.samples + _EPSILON)

    def _sample_sum(self, values: Tensor) -> Tensor:
        """Gives each token the sum of `values` over its sample."""
        sums = values.new_zeros(len(self.lengths)).index_add(0, self.row_of_token, values)
        return sums[self.row_of_token]

    def _sample_mean(self, values: Tensor) -> Tensor:
        return self._sample_sum(values) / self.lengths[self.row_of_token]

    def _join(self, arrays: Sequence[Floats]) -> Tensor:
        """Concatenates the rows' arrays into a tensor with the device and dtype of `current`."""
        return self._upload(np.concatenate(arrays)).to(self.current)


def has_gradient(row: Row, config: Loss) -> bool:
    """Returns False only if the row's gradient is exactly zero, so that its backward pass can be left out."""
    return config.kl_loss_coefficient > 0 or bool(row.advantages.any())


def update_metrics(update: Update, current: Sequence[Floats], config: Loss) -> dict[str, float]:
    """Returns an update's loss and diagnostics, given the current logprobs of each of its rows.

    An update without tokens has a loss of 0, and no errors or ratios.
    """
    tokens = update.denominators.tokens
    samples = update.denominators.samples
    metrics = {"loss": 0.0, "global_valid_toks": tokens, "global_valid_seqs": samples, "num_valid_samples": samples}
    if update.rows:
        joined = torch.from_numpy(np.concatenate(current))
        metrics |= PolicyLoss(joined, list(update.rows.values()), update.denominators, config).metrics()
    return metrics


def zeroed_rows(update: Update, current: Sequence[Floats], config: Loss) -> dict[int, Zeroed]:
    """Returns the rows of which the loss zeroes some tokens, given the current logprobs of each row."""
    if not update.rows:
        return {}
    rows = list(update.rows.values())
    counts = PolicyLoss(torch.from_numpy(np.concatenate(current)), rows, update.denominators, config).zeroed_tokens()
    zeroed = {}
    for index, (number, row) in enumerate(update.rows.items()):
        tokens = {reason: int(by_row[index]) for reason, by_row in counts.items() if by_row[index]}
        if tokens:
            zeroed[number] = Zeroed(tokens, is_whole=sum(tokens.values()) == np.count_nonzero(row.advantages))
    return zeroed


def _estimate_kl(gap: Tensor, kind: str) -> Tensor:
    """Applies the KL estimator k1, k2 or k3.

    To estimate KL(p || q), `gap` is log q - log p at tokens drawn from p.
    """
    match kind:
        case "k1":
            return -gap
        case "k2":
            return gap**2 / 2
    return torch.expm1(gap) - gap
