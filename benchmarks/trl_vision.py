"""Runs the benchmark `vision` with TRL, and prints the result as JSON.

Usage: `python -m benchmarks.trl_vision PRECISION STEPS PROMPTS`
"""

import json
import sys
import tempfile
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOTrainer

from benchmarks import pictures, workloads
from benchmarks.measure import seconds_of
from benchmarks.trl_side import StepTimer, trl_config
from benchmarks.vision import MODEL, PROCESSOR_KWARGS, REPLY_TOKENS
from benchmarks.workloads import Workload

_MICRO_BATCHES = (2, 4)


def fastest_micro_batch(model: Any, processor: Any) -> dict[str, Any]:
    """Finds the micro-batch size with the fastest forward and backward pass per sample. It also warms the model up."""

    def backward(size: int) -> None:
        text = processor.image_token + pictures.QUESTION + " word" * REPLY_TOKENS
        inputs = processor(images=[[pictures.draw(0)]] * size, text=[text] * size, return_tensors="pt")
        model(**inputs, logits_to_keep=REPLY_TOKENS + 1).logits.float().logsumexp(-1).sum().backward()
        model.zero_grad()

    backward(1)
    seconds = {size: seconds_of(partial(backward, size)) / size for size in _MICRO_BATCHES}
    return {"size": min(seconds, key=seconds.__getitem__), "seconds_a_sample": seconds}


def reward(completions: list[Any], **_: Any) -> list[float | None]:
    return [workloads.arbitrary(reply[0]["content"], {}) for reply in completions]


def train(precision: str, steps: int, prompts: int) -> dict[str, Any]:
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left", **PROCESSOR_KWARGS)
    model: Any = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=precision)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    micro_batch = fastest_micro_batch(model, processor)

    images = [pictures.draw(number).convert("RGB") for number in range(steps * prompts)]
    dataset = Dataset.from_list([{"prompt": workloads.chat(pictures.QUESTION), "image": image} for image in images])
    workload = Workload(prompts, REPLY_TOKENS, steps, _MICRO_BATCHES, forced=True)
    timer = StepTimer(steps, validates=False)
    with tempfile.TemporaryDirectory() as folder:
        config = trl_config(workload, folder, micro_batch["size"], steps)
        GRPOTrainer(model, reward, config, dataset, processing_class=processor, callbacks=[timer]).train()
    return {"steps": timer.steps, "micro_batch": micro_batch}


if __name__ == "__main__":
    chosen_precision, *sizes = sys.argv[1:]
    print(json.dumps(train(chosen_precision, *map(int, sizes))))
