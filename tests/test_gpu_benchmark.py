"""`make bench-gpu`: its verdicts, and the whole of it at its tiny size."""

import json
import sys

import pytest
import torch

from benchmarks.gpu.batches import random_questions
from benchmarks.gpu.models import END_TOKEN, save_model
from benchmarks.gpu.report import describe, misses
from benchmarks.gpu.tuning import fastest_micro_batch
from benchmarks.gpu.workloads import WORKLOADS, Steps
from benchmarks.workloads import prompt_length
from tests.random_models import hf_model
from tests.running import ROOT, command

BENCH = sys.executable, "-m", "benchmarks.gpu"


def step_result(ratio, sync_seconds, fallbacks):
    sides = {"steps": [1.0], "reply_tokens": 512, "stages": {"weight_sync": sync_seconds}}
    winnow = sides | {"fallbacks": fallbacks, "explain": ["Generation takes longest."]}
    return {"figure": ratio, "winnow": winnow, "trl": sides | {"micro_batch": {"size": 8}}}


@pytest.mark.parametrize(
    ("result", "miss"),
    [
        (step_result(2.0, 0.19, {}), None),
        (step_result(1.99, 0.19, {}), "1.99 is below 2"),
        (step_result(2.0, 0.2, {}), "A sync takes 0.20 s"),
        (step_result(2.0, 0.19, {"weight_transport": "it broke"}), "fell back: it broke"),
    ],
)
def test_only_a_miss_is_followed_by_its_profile(result, miss):
    assert [miss in text for text in misses(WORKLOADS["math"], result)] == ([True] if miss else [])
    text = "\n".join(describe("math", WORKLOADS["math"], result))
    assert ("MISSED" in text) == ("Generation takes longest." in text) == bool(miss)


def test_the_baseline_gets_the_fastest_size_that_fits():
    def seconds_at(size):
        if size > 8:
            raise torch.OutOfMemoryError
        return {2: 3.0, 4: 1.0, 8: 2.0}[size]

    assert fastest_micro_batch(seconds_at, 2, 64) == {"size": 4, "seconds": {2: 3.0, 4: 1.0, 8: 2.0}}
    with pytest.raises(torch.OutOfMemoryError):
        fastest_micro_batch(seconds_at, 16, 64)


@pytest.mark.verify
def test_prompts_and_replies_have_the_stated_lengths(tmp_path):
    from transformers import AutoTokenizer

    save_model("tiny-qwen3-0.6b", tmp_path, mean_reply_tokens=20)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert {prompt_length(question, tokenizer) for question in random_questions(5, 100)} == {100}
    assert tokenizer.eos_token_id == END_TOKEN
    logits = hf_model(tmp_path, dtype=torch.bfloat16)(torch.arange(1, 200)[None]).logits
    assert 1 / logits.float().softmax(-1)[..., END_TOKEN].mean().item() == pytest.approx(20, rel=0.1)


@pytest.mark.verify
def test_without_a_gpu_it_says_how_to_rehearse():
    done = command(*BENCH, cwd=ROOT, CUDA_VISIBLE_DEVICES="")
    assert done.status == 2 and "TINY=1" in done.err


@pytest.mark.verify
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_tiny_workload_runs_on_both_sides(name, tmp_path, prefect_server):
    done = command(*BENCH, "--tiny", name, "--output", tmp_path, cwd=ROOT, timeout=1800)
    assert done.status == 0, (tmp_path / f"{name}.log").read_text()[-5000:]
    result = json.loads((tmp_path / f"{name}.json").read_text())
    assert result["figure"] > 0 and result["winnow"]["fallbacks"] == {} and "mean nothing" in done.out
    work = WORKLOADS[name].tiny()
    if not isinstance(work, Steps):
        assert result["transformers"]["tokens_per_second"] > 0 and "A profiled step takes" in done.out
        return
    assert len(result["trl"]["steps"]) == work.timed_steps and len(result["trl"]["micro_batch"]["seconds"]) == 2
    for side in ("winnow", "trl"):
        assert (result[side]["reply_tokens"] == work.reply_tokens) == (work.mean_reply_tokens is None)
