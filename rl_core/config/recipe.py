"""The whole recipe, and the rules that span its sections."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from rl_core.config.algorithm import Grpo, Loss
from rl_core.config.base import Key, Section, require
from rl_core.config.data import Data
from rl_core.config.environments import Env, EnvSection
from rl_core.config.meaning import OnReplay, OnResume, inherited_marker
from rl_core.config.policy import Cluster, Policy
from rl_core.errors import nearest
from rl_core.samples.gates import gates_for


class Checkpointing(Section):
    """When checkpoints are saved, and which are kept."""

    enabled: bool = True
    """Save checkpoints. Even if false, a run leaves its final weights, and one that ends early saves a checkpoint."""
    save_period: PositiveInt = 10
    """The number of steps between checkpoints. The last step is saved too."""
    keep_top_k: NonNegativeInt = 1
    """How many checkpoints to keep beside the latest: the best, and then the most recent. A validation that is among
    the best is always saved."""
    metric_name: str | None = None
    """The metric that ranks checkpoints. Null means `validation/accuracy`, or `train/reward` without validation."""
    higher_is_better: bool = True
    """Whether a higher value of `metric_name` makes a checkpoint better."""
    checkpoint_must_save_by: str | None = None
    """A time as `DD:HH:MM:SS`. The run saves and stops before it has run so long, and its next start resumes it."""

    @field_validator("checkpoint_must_save_by", mode="before")
    @classmethod
    def _check_time_limit(cls, text: object) -> object:
        is_time = isinstance(text, str) and re.fullmatch(r"\d{1,3}(:\d{1,2}){3}", text) and text.strip("0:")
        require(text is None or is_time, 'write a time above zero as DD:HH:MM:SS, in quotes: "00:03:45:00".')
        return text

    @property
    def time_limit(self) -> timedelta | None:
        if self.checkpoint_must_save_by is None:
            return None
        days, hours, minutes, seconds = map(int, self.checkpoint_must_save_by.split(":"))
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        keys = ("save_period", "keep_top_k", "metric_name", "higher_is_better")
        return self.unused_unless(self.enabled, "unless `enabled` is true", *keys)


class Guards(Section):
    """The limits that stop a run whose steps keep going wrong."""

    max_masked_fraction: float | None = Field(0.95, ge=0, lt=1)
    """A step is bad if gates mask more than this share of its samples. Null turns this guard off."""
    max_logprob_error: float | None = Field(1.5, gt=1)
    """A step is bad if its median logprob error is above this. For a sample n steps old, the limit is this^(n + 1)."""
    patience: PositiveInt = 5
    """The run stops after this many steps in a row that are bad in the same way, or whose gradient is not finite."""


class Mlflow(Section):
    """Where a run is tracked in MLflow."""

    experiment_name: str = "winnow"
    """The MLflow experiment, which is created if it does not exist."""
    run_name: str | None = None
    """The run's name in Winnow, MLflow and Prefect. Null means the recipe's name and the overrides."""
    tracking_uri: str | None = None
    """The MLflow server or database. Null means `MLFLOW_TRACKING_URI`, or else a database under `WINNOW_HOME`."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags for the MLflow run, in addition to those that Winnow sets."""
    traces_per_step: int = Field(4, ge=0, le=100)
    """How many of each step's rollouts become MLflow traces. Each gate that masked has its turn first."""


class Logger(Section):
    """Where a run's metrics are sent."""

    mlflow: Mlflow = Mlflow()


class Algorithm(Section):
    """The part of a recipe that decides masks, advantages and loss. It needs neither a model nor data."""

    grpo: Grpo = Grpo()
    loss_fn: Annotated[Loss, OnReplay.GRADIENT] = Loss()
    env: Env = Env()

    @property
    def environments(self) -> list[str]:
        """The names of the environments in use. Without data, those are all."""
        return list(self.env.sections)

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
    def samples_per_update(self) -> int:
        return self.policy.train_global_batch_size or self.grpo.samples_per_step

    @property
    def updates_per_step(self) -> int:
        return self.grpo.samples_per_step // self.samples_per_update

    @property
    def environments(self) -> list[str]:
        """The names of the environments that some dataset uses."""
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
        return "validation/accuracy" if self.data.has_validation else "train/reward"

    @property
    def validates_at_start(self) -> bool:
        return self.data.has_validation and self.grpo.val_at_start is not False

    def validates_at(self, step: int, *, last: bool) -> bool:
        """Returns whether validation runs after this step."""
        if not self.data.has_validation:
            return False
        periodic = self.grpo.val_period > 0 and step % self.grpo.val_period == 0
        return periodic or (last and self.grpo.val_at_end is not False)

    def saves_at(self, step: int, *, last: bool) -> bool:
        """Returns whether a checkpoint is due after this step."""
        return self.checkpointing.enabled and (last or step % self.checkpointing.save_period == 0)

    @model_validator(mode="after")
    def _check_updates(self) -> Self:
        require(
            self.grpo.samples_per_step % self.samples_per_update == 0,
            f"policy.train_global_batch_size ({self.samples_per_update}) must divide the "
            f"{self.grpo.samples_per_step} samples of a step.",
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
                self.data.has_validation or not getattr(self.grpo, key),
                f"grpo.{key} asks for validation, but there is no data.validation or split_validation_size.",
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
        for name, section in self.env.sections.items():
            if name not in self.environments and section.changed():
                yield f"env.{name}", "because no dataset has that env_name"
        if self.policy.generation.backend == "transformers" or self.policy.generation.vllm_cfg.urls:
            for key in self.cluster.changed("generator_pool"):
                yield f"cluster.{key}", "unless Winnow starts vLLM servers"
        if not self.data.has_validation:
            for key in self.grpo.changed("max_val_samples", "val_num_generations_per_prompt"):
                yield f"grpo.{key}", "without a validation set"
            for key in self.policy.generation.changed("val_temperature", "val_top_p", "val_top_k"):
                yield f"policy.generation.{key}", "without a validation set"
        if self.grpo.changed("max_rollout_turns") and not any(env.tools for env in self.env.custom.values()):
            yield "grpo.max_rollout_turns", "without a tool environment"
        if self.updates_per_step == 1:
            for key in self.loss_fn.changed("ratio_clip_min", "ratio_clip_max", "ratio_clip_c"):
                yield f"loss_fn.{key}", "with one update a step, where the ratio is 1"
        for dataset in self.data.train + self.data.validation:
            if not self.env.sections[self.env.name_for(dataset)].renders_prompts:
                for key in dataset.changed("prompt_file", "system_prompt_file"):
                    yield f"A dataset's {key}", "on rows for an agent"
            elif dataset.changed("agent"):
                yield "A dataset's agent", "outside NeMo Gym"


def on_resume(key: str) -> OnResume:
    """Returns what happens when a run is resumed with another value for this dotted key."""
    return inherited_marker(Recipe, key, default=OnResume.NEW_RUN)


def on_replay(key: str) -> OnReplay:
    """Returns what another value for this dotted key does to a stored batch."""
    return inherited_marker(Recipe, key, default=OnReplay.NOT_MEASURED)
