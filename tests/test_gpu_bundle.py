"""The GPU bundle on the pretend GPU, outside the repository, with only the packages that a GPU's machine has."""

import json
import os
import subprocess

import pytest

from benchmarks.gpu_bundle import build
from benchmarks.gpu_bundle.options import Options
from benchmarks.gpu_bundle.report import Report
from benchmarks.gpu_bundle.result import Result
from rl_core.model.families import families
from rl_core.trainer.kernels.choice import FAST_PATHS
from tests.running import ROOT

pytestmark = pytest.mark.verify

PYTHON = ROOT / ".cache/gpu-bundle-env/bin/python"
KERNEL_FAULTS = {
    "kernels/logprobs": "import os\ntoken_logprobs = lambda *_: os.abort()",
    "kernels/rope": "rotated_heads = lambda *_: 1 / 0",
    "kernels/swiglu": "swiglu = lambda joined, real=swiglu: 1.05 * real(joined)",
}
TRAINER_FAULTS = {
    "optimizer": "torch._foreach_mul_ = lambda *_: None  # No clipping.",
    "kernels/layers": "FusedMlp.forward = lambda self, x, real=FusedMlp.forward, **_: real(self, 1.1 * x)",
    "checkpoint": "load_checkpoint = lambda *args, real=load_checkpoint, **_: real(*args, weights_only=True)",
    "megatron": "MegatronTrainer._state_tensors = lambda self: self.network.parameters()",
}


@pytest.fixture
def bundle(tmp_path):
    assert PYTHON.exists(), "`make verify` makes this environment."
    build.build(tmp_path / "bundle")
    return tmp_path / "bundle"


def run(bundle, *arguments):
    """Returns the exit status and the JSON."""
    environment = {"PATH": os.defpath, "HOME": str(bundle.parent), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([PYTHON, bundle / "run.py", *arguments], cwd=bundle.parent, env=environment, timeout=3700)
    return done.returncode, json.loads((bundle.parent / "gpu-bundle.json").read_text())


def plant(bundle, faults):
    for module, code in faults.items():
        with (bundle / f"source/rl_core/trainer/{module}.py").open("a") as file:
            file.write(f"\n{code}\n")


def statuses(results):
    return {name: check["status"] for name, check in results["checks"].items()}


def test_the_bundle_runs_to_its_end(bundle):
    status, results = run(bundle, "--pretend")
    checks = results["checks"]
    assert {name: check["problems"] for name, check in checks.items() if check["status"] != "passed"} == {}
    assert status == 0 and results["passed"]
    assert results["environment"]["torch"].startswith("2.11.")
    assert {f"kernel/{name}/bfloat16" for name, path in FAST_PATHS.items() if path.package == "torch"} <= checks.keys()
    assert {f"family/{name}/bfloat16" for name in families()} <= checks.keys()
    assert "mean nothing" in results["note"] and results["speed"]["target_met"] is None
    for side in ("fused", "plain", "transformers"):
        assert all(results["speed"][side][key] > 0 for key in ("tokens_per_second", "share_of_peak", "peak_gib"))


def test_a_crash_an_error_and_a_wrong_number_leave_the_other_results(bundle):
    plant(bundle, KERNEL_FAULTS)
    status, results = run(bundle, "--pretend", "--only", "kernel/*/bfloat16")
    assert status == 1 and results["finished"] and not results["passed"]
    assert list(statuses(results).values()) == ["crashed", "raised", "failed", "passed", "passed"]
    assert "kernels/logprobs.py" in results["checks"]["kernel/logprobs/bfloat16"]["problems"][0]


def test_a_hang_is_ended_and_its_stack_is_kept(bundle):
    plant(bundle, {"kernels/rope": "import time\nrotated_heads = lambda *_: time.sleep(3600)"})
    names = ["kernel/rope/bfloat16", "kernel/swiglu/bfloat16"]
    status, results = run(bundle, "--pretend", "--check-seconds=30", "--only", *names)
    assert status == 1 and list(statuses(results).values()) == ["timed out", "passed"]
    assert "kernels/rope.py" in results["checks"][names[0]]["problems"][0]


def test_faults_that_pass_the_proofs_fail_their_own_checks(bundle):
    plant(bundle, TRAINER_FAULTS)
    problems = {
        "kernel/adam": "change of the weights",
        "family/llama/bfloat16": "fused against transformers",
        "timed-model": "fused against transformers",
        "offload/timed-model": "offload freed",
        "checkpoint/timed-model": "after the next step",
    }
    _, results = run(bundle, "--pretend", "--only", *problems)
    assert statuses(results) == dict.fromkeys(problems, "failed")
    for name, problem in problems.items():
        assert problem in results["checks"][name]["problems"][0]


@pytest.mark.parametrize(("ratio", "others", "passed"), [(2.1, [], True), (1.9, [], False), (2.1, ["late"], False)])
def test_a_real_run_needs_the_ratio_and_every_check(tmp_path, ratio, others, passed):
    report = Report(Options(False, tmp_path / "out.json", ["*"], 1, 1, 989), "commit")
    rates = {"speed/fused": ratio, "speed/transformers": 1.0}
    report.expect({}, [*rates, *others])
    for name, rate in rates.items():
        best = {"tokens_per_second": rate, "share_of_peak": 0.5, "peak_gib": 1.0}
        report.add(name, Result("passed", {"best": best}), 1.0)
    assert json.loads(report.options.output.read_text())["speed"]["ratio"] == ratio and not report.passed
    report.finish()
    assert report.passed == passed


def test_without_a_gpu_the_bundle_says_so(bundle):
    status, results = run(bundle)
    assert status == 2 and "add --pretend" in results["error"] and not results["passed"]


def test_a_bundle_above_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MOST_BYTES", 2**20)
    with pytest.raises(SystemExit, match="the limit is 1"):
        build.build(tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
