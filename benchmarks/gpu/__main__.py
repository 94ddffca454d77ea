"""`python -m benchmarks.gpu [PART…]` times those workloads, or all, on one GPU. It exits with 1 on a miss."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.comparison import ROOT, Bench, SideFailed
from benchmarks.gpu.report import describe, misses
from benchmarks.gpu.workloads import WORKLOADS
from rl_core.system.machine import turn_telemetry_off


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--tiny", action="store_true", help="rehearse on a CPU, where the figures mean nothing")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Winnow's side")
    parser.add_argument("--output", type=Path, default=ROOT / "dist/bench-gpu", help="a folder for results and logs")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(WORKLOADS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    if not (arguments.tiny or has_gpu()):
        parser.error("torch finds no GPU. To rehearse on a CPU, use `make bench-gpu TINY=1`.")
    return arguments


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # This takes no memory on the card.


def bench_on_cpu(scratch: Path, output: Path, overrides: list[str]) -> Bench:
    """Both sides get the tests' build of vLLM."""
    from tests.generator.vllm.real_vllm import BUILD, ON_CPU

    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # With an empty list, vLLM would still try Triton's kernels.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    environment = {"PYTHONPATH": str(BUILD), "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_KVCACHE_SPACE": "1"}
    return Bench(scratch, output, [*ON_CPU, *overrides], overrides, environment)


def main(scratch: Path) -> int:
    arguments = parse_arguments()
    output = arguments.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    if arguments.tiny:
        bench = bench_on_cpu(scratch, output, arguments.set)
    else:
        bench = Bench(scratch, output, arguments.set, arguments.set)
    passed = True
    for name in arguments.parts or WORKLOADS:
        work = WORKLOADS[name].tiny() if arguments.tiny else WORKLOADS[name]
        began = time.monotonic()
        try:
            result = bench.compare(name, work)
        except SideFailed as failure:
            result = {"error": str(failure)}
        result |= {"tiny": arguments.tiny, "misses": misses(work, result), "seconds": time.monotonic() - began}
        (output / f"{name}.json").write_text(json.dumps(result, indent=1))
        print(*describe(name, work, result), sep="\n", flush=True)
        passed &= "error" not in result if arguments.tiny else not result["misses"]
    if arguments.tiny:
        print("These were tiny workloads on a CPU. Their figures mean nothing, and only an error is a failure.")
    return 0 if passed else 1


if __name__ == "__main__":
    turn_telemetry_off()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
