"""`policy.kernels`, and what a run does with a fast path that fails its proof."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rl_core.errors import BadInput, RunFailed
from rl_core.trainer.kernels import choice, experts, proofs
from rl_core.trainer.kernels.attention.spans import PREFIX_COPIES, prefix_spans
from rl_core.trainer.layout import PackLayout
from rl_core.trainer.pack import Segment
from rl_core.trainer.scan import scan
from tests.builders import local_trainer, random_samples
from tests.random_models import hf_model
from tests.running import mlflow_of
from tests.trainer.families import backward_in_transformers
from tests.trainer.gradients import assert_same, by_transformers, config_for, through

SWIGLU = "rl_core.trainer.kernels.swiglu.swiglu"
DENSE_PATHS = ("logprobs", "rope", "swiglu", "attention")


def wrong_values(joined):
    return 1.01 * proofs.plain_swiglu(joined)


def wrong_gradient(joined):
    gate, up = joined.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up.detach()


def one_nan(joined):
    output = proofs.plain_swiglu(joined).clone()
    output[0, 0, 0] = torch.nan
    return output


def does_not_compile(*_):
    raise OSError("no C compiler")


def skips_empty_experts(rows, matrices, counts):
    return experts.expert_products(rows, matrices, counts[(counts == 0).argsort(stable=True)])


def forgets_the_prompt(query, key, value, decay, beta, layout):
    alone = [Segment(segment.own) for segment in layout.segments]
    return scan(query, key, value, decay, beta, PackLayout(alone, layout.cos[:, 0], layout.sin[:, 0]))


@pytest.fixture
def plant(monkeypatch):
    """Makes the trainer try two fast paths on a CPU: a right RoPE, and the given SwiGLU."""

    def plant(swiglu):
        monkeypatch.setattr(choice, "candidates", lambda *_: ["rope", "swiglu"])
        monkeypatch.setattr("rl_core.trainer.kernels.rope.rotated_heads", proofs.plain_rope)
        monkeypatch.setattr(SWIGLU, swiglu)

    return plant


@pytest.mark.parametrize("setting", ["auto", "plain"])
def test_a_cpu_takes_the_plain_path_without_a_warning(setting):
    with local_trainer(config_for(f"policy.kernels={setting}")) as trainer:
        info = trainer.info()
    assert (info.kernels, info.kernel_fallbacks) == (dict.fromkeys(DENSE_PATHS, "plain"), {})


def test_fused_is_refused_on_a_cpu_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BadInput, match=r"policy\.kernels: `fused` needs a GPU"):
        local_trainer(config_for("policy.kernels=fused"))


@pytest.mark.parametrize(
    ("swiglu", "reason"),
    [
        (wrong_values, "its output 1 differs from the plain path's by 0.01"),
        (wrong_gradient, "its gradient of input 1 differs"),
        (one_nan, "by nan"),
        (does_not_compile, "OSError: no C compiler"),
    ],
)
def test_auto_leaves_out_only_the_path_that_fails_and_trains_correctly(plant, swiglu, reason):
    plant(swiglu)
    config = config_for(architecture="qwen3")
    with local_trainer(config) as trainer:
        info = trainer.info()
        assert_same(through(trainer, random_samples(), config), by_transformers(random_samples(), config))
    assert (info.kernels["rope"], info.kernels["swiglu"]) == ("fused", "plain")
    assert list(info.kernel_fallbacks) == ["swiglu"] and reason in info.kernel_fallbacks["swiglu"]


@pytest.mark.parametrize(
    ("architecture", "name", "function", "reason"),
    [
        ("nemotron_h", "experts", f"{__name__}:skips_empty_experts", "its output 1 differs"),
        ("qwen3_5_moe_text", "experts", f"{__name__}:does_not_compile", "OSError: no C compiler"),
        ("qwen3_5_moe_text", "scan", f"{__name__}:forgets_the_prompt", "its output 1 differs"),
        ("nemotron_h", "scan", "a_missing_module:scan", "ModuleNotFoundError"),
    ],
)
def test_a_hybrid_mixture_leaves_out_only_the_path_that_fails(monkeypatch, architecture, name, function, reason):
    monkeypatch.setattr(choice, "candidates", lambda *_: ["experts", "scan"])
    for path, planted in {"scan": "rl_core.trainer.scan:scan", name: function}.items():
        monkeypatch.setitem(
            choice.FAST_PATHS, path, replace(choice.FAST_PATHS[path], function=planted, package="torch")
        )
    samples = random_samples(groups=1)
    config = config_for(architecture=architecture, size=len(samples))
    with local_trainer(config) as trainer:
        info = trainer.info()
        actual = through(trainer, samples, config).gradient
    _, expected = backward_in_transformers(hf_model(config.policy.model_name), samples, config)
    torch.testing.assert_close({key: actual[key] for key in expected.gradient}, expected.gradient, rtol=0, atol=1e-4)
    assert {path for path, chosen in info.kernels.items() if chosen == "fused"} == {"experts", "scan"} - {name}
    assert list(info.kernel_fallbacks) == [name] and reason in info.kernel_fallbacks[name]


def test_fused_refuses_to_fall_back(plant):
    plant(wrong_gradient)
    with pytest.raises(RunFailed, match="The fused swiglu failed its check: its gradient"):
        local_trainer(config_for("policy.kernels=fused"))


def test_a_run_warns_of_a_fallback_and_records_it(train, plant, caplog):
    plant(wrong_values)
    run = train("policy.precision=float32", "grpo.max_num_steps=1")
    reason = run.manifest.kernel_fallbacks["swiglu"]
    tags = mlflow_of(run)[1].data.tags
    assert "differs" in reason and reason in caplog.text and tags["kernel_fallback.swiglu"] == reason
    assert (run.manifest.kernels["rope"], run.manifest.kernels["swiglu"]) == ("fused", "plain")
    assert (tags["kernel.rope"], tags["kernel.swiglu"]) == ("fused", "plain")


@pytest.mark.parametrize("replies", [1, 3, 16, 257])
def test_a_prompt_is_copied_a_bounded_number_of_times(replies):
    prompt = Segment(range(10))
    segments = [prompt, *(Segment(range(10 + 3 * n, 13 + 3 * n), prompt) for n in range(replies))]
    prefixes = prefix_spans(segments, torch.device("cpu"))
    assert prefixes.places.tolist() == list(range(10)) * min(replies, PREFIX_COPIES)
    assert prefixes.has_prefix.tolist() == [0] * 10 + [1] * 3 * replies
    assert np.diff(prefixes.spans.query_offsets.numpy()).min() > 0
