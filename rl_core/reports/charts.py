"""Draws the charts of a run's report and of an experiment's."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rl_core.analysis.explain import Explanation
from rl_core.analysis.stored import gate_names
from rl_core.reports.summary import Series, reward_parts
from rl_core.store.ledger import Ledger

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"]
_REWARD_CURVES = "Reward and validation accuracy", ("train/reward", "validation/accuracy")
_LOSS_CURVES = "Loss", ("train/loss", "validation/loss")
_POINTS_PER_FATE = 2000
_EXCESS_EDGES = np.logspace(-8, 3, 56)
"""The bin edges for a logprob error's excess over 1, which is its value when the engines agree."""
_STYLE: Any = {"font.size": 9, "text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


@dataclass
class Chart:
    title: str
    figure: Figure

    @property
    def data_uri(self) -> str:
        """The chart as a PNG image that an HTML page can hold inline."""
        image = io.BytesIO()
        self.save(image)
        return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()

    def save(self, target: Path | io.BytesIO) -> None:
        self.figure.savefig(target, format="png", dpi=150)


def run_charts(ledger: Ledger, series: Series, explanation: Explanation) -> list[Chart]:
    charts: list[Chart] = []
    is_stored = "train/loss" in series and "train/truncation_rate" not in series  # Every rollout reports that.
    title, curves = _LOSS_CURVES if is_stored else _REWARD_CURVES
    with _new_chart(charts, title, "step") as axes:
        for name, style in zip(curves, ("-", "o--"), strict=True):
            if values := series.get(name):
                axes.plot(list(values), list(values.values()), style, label=name)
    if parts := reward_parts(series):
        with _new_chart(charts, "Parts of the reward, unweighted", "step") as axes:
            for name, values in parts.items():
                axes.plot(list(values), list(values.values()), label=name.lstrip("_"))  # A legend hides `_name`.
    with _new_chart(charts, "Masked share, by first reason", "step") as axes:
        _plot_masked_shares(axes, explanation)
    if is_stored:
        return charts
    with _new_chart(charts, "Logprob error of each sample", "error less 1") as axes:
        _plot_logprob_errors(axes, ledger, explanation)
    with _new_chart(charts, "Reward against length", "generated tokens") as axes:
        _plot_reward_against_length(axes, ledger, explanation)
    return charts


def arm_chart(metric: str, arms: Mapping[str, Sequence[Series]]) -> Chart:
    """Charts one metric of an experiment, with a thin line for each run and a thick one for each arm's mean."""
    charts: list[Chart] = []
    with _new_chart(charts, metric, "step") as axes:
        axes.set_ylabel(metric)
        for colour, (label, runs) in zip(_COLOURS, arms.items(), strict=False):
            curves = [series[metric] for series in runs if metric in series]
            for values in curves:
                axes.plot(list(values), list(values.values()), color=colour, alpha=0.35, linewidth=0.8)
            steps, means = _mean_curve(curves)
            axes.plot(steps, means, color=colour, linewidth=2.2, label=label)
    return charts[0]


def _mean_curve(curves: Sequence[Mapping[int, float]]) -> tuple[list[int], list[float]]:
    """Returns every step that some curve has, and for each the mean of the curves that have it."""
    steps = sorted({step for curve in curves for step in curve})
    means = []
    for step in steps:
        values = [curve[step] for curve in curves if step in curve]
        means.append(float(np.mean(values)))
    return steps, means


@contextmanager
def _new_chart(charts: list[Chart], title: str, x_label: str) -> Iterator[Axes]:
    """Yields the axes of a new figure, and appends the finished chart to `charts`."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((5.4, 3.1))
        axes = figure.add_axes((0.12, 0.15, 0.85, 0.82), xlabel=x_label)
        axes.set_prop_cycle(color=_COLOURS)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        yield axes
        handles, _ = axes.get_legend_handles_labels()
        if handles:
            axes.legend(frameon=False)
    charts.append(Chart(title, figure))


def _plot_masked_shares(axes: Axes, explanation: Explanation) -> None:
    """Stacks, for each step, the share of its samples that each gate masked."""
    steps = explanation.steps
    reasons = list(explanation.total.masked)
    after_last = max(steps, default=0) + 1
    edges = [step - 0.5 for step in [*steps, after_last]]
    floor = np.zeros(len(steps))
    for reason in reasons:
        top = floor + [counts.masked.get(reason, 0) / counts.generated for counts in steps.values()]
        axes.stairs(top, edges, baseline=floor, fill=True, label=reason)
        floor = top
    if not reasons:
        axes.text(0.5, 0.5, "No sample was masked", ha="center", transform=axes.transAxes)
        axes.set_xlim(0, max(steps, default=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, max(0.05, 1.4 * floor.max(initial=0)))


def _plot_logprob_errors(axes: Axes, ledger: Ledger, explanation: Explanation) -> None:
    """Draws a histogram of the samples' logprob errors, with the gate's threshold."""
    counts = np.zeros(len(_EXCESS_EDGES) - 1)
    low = _EXCESS_EDGES[0]
    high = _EXCESS_EDGES[-1]
    for step in explanation.steps:
        if "seq_logprob_error" not in gate_names(ledger, step):
            continue
        errors = ledger.table(step, ["seq_logprob_error_value"])[0].to_numpy()
        excess = errors[~np.isnan(errors)] - 1
        step_counts, _ = np.histogram(excess.clip(low, high), _EXCESS_EDGES)
        counts += step_counts
    axes.stairs(counts, _EXCESS_EDGES, fill=True)
    axes.set(xscale="log", ylabel="samples")
    axes.xaxis.set_major_formatter("{x:g}")
    for gate in explanation.gates:
        if gate.name == "seq_logprob_error":
            label = f"threshold {gate.threshold:g}"
            if not gate.enabled:
                label += " (gate off)"
            axes.axvline(max(low, gate.threshold - 1), color=_COLOURS[1], linestyle="--", label=label)


def _plot_reward_against_length(axes: Axes, ledger: Ledger, explanation: Explanation) -> None:
    """Draws a point for each trained or masked sample.

    Each fate is subsampled to about the same number of points. The points are jittered, so that equal samples show.
    """
    random = np.random.default_rng(0)
    total = explanation.total
    for fate, count in (("trained", total.trained), ("masked", sum(total.masked.values()))):
        points = [np.empty((0, 2))]
        for step in explanation.steps:
            table = ledger.table(step, ["fate", "length", "reward"])
            subsampled = random.random(len(table)) * count < _POINTS_PER_FATE
            chosen = (table["fate"].to_numpy() == fate) & subsampled
            points.append(np.column_stack([table[name].to_numpy()[chosen] for name in ("length", "reward")]))
        shown = np.concatenate(points)
        shown = shown + random.uniform(-1, 1, shown.shape) * [0.3, 0.03]
        axes.scatter(shown[:, 0], shown[:, 1], s=7, alpha=0.45, linewidths=0, label=f"{fate} ({count:,})")
    axes.set_ylabel("reward, jittered")
