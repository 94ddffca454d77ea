"""Applies other settings to stored batches, through the functions that training uses, and with no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.metrics import Metrics, batch_metrics, prefixed
from rl_core.algorithm.rewards import select_groups
from rl_core.analysis.stored import StoredStep, dump_step, find_dumps, ledger_step
from rl_core.config.base import changed_keys
from rl_core.config.loading import Draft, load_recipe
from rl_core.config.meaning import OnReplay
from rl_core.config.recipe import Algorithm, on_replay
from rl_core.errors import BadInput
from rl_core.samples.sample import Floats, Sample
from rl_core.store.folder import RunFolder

_NOT_IN_DUMPS = {
    "truncation": ("grpo.overlong_filtering", "grpo.reward_shaping.stop_properly_penalty_coef"),
    "environment's flags": ("env.should_mask_flagged_samples",),
    "marks of malformed turns": ("grpo.invalid_tool_call_advantage", "grpo.malformed_thinking_advantage"),
}
_ROUNDING = 1e-5  # NeMo-RL stores advantages in float32


@dataclass(frozen=True)
class ReplayedStep:
    """Rows are numbered from 0, as in the ledger or the dump."""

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
    metrics: Metrics

    def counts(self) -> dict[str, int]:
        """What adds up over steps."""
        sizes = {name: len(value) if isinstance(value, list) else value for name, value in vars(self).items()}
        return {name: size for name, size in sizes.items() if isinstance(size, int) and name != "step"}


class RunSource:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.steps = run, run.ledger.steps()
        self.original: Algorithm = self.configure([])

    def configure(self, overrides: Sequence[str]) -> Algorithm:
        return load_recipe(self.run.settings, overrides)

    def read(self, step: int, config: Algorithm) -> StoredStep:
        return ledger_step(self.run.ledger, step)

    def warnings(self, config: Algorithm, overrides: Sequence[str]) -> Iterator[str]:
        was, now = self.original, config
        yield from _unreplayed(was, now, "Add --train to see what it does to the gradient.")
        if now.loss_fn.kl_in_reward and not was.loss_fn.reference_policy_kl_penalty:
            yield "The ledger lacks reference logprobs, because the run's KL penalty was 0, so the KL counts as 0."
        if now.grpo.use_dynamic_sampling and not was.grpo.use_dynamic_sampling:
            yield "The ledger lacks the further draws that dynamic sampling would have made, so steps come out short."
        if was.grpo.use_dynamic_sampling and not now.grpo.use_dynamic_sampling:
            yield "The ledger lacks the trainer's logprobs for dropped samples, so they stay dropped."


class DumpSource:
    def __init__(self, path: Path) -> None:
        self.files, self.original = find_dumps(path), Algorithm()
        self.steps = list(self.files)
        self._uneven: dict[Path, int] = {}

    def configure(self, overrides: Sequence[str]) -> Algorithm:
        draft = Draft()
        for override in overrides:
            draft.add_override(override, Path.cwd())
        return draft.build(Algorithm)

    def read(self, step: int, config: Algorithm) -> StoredStep:
        if step not in self.files:
            raise BadInput(f"There is no dump of step {step}, only of {self.steps[0]} to {self.steps[-1]}.")
        stored = dump_step(self.files[step], step, config.grpo.num_generations_per_prompt)
        if len(stored.samples) % config.grpo.num_generations_per_prompt:
            self._uneven[self.files[step]] = len(stored.samples)
        return stored

    def warnings(self, config: Algorithm, overrides: Sequence[str]) -> Iterator[str]:
        size = config.grpo.num_generations_per_prompt
        sized = self.configure([f"grpo.num_generations_per_prompt={size}"])
        yield from _unreplayed(sized, config, "It needs a model.")
        named = {*changed_keys(sized.model_dump(), config.model_dump()), *(o.partition("=")[0] for o in overrides)}
        for lacking, keys in _NOT_IN_DUMPS.items():
            yield from (f"A dump holds no {lacking}, so {key} changes nothing." for key in keys if key in named)
        if config.loss_fn.kl_in_reward:
            yield "A dump holds no reference logprobs, so the KL counts as 0."
        for file, rows in list(self._uneven.items())[:1]:
            yield (
                f"The {rows} rows of {file.name} do not divide into groups of {size}, so the advantages mean little. "
                "Give the run's grpo.num_generations_per_prompt."
            )


type Source = RunSource | DumpSource


def replay(source: Source, configs: Sequence[Algorithm], steps: Sequence[int]) -> Iterator[list[ReplayedStep]]:
    """For each step in turn, what each of `configs` makes of it. Only one step is in memory at a time."""
    for step in steps:
        by_size: dict[int, StoredStep] = {}
        results = []
        for config in configs:
            size = config.grpo.num_generations_per_prompt  # it decides a dump's groups
            stored = by_size[size] = by_size.get(size) or source.read(step, config)
            samples = reselect(stored.samples, source.original, config)
            results.append(_compare(stored, mask_batch(samples, config, stored.masked_upstream), config))
        yield results


def reselect(samples: Sequence[Sample], original: Algorithm, config: Algorithm) -> Sequence[Sample]:
    """Dynamic sampling's choice stands, unless what it rests on has changed."""
    was, now = original.grpo, config.grpo
    if not now.use_dynamic_sampling or (was.use_dynamic_sampling and was.reward_scaling == now.reward_scaling):
        return samples
    return select_groups([replace(sample, dropped=None) for sample in samples], now)


def _unreplayed(original: Algorithm, config: Algorithm, advice: str) -> Iterator[str]:
    in_reward = original.loss_fn.kl_in_reward or config.loss_fn.kl_in_reward
    for key in changed_keys(original.model_dump(), config.model_dump()):
        effect = on_replay(key)
        if effect is OnReplay.ADVANTAGES_IF_KL_IN_REWARD:
            effect = OnReplay.MASKS_OR_ADVANTAGES if in_reward else OnReplay.GRADIENT
        message = f"{key} cannot change the masks or advantages of stored samples."
        if effect is OnReplay.GRADIENT:
            yield f"{message} {advice}"
        elif effect is OnReplay.NOT_MEASURED:
            yield message
    known = set(original.warnings())
    yield from (warning for warning in config.warnings() if warning not in known)


def _compare(stored: StoredStep, batch: MaskedBatch, config: Algorithm) -> ReplayedStep:
    lengths, masked = np.array([sample.length for sample in batch.samples]), np.flatnonzero(batch.masked).tolist()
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
        advantages_changed=int((changes > _ROUNDING).sum()),
        largest_advantage_change=float(changes.max()),
        metrics=prefixed("train", batch_metrics(batch, config)),
    )


def _advantage_change(batch: MaskedBatch, row: int, before: Floats | None) -> float:
    after, sample = batch.advantages.values[batch.advantages.spans(row)], batch.samples[row]
    if before is None or not sample.length:
        return 0.0
    if len(before) != len(after):  # one side has a value for each turn, and the other for each token
        turns = [turn.end - turn.start for turn in sample.turns]
        before, after = (np.repeat(side, turns) if len(side) == len(turns) else side for side in (before, after))
    return float(np.abs(after - before).max())
