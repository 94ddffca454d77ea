"""The counted cost of a full-size pack. Nothing here is timed."""

import pytest

from benchmarks.gpu_plan.pack import measure_pack


@pytest.mark.pretend_gpu
def test_a_pack_seldom_waits_and_is_mostly_products_and_attention():
    result = measure_pack()
    details = result["pack_details"]
    assert 1 <= result["pack_syncs"] <= 5
    assert 1 < result["pack_roofline"] <= 1.5
    head_ms = 2 * 32 * 244 * 1024 * 151936 / 750e12 * 1e3
    assert details["recomputed_ms"] == pytest.approx(head_ms, rel=0.01)
