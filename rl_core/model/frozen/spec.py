"""Describes a frozen model, and the settings under which the trainer builds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from rl_core.config.objectives.sections import Distillation
from rl_core.config.policy import Policy
from rl_core.config.policy.generation import Generation
from rl_core.config.policy.trainer import Megatron
from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.model.checkpoint import check_weights, fetch_weights
from rl_core.model.source import ModelSpec, describe_model

type Role = Literal["reference", "teacher"]

NAME_KEYS: dict[Role, str] = {"reference": "policy.reference_model_name", "teacher": "distillation.teacher"}
REVISION_KEYS: dict[Role, str] = {"reference": "policy.reference_revision", "teacher": "distillation.teacher_revision"}


@dataclass(frozen=True)
class FrozenSpec:
    role: Role
    policy: Policy
    """The settings under which the trainer builds it: the policy's precision, temperature and division."""
    model: ModelSpec

    @property
    def key(self) -> str:
        return NAME_KEYS[self.role]

    def check_weights(self) -> None:
        with _blaming(self.key):
            check_weights(self.model)

    def fetched(self) -> "FrozenSpec":
        with _blaming(self.key):
            return replace(self, model=fetch_weights(self.model))


def describe_models(recipe: Recipe) -> ModelSpec:
    """Describes the policy's model, with the frozen models that its ranks hold too."""
    model = describe_model(recipe.policy)
    return replace(model, frozen=tuple(describe_frozen(recipe.policy, recipe.distillation, model)))


def describe_frozen(policy: Policy, distillation: Distillation | None, model: ModelSpec) -> Iterator[FrozenSpec]:
    """`model` is the policy's."""
    if policy.reference_model_name:
        yield _describe("reference", policy.reference_model_name, policy.reference_revision, policy, model)
    if distillation:
        yield _describe("teacher", distillation.teacher, distillation.teacher_revision, policy, model)


def _describe(role: Role, name: str, revision: str | None, policy: Policy, model: ModelSpec) -> FrozenSpec:
    trained = policy.megatron_cfg
    megatron = Megatron(
        tensor_model_parallel_size=trained.tensor_model_parallel_size,
        pipeline_model_parallel_size=trained.pipeline_model_parallel_size,
        context_parallel_size=trained.context_parallel_size,
        sequence_parallel=trained.sequence_parallel,
    )
    settings = Policy(
        model_name=name,
        revision=revision,
        precision=model.precision,
        float32_logits=policy.float32_logits,
        kernels=policy.kernels,
        sequence_packing=policy.sequence_packing,
        megatron_cfg=megatron,
        generation=Generation(temperature=policy.generation.temperature),
    )
    with _blaming(NAME_KEYS[role]):
        own = describe_model(settings)
    if own.experts:
        megatron = megatron.model_copy(update={"expert_model_parallel_size": trained.expert_model_parallel_size})
    has_idle_tower = own.vision is not None and own.vision.is_optional and not model.sees_images
    own = replace(own, context=model.context, sees_images=own.sees_images and not has_idle_tower)
    processor_kwargs = policy.processor_kwargs if own.sees_images else {}  # An image must give both as many tokens.
    changes = {"megatron_cfg": megatron, "processor_kwargs": processor_kwargs}
    return FrozenSpec(role, settings.model_copy(update=changes), own)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """The code that reads a model blames `policy.model_name` for any fault. This names another key in its place."""
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error).replace("policy.model_name", key)) from None
