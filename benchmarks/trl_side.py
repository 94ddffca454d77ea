"""Runs a workload with TRL, and prints the result as JSON.

Usage: `python -m benchmarks.trl_side WORKLOAD PRECISION (tune | MICRO_BATCH [validate])`

WORKLOAD is the fields of a `Workload`, as JSON.
"""

import json
import sys
import tempfile
import time
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import workloads
from benchmarks.measure import seconds_of
from benchmarks.workloads import GROUP_SIZE, MODEL, Workload, chat

tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def fastest_micro_batch(workload: Workload, precision: str) -> dict[str, Any]:
    """Finds the micro-batch size with the fastest forward and backward pass per sample."""
    model: Any = AutoModelForCausalLM.from_pretrained(workload.model, dtype=precision)
    length = (workload.prompt_tokens or 40) + workload.system_tokens + workload.reply_tokens

    def backward(size: int) -> None:
        logits = model(torch.randint(1000, (size, length)), logits_to_keep=workload.reply_tokens + 1).logits
        logits.float().logsumexp(-1).sum().backward()

    backward(max(workload.micro_batches))  # warms up the allocator
    seconds = {size: seconds_of(partial(backward, size)) / size for size in workload.micro_batches}
    return {"size": min(seconds, key=seconds.__getitem__), "seconds_a_sample": seconds}


class StepTimer(TrainerCallback):
    """Times each step. It ends a validating run once that has both its timed steps and the target accuracy."""

    def __init__(self, timed_steps: int, validates: bool) -> None:
        self.timed_steps = timed_steps
        self.validates = validates
        self.step_start = 0.0
        self.steps: list[float] = []
        self.accuracy: dict[int, float] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.step_start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps.append(time.perf_counter() - self.step_start)
        if self.validates and len(self.steps) % workloads.VALIDATION_PERIOD == 0:
            self.accuracy[len(self.steps)] = accuracy(kwargs["model"])
        best_accuracy = max(self.accuracy.values(), default=0)
        if len(self.steps) >= self.timed_steps and best_accuracy >= workloads.TARGET_ACCURACY:
            control.should_training_stop = True
        self.step_start = time.perf_counter()


def accuracy(model: Any) -> float:
    rows = workloads.read_rows("validation")
    prompts = [chat(row["question"]) for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(
        **inputs, max_new_tokens=24, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, use_cache=True
    )
    prompt_length = inputs["input_ids"].shape[1]
    replies = tokenizer.batch_decode(ids[:, prompt_length:], skip_special_tokens=True)
    return sum(map(workloads.last_integer, replies, rows)) / len(rows)


def trl_config(workload: Workload, folder: str, micro_batch: int, steps: int, **options: Any) -> GRPOConfig:
    return GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.reply_tokens,
        generation_kwargs={"min_new_tokens": workload.reply_tokens} if workload.forced else None,
        shuffle_dataset=False,
        loss_type="dapo",
        beta=workload.kl_penalty,
        router_aux_loss_coef=0.0,  # as in Winnow
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )


def train(workload: Workload, precision: str, micro_batch: int, validates: bool) -> dict[str, Any]:
    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float | None]:
        score = getattr(workloads, workload.reward)
        pairs = zip(completions, answer, strict=True)
        return [score(reply[0]["content"], {"answer": reference}) for reply, reference in pairs]

    rows = [
        row | {"prompt": chat(row["question"], row.get("system"))}
        for row in workloads.training_rows(workload, tokenizer)
    ]
    with tempfile.TemporaryDirectory() as folder:
        steps = workloads.STEPS_TO_LEARN if validates else workload.steps
        # bfloat16 weights are faster than autocast.
        config = trl_config(workload, folder, micro_batch, steps, model_init_kwargs={"dtype": precision})
        timer = StepTimer(workload.steps, validates)
        dataset = Dataset.from_list(rows)
        GRPOTrainer(workload.model, reward, config, dataset, processing_class=tokenizer, callbacks=[timer]).train()
    return {"steps": timer.steps, "accuracy": timer.accuracy}


if __name__ == "__main__":
    fields, precision, mode, *flags = sys.argv[1:]
    chosen = Workload(**json.loads(fields))
    if mode == "tune":
        print(json.dumps(fastest_micro_batch(chosen, precision)))
    else:
        print(json.dumps(train(chosen, precision, int(mode), validates=bool(flags))))
