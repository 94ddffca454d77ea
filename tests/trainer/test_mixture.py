"""What only mixtures have: router replay, load balancing, frozen routers and the metrics of load."""

import asyncio
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from rl_core import BadInput
from rl_core.algorithm.updates import Tokens
from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Request, Stops
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from rl_core.samples.arrays import ROUTED_EXPERTS
from tests.builders import local_trainer, trainer_spec
from tests.random_models import hf_model, random_model
from tests.trainer.families import (
    SAMPLES,
    Case,
    backward_in_transformers,
    case_for,
    check_case,
    expected_for,
    family_config,
    run_case,
)
from tests.trainer.gradients import published
from tests.trainer.rank_pool import run_on_ranks

MEGATRON = "policy.megatron_cfg"
REPLAY = "policy.router_replay.enabled=true"
RECOMPUTE = f"{MEGATRON}.activation_checkpointing=true"
# The first has its choice and its weights disturbed. The second has a bias, which changes only the choice.
DISTURBED = {"qwen3_moe": "gate.weight", "glm4_moe": "e_score_correction_bias"}
LAYOUTS = [
    "expert_model_parallel_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
]


@cache
def sampled_with_disturbed_routers(architecture):
    """The samples' prompts, with replies from a generator whose routers differ from the model's."""
    spec = describe_model(family_config(architecture).policy)
    generator = EmbeddedGenerator(spec, Stops(frozenset()), str, returns_routes=True)
    torch.manual_seed(0)
    tensors = dict(TensorFolder(spec.folder))
    for name in [name for name in tensors if name.endswith(DISTURBED[architecture])]:
        tensors[name] = tensors[name] + (0.05 if tensors[name].ndim == 2 else 0.5) * torch.randn_like(tensors[name])
    prompts = [tuple(one.token_ids[: one.positions[0]].tolist()) for one in SAMPLES]

    async def generate():
        await generator.load_tensors(tensors.items())
        requests = [Request(prompts[row], len(one.positions), 0.7, row) for row, one in enumerate(SAMPLES)]
        return await asyncio.gather(*map(generator.generate, requests))

    return [
        replace(
            one,
            token_ids=np.array([*prompt, *completion.token_ids], np.int32),
            generation_logprobs=np.array(completion.logprobs, np.float32),
            arrays=completion.arrays,
        )
        for one, prompt, completion in zip(SAMPLES, prompts, asyncio.run(generate()), strict=True)
    ]


def routers_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@cache
def forced_onto_routes(architecture):
    """Returns the update, transformers' result on the generator's routes, and whether each choice was its own."""
    samples, config = sampled_with_disturbed_routers(architecture), family_config(architecture)
    model = hf_model(config.policy.model_name)
    routes_by_ids = {tuple(one.token_ids.tolist()): one.arrays[ROUTED_EXPERTS] for one in samples}
    current = {}
    rerouted = {}

    def force(router, _, output):
        logits, _, own = output
        number = routers_of(model).index(router)
        replayed = torch.from_numpy(routes_by_ids[current["ids"]][:, number]).long()
        rerouted[current["ids"], number] = (own[:-1].sort().values != replayed).any(-1)
        chosen = torch.cat([replayed, own[-1:]])  # The last token predicts nothing.
        if architecture == "qwen3_moe":
            return logits, logits.softmax(-1).gather(1, chosen), chosen
        scores = logits.sigmoid().gather(1, chosen)
        return logits, model.config.routed_scaling_factor * scores / scores.sum(-1, keepdim=True), chosen

    model.register_forward_pre_hook(lambda _, inputs: current.update(ids=tuple(inputs[0][0].tolist())))
    for router in routers_of(model):
        router.register_forward_hook(force)
    return *backward_in_transformers(model, samples, config), torch.cat(list(rerouted.values()))


def replay_case(architecture, folder, *settings):
    config = family_config(architecture, REPLAY, "policy.sequence_packing.share_prompts=false", *settings)
    return Case(trainer_spec(config), forced_onto_routes(architecture)[0], folder)


def logprob_error(architecture, *settings):
    samples = sampled_with_disturbed_routers(architecture)
    with local_trainer(family_config(architecture, *settings)) as trainer:
        logprobs = trainer.score(dict(enumerate(map(Tokens.of, samples))))
    gaps = np.concatenate([logprobs[row] - one.generation_logprobs for row, one in enumerate(samples)])
    return np.exp(np.abs(gaps)).mean()


def test_replay_removes_the_error_that_comes_from_choosing_other_experts():
    free, replayed = logprob_error("glm4_moe"), logprob_error("glm4_moe", REPLAY)
    print(f"The logprob error is {free:.3f} without replay, and {replayed:.7f} with it.")
    assert free > 1.05 and replayed < 1.0001


@pytest.mark.parametrize("architecture", DISTURBED)
@pytest.mark.parametrize("settings", [(RECOMPUTE,), ("policy.sequence_packing.share_prompts=true",)])
def test_the_gradient_equals_transformers_forced_onto_the_same_routes(architecture, settings, tmp_path):
    _, expected, rerouted = forced_onto_routes(architecture)
    case = replay_case(architecture, tmp_path, *settings)
    outcome = run_case(case)
    check_case(case, expected, [outcome])
    assert rerouted.float().mean() > 0.2
    if not case.spec.policy.sequence_packing.share_prompts:  # A shared prompt counts once.
        assert outcome[2].metrics["moe/rerouted_share"] == pytest.approx(rerouted.double().mean())


@pytest.mark.slow
def test_replay_and_its_metrics_do_not_depend_on_the_layout(tmp_path_factory):
    _, expected, _ = forced_onto_routes("glm4_moe")
    cases = {
        key: replay_case("glm4_moe", tmp_path_factory.mktemp("case"), RECOMPUTE, f"{MEGATRON}.{key}=2")
        for key in LAYOUTS
    }
    results = run_on_ranks(2, {key: (run_case, case) for key, case in cases.items()}, tmp_path_factory.mktemp("ranks"))
    *_, alone = run_case(replay_case("glm4_moe", tmp_path_factory.mktemp("alone")))
    for key, case in cases.items():
        check_case(case, expected, results(key))
        assert [step.metrics for *_, step in results(key)] == [alone.metrics] * 2


def one_row(architecture):
    """An update of the longest sample alone, and the scores and choices of transformers' routers on it."""
    update, _ = expected_for(architecture)
    model = hf_model(random_model(architecture))
    seen = []
    for router in routers_of(model):
        router.register_forward_hook(lambda _, __, output: seen.append(output))
    model(torch.tensor(SAMPLES[1].token_ids[None, :-1], dtype=torch.long))
    counts = [chosen.flatten().bincount(minlength=8) for *_, chosen in seen]
    return replace(update, rows={1: update.rows[1]}), model, [logits for logits, *_ in seen], counts


def test_the_auxiliary_loss_adds_the_switch_transformers_gradient():
    update, model, logits, counts = one_row("qwen3_moe")
    losses = [
        8 * (count / count.sum()) @ scores.softmax(-1).mean(0) for scores, count in zip(logits, counts, strict=True)
    ]
    (0.5 * sum(losses)).backward()
    gradients = []
    for kind in ("none", "aux_loss"):
        settings = f"{MEGATRON}={{moe_router_load_balancing_type: {kind}, moe_aux_loss_coeff: 0.5}}"
        with local_trainer(family_config("qwen3_moe", settings)) as trainer:
            trainer.forward_backward(update)
            gradients.append(published(trainer, gradient=True))
    for name in ("model.layers.2.mlp.gate.weight", "model.layers.0.self_attn.q_proj.weight"):
        expected = model.get_parameter(name).grad
        assert expected.abs().max() > 1e-3
        torch.testing.assert_close(gradients[1][name] - gradients[0][name], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("changed", [False, True])
def test_routers_and_their_biases_move_as_the_recipe_says_and_the_load_is_logged(changed, tmp_path):
    update, _, _, (counts,) = one_row("nemotron_h")
    settings = [f"{MEGATRON}={{freeze_moe_router: true, moe_router_bias_update_rate: 0.01}}"] * changed
    config = family_config("nemotron_h", f"{MEGATRON}.optimizer.lr=1e-3", *settings)
    with local_trainer(config) as trainer:
        before = published(trainer)
        trainer.forward_backward(update)
        trainer.forward_backward(update)  # A gradient that is replaced leaves no count behind.
        metrics = trainer.step().metrics
        after = published(trainer)
        trainer.save(tmp_path)
    gate = "backbone.layers.4.mixer.gate"
    assert torch.equal(before[f"{gate}.weight"], after[f"{gate}.weight"]) == changed
    moved = after[f"{gate}.e_score_correction_bias"] - before[f"{gate}.e_score_correction_bias"]
    torch.testing.assert_close(moved, changed * 0.01 * (counts.float().mean() - counts).sign())
    peak = pytest.approx(counts.max() / counts.double().mean())
    assert metrics == {
        "moe/peak_load_mean": peak,
        "moe/peak_load_max": peak,
        "moe/idle_experts": (counts == 0).double().mean(),
    }
    with local_trainer(config) as trainer:
        trainer.load(tmp_path)
        torch.testing.assert_close(published(trainer), after, rtol=0, atol=0)


def test_one_expert_may_take_every_token(tmp_path):
    case = case_for("glm4_moe", tmp_path)
    with local_trainer(family_config("glm4_moe", REPLAY)) as trainer:
        rows = {}
        for number, row in case.update.rows.items():
            routes = np.tile(np.array([2, 5], np.int16), (len(row.tokens.ids) - 1, 2, 1))
            rows[number] = replace(row, tokens=replace(row.tokens, arrays={ROUTED_EXPERTS: routes}))
        trainer.forward_backward(replace(case.update, rows=rows))
        used = [
            name for name, tensor in published(trainer, gradient=True).items() if ".experts." in name and tensor.any()
        ]
        metrics = trainer.step().metrics
    assert {name.split(".")[5] for name in used} == {"2", "5"}
    assert (metrics["moe/peak_load_max"], metrics["moe/idle_experts"]) == (4, 0.75)


@pytest.mark.parametrize(
    ("architecture", "setting", "message"),
    [
        ("llama", REPLAY, "has no experts, so policy.router_replay.enabled"),
        ("nemotron_h:dense", f"{MEGATRON}.moe_router_load_balancing_type=aux_loss", "has no experts"),
        ("qwen3_moe", f"{MEGATRON}.moe_router_bias_update_rate=0.1", "has no router with a bias"),
    ],
)
def test_a_setting_for_routers_that_the_model_lacks_is_refused(architecture, setting, message):
    with pytest.raises(BadInput, match=message):
        describe_model(family_config(architecture, setting).policy)
