"""Defines the workloads, data and rewards that both trainers are given."""

import json
import random
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[1] / "deployments" / "recipes" / "data"
GROUP_SIZE = 8
LEARNING_RATE = 2e-5
TARGET_ACCURACY = 0.5
VALIDATION_PERIOD = 4
STEPS_TO_LEARN = 24
WORDS = ["tool", "name", "search", "file", "read", "write", "path", "query", "value", "returns", "string", "list"]


@dataclass(frozen=True)
class Workload:
    """The size of a step, and the number of steps to time."""

    prompts: int
    reply_tokens: int
    steps: int
    micro_batches: tuple[int, ...]
    """The micro-batch sizes to try. TRL runs with the fastest."""
    forced: bool = False
    """If true, every reply runs to the limit and rewards are arbitrary, so that no group can be skipped."""
    prompt_tokens: int | None = None
    system_tokens: int = 0
    """The length of a system prompt that all rows share."""
    pack_tokens: int | None = None
    """Winnow's `train_mb_tokens`. None means the demo's."""
    model: str = MODEL
    """A name on the hub, or a folder."""
    random_model: str | None = None
    """A key of `benchmarks.models.SHAPES`. If set, that model is built and takes the place of `model`."""
    kl_penalty: float = 0.0

    @property
    def reward(self) -> str:
        return "arbitrary" if self.forced else "last_integer"


_LONG_PROMPT = Workload(prompts=4, reply_tokens=24, steps=2, micro_batches=(1, 2, 4), forced=True, prompt_tokens=512)
WORKLOADS = {
    "short": Workload(prompts=8, reply_tokens=24, steps=10, micro_batches=(8, 16, 32)),
    "short_kl": Workload(prompts=8, reply_tokens=24, steps=3, micro_batches=(8, 16, 32), kl_penalty=0.01),
    "long_prompt": _LONG_PROMPT,
    "long_reply": Workload(prompts=2, reply_tokens=192, steps=2, micro_batches=(2, 4, 8), forced=True),
    "shared_system": replace(_LONG_PROMPT, prompts=8, steps=1, prompt_tokens=None, system_tokens=512, pack_tokens=4096),
    "moe": replace(_LONG_PROMPT, random_model="qwen3_moe"),
    "hybrid": replace(_LONG_PROMPT, random_model="qwen3_5_text"),
}


def last_integer(completion: str, row: Mapping[str, Any]) -> float:
    """Returns 1 if the reply's last integer is the answer, and otherwise 0."""
    integers = re.findall(r"-?\d+", completion)
    if not integers:
        return 0.0
    return float(integers[-1] == row["answer"])


def arbitrary(completion: str, row: Mapping[str, Any]) -> float:
    """Returns a hash of the reply as its reward, so that different replies get different rewards."""
    return (1 + zlib.crc32(completion.encode())) / 2**32


def read_rows(split: str) -> list[dict[str, str]]:
    lines = map(json.loads, (DATA / f"arithmetic-{split}.jsonl").read_text().splitlines())
    return [{"question": line["question"], "answer": line["expected_answer"]} for line in lines]


def training_rows(workload: Workload, tokenizer: Any) -> list[dict[str, str]]:
    """Returns the rows in the order in which both trainers take them.

    To reach `prompt_tokens`, each prompt gets its own list of tools, in which every word is one token.
    """
    rows = read_rows("train")[: workload.prompts * STEPS_TO_LEARN]
    if workload.system_tokens:
        system = " ".join(random.Random(0).choices(WORDS, k=workload.system_tokens))
        assert len(tokenizer.encode(system)) == workload.system_tokens
        return [row | {"system": system} for row in rows]
    if not workload.prompt_tokens:
        return rows
    for number, row in enumerate(rows):
        missing_tokens = workload.prompt_tokens - prompt_length(f"Tools:\n{row['question']}", tokenizer)
        tools = " ".join(random.Random(number).choices(WORDS, k=missing_tokens))
        row["question"] = f"Tools: {tools}\n{row['question']}"
        assert prompt_length(row["question"], tokenizer) == workload.prompt_tokens
    return rows


def chat(question: str, system: str | None = None) -> list[dict[str, str]]:
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": question}]


def prompt_length(question: str, tokenizer: Any) -> int:
    return len(tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"])
