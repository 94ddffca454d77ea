"""The fused path with tensor parallelism, and the overlapped sum of many buckets with unequal and idle ranks."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import plan_updates
from rl_core.cluster.children import free_port
from rl_core.model.files import TensorFolder
from rl_core.trainer.packing import plan_packs
from tests.builders import random_samples, trainer_spec
from tests.trainer.gradients import by_transformers, config_for

pytestmark = pytest.mark.slow

SMALL_PACKS = "policy.sequence_packing.train_mb_tokens=40"
LAYOUTS = {
    "fused-tp": ("policy.kernels=fused", "policy.megatron_cfg.tensor_model_parallel_size=2", "cluster.gpus_per_node=2"),
    "dp": (SMALL_PACKS,),
    "sharded-dp": (SMALL_PACKS, "policy.megatron_cfg.optimizer.use_distributed_optimizer=true"),
}


def test_two_ranks_give_transformers_gradient(tmp_path):
    config = config_for(SMALL_PACKS, architecture="qwen3")
    whole = random_samples()
    batches = [[replace(sample, flagged=row != 1) for row, sample in enumerate(whole)], whole]
    batches.append(batches[0])
    expected = [by_transformers(samples, config) for samples in batches]
    updates = []
    for samples, result in zip(batches, expected, strict=True):
        scored = [replace(one, policy_logprobs=now) for one, now in zip(samples, result.logprobs, strict=True)]
        updates += plan_updates(mask_batch(scored, config), len(samples))
    sequences = [{number: row.tokens for number, row in update.rows.items()} for update in updates]
    counts = [sorted(map(len, plan_packs(rows, config.policy.sequence_packing, 2, 64))) for rows in sequences]
    assert counts[0] == [0, 1] and 0 < counts[1][0] < counts[1][1]

    specs = {name: trainer_spec(config_for(*settings, architecture="qwen3")) for name, settings in LAYOUTS.items()}
    torch.save((specs, updates), tmp_path / "work.pt")
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, "-m", *torchrun, str(Path(__file__).with_name("two_ranks.py")), str(tmp_path)]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in LAYOUTS:
        for number, result in enumerate(expected):
            assert max(tensor.abs().max() for tensor in result.gradient.values()) > 1e-3
            actual = dict(TensorFolder(tmp_path / name / str(number)))
            torch.testing.assert_close(actual, result.gradient, rtol=0, atol=1e-5)
