"""Which matrices `exclude_modules` leaves without an adapter."""

import pytest

from rl_core.config.policy.trainer import Peft
from rl_core.errors import BadInput
from rl_core.model.adapters import adapter_entries, parts_by_layer
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.running import reward

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
EXPERTS = {"weight1", "weight2"}
ALL = ATTENTION | EXPERTS


@pytest.fixture(scope="module")
def model():
    return describe_model(recipe(model="builtin:tiny-moe").policy)


def adapted(model, *patterns):
    def name(rule, part):
        return (rule.megatron if rule.is_routed else rule.hf[part]).rpartition(".")[2]

    layers = parts_by_layer(model.family, model.config, Peft(enabled=True, exclude_modules=list(patterns)))
    return [{name(rule, part) for rule, parts in layer.items() for part in parts} for layer in layers]


@pytest.mark.parametrize(
    ("patterns", "first", "second"),
    [
        (["*.layers.0.*", "*experts*"], set(), ATTENTION),
        (["k_proj", "*_fc*"], ATTENTION - {"k_proj"}, ATTENTION - {"k_proj"}),
        (["model.layers.1.self_attn.q_proj"], ALL, ALL - {"q_proj"}),
        (["layers.0.self_attn.*"], EXPERTS, ALL),
        (["decoder.layers.1.self_attention.linear_qkv"], ALL, EXPERTS | {"o_proj"}),
        (["*.experts.*.down_proj"], ALL - {"weight2"}, ALL - {"weight2"}),
        (["*.0.mlp.experts.gate_up_proj"], ALL - {"weight1"}, ALL),
        (["lm_head", "*router*", "*.mlp.gate"], ALL, ALL),
    ],
)
def test_a_pattern_matches_paths_and_their_last_names(model, patterns, first, second):
    assert adapted(model, *patterns) == [first, second]


@pytest.mark.parametrize("pattern", ["q_prj", "*.layers.2.*", "*.experts.1.*", "*mixer*"])
def test_a_pattern_that_matches_nothing_is_refused(model, pattern):
    with pytest.raises(BadInput, match=r"matches no matrix.*model\.layers\.1\.self_attn\.q_proj"):
        adapted(model, "k_proj", pattern)


def test_the_estimate_leaves_out_an_excluded_layer(model):
    whole = adapter_entries(model.family, model.config, Peft(enabled=True))
    half = adapter_entries(model.family, model.config, Peft(enabled=True, exclude_modules=["*.layers.0.*"]))
    assert half == {rule: size / 2 for rule, size in whole.items()}


def test_check_reads_patterns_as_paths(cli):
    def check(patterns):
        peft = f"policy.megatron_cfg.peft={{enabled: true, dim: 4, exclude_modules: {patterns}}}"
        return cli("check", "smoke-moe", reward("digit"), peft, "--json").json

    assert "*.layer.0.* matches no matrix" in check(["*.layer.0.*", "*experts*"])["error"]
    assert "leaves no matrix" in check(["*.layers.0.*", "*.layers.1.self_attn.*", "*experts*"])["error"]
