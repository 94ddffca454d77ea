"""The predicted checksums, against what vLLM's own loader makes of each family. No server starts."""

import json
import sys
from types import SimpleNamespace

import pytest

from rl_core.cluster.layout import Layout
from rl_core.generator.vllm.checksums import find_mismatches, read_sharding
from rl_core.generator.vllm.command import engine_arguments
from rl_core.model.copies import fp8_copy
from rl_core.model.families import families
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from tests.builders import FP8, recipe
from tests.generator.vllm.real_vllm import BUILD, checksums_of, write_newer_weights
from tests.random_models import ARCHITECTURES, blocky_model, random_model
from tests.running import ROOT, command
from tests.vision_models import VISION_FAMILIES, vision_model

pytestmark = pytest.mark.vllm

# A case is an architecture, a tensor-parallel size, an expert-parallel size and a precision.
# Four ranks share two key-value heads.
CASES = [(architecture, 2, 1) for architecture in ARCHITECTURES]
CASES += [("qwen3_moe", 4, 4), ("qwen3_5_moe", 4, 4), ("nemotron_h", 2, 2), ("granitemoe", 2, 2), ("deepseek_v3", 1, 1)]
CASES += [("gpt_oss", 2, 2), ("gemma4:experts", 2, 2), ("nemotron_h:latent", 2, 2)]
CASES = [(*case, "bfloat16") for case in CASES]
CASES += [
    (name, 2, 1, "fp8") for name in ("qwen2", "gemma3_text", "qwen3_moe", "nemotron_h", "deepseek_v3", "granitemoe")
]
CASES += [("qwen3_5_moe", 2, 2, "fp8"), ("glm4_moe", 2, 2, "fp8")]
CASES += [(name, 2, 1, "fp8") for name in ("gemma4", "gemma4:experts", "glm4_moe_lite", "nemotron_h:latent")]
CASES += [(f"{name}:vision", *form) for name in VISION_FAMILIES for form in [(2, 1, "bfloat16"), (1, 1, "fp8")]]
# vLLM reloads in another way once it has an engine for weight transfer.
CASES = [(*case, transport) for case in CASES for transport in ("ipc", "folder")]


def prepare(architecture, size, expert_size, precision, transport, folder):
    changes = {"linear_num_key_heads": 4} if (architecture, size) == ("qwen3_5_moe", 4) else {}
    if architecture.endswith(":vision"):
        source = vision_model(architecture.removesuffix(":vision"), blocky=precision == "fp8")
    else:
        source = blocky_model(architecture) if precision == "fp8" else random_model(architecture, **changes)
    sizes = f"policy.generation.vllm_cfg={{tensor_parallel_size: {size}, expert_parallel_size: {expert_size}}}"
    policy = recipe(sizes, "policy.precision=bfloat16", *FP8 * (precision == "fp8"), model=source).policy
    model = describe_model(policy)
    newer = write_newer_weights(model, folder)
    model = fp8_copy(model) if precision == "fp8" else model
    layout = Layout("vllm", [], [], weight_transport=transport)
    arguments = engine_arguments(policy, model, layout) | {"model": str(model.folder), "enforce_eager": True}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return SimpleNamespace(model=model, arguments=arguments, newer=newer, whole_experts=expert_size > 1)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    cases = [prepare(*case, folder / str(number)) for number, case in enumerate(CASES)]
    file = folder / "cases.json"
    file.write_text(json.dumps([{"arguments": case.arguments, "newer_folder": str(case.newer)} for case in cases]))
    done = command(sys.executable, "-m", "tests.generator.vllm.loader", file, PYTHONPATH=f"{BUILD}:{ROOT}")
    assert (folder / "reports.json").exists(), done
    for case, reports in zip(cases, json.loads((folder / "reports.json").read_text()), strict=True):
        case.started, case.reloaded, case.fingerprints = reports
    return dict(zip(CASES, cases, strict=True))


def mismatches(case, report, folder, whole_experts):
    checksums = checksums_of(TensorFolder(folder), case.model, read_sharding(report, whole_experts=whole_experts))
    return find_mismatches(report, checksums, case.model, whole_experts=whole_experts)


def test_every_family_has_a_case():
    assert {architecture.partition(":")[0] for architecture, *_ in CASES} == set(families())


@pytest.mark.parametrize("key", CASES, ids=str)
def test_the_right_weights_pass_and_each_stale_parameter_is_caught(loaded, key):
    case = loaded[key]
    assert mismatches(case, case.started, case.model.folder, case.whole_experts) == []
    assert mismatches(case, case.reloaded, case.newer, case.whole_experts) == []
    assert mismatches(case, case.fingerprints, case.newer, case.whole_experts) == []
    stale = {name for name, checksum in case.started.items() if checksum != case.reloaded[name]}
    unnoticed = stale.difference(mismatches(case, case.started, case.newer, case.whole_experts))
    unnoticed |= stale.difference(mismatches(case, case.fingerprints, case.model.folder, case.whole_experts))
    assert stale and all(name.endswith(".mixer.A") for name in unnoticed)


def test_experts_that_are_divided_in_another_way_are_caught(loaded):
    case = loaded["nemotron_h", 2, 2, "bfloat16", "ipc"]
    wrong = mismatches(case, case.reloaded, case.newer, whole_experts=False)
    assert len(wrong) == 4 and all(".routed_experts." in name for name in wrong)


def test_a_missing_or_unknown_parameter_is_caught_and_an_unused_vision_tower_is_not(loaded):
    case = loaded["qwen3_5", 2, 1, "bfloat16", "ipc"]
    report = dict(case.reloaded)
    del report["dp0:pp0:pcp0:tp1:language_model.model.norm.weight"]
    unknown = "dp0:pp0:pcp0:tp0:language_model.model.other.weight"
    report |= {unknown: "0", "dp0:pp0:pcp0:tp0:visual.merger.norm.weight": "0"}
    assert mismatches(case, report, case.newer, whole_experts=False) == [unknown, "language_model.model.norm.weight"]
