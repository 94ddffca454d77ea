"""Times whole steps of TRL's `GRPOTrainer` with colocated vLLM, and finds its best micro-batch size."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from benchmarks.gpu.batches import random_questions
from benchmarks.gpu.models import END_TOKEN
from benchmarks.gpu.tuning import fastest_micro_batch, wait_for_gpu
from benchmarks.gpu.workloads import Steps
from benchmarks.workloads import arbitrary, chat
from rl_core.config.policy.trainer import Optimizer

_VLLM_SHARE = 0.55
"""On a card of 80 GB, vLLM's cache then holds all of a step's replies."""
_TRAINER_SHARE = 0.42
_TUNING_PROMPTS = 8


class _Timer(TrainerCallback):
    """Splits each step at the call of the reward, which follows the weight sync and generation."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.generation: list[float] = []
        self._began = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def reward(self, completions: list[Any], **_: Any) -> list[float | None]:
        self.generation.append(time.perf_counter() - self._began)
        return [arbitrary(reply[0]["content"], {}) for reply in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait_for_gpu()
        now = time.perf_counter()
        self.steps.append(now - self._began)
        self._began = now


def tune(work: Steps, model: Path, scratch: Path) -> dict[str, Any]:
    """Trains on scripted replies at each size, in the memory that vLLM would leave. So vLLM has to start only once."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(_TRAINER_SHARE)
    prompts = min(work.prompts, _TUNING_PROMPTS)

    def seconds_at(size: int) -> float:
        config = _config(work, scratch, size, prompts, max_steps=2)
        timer, _ = _train(work, model, config, prompts, rollouts=partial(_scripted_rollouts, work))
        return timer.steps[-1]

    return fastest_micro_batch(seconds_at, work.smallest_micro_batch, prompts * work.group_size)


def time_steps(work: Steps, model: Path, scratch: Path, micro_batch: int) -> dict[str, Any]:
    """Leaves out the first step."""
    config = _config(
        work,
        scratch,
        micro_batch,
        work.prompts,
        max_steps=1 + work.timed_steps,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=_VLLM_SHARE if torch.cuda.is_available() else 0.05,
        vllm_max_model_length=work.context,
        vllm_importance_sampling_correction=False,
        generation_kwargs={} if work.mean_reply_tokens else {"ignore_eos": True, "stop_token_ids": []},
    )
    # On a CPU, compiling the model would take minutes, and TRL has no setting against it.
    engine = partial(vllm_generation.LLM, enforce_eager=not torch.cuda.is_available())
    with patch.object(vllm_generation, "LLM", engine):
        timer, logged = _train(work, model, config, work.prompts)
    generation = fmean(timer.generation[1:])
    return {
        "steps": timer.steps[1:],
        "stages": {"sync and generation": generation, "training": fmean(timer.steps[1:]) - generation},
        "reply_tokens": fmean(entry["completions/mean_length"] for entry in logged[1 : 1 + work.timed_steps]),
    }


def _config(work: Steps, scratch: Path, micro_batch: int, prompts: int, **settings: Any) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(scratch),
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": work.precision},  # bfloat16 weights are faster than autocast
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=prompts * work.group_size // micro_batch,
        num_generations=work.group_size,
        max_completion_length=work.reply_tokens,
        shuffle_dataset=False,
        loss_type="dapo",
        beta=0.0,
        learning_rate=Optimizer().lr,
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
        **settings,
    )


def _train(
    work: Steps, model: Path, config: GRPOConfig, prompts: int, rollouts: Callable[..., Any] | None = None
) -> tuple[_Timer, list[dict[str, float]]]:
    questions = random_questions(prompts * config.max_steps, work.prompt_tokens)
    dataset = Dataset.from_list([{"prompt": chat(question)} for question in questions])
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    timer = _Timer()
    trainer = GRPOTrainer(
        str(model), timer.reward, config, dataset, processing_class=tokenizer, callbacks=[timer], rollout_func=rollouts
    )
    trainer.train()
    return timer, trainer.state.log_history


def _scripted_rollouts(work: Steps, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """Returns random replies of the workload's lengths. One is always as long as it may be, to need the most memory."""
    tokenizer = trainer.processing_class
    numbers = np.random.default_rng(0)
    lengths = np.full(len(prompts), work.reply_tokens)
    if work.mean_reply_tokens:
        lengths[1:] = numbers.geometric(1 / work.mean_reply_tokens, len(prompts) - 1).clip(max=work.reply_tokens)
    vocabulary = len(tokenizer)
    return {
        "prompt_ids": tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"],
        "completion_ids": [numbers.integers(END_TOKEN + 1, vocabulary, length).tolist() for length in lengths],
        "logprobs": [[-math.log(vocabulary)] * length for length in lengths],
    }
