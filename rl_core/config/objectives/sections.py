"""The `sft`, `dpo` and `distillation` sections. A recipe has at most one of them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from rl_core.config.base import Section, require
from rl_core.config.meaning import OnReplay, PathKind
from rl_core.config.objectives.course import Course

OBJECTIVE_SECTIONS = ("sft", "dpo", "distillation")


class Sft(Course):
    """Supervised fine-tuning on stored conversations. It takes the place of `grpo`, and starts no generator."""

    only_unmask_final: bool = False
    """Train on the last assistant turn of each conversation, and not on all of them."""


class Dpo(Course):
    """Direct preference optimisation on stored pairs. It takes the place of `grpo`, and starts no generator."""

    reference_policy_kl_penalty: Annotated[PositiveFloat, OnReplay.MASKS_OR_ADVANTAGES] = 0.05
    """β, by which the difference of the two replies' log-ratios to the reference is multiplied."""
    preference_loss_weight: Annotated[NonNegativeFloat, OnReplay.MASKS_OR_ADVANTAGES] = 1.0
    """The weight of the preference term, which is −log σ of that product."""
    sft_loss_weight: Annotated[NonNegativeFloat, OnReplay.MASKS_OR_ADVANTAGES] = 0.0
    """The weight of the supervised term, which is minus the chosen reply's logprob."""
    preference_average_log_probs: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """In the preference term, take the mean over a reply's tokens, and not the sum."""
    sft_average_log_probs: Annotated[bool, OnReplay.MASKS_OR_ADVANTAGES] = False
    """In the supervised term, take the mean over the chosen reply's tokens, and not the sum."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            self.preference_loss_weight or self.sft_loss_weight,
            "preference_loss_weight and sft_loss_weight are both 0, so nothing would be learned.",
        )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        return self.unused_unless(self.sft_loss_weight, "while sft_loss_weight is 0", "sft_average_log_probs")


class Distillation(Section):
    """On-policy distillation: the policy generates as under `grpo`, and a teacher scores each of its tokens."""

    teacher: Annotated[str, OnReplay.GRADIENT, PathKind.IF_FOUND]
    """The teacher's hub name or folder. It may be of any family, and must have the policy's vocabulary."""
    teacher_revision: Annotated[str | None, OnReplay.GRADIENT] = None
    """The branch, tag or commit of a teacher on the hub. Null means `main`."""
    reward_weight: Annotated[NonNegativeFloat, OnReplay.MASKS_OR_ADVANTAGES] = 0.0
    """Add this multiple of the sample's GRPO advantage to each of its tokens."""


def objective_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns, by dotted key, the defaults that the settings' objective has in the place of the schema's."""
    return {"loss_fn.reference_policy_kl_penalty": 0.0} if settings.get("distillation") else {}


def settings_in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's stored settings. If its samples are stored, it leaves out the sections for rollouts."""
    if not (settings.get("sft") or settings.get("dpo")):
        return dict(settings)
    kept = {name: section for name, section in settings.items() if name not in ("grpo", "loss_fn", "env")}
    stop_token_ids = settings["policy"]["generation"]["stop_token_ids"]
    return kept | {"policy": settings["policy"] | {"generation": {"stop_token_ids": stop_token_ids}}}
