"""Times Winnow's whole step of SFT and of DPO, and that of TRL's trainers, on the same rows."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import WINNOW, Measured, measure, spread
from benchmarks.speed import SpeedBenchmark
from benchmarks.workloads import LEARNING_RATE, MODEL, WORDS, chat


@dataclass(frozen=True)
class StoredWorkload:
    """The rows of one step. Both trainers take them in every step. Each word is one token."""

    objective: str
    rows: int
    steps: int
    question_words: tuple[int, int]
    """The least and the most."""
    reply_words: tuple[int, int]
    batchings: tuple[str, ...]
    """What TRL tries, and then it runs with the fastest: micro-batches of so many `rows`, or `packs` of such tokens."""
    system_words: int = 0
    """The length of a system prompt that all rows share. With 0, each row has a short one of its own."""


STORED_WORKLOADS = {
    "sft": StoredWorkload("sft", 8, 3, (16, 64), (32, 96), ("rows:1", "rows:4", "packs:384", "packs:1024")),
    "sft_shared": StoredWorkload("sft", 6, 2, (8, 24), (16, 32), ("rows:1", "rows:3", "packs:1200"), system_words=512),
    "dpo": StoredWorkload("dpo", 2, 2, (496, 496), (16, 32), ("rows:1", "rows:2")),
}


def rows_of(workload: StoredWorkload) -> list[dict[str, Any]]:
    """Returns rows in TRL's conversational formats."""
    generator = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(generator.choices(WORDS, k=generator.randint(least, most)))

    shared = words(workload.system_words, workload.system_words)
    rows = []
    for _ in range(workload.rows):
        row = {"prompt": chat(words(*workload.question_words), shared or words(4, 4))}
        for column in ["chosen", "rejected"] if workload.objective == "dpo" else ["completion"]:
            row[column] = [{"role": "assistant", "content": words(*workload.reply_words)}]
        rows.append(row)
    return rows


def compare(benchmark: SpeedBenchmark, workload: StoredWorkload, rounds: int) -> dict[str, Any]:
    """Runs each trainer `rounds` times, in turn, and returns the figures."""
    data = benchmark.scratch / "stored.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows_of(workload)))
    winnow_seconds = []
    trl_seconds = []
    for _ in range(rounds):
        winnow = _winnow(benchmark, workload, data)
        trl = _trl(benchmark, workload, data)
        winnow_seconds += [step["timing/train/total_step_time"] for step in winnow.result["history"]]
        trl_seconds += trl.result["steps"]
    return {
        "ratio": median(trl_seconds) / median(winnow_seconds),
        "work": {"rounds": rounds, "steps": workload.steps, "rows": workload.rows},
        "seconds_a_step": {"winnow": spread(winnow_seconds), "trl": spread(trl_seconds)},
        "first_loss": {"winnow": winnow.result["history"][0]["train/loss"], "trl": trl.result["first_loss"]},
        "peak_gib": {"winnow": winnow.peak_gib, "trl": trl.peak_gib},
        "trl_batching": trl.result["tuning"],
    }


def _winnow(benchmark: SpeedBenchmark, workload: StoredWorkload, data: Path) -> Measured:
    policy = {
        "model_name": MODEL,
        "train_global_batch_size": workload.rows,
        "megatron_cfg": {"optimizer": {"lr": LEARNING_RATE}},
    }
    settings = {"policy": policy, "data": {"train": str(data)}, "checkpointing": {"enabled": False}}
    recipe = benchmark.scratch / "stored.yaml"
    recipe.write_text(json.dumps(settings | {workload.objective: {"max_num_steps": workload.steps}}))
    return measure([WINNOW, "train", recipe, "--json"], benchmark.environment)


def _trl(benchmark: SpeedBenchmark, workload: StoredWorkload, data: Path) -> Measured:
    arguments = [workload.objective, data, benchmark.plan.model.precision, workload.steps, *workload.batchings]
    return measure([sys.executable, "-m", "benchmarks.trl_stored", *arguments], benchmark.environment)
