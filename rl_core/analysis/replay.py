"""Applies other settings to stored batches, through the functions that training uses, and with no model."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.metrics import Metrics, batch_metrics, prefixed
from rl_core.algorithm.reward_errors import settle_reward_errors
from rl_core.algorithm.rewards import select_groups, weighted_sum
from rl_core.analysis.best import resolve_step
from rl_core.analysis.stored import StoredStep, dump_step, find_dumps, ledger_step
from rl_core.config.base import changed_keys, flatten
from rl_core.config.draft import Draft
from rl_core.config.loading import load_recipe
from rl_core.config.meaning import OnReplay
from rl_core.config.objectives.sections import OBJECTIVE_SECTIONS
from rl_core.config.recipe import Algorithm, Recipe, on_replay
from rl_core.errors import BadInput
from rl_core.samples.sample import Floats, Sample
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger
from rl_core.store.replayed import ReplayedLedger

if TYPE_CHECKING:
    from rl_core.analysis.regrade.grader import Regrader
    from rl_core.analysis.remeasure import GateReplay

# What a NeMo-RL dump does not record, and the keys that need it.
_NOT_IN_DUMPS = {
    "truncation": ("grpo.overlong_filtering", "grpo.reward_shaping.stop_properly_penalty_coef"),
    "environment's flags": ("env.should_mask_flagged_samples",),
    "marks of malformed turns": ("grpo.invalid_tool_call_advantage", "grpo.malformed_thinking_advantage"),
}
_REGRADED_KEYS = ("env.", "data.", "grpo.random_rewards")
_ADVANTAGE_TOLERANCE = 1e-5  # NeMo-RL stores advantages in float32.


@dataclass(frozen=True)
class ReplayedStep:
    """What other settings do to one stored step. Rows are numbered from 0, as in the ledger or the dump."""

    step: int
    samples: int
    masked: list[int]
    reasons: dict[int, list[str]]
    masked_correct: int
    newly_trained: list[int]
    no_longer_trained: list[int]
    trained_tokens_before: int
    trained_tokens: int
    advantages_changed: int
    largest_advantage_change: float
    changed_rewards: int
    changed_signs: list[int]
    """The rows whose advantage was positive and is now negative, or the other way round."""
    newly_correct: int
    no_longer_correct: int
    metrics: Metrics

    def counts(self) -> dict[str, int]:
        """Returns the counts that can be summed over steps. A list of rows counts as its length."""
        counts = {}
        for name, value in vars(self).items():
            if isinstance(value, list):
                counts[name] = len(value)
            elif isinstance(value, int) and name != "step":
                counts[name] = value
        return counts


class RunSource:
    """Reads the steps to replay from the ledger of a Winnow run. With `regrade`, it grades the replies again."""

    def __init__(self, run: RunFolder, *, regrade: bool = False) -> None:
        self.run = run
        self.steps = run.ledger.steps()
        self.original = load_recipe(run.settings)
        self._regrade = regrade
        self._gates: GateReplay | None = None
        self._regraders: dict[str, Regrader] = {}

    def configure(self, overrides: Sequence[str]) -> Recipe:
        """Returns the run's settings with the overrides applied. A regrade takes the run's copy of a missing file."""
        config = load_recipe(self.run.settings, overrides)
        if self._regrade and (copies := list(_copies_of_missing_code(self.run, self.original, config))):
            return load_recipe(self.run.settings, [*overrides, *copies])
        return config

    def regrader(self, config: Algorithm) -> "Regrader":
        from rl_core.analysis.regrade.grader import Regrader  # It loads the code of workers and datasets.

        assert isinstance(config, Recipe)
        rewards = config.model_dump_json(include={"env", "data"})
        if rewards not in self._regraders:
            self._regraders[rewards] = Regrader(self.run, self.original, config)
        return self._regraders[rewards]

    def step_named(self, name: str) -> int:
        return resolve_step(self.run, name)

    def read(self, step: int, config: Algorithm) -> StoredStep:
        return ledger_step(self.run.ledger, step)

    def samples_under(self, config: Algorithm, stored: StoredStep) -> Sequence[Sample]:
        """Returns a step's samples as they would have reached the gates, with these settings."""
        assert isinstance(config, Recipe)
        if config.changed(*OBJECTIVE_SECTIONS) != self.original.changed(*OBJECTIVE_SECTIONS):
            raise BadInput("A replay has only the samples and logprobs of the run's own objective, so it keeps that.")
        samples: Sequence[Sample]
        if self._regrade:
            samples = self.regrader(config).grade(stored.samples)
            regraded = list(map(_grade, samples)) != list(map(_grade, stored.samples))
            samples = _reselect(samples, self.original, config, regraded=regraded)
            return self._measure(samples, config, regraded=regraded)
        _refuse_other_rewards(self.original, config)
        samples = _reweigh(self._measure(stored.samples, config), self.original, config)
        return _reselect(settle_reward_errors(samples, config.env), self.original, config)

    def _measure(self, samples: Sequence[Sample], config: Recipe, *, regraded: bool = False) -> Sequence[Sample]:
        if not config.course.gates:
            return samples
        from rl_core.analysis.remeasure import GateReplay  # It loads the code of workers and datasets.

        self._gates = self._gates or GateReplay(self.run, self.original)
        return self._gates.measure(samples, config, regraded=regraded)

    def close(self) -> None:
        for started in filter(None, [self._gates, *self._regraders.values()]):
            started.close()

    def warnings(self, config: Algorithm, overrides: Sequence[str]) -> Iterator[str]:
        """Yields a warning for each changed setting whose effect the ledger cannot show."""
        original = self.original
        yield from self._gates.warnings if self._gates else ()
        for regrader in self._regraders.values():
            yield from regrader.warnings()
        advice = "Add --train to see what it does to the gradient."
        yield from _unreplayed(original, config, advice, _REGRADED_KEYS if self._regrade else ())
        if config.loss_fn.kl_reward_coefficient and not original.loss_fn.reference_policy_kl_penalty:
            yield "The ledger lacks reference logprobs, because the run's KL penalty was 0, so the KL counts as 0."
        if config.grpo.use_dynamic_sampling and not original.grpo.use_dynamic_sampling:
            yield "The ledger lacks the further draws that dynamic sampling would have made, so steps come out short."
        if original.grpo.use_dynamic_sampling and not config.grpo.use_dynamic_sampling:
            yield "The ledger lacks the trainer's logprobs for dropped samples, so they stay dropped."


class DumpSource:
    """Reads the steps to replay from NeMo-RL's dumps, which record neither the settings nor the groups."""

    def __init__(self, path: Path) -> None:
        self.files = find_dumps(path)
        self.original = self.configure([])
        self.steps = list(self.files)
        self._uneven_files: dict[Path, int] = {}  # The row count of each file that does not divide into groups.

    def configure(self, overrides: Sequence[str]) -> Algorithm:
        """Returns NeMo-RL's mathematics, and otherwise the default settings, with the overrides applied."""
        draft = Draft({"grpo": {"adv_estimator": {"std_of": "others"}}})
        for override in overrides:
            draft.add_override(override, Path.cwd())
        config = draft.build(Algorithm)
        if config.changed(*OBJECTIVE_SECTIONS):
            raise BadInput("A dump is replayed by its rewards, so it takes no sft, dpo or distillation section.")
        if config.grpo.gates or config.grpo.adv_estimator.name == "gdpo":
            raise BadInput("A dump holds neither text for grpo.gates nor the parts of a reward for gdpo.")
        return config

    def step_named(self, name: str) -> int:
        if not name.isdecimal():
            raise BadInput(f"A dump's step is a number, not {name!r:.60}.")
        return int(name)

    def read(self, step: int, config: Algorithm) -> StoredStep:
        if step not in self.files:
            raise BadInput(f"There is no dump of step {step}, only of {self.steps[0]} to {self.steps[-1]}.")
        file = self.files[step]
        group_size = config.grpo.num_generations_per_prompt
        stored = dump_step(file, step, group_size)
        if len(stored.samples) % group_size:
            self._uneven_files[file] = len(stored.samples)
        return stored

    def samples_under(self, config: Algorithm, stored: StoredStep) -> Sequence[Sample]:
        return _reselect(stored.samples, self.original, config)

    def close(self) -> None:
        pass

    def warnings(self, config: Algorithm, overrides: Sequence[str]) -> Iterator[str]:
        """Yields a warning for each setting whose effect a dump cannot show. Call it after the steps are read."""
        group_size = config.grpo.num_generations_per_prompt
        defaults = self.configure([f"grpo.num_generations_per_prompt={group_size}"])
        yield from _unreplayed(defaults, config, "It needs a model.")
        given_keys = set(changed_keys(defaults.model_dump(), config.model_dump()))
        given_keys.update(override.partition("=")[0] for override in overrides)
        for missing, keys in _NOT_IN_DUMPS.items():
            for key in keys:
                if key in given_keys:
                    yield f"A dump holds no {missing}, so {key} changes nothing."
        if config.loss_fn.kl_reward_coefficient:
            yield "A dump holds no reference logprobs, so the KL counts as 0."
        if self._uneven_files:
            file, rows = next(iter(self._uneven_files.items()))
            yield (
                f"The {rows} rows of {file.name} do not divide into groups of {group_size}, so the advantages mean "
                "little. Give the run's grpo.num_generations_per_prompt."
            )


type Source = RunSource | DumpSource


def replay(
    source: Source, configs: Sequence[Algorithm], steps: Sequence[int], ledger: Ledger | None = None
) -> Iterator[list[ReplayedStep]]:
    """Yields, for each step, its result under each of `configs`. Only one step is in memory at a time.

    `ledger` gets the batches of the first config.
    """
    for step in steps:
        by_group_size: dict[int, StoredStep] = {}  # The group size decides how a dump is read.
        results: list[ReplayedStep] = []
        for config in configs:
            group_size = config.grpo.num_generations_per_prompt
            if group_size not in by_group_size:
                by_group_size[group_size] = source.read(step, config)
            stored = by_group_size[group_size]
            samples = source.samples_under(config, stored)
            batch = mask_batch(samples, config, stored.masked_upstream)
            if ledger and not results:
                ledger.write(step, batch)
            results.append(_compare(stored, samples, batch, config))
        yield results


@contextmanager
def scratch_ledger(run: RunFolder) -> Iterator[ReplayedLedger]:
    """Yields an empty ledger for a replay of the run, which is deleted after the block."""
    with tempfile.TemporaryDirectory(prefix="winnow-replay-") as folder:
        yield ReplayedLedger(Path(folder), run.ledger)


def _copies_of_missing_code(run: RunFolder, original: Recipe, config: Recipe) -> Iterator[str]:
    """Yields an override for each reward or gate whose file is gone, which names the run's copy."""
    before = flatten(original.model_dump(include={"env", "grpo"}))
    for key, target in flatten(config.model_dump(include={"env", "grpo"})).items():
        if key.endswith(".function") and target and target == before.get(key):
            file, _, name = target.rpartition(":")
            copy = run.code.copy_of(key.removesuffix(".function"), Path(file))
            if copy and not Path(file).exists():
                yield f"{key}={json.dumps(f'{copy}:{name}')}"


def _grade(sample: Sample) -> tuple[Any, ...]:
    """Returns what a reward says of a sample, in a form in which NaN equals NaN."""
    parts = {name: value for name, value in sample.reward_parts.items() if value is not None}
    return repr(float(sample.reward)), sample.correct, sample.failure, parts, sample.reward_info


def _refuse_other_rewards(original: Recipe, config: Recipe) -> None:
    """A replay has only the stored rewards. It can weigh their parts otherwise, and leave parts out."""
    for name, section in config.env.sections.items():
        before = original.env.sections.get(name)
        is_same_code = before and section.functions.items() <= before.functions.items()
        if not is_same_code or getattr(section, "tools", None) != getattr(before, "tools", None):
            raise BadInput(f"The code of env.{name} cannot change unless --regrade has the replies graded again.")
    for key in changed_keys(original.model_dump(), config.model_dump()):
        if key.endswith((".env_name", ".output_key")):
            raise BadInput(f"{key} cannot change unless --regrade has the replies graded again.")


def _reweigh(samples: Sequence[Sample], original: Algorithm, config: Algorithm) -> Sequence[Sample]:
    """Sums the parts of each reward again if their weights have changed. A part that was removed counts as 0."""
    new_weights = {}
    for name in _reweighed_environments(original, config):
        removed = original.env.weights(name) if config.env.sections[name].lists_all_parts else {}
        new_weights[name] = dict.fromkeys(removed, 0.0) | config.env.weights(name)
    return [
        replace(sample, reward=weighted_sum(sample.reward_parts, new_weights[sample.environment]))
        if sample.reward_parts and sample.environment in new_weights
        else sample
        for sample in samples
    ]


def _reweighed_environments(original: Algorithm, config: Algorithm) -> list[str]:
    return [name for name in config.env.sections if original.env.weights(name) != config.env.weights(name)]


def _reselect(
    samples: Sequence[Sample], original: Algorithm, config: Algorithm, *, regraded: bool = False
) -> Sequence[Sample]:
    """Applies dynamic sampling again if `config` turns it on or ranks rewards differently.

    Otherwise the samples that the run dropped stay dropped.
    """
    if not config.grpo.use_dynamic_sampling:
        return samples
    before, after = ((each.grpo.reward_scaling, each.grpo.adv_estimator.name == "gdpo") for each in (original, config))
    has_other_rewards = regraded or _reweighed_environments(original, config)
    if original.grpo.use_dynamic_sampling and before == after and not has_other_rewards:
        return samples
    restored = [replace(sample, dropped=None) for sample in samples]
    return select_groups(restored, config.grpo)


def _unreplayed(original: Algorithm, config: Algorithm, advice: str, shown: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields a warning for each changed key that a replay cannot show, and then the new warnings of `config` itself.

    `advice` is added for a key that can change the gradient. Keys that begin with one of `shown` get no warning.
    """
    kl_reward_coefficient = original.loss_fn.kl_reward_coefficient or config.loss_fn.kl_reward_coefficient
    for key in changed_keys(original.model_dump(), config.model_dump()):
        effect = OnReplay.MASKS_OR_ADVANTAGES if key.startswith(shown) else on_replay(key)
        if effect is OnReplay.ADVANTAGES_IF_KL_IN_REWARD:
            effect = OnReplay.MASKS_OR_ADVANTAGES if kl_reward_coefficient else OnReplay.GRADIENT
        message = f"{key} cannot change the masks or advantages of stored samples."
        if effect is OnReplay.GRADIENT:
            yield f"{message} {advice}"
        elif effect is OnReplay.NOT_MEASURED:
            yield message
    known = set(original.warnings())
    yield from (warning for warning in config.warnings() if warning not in known)


def _compare(stored: StoredStep, samples: Sequence[Sample], batch: MaskedBatch, config: Algorithm) -> ReplayedStep:
    """`samples` are those that went into the batch. As in `stored`, none has failed because of a gate."""
    old_rewards, new_rewards = (np.array([each.reward for each in side]) for side in (stored.samples, samples))
    was_correct, is_correct = (np.array([each.correct for each in side]) for side in (stored.samples, samples))
    lengths = np.array([sample.length for sample in batch.samples])
    masked = np.flatnonzero(batch.masked).tolist()
    changes = np.array([_advantage_change(batch, row, before) for row, before in enumerate(stored.advantages)])
    return ReplayedStep(
        step=stored.step,
        samples=len(batch.samples),
        masked=masked,
        reasons={row: batch.reasons[row] for row in masked},
        masked_correct=sum(batch.samples[row].correct for row in masked),
        newly_trained=np.flatnonzero(batch.trained & ~stored.trained).tolist(),
        no_longer_trained=np.flatnonzero(stored.trained & ~batch.trained).tolist(),
        trained_tokens_before=int(lengths[stored.trained].sum()),
        trained_tokens=int(lengths[batch.trained].sum()),
        advantages_changed=int((changes > _ADVANTAGE_TOLERANCE).sum()),
        largest_advantage_change=float(changes.max()),
        changed_rewards=int((~np.isclose(old_rewards, new_rewards, rtol=0, atol=0, equal_nan=True)).sum()),
        changed_signs=[row for row, before in enumerate(stored.advantages) if _changes_sign(batch, row, before)],
        newly_correct=int((is_correct & ~was_correct).sum()),
        no_longer_correct=int((was_correct & ~is_correct).sum()),
        metrics=prefixed("train", batch_metrics(batch, config)),
    )


def _changes_sign(batch: MaskedBatch, row: int, before: Floats | None) -> bool:
    """Compares the advantages of a row's first token. One that is 0 but for rounding has no sign."""
    if before is None or not batch.samples[row].length:
        return False
    pair = before[0], batch.advantages.values[batch.advantages.spans(row)][0]
    return bool(min(pair) < -_ADVANTAGE_TOLERANCE and max(pair) > _ADVANTAGE_TOLERANCE)


def _advantage_change(batch: MaskedBatch, row: int, before: Floats | None) -> float:
    """Returns the largest difference between a row's stored advantages and its replayed ones."""
    sample = batch.samples[row]
    if before is None or not sample.length:
        return 0.0
    after = batch.advantages.values[batch.advantages.spans(row)]
    if len(before) != len(after):  # One side has a value for each turn, and the other for each token.
        before = _per_token(before, sample)
        after = _per_token(after, sample)
    return float(np.abs(after - before).max())


def _per_token(advantages: Floats, sample: Sample) -> Floats:
    """Repeats each turn's advantage for the turn's tokens, unless there is already a value for each token."""
    if len(advantages) != len(sample.turns):
        return advantages
    turn_lengths = [turn.end - turn.start for turn in sample.turns]
    return np.repeat(advantages, turn_lengths)
