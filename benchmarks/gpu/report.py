"""Judges a workload's result by its targets, and puts it into words."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from benchmarks.gpu.workloads import SYNC_SECONDS, Steps, Training

type Result = Mapping[str, Any]


def misses(work: Steps | Training, result: Result) -> list[str]:
    """Says what falls short. A fast path that fell back counts, because the figure is then not the default's."""
    if "error" in result:
        return [result["error"]]
    found = []
    if not result["figure"] >= work.target.least:
        found.append(f"{result['figure']:,.2f} is below {work.target.least:,g}.")
    if isinstance(work, Steps) and not _sync_seconds(result) < SYNC_SECONDS:
        found.append(f"A sync takes {_sync_seconds(result):.2f} s, and must take under {SYNC_SECONDS:g}.")
    return found + [f"The {name} fell back: {reason}" for name, reason in result["winnow"]["fallbacks"].items()]


def describe(name: str, work: Steps | Training, result: Result) -> Iterator[str]:
    """Yields the figures. A miss is followed by its profile."""
    if "error" in result:
        yield f"{name}: FAILED. {result['error']}"
        return
    missed = misses(work, result)
    figures = _step_figures(result) if isinstance(work, Steps) else _training_figures(result)
    target = f"at least {work.target.least:,g}, aim {work.target.aim:,g}"
    yield f"{name}: {figures} Target: {target}: {'MISSED' if missed else 'met'}"
    if missed:
        profile = _step_profile(result) if isinstance(work, Steps) else result["winnow"].get("profile", [])
        yield from (f"    {line}" for line in [*missed, *profile])


def _sync_seconds(result: Result) -> float:
    return result["winnow"]["stages"]["weight_sync"]


def _step_figures(result: Result) -> str:
    winnow = result["winnow"]
    trl = result["trl"]
    return (
        f"{result['figure']:.2f} times TRL. A step takes {fmean(winnow['steps']):.1f} s, "
        f"and TRL's {fmean(trl['steps']):.1f} s at a micro-batch of {trl['micro_batch']['size']}. "
        f"Replies have {winnow['reply_tokens']:.0f} and {trl['reply_tokens']:.0f} tokens. "
        f"A sync takes {_sync_seconds(result):.2f} s."
    )


def _training_figures(result: Result) -> str:
    baseline = result["transformers"]
    return (
        f"{result['figure']:,.0f} tokens a second, in packs of up to {result['winnow']['pack_tokens']}. "
        f"That is {result['figure'] / baseline['tokens_per_second']:.2f} times transformers, "
        f"with {baseline['tokens_per_second']:,.0f} at a micro-batch of {baseline['micro_batch']['size']}."
    )


def _step_profile(result: Result) -> Iterator[str]:
    for side in ("winnow", "trl"):
        stages = sorted(result[side]["stages"].items(), key=lambda stage: -stage[1])
        yield f"{side}: " + ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in stages)
    yield from result["winnow"]["explain"]
