"""The `grpo` and `loss_fn` sections."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume
from rl_core.errors import nearest
from rl_core.samples.gates import GATE_NAMES


class RewardScaling(Section):
    enabled: bool = False
    """Clamp rewards to the source interval, then map it linearly onto the target."""
    source_min: float = 0.0
    """The lower end of the source interval."""
    source_max: float = 1.0
    """Its upper end."""
    target_min: float = 0.0
    """What `source_min` becomes."""
    target_max: float = 1.0
    """What `source_max` becomes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.source_min < self.source_max, "source_min must be below source_max.")
        require(self.target_min < self.target_max, "target_min must be below target_max.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true")


_DAPO_KEYS = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")


class RewardShaping(Section):
    enabled: bool = False
    """Lower the reward of long or truncated replies."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """Multiplies a truncated sample's positive reward. Replaces the length penalty."""
    max_response_length: PositiveInt | None = None
    """The length of the first turn at which the penalty reaches `overlong_buffer_penalty`."""
    overlong_buffer_length: PositiveInt | None = None
    """The penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegativeFloat | None = None
    """What is taken from the reward at `max_response_length`. It grows linearly."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and self.stop_properly_penalty_coef is None:
            missing = [key for key in _DAPO_KEYS if getattr(self, key) is None]
            require(not missing, f"set stop_properly_penalty_coef, or else {' and '.join(missing)}.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.enabled, "unless `enabled` is true")
        if self.enabled:
            yield from self.unused_unless(
                self.stop_properly_penalty_coef is None, "beside stop_properly_penalty_coef", *_DAPO_KEYS
            )


class Estimator(Section):
    name: Literal["grpo", "reinforce_plus_plus"] = "grpo"
    """How rewards become advantages."""
    normalize_rewards: bool = True
    """`grpo`: divide by the standard deviation of the sample's peers."""
    use_leave_one_out_baseline: bool = True
    """`grpo`: a sample is not among its own peers."""
    minus_baseline: bool = True
    """`reinforce_plus_plus`: subtract the group's mean before whitening."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        others = ["minus_baseline"] if self.name == "grpo" else ["normalize_rewards", "use_leave_one_out_baseline"]
        return self.unused_unless(False, f"with the {self.name} estimator", *others)


class AsyncGrpo(Section):
    enabled: bool = False
    """Generate later steps' rollouts while this step trains."""
    max_trajectory_age_steps: PositiveInt = 1
    """How many steps rollouts may run ahead."""
    in_flight_weight_updates: bool = False
    """Change weights under running requests, instead of letting them finish first."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true")


class Grpo(Section):
    num_prompts_per_step: PositiveInt = 32
    """The groups that a step trains on."""
    num_generations_per_prompt: PositiveInt = 16
    """The samples in a group."""
    max_num_steps: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """The run ends at this or at `max_num_epochs`, whichever comes first. With neither, after one epoch."""
    max_num_epochs: Annotated[PositiveInt | None, OnResume.SAME_RUN] = None
    """An epoch is as many prompts as the training sets have rows."""
    seed: NonNegativeInt = 42
    """Seeds the order of prompts and every sample."""
    max_rollout_turns: PositiveInt = 8
    """The most turns that a tool environment lets the model take."""
    max_concurrent_rollouts: Annotated[PositiveInt, OnResume.SAME_RUN] = 1024
    """Further rollouts wait until one ends."""

    val_period: Annotated[NonNegativeInt, OnResume.SAME_RUN] = 0
    """Validate every so many steps; 0 means never."""
    val_at_start: Annotated[bool | None, OnResume.SAME_RUN] = None
    """Null means yes if there is a validation set."""
    val_at_end: Annotated[bool | None, OnResume.SAME_RUN] = None
    """Null means yes if there is a validation set."""
    max_val_samples: PositiveInt | None = None
    """The most validation prompts to use, taken evenly from all sets."""
    val_num_generations_per_prompt: PositiveInt = 1
    """The k of pass@k."""

    overlong_filtering: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """The `overlong` gate."""
    seq_logprob_error_threshold: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = Field(None, ge=1)
    """The `seq_logprob_error` gate. The error is never below 1."""
    exclude_from_baseline: Annotated[list[str], OnReplay.MASKS_OR_ADVANTAGES] = Field(default_factory=list)
    """Gates whose masked samples also leave their group's baseline, and get advantage 0."""
    advantage_clip_low: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """Lower advantages are raised to this."""
    advantage_clip_high: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """Higher advantages are lowered to this."""
    invalid_tool_call_advantage: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """Replaces the advantage of a turn whose tool-call markup does not parse."""
    malformed_thinking_advantage: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """Replaces the advantage of a turn with unbalanced or repeated think tags."""

    use_dynamic_sampling: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """Drop groups whose rewards are all equal, and draw more prompts until the step is full."""
    batch_multiplier: PositiveFloat = 1.0
    """Dynamic sampling draws this many times `num_prompts_per_step` at once."""
    dynamic_sampling_max_gen_batches: NonNegativeInt = 10
    """The run fails if a step is still short after this many further draws."""

    adv_estimator: Annotated[Estimator, OnReplay.MASKS_OR_ADVANTAGES] = Estimator()
    reward_scaling: Annotated[RewardScaling, OnReplay.MASKS_OR_ADVANTAGES] = RewardScaling()
    reward_shaping: Annotated[RewardShaping, OnReplay.MASKS_OR_ADVANTAGES] = RewardShaping()
    async_grpo: AsyncGrpo = AsyncGrpo()

    @property
    def samples_per_step(self) -> int:
        return self.num_prompts_per_step * self.num_generations_per_prompt

    @property
    def prompts_per_draw(self) -> int:
        return int(self.num_prompts_per_step * self.batch_multiplier)

    @property
    def steps_ahead(self) -> int:
        return self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0

    @field_validator("exclude_from_baseline")
    @classmethod
    def _known_gates(cls, names: list[str]) -> list[str]:
        for name in names:
            require(name in GATE_NAMES, f"there is no gate {name}.{nearest(name, GATE_NAMES)}")
        return names

    @model_validator(mode="after")
    def _check(self) -> Self:
        low, high = self.advantage_clip_low, self.advantage_clip_high
        require(
            low is None or high is None or low <= high,
            f"advantage_clip_low ({low}) is above advantage_clip_high ({high}).",
        )
        if self.use_dynamic_sampling:
            require(self.num_generations_per_prompt > 1, "use_dynamic_sampling needs num_generations_per_prompt > 1.")
            require(self.prompts_per_draw > 0, "batch_multiplier is so small that no prompt would be drawn.")
        else:
            require(self.batch_multiplier == 1, "batch_multiplier must be 1 unless use_dynamic_sampling is true.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(
            self.use_dynamic_sampling, "without use_dynamic_sampling", "dynamic_sampling_max_gen_batches"
        )


_RATIO_OPTIONS = ("ratio_clip_c", "sequence_level_importance_ratios", "disable_ppo_ratio", "force_on_policy_ratio")


class Loss(Section):
    token_level_loss: bool = True
    """Average over all trained tokens. If false, within each sample first and then over samples."""
    ratio_clip_min: NonNegativeFloat = 0.2
    """The ratio is clipped below at 1 minus this."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 plus this."""
    ratio_clip_c: float | None = Field(None, gt=1)
    """Dual clip: bounds the loss of tokens with a negative advantage."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio a sample."""
    disable_ppo_ratio: bool = False
    """Plain REINFORCE: the logprob stands in for the ratio."""
    force_on_policy_ratio: bool = False
    """The ratio is exactly 1. Needs one update a step."""
    use_cispo: bool = False
    """CISPO: the clipped ratio weights the logprob, without gradient."""

    use_importance_sampling_correction: bool = False
    """Weight tokens by the trainer's probability over the generator's."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """For weights out of bounds: clamp them, zero the token, or zero the sample."""
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """The upper bound."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """The lower bound."""

    reference_policy_kl_penalty: Annotated[NonNegativeFloat, OnReplay.ADVANTAGES_IF_KL_IN_REWARD] = 0.01
    """β. At 0 no reference policy is kept or scored."""
    reference_policy_kl_type: Annotated[Literal["k1", "k2", "k3"], OnReplay.ADVANTAGES_IF_KL_IN_REWARD] = "k3"
    """With g as the reference's logprob less the policy's: −g, g²/2, or exp(g) − 1 − g."""
    kl_input_clamp_value: PositiveFloat | None = 20.0
    """Bounds g on both sides."""
    kl_output_clamp_value: PositiveFloat | None = 10.0
    """Bounds each token's KL on both sides."""
    use_on_policy_kl_approximation: bool = False
    """Weight the KL by the policy's probability over the generator's."""
    use_kl_in_reward: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """Put the KL into the `reinforce_plus_plus` advantage, and not into the loss."""

    @property
    def kl_in_loss(self) -> float:
        return 0.0 if self.use_kl_in_reward else self.reference_policy_kl_penalty

    @property
    def kl_in_reward(self) -> float:
        return self.reference_policy_kl_penalty if self.use_kl_in_reward else 0.0

    @model_validator(mode="after")
    def _check_ratio(self) -> Self:
        if self.sequence_level_importance_ratios:
            require(not self.token_level_loss, "sequence_level_importance_ratios needs token_level_loss: false.")
        if self.use_cispo:
            require(self.token_level_loss, "use_cispo needs token_level_loss: true.")
            clashing = self.changed(*_RATIO_OPTIONS)
            require(not clashing, f"use_cispo cannot be combined with {' or '.join(clashing)}.")
        return self

    @model_validator(mode="after")
    def _check_truncation(self) -> Self:
        key = "truncated_importance_sampling"
        kind = self.truncated_importance_sampling_type
        low, high = self.truncated_importance_sampling_ratio_min, self.truncated_importance_sampling_ratio
        if kind is not None:
            require(self.use_importance_sampling_correction, f"{key}_type needs use_importance_sampling_correction.")
            require(high is not None, f"{key}_type needs {key}_ratio.")
            require(low is not None or kind == "tis", f"{kind} needs {key}_ratio_min.")
            require((low or 0) <= (high or 0), f"{key}_ratio_min ({low}) is above {key}_ratio ({high}).")
            require(
                kind != "seq-mask-tis" or not self.sequence_level_importance_ratios,
                "seq-mask-tis cannot be combined with sequence_level_importance_ratios.",
            )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        key = "truncated_importance_sampling"
        yield from self.unused_unless(
            self.truncated_importance_sampling_type, f"without {key}_type", f"{key}_ratio", f"{key}_ratio_min"
        )
        yield from self.unused_unless(
            self.reference_policy_kl_penalty,
            "while the KL penalty is 0",
            "reference_policy_kl_type",
            "use_kl_in_reward",
        )
        in_loss = ("kl_input_clamp_value", "kl_output_clamp_value", "use_on_policy_kl_approximation")
        yield from self.unused_unless(self.kl_in_loss, "without a KL term in the loss", *in_loss)
        clipped = not (self.disable_ppo_ratio or self.force_on_policy_ratio)
        yield from self.unused_unless(clipped, "while the ratio is not clipped", "ratio_clip_min", "ratio_clip_max")
