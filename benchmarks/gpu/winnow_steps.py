"""Times whole steps of `winnow train`."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import workloads
from benchmarks.gpu.batches import random_questions
from benchmarks.gpu.workloads import Steps
from rl_core.store.folder import all_runs
from rl_core.system.machine import python_module

_WINNOW = python_module("deployments.cli")
_TIMING = "timing/train/"


def time_steps(work: Steps, model: Path, scratch: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Leaves out the first step. With carried groups it times twice as many, and leaves out the last one too.

    The first step then starts more groups than it trains on, and the last one fewer.
    """
    timed_steps = 2 * work.timed_steps if work.carried_groups else work.timed_steps
    steps = 1 + timed_steps + bool(work.carried_groups)
    questions = random_questions(work.prompts * steps + work.carried_groups, work.prompt_tokens)
    data = scratch / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": question, "answer": "1"}) + "\n" for question in questions))
    recipe = scratch / "recipe.yaml"
    recipe.write_text(json.dumps(_recipe(work, model, data, steps)))
    subprocess.run([*_WINNOW, "train", recipe, *overrides], check=True)

    run = all_runs()[-1]
    timed = [entry for entry in run.journal.history() if 2 <= entry["step"] <= 1 + timed_steps]
    _require_full_work(timed, work)
    stages = {name.removeprefix(_TIMING) for entry in timed for name in entry if name.startswith(_TIMING)}
    manifest = run.manifest
    explained = subprocess.run([*_WINNOW, "explain", run.path], check=True, stdout=subprocess.PIPE, text=True)
    return {
        "steps": [entry[f"{_TIMING}total_step_time"] for entry in timed],
        "stages": {stage: fmean(entry.get(_TIMING + stage, 0) for entry in timed) for stage in sorted(stages)},
        "reply_tokens": fmean(entry["train/mean_gen_tokens_per_sample"] for entry in timed),
        "logprob_error": max(entry["train/token_mult_prob_error"] for entry in timed),
        "hardware": manifest.hardware,
        "choices": manifest.choices | manifest.kernels,
        "fallbacks": manifest.fallbacks | manifest.kernel_fallbacks,
        "explain": explained.stdout.splitlines(),
    }


def _recipe(work: Steps, model: Path, data: Path, steps: int) -> dict[str, Any]:
    """The pack size and vLLM's share of the card keep their defaults."""
    generation: dict[str, Any] = {"backend": "vllm", "max_new_tokens": work.reply_tokens}
    if not work.mean_reply_tokens:
        generation["stop_token_ids"] = []
    grpo = {"num_prompts_per_step": work.prompts, "num_generations_per_prompt": work.group_size, "max_num_steps": steps}
    loss: dict[str, Any] = {"reference_policy_kl_penalty": 0.0}
    if work.carried_groups:
        grpo["carry_over_groups"] = work.carried_groups
        loss["use_importance_sampling_correction"] = True
    return {
        "policy": {
            "model_name": str(model),
            "precision": work.precision,
            "max_total_sequence_length": work.context,
            "generation": generation,
        },
        "data": {"train": {"data_path": str(data)}, "shuffle": False},
        "env": {"bench": {"function": f"{workloads.__file__}:arbitrary"}},
        "grpo": grpo,
        "loss_fn": loss,
        "checkpointing": {"enabled": False},
    }


def _require_full_work(timed: list[dict[str, Any]], work: Steps) -> None:
    """Refuses a time that was gained by training on fewer samples than TRL does."""
    for entry in timed:
        trained = entry["train/samples/trained"]
        norm = entry["train/grad_norm"]
        if trained != work.prompts * work.group_size or not norm > 0:
            raise ValueError(f"Step {entry['step']} trained on {trained} samples, with a gradient norm of {norm}.")
