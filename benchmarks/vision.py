"""Times Winnow's step and TRL's on SmolVLM, with a new picture in each prompt.

Both get the same rows, precision, processor settings and rewards, and both keep the vision tower frozen.
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import pictures, workloads
from benchmarks.measure import WINNOW, measure, spread
from benchmarks.speed import SpeedBenchmark

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR_KWARGS = {"do_image_splitting": False, "size": {"longest_edge": 512}}
"""A picture is one tile of the model's own size, which is 64 tokens."""
PROMPTS = 2
STEPS = 2
REPLY_TOKENS = 16


def vision(benchmark: SpeedBenchmark, steps: int, prompts: int) -> dict[str, Any]:
    """Runs each trainer once. Every reply runs to the limit and rewards are arbitrary, so no group is skipped."""
    rows = benchmark.scratch / "pictures.jsonl"
    rows.write_text("".join(json.dumps(pictures.row(number)) + "\n" for number in range(steps * prompts)))
    precision = benchmark.plan.model.precision
    winnow = measure(_winnow_command(rows, steps, prompts), benchmark.environment)
    trl = measure([sys.executable, "-m", "benchmarks.trl_vision", precision, steps, prompts], benchmark.environment)

    history = winnow.result["history"]
    if any(step["train/gates/rollout_failed/fired"] for step in history):
        sys.exit("Rollouts failed on vision, so its figures would mean nothing.")
    seconds = [step["timing/train/total_step_time"] for step in history]
    return {
        "ratio": median(trl.result["steps"]) / median(seconds),
        "work": {"rounds": 1, "steps": steps, "prompts": prompts},
        "seconds_a_step": {"winnow": spread(seconds), "trl": spread(trl.result["steps"])},
        "peak_gib": {"winnow": winnow.peak_gib, "trl": trl.peak_gib},
        "trl_micro_batch": trl.result["micro_batch"],
    }


def _winnow_command(rows: Path, steps: int, prompts: int) -> list[str]:
    recipe = {
        "policy": {
            "model_name": MODEL,
            "processor_kwargs": PROCESSOR_KWARGS,
            "megatron_cfg": {"optimizer": {"lr": workloads.LEARNING_RATE}},
            "generation": {"max_new_tokens": REPLY_TOKENS, "stop_token_ids": []},
        },
        "data": {"train": str(rows), "shuffle": False},
        "env": {"bench": {"function": f"{workloads.__file__}:arbitrary"}},
        "grpo": {
            "num_prompts_per_step": prompts,
            "num_generations_per_prompt": workloads.GROUP_SIZE,
            "max_num_steps": steps,
            "adv_estimator": {"use_leave_one_out_baseline": False},  # as TRL does
        },
        "loss_fn": {"reference_policy_kl_penalty": 0.0},
        "checkpointing": {"enabled": False},
    }
    file = rows.with_name("vision.yaml")
    file.write_text(json.dumps(recipe))
    return [WINNOW, "train", str(file), "--json"]
