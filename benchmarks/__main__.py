"""`python -m benchmarks [PART…]` measures those parts, or all, and merges them into `results.json`."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from rl_core.system.machine import turn_telemetry_off

RESULTS = Path(__file__).with_name("results.json")
TARGETS = {"short": 3.0, "long_prompt": 5.5, "long_reply": 1.5, "memory": 1.0, "overhead": 0.05, "masking": 5.0}
AT_MOST = ("memory", "overhead", "masking")


def headline(details: dict[str, Any]) -> dict[str, float]:
    ratios = {name: details[name]["ratio"] for name in ("short", "long_prompt", "long_reply") if name in details}
    if "long_prompt" in details:
        ratios["memory"] = details["long_prompt"]["peak_gib"]["winnow"] / details["long_prompt"]["peak_gib"]["trl"]
    if "short" in details:
        ratios["overhead"] = details["short"]["overhead_share"]
    return ratios | ({"masking": details["masking"]["over_exp"]} if "masking" in details else {})


def main(scratch: Path) -> None:
    from benchmarks import scale
    from benchmarks.speed import WORKLOADS, Race

    race, parser = Race(scratch), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each trainer on each workload")
    arguments = parser.parse_args()
    parts: dict[str, Any] = {name: partial(race.compare, name, arguments.rounds) for name in WORKLOADS}
    parts |= {"masking": scale.masking}
    parts |= {work.__name__: partial(work, scratch) for work in (scale.preparation, scale.ledger, scale.long_run)}
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")

    details = json.loads(RESULTS.read_text())["details"] if arguments.parts and RESULTS.exists() else {}
    machine = {"hardware": race.plan.hardware, "precision": race.plan.model.precision}
    details["machine"] = machine | {"matrix_peak_gflops": race.matrix_peak_gflops()}
    for name in arguments.parts or parts:
        details[name] = parts[name]()
        print(name, json.dumps(details[name], indent=1), flush=True)
        RESULTS.write_text(json.dumps(headline(details) | {"details": details}, indent=1))
    for name, ratio in headline(details).items():
        sign, met = ("≤", ratio <= TARGETS[name]) if name in AT_MOST else ("≥", ratio >= TARGETS[name])
        print(f"{name:12} {ratio:7.3f}  target {sign} {TARGETS[name]:g}: {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    turn_telemetry_off()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
