"""Runs both sides of a workload, each in a process of its own, so that each has the whole card."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any

from benchmarks.gpu.workloads import Steps, Training

ROOT = Path(__file__).parents[2]


class SideFailed(Exception):
    """A side's process ended with an error."""


@dataclass
class Bench:
    scratch: Path
    output: Path
    step_overrides: Sequence[str] = ()
    training_overrides: Sequence[str] = ()
    trl_environment: Mapping[str, str] = field(default_factory=dict)
    _trl_results: dict[Steps, dict[str, Any]] = field(default_factory=dict)

    def compare(self, name: str, work: Steps | Training) -> dict[str, Any]:
        """Returns each side's measurements, and the `figure` that has a target."""
        (self.output / f"{name}.log").write_text("")
        return self._steps(name, work) if isinstance(work, Steps) else self._training(name, work)

    def _steps(self, name: str, work: Steps) -> dict[str, Any]:
        model = self._model(name, work.model, work.mean_reply_tokens)
        winnow = self._call(name, "winnow_steps:time_steps", work, model, self._folder(), self.step_overrides)
        trl = self._trl(name, work, model)
        return {"figure": fmean(trl["steps"]) / fmean(winnow["steps"]), "winnow": winnow, "trl": trl}

    def _trl(self, name: str, work: Steps, model: Path) -> dict[str, Any]:
        """TRL carries no groups, so two workloads that differ only in those share its measurement."""
        same_work = replace(work, carried_groups=0)
        if same_work not in self._trl_results:
            tuned = self._call(name, "trl_steps:tune", work, model, self._folder())
            arguments = work, model, self._folder(), tuned["size"]
            timed = self._call(name, "trl_steps:time_steps", *arguments, environment=self.trl_environment)
            self._trl_results[same_work] = timed | {"micro_batch": tuned}
        return self._trl_results[same_work]

    def _training(self, name: str, work: Training) -> dict[str, Any]:
        model = self._model(name, work.model)
        winnow = self._call(name, "training:time_winnow", work, model, self._folder(), self.training_overrides)
        transformers = self._call(name, "training:time_transformers", work, model)
        return {"figure": winnow["tokens_per_second"], "winnow": winnow, "transformers": transformers}

    def _model(self, name: str, model: str, mean_reply_tokens: int | None = None) -> Path:
        folder = self.scratch / (f"{model}-ends" if mean_reply_tokens else model)
        if not folder.exists():
            self._call(name, "models:save_model", model, folder, mean_reply_tokens)
        return folder

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def _call(self, name: str, function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Any:
        """Calls a function of this package in a new process, whose output goes to the workload's log."""
        print(f"{name}: {function}", flush=True)
        result = self._folder() / "result.json"
        log = self.output / f"{name}.log"
        settings = {"WINNOW_HOME": str(self.output / "home"), "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
        with log.open("a") as output:
            done = subprocess.run(
                [sys.executable, "-m", f"{__package__}.comparison", f"{__package__}.{function}", result],
                input=pickle.dumps(arguments),
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env={**os.environ, **settings, **(environment or {})},
            )
        if not result.exists():
            raise SideFailed(f"{function} ended with the status {done.returncode}. Its output is in {log}.")
        return json.loads(result.read_text())


if __name__ == "__main__":
    returned = resolve_name(sys.argv[1])(*pickle.load(sys.stdin.buffer))
    Path(sys.argv[2]).write_text(json.dumps(returned))
