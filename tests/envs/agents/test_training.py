"""Whole runs with agents: real clients and a real framework on both generators, and the examples."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_core.model.tiny import tiny_model
from rl_core.store.ledger import samples_of
from tests.builders import hf_logprobs, smoke
from tests.generator.vllm.real_vllm import ON_CPU, attached, vllm_server
from tests.rollout.scripted import call, stage
from tests.running import ROOT, rows, write_rows

pytestmark = pytest.mark.verify

CLIENTS = Path(__file__).with_name("clients.py")
PROGRAMS = ("on_openai", "on_anthropic", "on_agents_sdk")
EXAMPLES = ROOT / "examples" / "agents"


def programs(folder, names, size):
    datasets = []
    overrides = ["policy.generation.max_new_tokens=64", "policy.max_total_sequence_length=1024"]
    for name in names:
        file = write_rows(folder / f"{name}.jsonl", [{"prompt": "Say 3"}])
        datasets.append(f"{{data_path: {file}, env_name: {name}}}")
        agent = f"{{command: [python, {CLIENTS}, {name}]}}"
        overrides.append(f"env.{name}={{function: '{ROOT}/benchmarks/workloads.py:arbitrary', agent: {agent}}}")
    shape = f"grpo={{num_prompts_per_step: {len(names)}, num_generations_per_prompt: {size}, max_num_steps: 2}}"
    return [*overrides, f"data={{train: [{', '.join(datasets)}], validation: null}}", shape]


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    """The tiny model, after it has been taught to call the framework's tool and then to say any digit."""
    folder = tmp_path_factory.mktemp("tool-user")
    digits = iter("0123456789")

    def teacher(text, request):
        return call("look") if "<|system|>" in text and "<|tool|>" not in text else next(digits, "1")

    with stage(smoke(*programs(folder, PROGRAMS, size=2))) as scene:
        lessons = scene.play(teacher)
    assert [sample.failure for sample in lessons] == [None] * 6
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny_model(), folder / "model"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(150):
        loss = -sum(hf_logprobs(model, sample.token_ids, sample.positions).sum() for sample in lessons)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("generator", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_programs_on_real_clients_and_a_framework_train_with_no_edit(train, tool_user, tmp_path, generator):
    settings = [f"policy.model_name={tool_user}", *programs(tmp_path, PROGRAMS, size=3)]
    serving = vllm_server(smoke(*ON_CPU, *settings), tmp_path) if generator == "vllm" else nullcontext()
    with serving as url:
        run = train(*(attached(url) if url else ()), *settings, recipe="smoke")
    assert {row["fate"] for row in rows(run)} == {"trained"}
    assert all(norm > 0 for norm in run.journal.series()["train/grad_norm"].values())
    samples = [sample for step in (1, 2) for sample in samples_of(run.ledger.table(step))]
    assert {sample.environment for sample in samples if len(sample.turns) > 1} == set(PROGRAMS)
    errors = []
    for sample in samples:
        assert sample.context_starts == (0,)
        gaps = np.abs(sample.generation_logprobs - sample.policy_logprobs)
        ends = np.cumsum([turn.end - turn.start for turn in sample.turns])
        errors += [np.exp(turn).mean() for turn in np.split(gaps, ends[:-1])]
    print(f"The worst of {len(errors)} turns has an error of {max(errors):.7f}.")
    assert max(errors) < 1.001


def test_the_tiny_model_learns_a_task_of_three_turns_through_an_agent(train):
    run = train(recipe=str(EXAMPLES / "function.yaml"))
    assert {(len(row["turns"]), row["failure"]) for row in rows(run)} == {(3, None)}
    rewards = list(run.journal.series()["train/reward"].values())
    print(np.round(rewards, 2), run.journal.series()["validation/accuracy"])
    # A model that had learnt only the first turn, and guessed in the others, would get 0.4.
    assert rewards[0] < 0.35 and np.mean(rewards[-5:]) > 0.6


def test_the_example_of_a_program_trains(train):
    run = train("grpo.max_num_steps=1", recipe=str(EXAMPLES / "program.yaml"))
    assert [(len(row["turns"]), row["fate"]) for row in rows(run)] == [(3, "trained")] * 8


def test_a_rehearsal_runs_the_agent(cli, prefect_server, tmp_path):
    done = cli("rehearse", EXAMPLES / "function.yaml", "--json")
    assert done.status == 0, done.out + done.err
    assert "The agent of env.dictation runs, and the endpoint serves its calls." in done.json["proved"]
