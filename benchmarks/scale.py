"""Measures how time and memory grow with a batch, a dataset, a ledger, and the length of a run."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measure import WINNOW, measure, seconds_of, spread
from rl_core.algorithm.masking import mask_batch
from rl_core.config.loading import load_recipe
from rl_core.samples.sample import Sample, Turn
from rl_core.store.folder import RunFolder

_GATES_ON = ["grpo.overlong_filtering=true", "grpo.seq_logprob_error_threshold=1.1"]
_REWARD = f"env.bench.function={workloads.__file__}:arbitrary"
_SIZES = (100_000, 1_000_000)


def masking() -> dict[str, float]:
    """Times gates and advantages for 8,192 samples of 4,096 tokens, against one `exp` over as many tokens."""
    config = load_recipe("smoke", _GATES_ON)
    samples = _samples(8192, 4096)
    tokens = np.concatenate([sample.generation_logprobs for sample in samples])
    result = np.exp(tokens)

    def time_masking(count: int) -> float:
        fresh = [replace(sample) for sample in samples[:count]]  # a sample caches its logprob error
        return seconds_of(lambda: mask_batch(fresh, config))

    whole_times = []
    tenth_times = []
    exp_times = []
    for _ in range(9):
        whole_times.append(time_masking(8192))
        tenth_times.append(time_masking(819))
        exp_times.append(seconds_of(lambda: np.exp(tokens, out=result)))
    seconds = median(whole_times)
    return {"seconds": seconds, "over_exp": seconds / median(exp_times), "over_a_tenth": seconds / median(tenth_times)}


def preparation(scratch: Path) -> dict[int, Any]:
    """Measures `winnow check`, which reads, renders and tokenises every row. The smallest size shows the fixed cost."""
    results = {}
    for size in (100, 100, *_SIZES):  # the first run also builds the tiny model
        data = scratch / "rows.jsonl"
        with data.open("w") as file:
            for number in range(size):
                row = {"question": f"What is {number} + 7?", "answer": number + 7}
                file.write(json.dumps(row) + "\n")
        measured = measure([WINNOW, "check", "smoke", f"data.train={data}", "--json"], {"WINNOW_HOME": str(scratch)})
        assert measured.result["datasets"][0]["rows"] == size
        results[size] = {"seconds": measured.seconds, "peak_gib": measured.peak_gib}
    return results


def first_step(scratch: Path) -> dict[str, Any]:
    """Measures the time from the start of `winnow train smoke` to the end of its first step.

    The first command in a new `WINNOW_HOME` also creates the databases and builds the tiny model.
    """
    times = []
    for _ in range(4):
        start = time.time()
        command = [WINNOW, "train", "smoke", "grpo.max_num_steps=2", "--json"]
        run = RunFolder(Path(measure(command, {"WINNOW_HOME": str(scratch / "first")}).result["run_dir"]))
        entries, _ = run.journal.read()
        times.append(next(entry.time for entry in entries if entry.step == 1) - start)
    return {"seconds": spread(times[1:]), "in_a_new_home": times[0]}


def long_run(scratch: Path) -> dict[str, Any]:
    """Measures the flow's own resident memory over 300 steps of `smoke`."""
    home = scratch / "long"
    mib_by_step = {}

    def record_memory(process: psutil.Process) -> None:
        mib = process.memory_info().rss / 2**20
        step = len(list(home.glob("runs/*/ledger/step-*")))
        mib_by_step[step] = mib

    command = [WINNOW, "train", "smoke", _REWARD, "grpo.max_num_steps=300", "--json"]
    measure(command, {"WINNOW_HOME": str(home)}, record_memory)
    results = {}
    for end in (100, 200, 300):
        window = [mib for step, mib in mib_by_step.items() if end - 20 <= step < end]
        results[f"mib_at_step_{end}"] = median(window)
    return results


def ledger(scratch: Path) -> dict[int, Any]:
    """Measures `explain` and `replay` on steps of 4,000 samples with 256 generated tokens each."""
    environment = {"WINNOW_HOME": str(scratch)}
    results = {}
    trained = measure([WINNOW, "train", "smoke", _REWARD, "grpo.max_num_steps=1", "--json"], environment)
    run = RunFolder(Path(trained.result["run_dir"]))
    run.ledger.write(1, mask_batch(_samples(4000, 256), load_recipe("smoke")))
    (first_step_file,) = run.ledger.folder.iterdir()
    for size in _SIZES:
        for step in range(len(run.ledger.steps()) + 1, size // 4000 + 1):
            first_step_file.with_name(f"step-{step:06}.parquet").hardlink_to(first_step_file)
        explain = measure([WINNOW, "explain", run.path, "--json"], environment)
        replay = measure([WINNOW, "replay", run.path, *_GATES_ON, "--json"], environment)
        assert explain.result["total"]["generated"] == size
        assert replay.result["total"]["samples"] == size
        results[size] = {
            "explain": {"seconds": explain.seconds, "peak_gib": explain.peak_gib},
            "replay": {"seconds": replay.seconds, "peak_gib": replay.peak_gib},
        }
    shutil.rmtree(run.path)
    return results


def _samples(count: int, length: int) -> list[Sample]:
    """Builds `count` random samples of `length` generated tokens, in groups of 16. Every tenth is truncated."""
    random = np.random.default_rng(0)
    ids = np.arange(length + 1, dtype=np.int32) % 250
    generation = -random.random((count, length), dtype=np.float32)
    policy = generation + (0.3 * random.random((count, 1), dtype=np.float32)) * generation
    return [
        Sample(
            id=str(row),
            group_id=str(row // 16),
            token_ids=ids,
            turns=(Turn(1, length + 1),),
            generation_logprobs=generation[row],
            policy_logprobs=policy[row],
            reward=float(random.random() < 0.5),
            truncated=row % 10 == 0,
        )
        for row in range(count)
    ]
