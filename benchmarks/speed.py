"""Times Winnow's whole step and TRL's, in alternating runs."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.measure import WINNOW, Measured, measure, seconds_of, spread
from benchmarks.models import save_random_model
from benchmarks.workloads import Workload
from deployments.process import ALLOCATOR
from rl_core.algorithm.updates import Tokens
from rl_core.config.loading import load_recipe
from rl_core.config.policy.trainer import SequencePacking
from rl_core.model.source import describe_model
from rl_core.run.plan import plan_run
from rl_core.samples.prefix_tree import common_length, sort_key
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import samples_of
from rl_core.trainer.packing import plan_packs

_STEP_TIME = "timing/train/total_step_time"
_STAGES = ("generation", "logprobs", "masking", "policy_training", "weight_sync")
_FAILURE_METRICS = ("train/gates/rollout_failed/fired", "validation/num_failed")
EVERY_GATE = ("grpo.overlong_filtering=true", "grpo.seq_logprob_error_threshold=2.0", "guards.max_masked_fraction=null")


class SpeedBenchmark:
    """Runs Winnow and TRL on the same workloads, and compares their time and memory."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.recipe = load_recipe("demo")
        self.plan = plan_run(self.recipe)
        self.environment = {"GLIBC_TUNABLES": ALLOCATOR, "WINNOW_HOME": str(scratch), "CUDA_VISIBLE_DEVICES": ""}

    def compare(self, name: str, workload: Workload, rounds: int) -> dict[str, Any]:
        """Runs each trainer `rounds` times on a workload, and returns the figures."""
        if workload.random_model:
            workload = replace(workload, model=str(save_random_model(workload.random_model, self.scratch / name)))
        tuning = self.trl(workload, "tune").result
        winnow_runs = []
        trl_runs = []
        for number in range(rounds):
            validates = name == "short" and number == 0  # such a run continues past the timed steps
            flags = ["validate"] if validates else []
            winnow_runs.append(self.winnow(workload, validates=validates))
            trl_runs.append(self.trl(workload, tuning["size"], *flags))

        timed_steps = workload.steps
        winnow_steps = []
        trl_seconds = []
        for winnow_run, trl_run in zip(winnow_runs, trl_runs, strict=True):
            winnow_steps.extend(winnow_run.result["history"][:timed_steps])
            trl_seconds.extend(trl_run.result["steps"][:timed_steps])
        winnow_seconds = [step[_STEP_TIME] for step in winnow_steps]
        last_run = winnow_runs[-1]
        last_run_seconds = sum(step[_STEP_TIME] for step in last_run.result["history"])
        report = {
            "ratio": median(trl_seconds) / median(winnow_seconds),
            "work": {"rounds": rounds, "steps": workload.steps, "prompts": workload.prompts},
            "seconds_a_step": {"winnow": spread(winnow_seconds), "trl": spread(trl_seconds)},
            "stages": _median_stage_seconds(winnow_steps),
            "overhead_share": median(_overhead_seconds(step) / step[_STEP_TIME] for step in winnow_steps),
            "peak_gib": {"winnow": last_run.peak_gib, "trl": trl_runs[-1].peak_gib},
            "gflops": self._operations(workload, last_run) / last_run_seconds / 1e9,
            "trl_micro_batch": tuning,
        }
        if name == "short":
            report["every_gate_on"] = self._with_every_gate(workload, median(trl_seconds))
            report["to_target_accuracy"] = _compare_time_to_target(winnow_runs[0], trl_runs[0])
        return report

    def _with_every_gate(self, workload: Workload, trl_median_seconds: float) -> dict[str, Any]:
        history = self.winnow(workload, *EVERY_GATE).result["history"]
        seconds = [step[_STEP_TIME] for step in history]
        return {"ratio": trl_median_seconds / median(seconds), "seconds_a_step": spread(seconds)}

    def winnow(self, workload: Workload, *overrides: str, validates: bool = False) -> Measured:
        """Measures one run of `winnow train` on a workload."""
        training_rows = workloads.training_rows(workload, self.plan.chat.tokenizer)
        settings = {
            "data.train.data_path": self._write_rows("train", training_rows),
            "data.validation.data_path": self._write_rows("validation", workloads.read_rows("validation")),
            "data.shuffle": False,
            "env.bench.function": f"{workloads.__file__}:{workload.reward}",
            "grpo.num_prompts_per_step": workload.prompts,
            "grpo.max_num_steps": workloads.STEPS_TO_LEARN if validates else workload.steps,
            "grpo.adv_estimator.use_leave_one_out_baseline": False,  # as TRL does
            "grpo.val_at_start": False,
            "grpo.val_at_end": False,
            "grpo.val_period": workloads.VALIDATION_PERIOD if validates else 0,
            "loss_fn.reference_policy_kl_penalty": workload.kl_penalty,
            "policy.model_name": workload.model,
            "policy.tokenizer.name": workloads.MODEL,
            "policy.sequence_packing.train_mb_tokens": self._packing(workload).train_mb_tokens,
            "policy.generation.max_new_tokens": workload.reply_tokens,
            "policy.generation.stop_token_ids": [] if workload.forced else None,
        }
        changes = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        run = measure([WINNOW, "train", "demo", *changes, *overrides, "--json"], self.environment)
        if any(step.get(key) for step in run.result["history"] for key in _FAILURE_METRICS):
            sys.exit(f"Rollouts failed on {workload}, so its figures would mean nothing.")
        return run

    def trl(self, workload: Workload, *mode: object) -> Measured:
        """Measures one run of `benchmarks.trl_side` on a workload."""
        fields = json.dumps(asdict(workload))
        command = [sys.executable, "-m", "benchmarks.trl_side", fields, self.plan.model.precision, *mode]
        return measure(command, self.environment)

    def matrix_peak_gflops(self) -> float:
        """Returns the machine's best rate in ten products of two square matrices."""
        square = torch.randn(2048, 2048).to(self.plan.model.dtype)
        fastest_seconds = min(seconds_of(lambda: square @ square) for _ in range(10))
        return 2 * 2048**3 / fastest_seconds / 1e9

    def _packing(self, workload: Workload) -> SequencePacking:
        if workload.pack_tokens:
            return SequencePacking(train_mb_tokens=workload.pack_tokens)
        return self.recipe.policy.sequence_packing

    def _write_rows(self, name: str, rows: Sequence[Mapping[str, str]]) -> str:
        path = self.scratch / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def _operations(self, workload: Workload, run: Measured) -> float:
        """Counts the floating-point operations in a run's products with weights. Attention and scans are left out."""
        model = describe_model(self.recipe.policy.model_copy(update={"model_name": workload.model}))
        config = model.config
        ledger = RunFolder(Path(run.result["run_dir"])).ledger
        head_parameters = config.vocab_size * config.hidden_size
        body_parameters = model.family.count_parameters(config, active=True) - head_parameters
        total = 0.0
        for step in ledger.steps():
            table = ledger.table(step)
            samples = samples_of(table)

            # Generation reads each prefix of the prompts once, and computes logits only for generated tokens.
            prompts = sorted((sample.token_ids[: sample.turns[0].start] for sample in samples), key=sort_key)
            prompt_tokens = sum(map(len, prompts)) - sum(common_length(*pair) for pair in pairwise(prompts))
            generated_tokens = sum(sample.length for sample in samples)
            total += 2 * body_parameters * prompt_tokens
            total += 2 * (body_parameters + head_parameters) * generated_tokens

            # A weight costs 6 operations a token with a backward pass, and 2 without.
            has_advantage = [any(values) for values in table["advantages"].to_pylist()]
            for backward, operations in ((True, 6), (False, 2)):
                rows = {row: Tokens.of(sample) for row, sample in enumerate(samples) if has_advantage[row] == backward}
                (packs,) = plan_packs(rows, self._packing(workload), 1, config.hidden_size)
                for pack in packs:
                    total += operations * (body_parameters * len(pack.ids) + head_parameters * len(pack.targets))
        return total


def _overhead_seconds(step: Mapping[str, float]) -> float:
    """Returns the part of a step's time that is spent outside its stages."""
    return step[_STEP_TIME] - sum(step[f"timing/train/{stage}"] for stage in _STAGES)


def _median_stage_seconds(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    medians = {}
    for stage in _STAGES:
        medians[stage] = median(step[f"timing/train/{stage}"] for step in steps)
    medians["overhead"] = median(_overhead_seconds(step) for step in steps)
    return medians


def _compare_time_to_target(winnow_run: Measured, trl_run: Measured) -> dict[str, Any]:
    history = winnow_run.result["history"]
    accuracy = {step["step"]: step["validation/accuracy"] for step in history if "validation/accuracy" in step}
    return {
        "winnow": _time_to_target(accuracy, [step[_STEP_TIME] for step in history]),
        "trl": _time_to_target(trl_run.result["accuracy"], trl_run.result["steps"]),
    }


def _time_to_target(accuracy: Mapping[Any, float], seconds: Sequence[float]) -> dict[str, Any]:
    """Returns the first step that reached the target accuracy, and the time until then without validation.

    Both are None if the target was not reached.
    """
    reached = [int(step) for step, value in accuracy.items() if value >= workloads.TARGET_ACCURACY]
    if not reached:
        return {"step": None, "seconds": None, "accuracy": accuracy}
    step = min(reached)
    return {"step": step, "seconds": sum(seconds[:step]), "accuracy": accuracy}
