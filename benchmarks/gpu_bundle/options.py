"""The bundle's command-line options."""

import argparse
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    pretend: bool
    output: Path
    only: list[str]
    check_seconds: float
    total_seconds: float
    peak_tflops: float

    @property
    def log(self) -> Path:
        return self.output.with_name(f"{self.output.stem}.log")


def parse_options() -> Options:
    parser = argparse.ArgumentParser(description="Checks and times Winnow's trainer on a GPU.")
    add = parser.add_argument
    add("--pretend", action="store_true", help="use the pretend GPU and a small size; timings then mean nothing")
    add("--output", type=Path, default=Path("gpu-bundle.json"), help="the results; the log is written beside them")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="run only these checks, such as 'speed/*'")
    add("--check-seconds", type=_positive, help="the time limit of one check (150, or 900 with --pretend)")
    add("--total-seconds", type=_positive, help="the time limit of all checks (570, or 3600 with --pretend)")
    add("--peak-tflops", type=_positive, default=989.0, help="the card's dense bfloat16 peak (989: H100 SXM, H200)")
    arguments = parser.parse_args()
    if arguments.output.suffix != ".json":
        parser.error("--output must name a .json file")
    arguments.check_seconds = arguments.check_seconds or (900 if arguments.pretend else 150)
    arguments.total_seconds = arguments.total_seconds or (3600 if arguments.pretend else 570)
    return Options(**vars(arguments))


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)
