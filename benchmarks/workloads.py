"""The work that both trainers are given."""

import json
import random
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[1] / "deployments" / "recipes" / "data"
GROUP, LEARNING_RATE = 8, 2e-5
TARGET_ACCURACY, VALIDATION_PERIOD, STEPS_TO_LEARN = 0.5, 4, 24
_WORDS = ["tool", "name", "search", "file", "read", "write", "path", "query", "value", "returns", "string", "list"]


@dataclass(frozen=True)
class Workload:
    prompts: int
    reply_tokens: int
    steps: int
    micro_batches: tuple[int, ...]
    """The sizes among which TRL gets the fastest."""
    forced: bool = False
    """Every reply runs to the limit, and rewards are arbitrary, so that no group can be skipped."""
    prompt_tokens: int | None = None

    @property
    def reward(self) -> str:
        return "arbitrary" if self.forced else "last_integer"


WORKLOADS = {
    "short": Workload(prompts=8, reply_tokens=24, steps=10, micro_batches=(8, 16, 32)),
    "long_prompt": Workload(4, 24, steps=2, micro_batches=(1, 2, 4), forced=True, prompt_tokens=512),
    "long_reply": Workload(2, 192, steps=2, micro_batches=(2, 4, 8), forced=True),
}


def last_integer(completion: str, row: Mapping[str, Any]) -> float:
    return float(re.findall(r"-?\d+", completion)[-1:] == [row["answer"]])


def arbitrary(completion: str, row: Mapping[str, Any]) -> float:
    return (1 + zlib.crc32(completion.encode())) / 2**32


def read_rows(split: str) -> list[dict[str, str]]:
    lines = map(json.loads, (DATA / f"arithmetic-{split}.jsonl").read_text().splitlines())
    return [{"question": line["question"], "answer": line["expected_answer"]} for line in lines]


def training_rows(workload: Workload, tokenizer: Any) -> list[dict[str, str]]:
    """In the order in which both trainers take them. A long prompt has its own list of tools, a token a word."""
    rows = read_rows("train")[: workload.prompts * STEPS_TO_LEARN]
    for number, row in enumerate(rows if workload.prompt_tokens else []):
        room = (workload.prompt_tokens or 0) - prompt_length(f"Tools:\n{row['question']}", tokenizer)
        row["question"] = f"Tools: {' '.join(random.Random(number).choices(_WORDS, k=room))}\n{row['question']}"
        assert prompt_length(row["question"], tokenizer) == workload.prompt_tokens
    return rows


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def prompt_length(question: str, tokenizer: Any) -> int:
    return len(tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"])
