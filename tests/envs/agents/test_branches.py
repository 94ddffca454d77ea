"""An agent with three parallel sub-agents and a summarised history: its gradient, its pack and its tree."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.updates import Tokens
from rl_core.analysis.transcripts import exchanges
from rl_core.trainer.packing import plan_packs
from tasks.tracking import traces
from tests.builders import NO_KL, hf_logprobs, recipe, with_samples
from tests.rollout.scripted import stage
from tests.running import rows, write_rows
from tests.trainer.gradients import Result, assert_same, on_one_rank

pytestmark = pytest.mark.slow

PLAIN = Path(__file__).with_name("plain.py")
REWARDS = [1.0, 0.0, 0.25]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", [{"prompt": "Plan the work"}])
    config = recipe(
        f"env.own={{function: '{PLAIN}:reward', agent: {{function: '{PLAIN}:delegate'}}}}",
        f"data.train={data}",
        "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 3, max_num_steps: 1}",
        NO_KL,
    )
    with stage(config) as scene:
        samples = scene.play(lambda text, request: f"{random.Random(request.seed).getrandbits(20):x}")
        yield scene, [replace(sample, reward=reward) for sample, reward in zip(samples, REWARDS, strict=True)]


def test_the_gradient_is_that_of_the_calls_trained_one_by_one(played):
    scene, samples = played
    assert [(len(sample.turns), len(sample.context_starts)) for sample in samples] == [(9, 4)] * 3
    ours = on_one_rank(samples, scene.recipe)

    # The calls are taken from the generator's own record. The samples only say whose each call is.
    model = AutoModelForCausalLM.from_pretrained(scene.checked.plan.model.folder)
    batch = mask_batch([replace(each, policy_logprobs=each.generation_logprobs) for each in samples], scene.recipe)
    advantages = {}
    for row, sample in enumerate(samples):
        for turn in sample.turns:
            advantages[tuple(sample.token_ids[turn.context_start : turn.end].tolist())] = advantage_of(batch, row)
    requests = scene.generator.requests
    assert len(requests) == len(advantages) == 27
    tokens = sum(len(scene.generator.sampled[request.seed]) - len(request.prompt) for request in requests)
    for request in requests:
        ids = scene.generator.sampled[request.seed]
        logprobs = hf_logprobs(model, ids, range(len(request.prompt), len(ids)))
        (-advantages[tuple(ids)] * logprobs.sum() / tokens).backward()
    gradient = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same(ours, Result(ours.loss, [], gradient))


def advantage_of(batch, row):
    first, end = batch.advantages.offsets[row : row + 2]
    (advantage,) = set(batch.advantages.values[first:end].tolist())
    return advantage


def test_a_pack_holds_the_plan_that_the_sub_agents_share_once(played):
    scene, (sample, *_) = played
    ((pack,),) = plan_packs({0: Tokens.of(sample)}, scene.recipe.policy.sequence_packing, 1, 64)
    assert len(pack.ids) <= len(sample.token_ids) - 2 * sample.turns[0].end


def test_explain_and_the_trace_show_the_tree(played, train, cli, tmp_path):
    scene, (sample, *_) = played
    run = with_samples(train(), tmp_path, [replace(sample, policy_logprobs=sample.generation_logprobs)])
    lines = cli("explain", run.path, "--step", 1, "--sample", 0).out.splitlines()
    assert [line.rstrip() for line in lines if line.strip().startswith("Turn ")] == [
        "  Turn 1, in a new context",
        "      Turn 4, after turn 1",
        "      Turn 5, after turn 4",
        "      Turn 6, after turn 1",
        "      Turn 7, after turn 6",
        "  Turn 2, after turn 1",
        "  Turn 3, after turn 2",
        "  Turn 8, in a new context",
        "  Turn 9, after turn 8",
    ]
    assert sum("Plan the work" in line for line in lines) == 1

    (row,) = rows(run)
    turns = list(exchanges(row, scene.chat.replies))
    parts = [traces._whole_rollout(row, turns), *traces._turns_and_calls(turns)]
    spans = {span.span_id: span for span in traces._spans(f"tr-{'1' * 32}", parts, 1.0, None, {}, "")}
    inside = {span.name: spans[span.parent_id] for span in spans.values() if span.parent_id}
    assert [inside[f"context {n}"].name for n in (1, 2, 3, 4)] == [parts[0].name, "turn 1", "turn 1", parts[0].name]
    assert [inside[f"turn {n}"].name[-1] for n in range(1, 10)] == list("111223344")
    for span in spans.values():
        parent = inside.get(span.name, span)
        assert parent.start_time_ns <= span.start_time_ns < span.end_time_ns <= parent.end_time_ns
    assert "Do part" in json.dumps(next(span for span in spans.values() if span.name == "turn 4").inputs)
