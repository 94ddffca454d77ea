"""Trains on a file's rows with TRL's SFT or DPO trainer, in its fastest batching, and prints the times as JSON.

Usage: `python -m benchmarks.trl_stored (sft | dpo) FILE PRECISION STEPS BATCHING…`

Each step takes all the rows. A batching is `rows:N` or `packs:TOKENS`.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.trl_side import StepTimer
from benchmarks.workloads import LEARNING_RATE, MODEL

_TUNING_LAYERS = 2
"""The batchings are compared on this many of the model's layers, which all cost the same."""


def train(objective: str, rows: Dataset, model: Any, batching: str, steps: int) -> tuple[list[float], float]:
    """Returns the time of each step, and the loss of the first."""
    kind, size = batching.split(":")
    timer = StepTimer(steps, validates=False)
    shared = {"train_dataset": rows, "processing_class": AutoTokenizer.from_pretrained(MODEL), "callbacks": [timer]}
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "output_dir": folder,
            "use_cpu": True,
            "bf16": False,  # The weights have the precision, which is faster than autocast.
            "gradient_checkpointing": False,
            "per_device_train_batch_size": int(size) if kind == "rows" else 1,
            "gradient_accumulation_steps": len(rows),  # The end of an epoch ends the step.
            "num_train_epochs": steps,
            "max_length": int(size) if kind == "packs" else None,
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "weight_decay": 0.01,
            "logging_first_step": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        if objective == "sft":
            trainer = SFTTrainer(model, args=SFTConfig(packing=kind == "packs", **settings), **shared)
        else:
            trainer = DPOTrainer(model, copy.deepcopy(model), args=DPOConfig(beta=0.05, **settings), **shared)
        trainer.train()
    assert len(timer.steps) == steps
    return timer.steps, trainer.state.log_history[0]["loss"]


def main(objective: str, file: str, precision: str, steps: str, *batchings: str) -> dict[str, Any]:
    rows = Dataset.from_list([json.loads(line) for line in Path(file).read_text().splitlines()])
    seconds = {}
    for batching in [batchings[-1], *batchings]:  # The first run warms up the allocator.
        short = AutoModelForCausalLM.from_pretrained(MODEL, dtype=precision, num_hidden_layers=_TUNING_LAYERS)
        (seconds[batching],), _ = train(objective, rows, short, batching, 1)
    fastest = min(seconds, key=seconds.__getitem__)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=precision)
    times, loss = train(objective, rows, model, fastest, int(steps))
    return {"steps": times, "first_loss": loss, "tuning": {"fastest": fastest, "seconds": seconds}}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
