"""Prints each result, and rewrites the JSON file after each, so that a run that is killed keeps what it has."""

import json
import time
from dataclasses import asdict
from typing import Any

from benchmarks.gpu_bundle.options import Options
from benchmarks.gpu_bundle.result import Result

TARGET_RATIO = 2.0
PRETEND_NOTE = "This run used the pretend GPU at a small size. Its timings mean nothing, and no ratio is judged."


class Report:
    def __init__(self, options: Options, commit: str) -> None:
        self.options = options
        self.commit = commit
        self.environment: dict[str, str] = {}
        self.results: dict[str, Result] = {}
        self.finished = False
        self.error: str | None = None
        self._seconds: dict[str, float] = {}
        self._start = time.monotonic()
        self._write()

    @property
    def passed(self) -> bool:
        all_passed = all(result.status == "passed" for result in self.results.values())
        return self.finished and all_passed and self._speed().get("target_met") is not False

    def abandon(self, error: str) -> None:
        self.error = error
        self._write()

    def expect(self, environment: dict[str, str], names: list[str]) -> None:
        self.environment = environment
        self.results = {name: Result("not run") for name in names}
        self._write()
        print(", ".join(f"{name} {value}" for name, value in environment.items()), flush=True)

    def add(self, name: str, result: Result, seconds: float) -> None:
        self.results[name] = result
        self._seconds[name] = round(seconds, 1)
        self._write()
        print(f"{result.status:10}{name:44}{seconds:6.1f} s", flush=True)
        for problem in result.problems:
            print(f"{'':10}{problem.splitlines()[0]}", flush=True)

    def finish(self) -> None:
        self.finished = True
        self._write()
        for name, result in self.results.items():
            if result.status == "not run":
                print(f"{result.status:10}{name}: the time limit was reached")
        for name, best in self._best_trials().items():
            rate = f"{best['tokens_per_second']:,.0f} tokens/s, {best['share_of_peak']:.1%} of the peak"
            print(f"{name}: {rate}, {best['peak_gib']:.1f} GiB")
        if ratio := self._speed().get("ratio"):
            print(f"The fused trainer is {ratio:.2f} times as fast as transformers. The target is {TARGET_RATIO:g}.")
        if self.options.pretend:
            print(PRETEND_NOTE)
        print(f"{'All passed' if self.passed else 'Not all passed'}. The results are in {self.options.output}.")

    def _best_trials(self) -> dict[str, Any]:
        return {
            name.removeprefix("speed/"): result.measured["best"]
            for name, result in self.results.items()
            if "best" in result.measured
        }

    def _speed(self) -> dict[str, Any]:
        speed = self._best_trials()
        if "fused" in speed and "transformers" in speed:
            ratio = speed["fused"]["tokens_per_second"] / speed["transformers"]["tokens_per_second"]
            target_met = None if self.options.pretend else ratio >= TARGET_RATIO
            speed |= {"ratio": ratio, "target_ratio": TARGET_RATIO, "target_met": target_met}
        return speed

    def _write(self) -> None:
        checks = {name: {"seconds": self._seconds.get(name)} | asdict(result) for name, result in self.results.items()}
        contents = {
            "passed": self.passed,
            "finished": self.finished,
            "error": self.error,
            "pretend": self.options.pretend,
            "note": PRETEND_NOTE if self.options.pretend else None,
            "commit": self.commit,
            "only": self.options.only,
            "seconds": round(time.monotonic() - self._start, 1),
            "environment": self.environment,
            "peak_tflops": self.options.peak_tflops,
            "speed": self._speed(),
            "checks": checks,
        }
        strict = json.loads(json.dumps(contents), parse_constant=str)  # JSON has no NaN or infinity.
        partial = self.options.output.with_suffix(".partial")
        partial.write_text(json.dumps(strict, indent=1) + "\n")
        partial.replace(self.options.output)
