"""The whole recipe, and the rules that span its sections."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rl_core.config.algorithm import Grpo, Loss
from rl_core.config.base import Key, Section, changed_keys, require
from rl_core.config.cluster import Cluster
from rl_core.config.data import Data
from rl_core.config.environments import Env, EnvSection
from rl_core.config.meaning import OnReplay, OnResume, inherited_marker
from rl_core.config.objectives.course import Course
from rl_core.config.objectives.sections import OBJECTIVE_SECTIONS, Distillation, Dpo, Sft, objective_defaults
from rl_core.config.operation.checkpointing import Checkpointing
from rl_core.config.operation.guards import Guards
from rl_core.config.operation.logger import Logger
from rl_core.config.policy import Policy
from rl_core.errors import nearest
from rl_core.samples.gates import gates_for

STORED_ROWS_PER_STEP = 32
_MOST_NAMED_KEYS = 8


class Algorithm(Section):
    """The part of a recipe that decides masks, advantages and loss. It needs neither a model nor data."""

    grpo: Grpo = Grpo()
    sft: Sft | None = None
    dpo: Dpo | None = None
    distillation: Distillation | None = None
    loss_fn: Annotated[Loss, OnReplay.GRADIENT] = Loss()
    env: Env = Env()

    @property
    def environments(self) -> list[str]:
        """The names of the environments in use. Without data, those are all."""
        return list(self.env.sections)

    @property
    def course(self) -> Course:
        """The section that has the run's length, its seed, its validations and its own gates."""
        return self.sft or self.dpo or self.grpo

    @property
    def generates(self) -> bool:
        """Whether the samples are rollouts. Otherwise they are stored, and the run has no generator."""
        return self.course is self.grpo

    @property
    def learns_from_rewards(self) -> bool:
        return self.generates and (self.distillation is None or self.distillation.reward_weight > 0)

    @property
    def group_size(self) -> int:
        """The number of samples that a row of the data gives."""
        if self.generates:
            return self.grpo.num_generations_per_prompt
        return 2 if self.dpo else 1

    @property
    def loss(self) -> Loss:
        """The settings of the loss. For stored samples, it is minus the advantage times the logprob."""
        if self.generates:
            return self.loss_fn
        return Loss(disable_ppo_ratio=True, reference_policy_kl_penalty=0.0, token_level_loss=self.dpo is None)

    @property
    def has_reference(self) -> bool:
        """Whether a reference policy scores the samples."""
        return bool(self.dpo or self.loss.reference_policy_kl_penalty)

    @model_validator(mode="before")
    @classmethod
    def _fill_objective_defaults(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        for key, value in objective_defaults(tree).items():
            section, name = key.split(".")
            if isinstance(given := tree.get(section, {}), dict):
                tree = tree | {section: {name: value} | given}
        return tree

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        chosen = self.changed(*OBJECTIVE_SECTIONS)
        require(len(chosen) < 2, f"A recipe has one objective, and this one has {' and '.join(chosen)}.")
        require(
            not (self.distillation and self.loss_fn.use_kl_in_reward),
            "loss_fn.use_kl_in_reward cannot be combined with distillation. Leave the KL penalty in the loss.",
        )
        if not self.generates:
            keys = self._rollout_keys()
            named = ", ".join(keys[:_MOST_NAMED_KEYS]) + (" and more" if len(keys) > _MOST_NAMED_KEYS else "")
            moved = [key for key in keys if key.removeprefix("grpo.").split(".")[0] in Course.model_fields]
            hint = f" For {moved[0]}, write {moved[0].replace('grpo', self.course.key, 1)}." if moved else ""
            require(not keys, f"`{self.course.key}` trains on stored samples, so {named} would have no effect.{hint}")
        return self

    def _rollout_keys(self) -> list[str]:
        """Names the keys that are set, and that act only on samples which a generator makes."""
        sections = {"grpo": self.grpo, "loss_fn": self.loss_fn, "env": self.env}
        return [key for name, section in sections.items() for key in _set_keys(name, section)]

    @model_validator(mode="after")
    def _check_kl_in_reward(self) -> Self:
        if self.loss_fn.use_kl_in_reward:
            require(
                self.grpo.adv_estimator.name == "reinforce_plus_plus",
                "loss_fn.use_kl_in_reward needs grpo.adv_estimator.name: reinforce_plus_plus, or the KL would vanish.",
            )
        if self.loss_fn.kl_reward_coefficient and self.loss_fn.force_on_policy_ratio:
            require(
                self.grpo.seq_logprob_error_threshold is not None,
                "loss_fn.use_kl_in_reward with force_on_policy_ratio needs grpo.seq_logprob_error_threshold.",
            )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        if not self.learns_from_rewards:
            for key in self.grpo.changed("adv_estimator", "exclude_from_baseline"):
                yield f"grpo.{key}", "while distillation.reward_weight is 0"
        for gate in gates_for(self):
            if gate.name in self.grpo.exclude_from_baseline and not gate.enabled(self):
                yield "grpo.exclude_from_baseline", f"on {gate.name}, because {gate.key} leaves that gate off"


class Recipe(Algorithm, BaseSettings):
    """All the settings of a run."""

    model_config = SettingsConfigDict(case_sensitive=True)

    policy: Annotated[Policy, OnReplay.GRADIENT]
    data: Data
    cluster: Annotated[Cluster, OnResume.SAME_RUN, OnReplay.GRADIENT] = Cluster()
    checkpointing: Annotated[Checkpointing, OnResume.SAME_RUN] = Checkpointing()
    guards: Annotated[Guards, OnResume.SAME_RUN] = Guards()
    logger: Annotated[Logger, OnResume.SAME_RUN] = Logger()
    _import_notes: Sequence[str] = ()
    _variables: Mapping[Key, Sequence[str]] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Stops pydantic from reading the environment.

        The loader applies `WINNOW_` variables instead, so that `${…}` sees them and a stored recipe does not.
        """
        return (init_settings,)

    def with_import_notes(self, notes: Sequence[str]) -> Self:
        """Returns a copy that also warns of what the conversion from NeMo-RL had to choose."""
        copy = self.model_copy()
        copy._import_notes = notes
        return copy

    def with_variables(self, variables: Mapping[Key, Sequence[str]]) -> Self:
        copy = self.model_copy()
        copy._variables = variables
        return copy

    @property
    def variables(self) -> Mapping[Key, Sequence[str]]:
        """For each key whose text came from environment variables, their names."""
        return self._variables

    def warnings(self, prefix: str = "") -> Iterator[str]:
        yield from self._import_notes
        yield from super().warnings(prefix)

    @property
    def prompts_per_draw(self) -> int:
        """The number of rows that are taken from the data at once."""
        if self.generates:
            return self.grpo.prompts_per_draw
        return self.policy.train_global_batch_size or STORED_ROWS_PER_STEP

    @property
    def samples_per_step(self) -> int:
        return self.grpo.samples_per_step if self.generates else self.prompts_per_draw * self.group_size

    @property
    def samples_per_update(self) -> int:
        if not self.generates:
            return self.samples_per_step
        return self.policy.train_global_batch_size or self.samples_per_step

    @property
    def updates_per_step(self) -> int:
        return self.samples_per_step // self.samples_per_update

    @property
    def environments(self) -> list[str]:
        """The names of the environments that some dataset uses. Stored samples need none."""
        if not self.generates:
            return []
        names = [self.env.name_for(dataset) for dataset in self.data.train + self.data.validation]
        return list(dict.fromkeys(names))

    @property
    def env_sections(self) -> list[EnvSection]:
        """The sections of the environments that the datasets use."""
        return [self.env.sections[name] for name in self.environments]

    @property
    def checkpoint_metric(self) -> str:
        """The name of the metric that ranks checkpoints."""
        if self.checkpointing.metric_name:
            return self.checkpointing.metric_name
        return self.validation_metric if self.data.has_validation else self.training_metric

    @property
    def training_metric(self) -> str:
        """The name of a step's main result."""
        return "train/reward" if self.generates else "train/loss"

    @property
    def validation_metric(self) -> str:
        """The name of a validation's main result."""
        return "validation/accuracy" if self.generates else "validation/loss"

    @property
    def ranking(self) -> Checkpointing:
        """`checkpointing`, with the metric that it ranks by."""
        return self.checkpointing.model_copy(update={"metric_name": self.checkpoint_metric})

    @property
    def validates_at_start(self) -> bool:
        return self.data.has_validation and self.course.val_at_start is not False

    def validates_at(self, step: int, *, last: bool) -> bool:
        """Returns whether validation runs after this step."""
        if not self.data.has_validation:
            return False
        periodic = self.course.val_period > 0 and step % self.course.val_period == 0
        return periodic or (last and self.course.val_at_end is not False)

    def saves_at(self, step: int, *, last: bool) -> bool:
        """Returns whether a checkpoint is due after this step."""
        return self.checkpointing.enabled and (last or step % self.checkpointing.save_period == 0)

    def _rollout_keys(self) -> list[str]:
        generation = self.policy.generation.model_copy(update={"stop_token_ids": None})  # They end stored turns too.
        keys = [*super()._rollout_keys(), *_set_keys("policy.generation", generation)]
        keys += _set_keys("policy.router_replay", self.policy.router_replay)
        keys += [f"cluster.{key}" for key in self.cluster.changed("generator_pool")]
        return keys + [f"guards.{key}" for key in self.guards.changed("max_logprob_error")]

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        require(
            self.has_reference or self.policy.reference_model_name is None,
            "policy.reference_model_name would have no effect, because only DPO and a KL penalty read a reference.",
        )
        return self

    @model_validator(mode="after")
    def _check_updates(self) -> Self:
        require(
            self.samples_per_step % self.samples_per_update == 0,
            f"policy.train_global_batch_size ({self.samples_per_update}) must divide the "
            f"{self.samples_per_step} samples of a step.",
        )
        require(
            self.updates_per_step == 1 or not self.loss_fn.force_on_policy_ratio,
            "loss_fn.force_on_policy_ratio needs one update a step: leave policy.train_global_batch_size null.",
        )
        require(
            self.loss_fn.use_importance_sampling_correction or not self.grpo.async_grpo.enabled,
            "grpo.async_grpo trains on older weights' samples, so it needs loss_fn.use_importance_sampling_correction.",
        )
        require(
            self.loss_fn.use_importance_sampling_correction or not self.grpo.carry_over_groups,
            "grpo.carry_over_groups trains on older weights' samples, so it needs "
            "loss_fn.use_importance_sampling_correction.",
        )
        require(
            self.loss_fn.use_importance_sampling_correction or not self.policy.generates_in_fp8,
            "policy.generation.vllm_cfg.precision: fp8 samples from rounded weights, so it needs "
            "loss_fn.use_importance_sampling_correction.",
        )
        require(
            self.loss_fn.use_importance_sampling_correction or not self.policy.caches_in_fp8,
            "policy.generation.vllm_cfg.kv_cache_dtype samples from rounded keys and values, so it needs "
            "loss_fn.use_importance_sampling_correction.",
        )
        return self

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        for name in self.environments:
            known = self.env.sections
            require(name in known, f"a dataset has the unknown env_name {name}.{nearest(name, known)}")
        if len(self.env.custom) > 1:
            all_named = all(dataset.env_name for dataset in self.data.train + self.data.validation)
            require(all_named, f"give each dataset an env_name: the recipe defines {' and '.join(self.env.custom)}.")
        for key in ("val_period", "val_at_start", "val_at_end"):
            require(
                self.data.has_validation or not getattr(self.course, key),
                f"{self.course.key}.{key} asks for validation, but there is no data.validation or "
                "split_validation_size.",
            )
        return self

    @model_validator(mode="after")
    def _check_gdpo(self) -> Self:
        estimator = self.grpo.adv_estimator
        if estimator.name != "gdpo" or not all(section.lists_all_parts for section in self.env_sections):
            return self
        parts = sorted({part for name in self.environments for part in self.env.weights(name)})
        require(len(parts) > 1, "The gdpo estimator needs a reward with two parts or more, under env.NAME.rewards.")
        require(
            estimator.reward_weights is None or len(estimator.reward_weights) == len(parts),
            f"grpo.adv_estimator.reward_weights needs a weight for each of {', '.join(parts)}.",
        )
        return self

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys()
        if not self.data.has_validation:
            for key in self.course.changed("max_val_samples"):
                yield f"{self.course.key}.{key}", "without a validation set"
        if self.generates:
            yield from self._unused_rollout_keys()

    def _unused_rollout_keys(self) -> Iterator[tuple[str, str]]:
        for name, section in self.env.sections.items():
            if name not in self.environments and section.changed():
                yield f"env.{name}", "because no dataset has that env_name"
        if self.policy.generation.backend == "transformers" or self.policy.generation.vllm_cfg.urls:
            for key in self.cluster.changed("generator_pool"):
                yield f"cluster.{key}", "unless Winnow starts vLLM servers"
        if not self.data.has_validation:
            for key in self.grpo.changed("val_num_generations_per_prompt"):
                yield f"grpo.{key}", "without a validation set"
            for key in self.policy.generation.changed("val_temperature", "val_top_p", "val_top_k"):
                yield f"policy.generation.{key}", "without a validation set"
        if self.grpo.changed("max_rollout_turns") and not any(
            env.tools or env.is_stepped for env in self.env.custom.values()
        ):
            yield "grpo.max_rollout_turns", "without a tool class or a stepped environment"
        if self.updates_per_step == 1:
            for key in self.loss_fn.changed("ratio_clip_min", "ratio_clip_max", "ratio_clip_c"):
                yield f"loss_fn.{key}", "with one update a step, where the ratio is 1"
        for dataset in self.data.train + self.data.validation:
            if not self.env.sections[self.env.name_for(dataset)].renders_prompts:
                for key in dataset.changed("prompt_file", "system_prompt_file"):
                    yield f"A dataset's {key}", "on rows for an agent"
            elif dataset.changed("agent"):
                yield "A dataset's agent", "outside NeMo Gym"


def _set_keys(name: str, section: Section) -> list[str]:
    """Names each key in a section that is not at its default."""
    return changed_keys({name: type(section)().model_dump()}, {name: section.model_dump()})


def on_resume(key: str) -> OnResume:
    """Returns what happens when a run is resumed with another value for this dotted key."""
    return inherited_marker(Recipe, key, default=OnResume.NEW_RUN)


def on_replay(key: str) -> OnReplay:
    """Returns what another value for this dotted key does to a stored batch."""
    return inherited_marker(Recipe, key, default=OnReplay.NOT_MEASURED)
