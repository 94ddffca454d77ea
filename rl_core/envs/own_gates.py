"""Runs the functions of the user's own gates on samples. Training and replay both measure through it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import texts_of
from rl_core.envs.protocol import RolloutFailed, clean_cause
from rl_core.envs.workers.calls import FunctionCalls
from rl_core.samples.sample import GateResult, Sample
from rl_core.system.concurrency import gather

_SHOWN_AS_THEY_ARE = ("id", "group_id", "task", "reward", "correct", "truncated", "length")
_SAMPLES_AT_ONCE = 512
"""No more samples than this are held as lists and text at a time."""


@dataclass
class OwnGates:
    calls: dict[str, FunctionCalls] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    """The hash of each gate's file."""
    sources: dict[str, dict[Path, bytes]] = field(default_factory=dict)
    """Each gate's files, by the recipe's key."""

    async def measure(
        self, samples: Sequence[Sample], parser: ReplyParser, why_no_row: str = "The sample has no row."
    ) -> list[Sample]:
        """Returns the samples with each gate's result. Those that failed or were dropped are not measured."""
        measured = list(samples)
        remaining = (number for number, sample in enumerate(samples) if not (sample.failure or sample.dropped))

        async def work() -> None:
            for number in remaining:
                sample = samples[number]
                view = _view(sample, parser, why_no_row)
                results = await gather(self._result(name, view) for name in self.calls)
                own = dict(zip(self.calls, results, strict=True))
                measured[number] = replace(sample, gate_results={**sample.gate_results, **own})

        await gather(work() for _ in range(min(len(samples), _SAMPLES_AT_ONCE)))
        return measured

    async def _result(self, name: str, view: Mapping[str, Any]) -> GateResult:
        try:
            result: GateResult = await self.calls[name].call(do="measure", sample=view)
        except RolloutFailed as error:
            return clean_cause(f"the gate {name} failed: {error}")
        return result


def gate_failures(samples: Sequence[Sample]) -> list[str]:
    """Returns a sentence for each gate that could not measure some samples, with the first cause."""
    causes: dict[str, list[str]] = {}
    for sample in samples:
        for name, result in sample.gate_results.items():
            if isinstance(result, str):
                causes.setdefault(name, []).append(result)
    return [f"On {len(found)} of {len(samples)} samples, {found[0]}" for found in causes.values()]


def _view(sample: Sample, parser: ReplyParser, why_no_row: str) -> dict[str, Any]:
    """Returns the fields of a `GateSample`."""
    texts = texts_of(sample.token_ids.tolist(), sample.turns, parser)
    view = {name: getattr(sample, name) for name in _SHOWN_AS_THEY_ARE}
    for name in ("token_ids", "generation_logprobs", "policy_logprobs", "reference_logprobs"):
        values = getattr(sample, name)
        view[name] = None if values is None else values.tolist()
    return view | {
        "prompt": texts.prompt,
        "completion": texts.completion,
        "completion_ids": sample.token_ids[sample.positions].tolist(),
        "reward_parts": {name: value for name, value in sample.reward_parts.items() if value is not None},
        "reward_info": sample.reward_info,
        "row": why_no_row if sample.row is None else sample.row,
        "turns": [vars(turn) | {"text": text} for turn, text in zip(sample.turns, texts.turns, strict=True)],
    }
