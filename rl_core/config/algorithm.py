"""The `grpo` and `loss_fn` sections."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, OnResume
from rl_core.config.objectives.course import Course
from rl_core.errors import nearest
from rl_core.samples.gates import GATE_NAMES


class RewardScaling(Section):
    """A linear map from one interval of rewards to another."""

    enabled: bool = False
    """Clamp rewards to the source interval, then map that interval linearly onto the target interval."""
    source_min: float = 0.0
    """The lower end of the source interval."""
    source_max: float = 1.0
    """The upper end of the source interval."""
    target_min: float = 0.0
    """The lower end of the target interval, to which `source_min` is mapped."""
    target_max: float = 1.0
    """The upper end of the target interval, to which `source_max` is mapped."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.source_min < self.source_max, "source_min must be below source_max.")
        require(self.target_min < self.target_max, "target_min must be below target_max.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true")


_LENGTH_PENALTY_KEYS = ("max_response_length", "overlong_buffer_length", "overlong_buffer_penalty")


class RewardShaping(Section):
    """Penalties for long or truncated replies."""

    enabled: bool = False
    """Lower the reward of long or truncated replies."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """The factor for a truncated sample's positive reward. If set, it replaces the length penalty."""
    max_response_length: PositiveInt | None = None
    """The length of the first turn at which the length penalty reaches `overlong_buffer_penalty`."""
    overlong_buffer_length: PositiveInt | None = None
    """The length penalty starts this many tokens before `max_response_length`."""
    overlong_buffer_penalty: NonNegativeFloat | None = None
    """The amount taken from the reward at `max_response_length`. The penalty grows linearly with length."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.enabled and self.stop_properly_penalty_coef is None:
            missing = [key for key in _LENGTH_PENALTY_KEYS if getattr(self, key) is None]
            require(not missing, f"set stop_properly_penalty_coef, or else {' and '.join(missing)}.")
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.enabled, "unless `enabled` is true")
        if self.enabled:
            yield from self.unused_unless(
                self.stop_properly_penalty_coef is None, "beside stop_properly_penalty_coef", *_LENGTH_PENALTY_KEYS
            )


class Estimator(Section):
    """The advantage estimator and its options."""

    name: Literal["grpo", "reinforce_plus_plus", "gdpo"] = "grpo"
    """The estimator that turns rewards into advantages."""
    normalize_rewards: bool = True
    """For `grpo` and `gdpo`: divide the advantage by a standard deviation of rewards."""
    std_of: Literal["group", "others"] = "group"
    """Whose rewards give that deviation under a leave-one-out baseline. NeMo-RL takes the `others`, and a sample whose
    peers are nearly equal then gets a huge advantage."""
    use_leave_one_out_baseline: bool = True
    """For `grpo` and `gdpo`: leave each sample's own reward out of its baseline."""
    minus_baseline: bool = True
    """For `reinforce_plus_plus`: subtract the group's mean reward before whitening."""
    reward_weights: list[float] | None = None
    """For `gdpo`: the weights of the reward's parts, in the alphabetical order of their names. Null means their own."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        reason = f"with the {self.name} estimator"
        whitens = self.name == "reinforce_plus_plus"
        yield from self.unused_unless(whitens, reason, "minus_baseline")
        yield from self.unused_unless(not whitens, reason, "normalize_rewards", "use_leave_one_out_baseline")
        yield from self.unused_unless(self.name == "gdpo", reason, "reward_weights")


class AsyncGrpo(Section):
    """Asynchronous training, in which generation and training overlap."""

    enabled: bool = False
    """Generate later steps' rollouts while this step trains."""
    max_trajectory_age_steps: PositiveInt = 1
    """The number of steps by which rollouts may run ahead of training."""
    in_flight_weight_updates: bool = False
    """Change weights under running requests, instead of letting them finish first."""

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.enabled, "unless `enabled` is true")


class Grpo(Course):
    """The size of a step, validation, gates, advantages and dynamic sampling."""

    num_prompts_per_step: PositiveInt = 32
    """The number of prompts that a step trains on. Each prompt gives one group of samples."""
    num_generations_per_prompt: PositiveInt = 16
    """The number of samples in a group."""
    max_rollout_turns: PositiveInt = 8
    """The most turns that a tool environment lets the model take."""
    max_concurrent_rollouts: Annotated[PositiveInt, OnResume.SAME_RUN] = 1024
    """The most rollouts that run at once. Further rollouts wait until one ends."""
    stream_groups: Annotated[bool, OnResume.SAME_RUN] = True
    """Where vLLM has GPUs of its own, the trainer works on finished groups while the others still generate."""
    carry_over_groups: NonNegativeInt = 0
    """Run this many more groups than a step needs. It takes the first that finish, and the others go on under the
    new weights."""
    carry_over_max_age: PositiveInt = 4
    """A step waits for any group that has been carried over this many times."""
    skip_settled_prompts: bool = False
    """Draw a prompt less often while its latest groups have had equal rewards, down to one of eight of its turns."""
    random_rewards: bool = False
    """Train on random numbers in the place of the rewards, which are still computed. A rehearsal sets this."""

    val_num_generations_per_prompt: PositiveInt = 1
    """The number of samples for each validation prompt, which is the k of pass@k."""

    overlong_filtering: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """Turn on the `overlong` gate, which masks truncated samples."""
    seq_logprob_error_threshold: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = Field(None, ge=1)
    """The `seq_logprob_error` gate masks samples whose error, never below 1, exceeds this. Null turns it off."""
    exclude_from_baseline: Annotated[list[str], OnReplay.MASKS_OR_ADVANTAGES] = Field(default_factory=list)
    """Gates whose masked samples also leave their group's baseline, and get advantage 0."""
    advantage_clip_low: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """The lower bound to which advantages are clipped."""
    advantage_clip_high: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """The upper bound to which advantages are clipped."""
    invalid_tool_call_advantage: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """If set, this replaces the advantage of a turn whose tool-call markup does not parse."""
    malformed_thinking_advantage: Annotated[float | None, OnReplay.MASKS_OR_ADVANTAGES] = None
    """If set, this replaces the advantage of a turn with unbalanced or repeated think tags."""

    use_dynamic_sampling: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """Drop groups whose rewards are all equal, and draw more prompts until the step is full."""
    batch_multiplier: PositiveFloat = 1.0
    """Dynamic sampling draws this many times `num_prompts_per_step` at once."""
    dynamic_sampling_max_gen_batches: NonNegativeInt = 10
    """The run fails if dynamic sampling has not filled a step after this many further draws."""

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
    def largest_group(self) -> int:
        return max(self.num_generations_per_prompt, self.val_num_generations_per_prompt)

    @property
    def steps_ahead(self) -> int:
        """The number of steps by which rollouts run ahead of training."""
        return self.async_grpo.max_trajectory_age_steps if self.async_grpo.enabled else 0

    @property
    def syncs_in_flight(self) -> bool:
        """Whether running requests go on under new weights, instead of finishing first."""
        return self.carry_over_groups > 0 or self.async_grpo.in_flight_weight_updates

    @field_validator("exclude_from_baseline")
    @classmethod
    def _known_gates(cls, names: list[str], others: ValidationInfo) -> list[str]:
        known = [*GATE_NAMES, *others.data.get("gates", names)]  # `gates` is absent if it has an error of its own.
        for name in names:
            require(name in known, f"there is no gate {name}.{nearest(name, known)}")
        return names

    @model_validator(mode="after")
    def _check(self) -> Self:
        low = self.advantage_clip_low
        high = self.advantage_clip_high
        require(
            low is None or high is None or low <= high,
            f"advantage_clip_low ({low}) is above advantage_clip_high ({high}).",
        )
        if self.adv_estimator.name == "gdpo":
            require(
                not (self.reward_scaling.enabled or self.reward_shaping.enabled),
                "gdpo reads the parts of a reward, and reward_scaling and reward_shaping change only their sum.",
            )
        if self.skip_settled_prompts:
            require(self.num_generations_per_prompt > 1, "skip_settled_prompts needs num_generations_per_prompt > 1.")
        if self.use_dynamic_sampling:
            require(self.num_generations_per_prompt > 1, "use_dynamic_sampling needs num_generations_per_prompt > 1.")
            require(self.prompts_per_draw > 0, "batch_multiplier is so small that no prompt would be drawn.")
        else:
            require(self.batch_multiplier == 1, "batch_multiplier must be 1 unless use_dynamic_sampling is true.")
        return self

    @model_validator(mode="after")
    def _check_carrying(self) -> Self:
        if not self.carry_over_groups:
            return self
        require(
            not self.async_grpo.enabled,
            "carry_over_groups and async_grpo each decide how far rollouts run ahead, so set only one. Carried groups "
            "also generate during training, with policy.generation.colocated.enabled: false.",
        )
        require(
            self.batch_multiplier == 1,
            "batch_multiplier must be 1 with carry_over_groups, which starts a new group for each one that is dropped.",
        )
        most = self.num_prompts_per_step * self.carry_over_max_age
        require(
            self.carry_over_groups <= most,
            f"carry_over_groups ({self.carry_over_groups}) is more than the {most} groups that steps take within "
            f"carry_over_max_age ({self.carry_over_max_age}). Lower the first, or raise the second.",
        )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(
            self.use_dynamic_sampling, "without use_dynamic_sampling", "dynamic_sampling_max_gen_batches"
        )
        yield from self.unused_unless(self.carry_over_groups, "without carry_over_groups", "carry_over_max_age")
        yield from self.unused_unless(not self.use_dynamic_sampling, "with use_dynamic_sampling", "stream_groups")


_CISPO_CONFLICTS = ("ratio_clip_c", "sequence_level_importance_ratios", "disable_ppo_ratio", "force_on_policy_ratio")


class Loss(Section):
    """The policy loss, the importance sampling correction and the KL penalty."""

    token_level_loss: bool = True
    """Average the loss over all trained tokens. If false, average within each sample and then over samples."""
    ratio_clip_min: NonNegativeFloat = 0.2
    """The PPO ratio is clipped below at 1 minus this value."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """The PPO ratio is clipped above at 1 plus this value."""
    ratio_clip_c: float | None = Field(None, gt=1)
    """The dual-clip constant, which bounds the loss of tokens with a negative advantage."""
    sequence_level_importance_ratios: bool = False
    """Use one ratio for a whole sample, as GSPO does, instead of one for each token."""
    disable_ppo_ratio: bool = False
    """Use the logprob in place of the PPO ratio, which gives plain REINFORCE."""
    force_on_policy_ratio: bool = False
    """Set the PPO ratio to exactly 1. This needs one update a step."""
    use_cispo: bool = False
    """Use the CISPO loss, which weights the logprob by the clipped ratio. No gradient flows through the ratio."""

    use_importance_sampling_correction: bool = False
    """Weight each token by the trainer's probability divided by the generator's."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """`tis` clamps importance weights that are out of bounds. `icepop` zeroes the token, `seq-mask-tis` the sample."""
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """The upper bound on importance weights."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """The lower bound on importance weights."""

    reference_policy_kl_penalty: Annotated[NonNegativeFloat, OnReplay.ADVANTAGES_IF_KL_IN_REWARD] = 0.01
    """The KL coefficient β. At 0, no reference policy is kept or scored."""
    reference_policy_kl_type: Annotated[Literal["k1", "k2", "k3"], OnReplay.ADVANTAGES_IF_KL_IN_REWARD] = "k3"
    """The KL estimator. With g = reference logprob − policy logprob, `k1` is −g, `k2` g²/2 and `k3` exp(g) − 1 − g."""
    kl_input_clamp_value: PositiveFloat | None = 20.0
    """The KL estimator's input, reference logprob − policy logprob, is clamped to ± this value."""
    kl_output_clamp_value: PositiveFloat | None = 10.0
    """Each token's KL is clamped to ± this value."""
    use_on_policy_kl_approximation: bool = False
    """Weight each token's KL by the policy's probability divided by the generator's."""
    use_kl_in_reward: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """Put the KL into the `reinforce_plus_plus` advantage, and not into the loss."""

    @property
    def kl_loss_coefficient(self) -> float:
        """The coefficient of the KL in the loss."""
        return 0.0 if self.use_kl_in_reward else self.reference_policy_kl_penalty

    @property
    def kl_reward_coefficient(self) -> float:
        """The coefficient of the KL in the reward."""
        return self.reference_policy_kl_penalty if self.use_kl_in_reward else 0.0

    @model_validator(mode="after")
    def _check_ratio(self) -> Self:
        if self.sequence_level_importance_ratios:
            require(not self.token_level_loss, "sequence_level_importance_ratios needs token_level_loss: false.")
        if self.use_cispo:
            require(self.token_level_loss, "use_cispo needs token_level_loss: true.")
            clashing = self.changed(*_CISPO_CONFLICTS)
            require(not clashing, f"use_cispo cannot be combined with {' or '.join(clashing)}.")
        return self

    @model_validator(mode="after")
    def _check_truncation(self) -> Self:
        prefix = "truncated_importance_sampling"
        kind = self.truncated_importance_sampling_type
        low = self.truncated_importance_sampling_ratio_min
        high = self.truncated_importance_sampling_ratio
        if kind is not None:
            require(self.use_importance_sampling_correction, f"{prefix}_type needs use_importance_sampling_correction.")
            require(high is not None, f"{prefix}_type needs {prefix}_ratio.")
            require(low is not None or kind == "tis", f"{kind} needs {prefix}_ratio_min.")
            require((low or 0) <= (high or 0), f"{prefix}_ratio_min ({low}) is above {prefix}_ratio ({high}).")
            require(
                kind != "seq-mask-tis" or not self.sequence_level_importance_ratios,
                "seq-mask-tis cannot be combined with sequence_level_importance_ratios.",
            )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        prefix = "truncated_importance_sampling"
        yield from self.unused_unless(
            self.truncated_importance_sampling_type, f"without {prefix}_type", f"{prefix}_ratio", f"{prefix}_ratio_min"
        )
        yield from self.unused_unless(
            self.reference_policy_kl_penalty,
            "while the KL penalty is 0",
            "reference_policy_kl_type",
            "use_kl_in_reward",
        )
        kl_loss_keys = ("kl_input_clamp_value", "kl_output_clamp_value", "use_on_policy_kl_approximation")
        yield from self.unused_unless(self.kl_loss_coefficient, "without a KL term in the loss", *kl_loss_keys)
        clipped = not (self.disable_ppo_ratio or self.force_on_policy_ratio)
        yield from self.unused_unless(clipped, "while the ratio is not clipped", "ratio_clip_min", "ratio_clip_max")
