"""`python -m benchmarks [PART…]` measures those parts, or all, and merges them into `results.json`."""

import argparse
import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workloads import WORKLOADS
from rl_core.system.machine import turn_telemetry_off

RESULTS = Path(__file__).with_name("results.json")
TARGETS = {"short": 4.5, "long_prompt": 6.5, "long_reply": 1.5, "shared_system": 10.0, "moe": 4.0, "hybrid": 4.0}
TARGETS |= {"memory": 1.0, "overhead": 0.02, "masking": 5.0}
ROLLOUT_TARGETS = {"controller_cpu": 5.0, "straggler": 0.75, "long_tail": 0.5, "agents": 3.0}
GPU_PLAN_TARGETS = {"checkpoint_host_gb": 200, "pack_syncs": 5, "pack_roofline": 1.5, "memory_estimate_error": 0.15}
STORED_TARGETS = {"sft": 1.1, "sft_shared": 3.0, "dpo": 1.5}
TARGETS |= STORED_TARGETS | {"code": 10.0, "vision": 4.0}
READING_TARGETS = {"preparation": 60.0, "first_step": 15.0, "query_seconds": 5.0, "query_peak_gib": 1.0}
READING_TARGETS |= {"view_seconds": 2.0, "view_peak_gib": 1.0}
READING_TARGETS |= {"audit_seconds": 60.0, "audit_peak_gib": 1.0}
TARGETS |= ROLLOUT_TARGETS | GPU_PLAN_TARGETS | READING_TARGETS
LOWER_IS_BETTER = ("memory", "overhead", "masking", *ROLLOUT_TARGETS, *GPU_PLAN_TARGETS, *READING_TARGETS)


def headline(details: dict[str, Any]) -> dict[str, float]:
    """Returns the figures that have a target, for the parts that have been measured."""
    compared = (*WORKLOADS, *STORED_TARGETS, *ROLLOUT_TARGETS, "vision")
    ratios = {name: details[name]["ratio"] for name in compared if name in details and name in TARGETS}
    if "long_prompt" in details:
        peak_gib = details["long_prompt"]["peak_gib"]
        ratios["memory"] = peak_gib["winnow"] / peak_gib["trl"]
    if "short" in details:
        ratios["overhead"] = details["short"]["overhead_share"]
    if "masking" in details:
        ratios["masking"] = details["masking"]["over_exp"]
    if "code" in details:
        ratios["code"] = min(details["code"].values())
    if "reading" in details:
        from benchmarks.reading import worst_query

        ratios |= worst_query(details["reading"])
        ratios |= {f"view_{name}": details["reading"]["1000000"]["view"][name] for name in ("seconds", "peak_gib")}
        ratios |= {f"audit_{name}": value for name, value in details["reading"]["1000000"]["audit"].items()}
    if "preparation" in details:
        ratios["preparation"] = max(size["seconds"] for size in details["preparation"].values())
    if "first_step" in details:
        ratios["first_step"] = details["first_step"]["seconds"]["median"]
    if "gpu_plan" in details:
        ratios |= {name: details["gpu_plan"][name] for name in GPU_PLAN_TARGETS}
    return ratios


def gpu_plan() -> dict[str, Any]:
    """Estimates the GPU path. It needs no GPU, and its figures do not depend on how busy the machine is."""
    from benchmarks.gpu_plan.checkpoint import measure_checkpoint
    from benchmarks.gpu_plan.memory import measure_memory
    from benchmarks.gpu_plan.pack import measure_pack

    return measure_pack() | measure_memory() | measure_checkpoint()


def print_against_targets(ratios: dict[str, float]) -> None:
    for name, ratio in ratios.items():
        target = TARGETS[name]
        if name in LOWER_IS_BETTER:
            sign = "≤"
            met = ratio <= target
        else:
            sign = "≥"
            met = ratio >= target
        print(f"{name:21} {ratio:7.3f}  target {sign} {target:g}: {'met' if met else 'MISSED'}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main(scratch: Path) -> None:
    from benchmarks import rollouts, scale, stored, vision
    from benchmarks.agents import agents
    from benchmarks.code import code
    from benchmarks.commands import commands
    from benchmarks.grading import grading
    from benchmarks.reading import reading
    from benchmarks.speed import SpeedBenchmark

    benchmark = SpeedBenchmark(scratch)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of each trainer on each workload")
    parser.add_argument("--steps", type=positive, help="timed steps in a run, in place of the workload's number")
    parser.add_argument("--prompts", type=positive, help="prompts in a step, in place of the workload's number")
    arguments = parser.parse_args()
    parts: dict[str, Any] = {}
    for name, workload in WORKLOADS.items():
        steps = arguments.steps or workload.steps
        prompts = arguments.prompts or workload.prompts
        resized = replace(workload, steps=steps, prompts=prompts)
        parts[name] = partial(benchmark.compare, name, resized, arguments.rounds)
    parts["vision"] = partial(
        vision.vision, benchmark, arguments.steps or vision.STEPS, arguments.prompts or vision.PROMPTS
    )
    for name, rows in stored.STORED_WORKLOADS.items():
        sized = replace(rows, steps=arguments.steps or rows.steps, rows=arguments.prompts or rows.rows)
        parts[name] = partial(stored.compare, benchmark, sized, arguments.rounds)
    parts["controller_cpu"] = partial(rollouts.controller_cpu, scratch)
    parts["straggler"] = partial(rollouts.straggler, scratch)
    parts["long_tail"] = partial(rollouts.long_tail, scratch)
    parts["agents"] = partial(agents, scratch)
    parts["masking"] = scale.masking
    parts["grading"] = grading
    parts["code"] = code
    parts["gpu_plan"] = gpu_plan
    parts["preparation"] = partial(scale.preparation, scratch)
    parts["first_step"] = partial(scale.first_step, scratch)
    parts["ledger"] = partial(scale.ledger, scratch)
    parts["reading"] = partial(reading, scratch)
    parts["commands"] = partial(commands, scratch)
    parts["long_run"] = partial(scale.long_run, scratch)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")

    details = {}
    if arguments.parts and RESULTS.exists():
        details = json.loads(RESULTS.read_text())["details"]
    machine = {"hardware": benchmark.plan.hardware, "precision": benchmark.plan.model.precision}
    details["machine"] = machine | {"matrix_peak_gflops": benchmark.matrix_peak_gflops()}
    for name in arguments.parts or parts:
        details[name] = parts[name]()
        print(name, json.dumps(details[name], indent=1), flush=True)
        RESULTS.write_text(json.dumps(headline(details) | {"details": details}, indent=1))
    print_against_targets(headline(details))


if __name__ == "__main__":
    turn_telemetry_off()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
