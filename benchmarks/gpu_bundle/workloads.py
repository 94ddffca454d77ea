"""The models and batches of the checks. All weights and tokens are random."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.algorithm.updates import Denominators, Row, Tokens, Update
from rl_core.config.algorithm import Loss
from rl_core.samples.arrays import TokenArrays
from rl_core.samples.sample import Ints
from rl_core.system.files import atomic
from tests.random_models import random_model

GPU = torch.device("cuda", 0)
LOSS = Loss(reference_policy_kl_penalty=0.0)

QWEN3_06B = {
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}
_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "head_dim": 32,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Group:
    """The lengths of a prompt and of its replies."""

    prompt: int
    replies: Sequence[int]


@dataclass(frozen=True)
class Workload:
    config: Any
    """The model's transformers config."""
    folder: Path
    groups: Sequence[Group]
    temperature: float
    pack_sizes: Sequence[int]
    """The trainer's `train_mb_tokens`. It is timed at each, and checked at the last."""
    micro_batch_sizes: Sequence[int]
    """The numbers of sequences in a micro-batch at which transformers is timed."""
    timed_steps: int = 5
    routes: Callable[[Ints], TokenArrays] | None = None
    """Gives a sequence the routes that the trainer replays."""

    def model_folder(self) -> Path:
        """Returns the model's folder, and builds the model first if no earlier check has."""
        if not self.folder.exists():
            torch.manual_seed(0)
            with GPU, torch.no_grad():
                model = AutoModelForCausalLM.from_config(self.config)
                for parameter in model.parameters():
                    if parameter.dim() == 1:  # Norms of 1 and biases of 0 would hide a wrong mapping.
                        parameter += 0.08 * torch.randn_like(parameter)
            with atomic(self.folder) as partial:
                model.to(torch.bfloat16).cpu().save_pretrained(partial)  # Every precision then has the same weights.
        return self.folder

    @cached_property
    def update(self) -> Update:
        random = np.random.default_rng(0)
        rows: dict[int, Row] = {}
        for number, group in enumerate(self.groups):
            prompt = random.integers(self.config.vocab_size, size=group.prompt)
            for length in group.replies:
                ids = np.concatenate([prompt, random.integers(self.config.vocab_size, size=length)])
                arrays = self.routes(ids) if self.routes else {}
                tokens = Tokens(ids, np.arange(group.prompt, len(ids)), str(number), arrays)
                advantages = np.full(length, random.normal(), dtype=np.float32)
                generation = np.full(length, -np.log(self.config.vocab_size), dtype=np.float32)
                rows[len(rows)] = Row(tokens, advantages, generation, previous=None, reference=None)
        return Update(rows, Denominators(sum(len(row.advantages) for row in rows.values()), len(rows)))


def qwen3_workload(scratch: Path) -> Workload:
    """The pack sizes are those of the `qwen3-0.6b` recipe, of one whole group, and of two."""
    return Workload(
        AutoConfig.for_model("qwen3", **QWEN3_06B),
        scratch / "qwen3-0.6b",
        groups=[Group(512, [512] * 16)] * 4,
        temperature=1.0,
        pack_sizes=(8192, 8704, 17408),
        micro_batch_sizes=(2, 4, 8, 16, 24, 32),
    )


def pretend_workload(scratch: Path) -> Workload:
    """Stands in for `qwen3_workload` on the pretend GPU."""
    return replace(
        small_workload(scratch),
        groups=[Group(8, [8] * 3)] * 2,
        temperature=1.0,
        pack_sizes=(32, 64),
        micro_batch_sizes=(2, 6),
        timed_steps=2,
    )


def small_workload(scratch: Path) -> Workload:
    return _ragged_workload(AutoConfig.for_model("qwen3", **_SMALL), scratch / "small")


def family_workload(family: str) -> Workload:
    """Builds the tiny model that the tests have for this family."""
    folder = random_model(family)
    return _ragged_workload(AutoConfig.from_pretrained(folder).get_text_config(), folder)


def _ragged_workload(config: Any, folder: Path) -> Workload:
    """Its ragged batch fills two packs, and has shared prompts and a sequence that shares nothing."""
    return Workload(
        config,
        folder,
        groups=[Group(19, [11, 1, 6]), Group(3, [5, 9]), Group(7, [8])],
        temperature=0.7,
        pack_sizes=(40,),
        micro_batch_sizes=(4,),
    )
