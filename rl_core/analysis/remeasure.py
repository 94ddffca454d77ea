"""Applies the user's own gates to the samples of a run that never had them, or had other code for them."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rl_core.analysis.stored_rows import StoredRows
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import stored_parser
from rl_core.config.recipe import Recipe
from rl_core.config.user_code import CustomGate
from rl_core.envs.own_gates import OwnGates, gate_failures
from rl_core.envs.registry import start_gates
from rl_core.errors import BadInput
from rl_core.samples.sample import GateResult, Sample
from rl_core.store.folder import RunFolder
from rl_core.system.files import hash_content
from rl_core.system.machine import home

_NO_ROW = "`row` needs the run's training data."


class GateReplay:
    """Keeps the workers of the gates that a replay has had to start. It must be closed."""

    def __init__(self, run: RunFolder, original: Recipe) -> None:
        self.run = run
        self.original = original
        self.warnings: list[str] = []
        self._runner = asyncio.Runner()
        self._stack = AsyncExitStack()
        self._started: dict[tuple[str, str], OwnGates] = {}
        self._rows: StoredRows | None = None
        self._samples: Sequence[Sample] = ()
        self._results: dict[tuple[str, str], list[GateResult | None]] = {}
        """The results for `_samples`, by the gate's name and function. A sweep of thresholds needs them once."""

    def measure(self, samples: Sequence[Sample], recipe: Recipe, *, regraded: bool = False) -> Sequence[Sample]:
        """Returns the samples with the results of the recipe's gates.

        Stored results are used where they hold. They do not for samples that were `regraded`: a gate sees the reward.
        """
        if samples is not self._samples:
            self._samples = samples
            self._results = {}
        for name, gate in recipe.course.gates.items():
            if self._is_stored(name, gate) and not regraded:
                continue
            if (name, gate.function) not in self._results:
                self._results[name, gate.function] = self._run_gate(name, gate, recipe)
            samples = [
                sample if result is None else replace(sample, gate_results={**sample.gate_results, name: result})
                for sample, result in zip(samples, self._results[name, gate.function], strict=True)
            ]
        return samples

    def close(self) -> None:
        if self._started:
            self._runner.run(self._stack.aclose())
        self._runner.close()

    @cached_property
    def _parser(self) -> ReplyParser:
        return stored_parser(self.run.tokenizer)

    def _is_stored(self, name: str, gate: CustomGate) -> bool:
        stored = self.original.course.gates.get(name)
        if stored is None or (stored.function, stored.timeout_s) != (gate.function, gate.timeout_s):
            return False
        file = Path(gate.function.rpartition(":")[0])
        recorded = self.run.manifest.gate_hashes.get(name, "").split("+")
        if file.suffix == ".py" and file.is_file() and hash_content(file) not in recorded:
            self.warnings.append(f"{file} has changed since the run, so the gate {name} measured the samples again.")
            return False
        return True

    def _run_gate(self, name: str, gate: CustomGate, recipe: Recipe) -> list[GateResult | None]:
        """Missing data is an error only if the gate reads a row."""
        if (name, gate.function) not in self._started:
            starting = self._stack.enter_async_context(start_gates({name: gate}, home() / "logs"))
            self._started[name, gate.function] = self._runner.run(starting)
        samples = [replace(sample, gate_results={}) for sample in self._samples]
        why_no_row = ""
        try:
            self._rows = self._rows or StoredRows(self.run, recipe)
            samples = [
                replace(sample, row=self._rows.prompt_of(sample.prompt_id, sample.environment).row)
                for sample in samples
            ]
        except BadInput as error:
            why_no_row = f"{_NO_ROW} {error}"
        measured = self._runner.run(self._started[name, gate.function].measure(samples, self._parser, why_no_row))
        results = [sample.gate_results.get(name) for sample in measured]
        if why_no_row and any(_NO_ROW in str(result) for result in results):
            raise BadInput(f"{recipe.course.key}.gates.{name}: {why_no_row}")
        self.warnings += gate_failures(measured)
        return results
