"""How time and memory grow: with a batch, a dataset, a ledger, and the length of a run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measure import WINNOW, measure, seconds_of
from rl_core.algorithm.masking import mask_batch
from rl_core.config.loading import load_recipe
from rl_core.samples.sample import Sample, Turn
from rl_core.store.folder import RunFolder

_GATES_ON = ["grpo.overlong_filtering=true", "grpo.seq_logprob_error_threshold=1.1"]
_REWARD = f"env.bench.function={workloads.__file__}:arbitrary"
_SIZES = (100_000, 1_000_000)


def masking() -> dict[str, float]:
    """Gates and advantages for 8,192 samples of 4,096 tokens, against one `exp` over as many."""
    config, samples = load_recipe("smoke", _GATES_ON), _samples(8192, 4096)
    tokens = np.concatenate([sample.generation_logprobs for sample in samples])
    result = np.exp(tokens)

    def timed(count: int) -> float:
        fresh = [replace(sample) for sample in samples[:count]]  # a sample remembers its logprob error
        return seconds_of(lambda: mask_batch(fresh, config))

    rounds = [(timed(8192), timed(819), seconds_of(lambda: np.exp(tokens, out=result))) for _ in range(9)]
    whole, tenth, exp = map(median, zip(*rounds, strict=True))
    return {"seconds": whole, "over_exp": whole / exp, "over_a_tenth": whole / tenth}


def preparation(scratch: Path) -> dict[int, Any]:
    """`winnow check`, which reads, renders and tokenises every row. The smallest size shows the fixed cost."""
    results = {}
    for size in (100, 100, *_SIZES):  # the first also builds the tiny model
        with (data := scratch / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps({"question": f"What is {n} + 7?", "answer": n + 7}) + "\n" for n in range(size))
        done = measure([WINNOW, "check", "smoke", f"data.train={data}", "--json"], {"WINNOW_HOME": str(scratch)})
        assert done.result["datasets"][0]["rows"] == size
        results[size] = {"seconds": done.seconds, "peak_gib": done.peak_gib}
    return results


def long_run(scratch: Path) -> dict[str, Any]:
    """The flow's own resident memory over 300 steps of `smoke`."""
    home, resident = scratch / "long", {}

    def look(process: psutil.Process) -> None:
        resident[len(list(home.glob("runs/*/ledger/step-*")))] = process.memory_info().rss / 2**20

    measure([WINNOW, "train", "smoke", _REWARD, "grpo.max_num_steps=300", "--json"], {"WINNOW_HOME": str(home)}, look)
    return {
        f"mib_at_step_{end}": median(v for s, v in resident.items() if end - 20 <= s < end) for end in (100, 200, 300)
    }


def ledger(scratch: Path) -> dict[int, Any]:
    """`explain` and `replay` on steps of 4,000 samples with 256 generated tokens each."""
    environment, results = {"WINNOW_HOME": str(scratch)}, {}
    trained = measure([WINNOW, "train", "smoke", _REWARD, "grpo.max_num_steps=1", "--json"], environment)
    run = RunFolder(Path(trained.result["run_dir"]))
    run.ledger.write(1, mask_batch(_samples(4000, 256), load_recipe("smoke")))
    (first,) = run.ledger.folder.iterdir()
    for size in _SIZES:
        for step in range(len(run.ledger.steps()) + 1, size // 4000 + 1):
            first.with_name(f"step-{step:06}.parquet").hardlink_to(first)
        commands = {"explain": [], "replay": _GATES_ON}
        done = {
            name: measure([WINNOW, name, run.path, *more, "--json"], environment) for name, more in commands.items()
        }
        assert done["explain"].result["total"]["generated"] == done["replay"].result["total"]["samples"] == size
        results[size] = {name: {"seconds": d.seconds, "peak_gib": d.peak_gib} for name, d in done.items()}
    shutil.rmtree(run.path)
    return results


def _samples(count: int, length: int) -> list[Sample]:
    random, ids = np.random.default_rng(0), np.arange(length + 1, dtype=np.int32) % 250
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
