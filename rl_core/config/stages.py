"""Splits a recipe with `stages` into one recipe for each, and says which weights each begins from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from rl_core.config.base import flatten
from rl_core.config.loading import draft_of, load_recipe, stage_names
from rl_core.config.recipe import Recipe
from rl_core.config.yaml_text import as_override
from rl_core.errors import BadInput, nearest

STAGE_PREFIX = "stage:"
_STAGE_OVERRIDE = re.compile(r"(?P<mode>~|\+{0,2})stages\b\.?(?P<stage>[\w-]*)(?:\.(?P<rest>.+))?", re.DOTALL)
_MODEL_KEY = "policy.model_name"
_MODEL_KEYS = (_MODEL_KEY, "policy.reference_model_name", "distillation.teacher")


def named_models(recipe: Recipe) -> dict[str, str]:
    """Returns the models that a recipe names, by their dotted keys."""
    settings = flatten(recipe.model_dump())
    return {key: settings[key] for key in _MODEL_KEYS if settings.get(key)}


@dataclass(frozen=True)
class Stage:
    """The arguments that load one stage. Where it names a run, it may name an earlier stage, as `stage:NAME`."""

    name: str
    source: str
    overrides: Sequence[str]

    @cached_property
    def recipe(self) -> Recipe:
        return load_recipe(self.source, self.overrides)

    @property
    def earlier_models(self) -> dict[str, tuple[str, str]]:
        """For each model's key that names an earlier stage, that stage and the `@STEP` after it, which may be empty."""
        return _named_stages(named_models(self.recipe))

    @property
    def earlier_replies(self) -> dict[str, tuple[str, str]]:
        """The same for each dataset of a run's replies."""
        data = flatten(self.recipe.data.model_dump(), "data.")
        return _named_stages({key: run for key, run in data.items() if key.endswith(".run") and run})

    def overrides_after(self, runs: Mapping[str, str]) -> list[str]:
        """Returns the overrides with which the stage trains. `runs` has the run of each earlier stage."""
        named = self.earlier_models | self.earlier_replies
        return [*self.overrides, *(as_override(key, runs[stage] + step) for key, (stage, step) in named.items())]


def _named_stages(names: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    found = {}
    for key, name in names.items():
        if name.startswith(STAGE_PREFIX):
            stage, mark, step = name.removeprefix(STAGE_PREFIX).partition("@")
            found[key] = stage, mark + step
    return found


def has_stages(source: str) -> bool:
    return "stages" in draft_of(source).tree


def load_stages(source: str, overrides: Sequence[str]) -> list[Stage]:
    """Loads and validates every stage. An override under `stages.NAME` is that stage's, and any other is for all."""
    draft = draft_of(source)
    names = stage_names(draft)
    shared, own = _sort_overrides(overrides, names)
    stages: list[Stage] = []
    for index, name in enumerate(names):
        start = []
        if index:  # A model that is named for all stages is only the first one's.
            policy = draft.tree["stages"][name].get("policy")
            start = _start(policy if isinstance(policy, dict) else {}, names[index - 1], f"{source}#{name}")
        stage = Stage(name, f"{source}#{name}", [*shared, *start, *own[name]])
        try:
            _check_earlier_stages(stage, names[:index])
        except BadInput as error:
            raise BadInput(f"The stage {name}: {error}") from None
        stages.append(stage)
    return stages


def stand_ins(stages: Sequence[Stage]) -> dict[str, Stage]:
    """Returns stages that can be checked before any has trained: each has the model that the earlier ones began from.

    That model has the same architecture and vocabulary as the weights that the stage will get. A stage is left out
    if its data is an earlier stage's replies.
    """
    checkable: dict[str, Stage] = {}
    for stage in stages:
        changes = []
        for key, (earlier, _) in stage.earlier_models.items():
            policy = checkable[earlier].recipe.policy
            changes.append(as_override(key, policy.model_name))
            if key == _MODEL_KEY:
                changes.append(as_override("policy.revision", policy.revision))
        checkable[stage.name] = Stage(stage.name, stage.source, [*stage.overrides, *changes])
    return {name: stage for name, stage in checkable.items() if not stage.earlier_replies}


def recipes_of(source: str, overrides: Sequence[str]) -> list[Recipe]:
    """Returns the recipe of each stage, or of the only run. The last one's run is the result."""
    if has_stages(source):
        return [stage.recipe for stage in load_stages(source, overrides)]
    return [load_recipe(source, overrides)]


def _sort_overrides(overrides: Sequence[str], names: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    shared = []
    own: dict[str, list[str]] = {name: [] for name in names}
    for override in overrides:
        found = _STAGE_OVERRIDE.match(override.strip())
        if not found:
            shared.append(override)
        elif not found["rest"]:
            raise BadInput(f"An override of a stage names one of its keys, as in stages.{names[0]}.a.b=value.")
        elif found["stage"] not in names:
            raise BadInput(f"An override names the unknown stage {found['stage']}.{nearest(found['stage'], names)}")
        else:
            own[found["stage"]].append(found["mode"] + found["rest"])
    return shared, own


def _start(own_policy: Mapping[str, object], previous: str, source: str) -> list[str]:
    """Returns the overrides that give a later stage its own model, or else the weights of the stage before it."""
    model = STAGE_PREFIX + previous
    if own_policy.get("model_name"):
        model = draft_of(source).anchored(_MODEL_KEY)
    return [as_override(_MODEL_KEY, model), as_override("policy.revision", own_policy.get("revision"))]


def _check_earlier_stages(stage: Stage, earlier: Sequence[str]) -> None:
    for key, (name, step) in (stage.earlier_models | stage.earlier_replies).items():
        if step and key in stage.earlier_replies:
            raise BadInput(f"{key} takes no step. Choose the steps in the query.")
        if name not in earlier:
            raise BadInput(f"{key} names {name}, which is not an earlier stage.{nearest(name, earlier)}")
        if not re.fullmatch(r"(@(best|\d+))?", step):
            raise BadInput(f"{key}: a step is a number or `best`, not {step[1:]!r}.")
