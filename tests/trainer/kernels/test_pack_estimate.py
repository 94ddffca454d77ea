"""The counted cost of a full-size pack. Nothing here is timed."""

from dataclasses import replace

import pytest

from benchmarks.gpu_plan.pack import measure_pack
from benchmarks.gpu_plan.rates import MEMORY_BYTES, OPERATOR_HOST_S, Kernel, elapsed_s
from benchmarks.gpu_plan.steps import STEPS, predict
from benchmarks.gpu_plan.trace import trace_step


@pytest.mark.pretend_gpu
def test_a_pack_seldom_waits_and_is_mostly_products_and_attention():
    result = measure_pack()
    details = result["pack_details"]
    assert 1 <= result["pack_syncs"] <= 5
    assert 1 < result["pack_roofline"] <= 1.5
    head_ms = 2 * 32 * 244 * 1024 * 151936 / 750e12 * 1e3
    assert details["recomputed_ms"] == pytest.approx(head_ms, rel=0.01)


@pytest.mark.verify
@pytest.mark.parametrize(
    ("step", "measured"),
    [("0.6b", 155_100), ("0.6b-long", 47_900), ("8b", 92_800), ("0.6b-8192", 122_800), ("0.6b-ragged-4096", 38_200)],
)
def test_the_rates_predict_the_steps_that_an_h100_ran_on_the_same_kernels(step, measured):
    work = replace(STEPS[step], without=["flash4", "weight_gradients", "norm"])
    assert predict(work, trace_step(work))["tokens_per_s"] == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(("kernel_s", "expected_s"), [(1e-6, 100 * OPERATOR_HOST_S), (1e-2, 1.0)])
def test_the_slower_of_the_host_and_the_gpu_sets_the_time(kernel_s, expected_s):
    kernels = [Kernel("copy", int(kernel_s * MEMORY_BYTES))] * 100
    assert elapsed_s([kernels]) == pytest.approx(expected_s, rel=0.01)
