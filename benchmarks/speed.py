"""Winnow's whole step beside TRL's, in alternating runs."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.measure import WINNOW, Measured, measure, seconds_of, spread
from benchmarks.workloads import WORKLOADS
from deployments.process import ALLOCATOR
from rl_core.algorithm.updates import Tokens
from rl_core.config.loading import load_recipe
from rl_core.run.plan import plan_run
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import samples_of
from rl_core.trainer.packing import plan_packs

_STEP = "timing/train/total_step_time"
_WORK = ("generation", "logprobs", "masking", "policy_training", "weight_sync")
_FAILURES = ("train/gates/rollout_failed/fired", "validation/num_failed")
EVERY_GATE = ("grpo.overlong_filtering=true", "grpo.seq_logprob_error_threshold=2.0", "guards.max_masked_fraction=null")


class Race:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.recipe = scratch, load_recipe("demo")
        self.plan = plan_run(self.recipe)
        self.environment = {"GLIBC_TUNABLES": ALLOCATOR, "WINNOW_HOME": str(scratch), "CUDA_VISIBLE_DEVICES": ""}

    def compare(self, name: str, rounds: int) -> dict[str, Any]:
        tuning = self.trl(name, "tune").result
        ours, theirs = [], []
        for number in range(rounds):
            validates = name == "short" and number == 0  # such a run goes on past the timed steps
            ours.append(self.winnow(name, validates=validates))
            theirs.append(self.trl(name, tuning["size"], *["validate"] * validates))
        count = WORKLOADS[name].steps
        steps = [step for run in ours for step in run.result["history"][:count]]
        for step in steps:
            step["timing/train/overhead"] = step[_STEP] - sum(step[f"timing/train/{stage}"] for stage in _WORK)
        seconds = [step[_STEP] for step in steps], [step for run in theirs for step in run.result["steps"][:count]]
        report = {
            "ratio": median(seconds[1]) / median(seconds[0]),
            "seconds_a_step": {"winnow": spread(seconds[0]), "trl": spread(seconds[1])},
            "stages": {stage: median(s[f"timing/train/{stage}"] for s in steps) for stage in (*_WORK, "overhead")},
            "overhead_share": median(step["timing/train/overhead"] / step[_STEP] for step in steps),
            "peak_gib": {"winnow": ours[-1].peak_gib, "trl": theirs[-1].peak_gib},
            "gflops": self._operations(ours[-1]) / sum(step[_STEP] for step in ours[-1].result["history"]) / 1e9,
            "trl_micro_batch": tuning,
        }
        if name != "short":
            return report
        history, rival = ours[0].result["history"], theirs[0].result
        accuracy = {step["step"]: step["validation/accuracy"] for step in history if "validation/accuracy" in step}
        gated = [step[_STEP] for step in self.winnow(name, *EVERY_GATE).result["history"]]
        return report | {
            "every_gate_on": {"ratio": median(seconds[1]) / median(gated), "seconds_a_step": spread(gated)},
            "to_target_accuracy": {
                "winnow": _to_target(accuracy, [step[_STEP] for step in history]),
                "trl": _to_target(rival["accuracy"], rival["steps"]),
            },
        }

    def winnow(self, name: str, *overrides: str, validates: bool = False) -> Measured:
        workload = WORKLOADS[name]
        settings = {
            "data.train.data_path": self._file(name, workloads.training_rows(workload, self.plan.chat.tokenizer)),
            "data.validation.data_path": self._file("validation", workloads.read_rows("validation")),
            "data.shuffle": False,
            "env.bench.function": f"{workloads.__file__}:{workload.reward}",
            "grpo.num_prompts_per_step": workload.prompts,
            "grpo.max_num_steps": workloads.STEPS_TO_LEARN if validates else workload.steps,
            "grpo.adv_estimator.use_leave_one_out_baseline": False,  # as TRL does
            "grpo.val_at_start": False,
            "grpo.val_at_end": False,
            "grpo.val_period": workloads.VALIDATION_PERIOD * validates,
            "policy.generation.max_new_tokens": workload.reply_tokens,
            "policy.generation.stop_token_ids": [] if workload.forced else None,
        }
        changes = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        run = measure([WINNOW, "train", "demo", *changes, *overrides, "--json"], self.environment)
        if any(step.get(key) for step in run.result["history"] for key in _FAILURES):
            sys.exit(f"Rollouts failed in {name}, so its figures would mean nothing.")
        return run

    def trl(self, name: str, *mode: object) -> Measured:
        command = [sys.executable, "-m", "benchmarks.trl_side", name, self.plan.model.precision, *mode]
        return measure(command, self.environment)

    def matrix_peak_gflops(self) -> float:
        square = torch.randn(2048, 2048).to(self.plan.model.dtype)
        return 2 * 2048**3 / min(seconds_of(lambda: square @ square) for _ in range(10)) / 1e9

    def _file(self, name: str, rows: Sequence[Mapping[str, str]]) -> str:
        path = self.scratch / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def _operations(self, run: Measured) -> float:
        """In the weights' products that Winnow really did. Attention's own are left out."""
        config, ledger = self.plan.model.config, RunFolder(Path(run.result["run_dir"])).ledger
        head = config.vocab_size * config.hidden_size
        body, total = self.plan.estimate.parameters - head, 0.0
        for table in map(ledger.table, ledger.steps()):
            samples, learns = samples_of(table), [any(values) for values in table["advantages"].to_pylist()]
            prompts = sum({sample.group_id: sample.turns[0].start for sample in samples}.values())
            total += 2 * (body * prompts + (body + head) * sum(sample.length for sample in samples))
            for backward, factor in ((True, 6), (False, 2)):
                rows = {row: Tokens.of(sample) for row, sample in enumerate(samples) if learns[row] == backward}
                (packs,) = plan_packs(rows, self.recipe.policy.sequence_packing, 1, config.hidden_size)
                total += factor * sum(body * len(pack.ids) + head * len(pack.targets) for pack in packs)
        return total


def _to_target(accuracy: Mapping[Any, float], seconds: Sequence[float]) -> dict[str, Any]:
    """Validation itself is not counted. Null if the target was not reached."""
    step = min((int(step) for step, value in accuracy.items() if value >= workloads.TARGET_ACCURACY), default=None)
    return {"step": step, "seconds": step and sum(seconds[:step]), "accuracy": accuracy}
