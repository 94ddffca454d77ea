"""Estimates the GPU's time for one pack of Qwen3-0.6B on an H100, and counts how often the host waits for it."""

import json
from typing import Any

from benchmarks.gpu_plan.shapes import shape_of
from benchmarks.gpu_plan.steps import milliseconds_by_name
from benchmarks.gpu_plan.trace import Work, trace_step

ONE_PACK = Work(shape_of("Qwen/Qwen3-0.6B"), [(100, [244] * 16)] * 2, 8192)


def measure_pack() -> dict[str, Any]:
    """Returns `pack_syncs`, `pack_roofline` and `pack_details`."""
    trace = trace_step(ONE_PACK)
    (pack,) = trace.packs
    milliseconds = milliseconds_by_name(trace.training)
    total = milliseconds.total()
    products_and_attention = 1e3 * sum(kernel.device_s for kernel in trace.training if kernel.kind != "elementwise")
    products = sum(kernel.arithmetic_s for kernel in trace.training if kernel.kind == "product")
    details = {
        "tokens": len(pack.ids),
        "kernels": trace.paths,
        "launches": len(trace.training),
        "estimated_ms": total,
        "estimated_host_ms": 1e3 * sum(kernel.host_s for kernel in trace.training),
        "products_and_attention_ms": products_and_attention,
        "recomputed_ms": 1e3 * (products - 3 * trace.forward_arithmetic_s["product"]),
        "estimated_ms_by_kernel": dict(milliseconds.most_common()),
        "optimizer_step_estimated_ms": milliseconds_by_name(trace.kernels).total() - total,
        "peak_gib": trace.peak_bytes / 2**30,
        "syncs_by_line": dict(trace.syncs),
    }
    return {"pack_syncs": trace.syncs.total(), "pack_roofline": total / products_and_attention, "pack_details": details}


if __name__ == "__main__":
    print(json.dumps(measure_pack(), indent=1))
