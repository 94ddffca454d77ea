"""Finds a gate that masks one task, long replies or correct replies more than the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.facts import Facts
from rl_core.analysis.audit.finding import Finding
from rl_core.analysis.audit.noise import LEVEL, adjusted, independent_sets, link_between
from rl_core.analysis.audit.subject import Subject, latest_of_each
from rl_core.analysis.audit.wording import counted, listed, percent
from rl_core.samples.gates import gates_for
from rl_core.samples.sample import Flags, Ints

_LEAST_RATIO = 1.5
_LEAST_RATE = 0.01
_LONG = 0.75
"""The quantile of length from which a reply is long."""
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Slice:
    """Some of the samples that the gates judged."""

    key: str
    name: str
    """How a title names them."""
    detail: str
    harm: str
    members: Flags


@dataclass(frozen=True)
class _Bias:
    against: _Slice
    rate: float
    rate_of_rest: float
    p_value: float


def find_gate_biases(subject: Subject) -> Iterator[Finding]:
    facts = subject.facts
    judged = np.flatnonzero(~facts.dropped)
    independent = independent_sets(facts.prompt.codes[judged], facts.group[judged])
    tests = len(facts.masked_by) * (2 + len(facts.task.names))
    for gate, masked_by in facts.masked_by.items():
        masked = masked_by[judged]
        biases = [bias for each in _slices(facts, judged) if (bias := _bias(masked, each, independent, tests))]
        if biases:
            yield _finding(subject, gate, judged, sorted(biases, key=lambda bias: bias.rate_of_rest - bias.rate))


def _slices(facts: Facts, judged: Ints) -> Iterator[_Slice]:
    harm = "Right answers are reinforced less than the reward says."
    yield _Slice("correct", "correct replies", "the correct replies", harm, facts.correct[judged])
    lengths = facts.length[judged]
    long = max(int(np.quantile(lengths, _LONG, method="higher")), int(lengths.min()) + 1)
    harm = "Long replies are neither reinforced nor discouraged as their rewards say."
    yield _Slice("long", "long replies", f"the replies of {long:,} tokens or more", harm, lengths >= long)
    tasks = facts.task.codes[judged]
    for code, task in enumerate(facts.task.names):
        harm = f"`{task}` has less weight in training than the recipe gives it."
        yield _Slice(f"task:{task}", f"the task `{task}`", f"the samples of `{task}`", harm, tasks == code)


def _bias(masked: Flags, against: _Slice, independent: Ints, tests: int) -> _Bias | None:
    members = against.members
    if members.all() or not members.any():
        return None
    rate = float(masked[members].mean())
    rate_of_rest = float(masked[~members].mean())
    if rate < max(_LEAST_RATE, _LEAST_RATIO * rate_of_rest):
        return None
    link = link_between(members - members.mean(), masked - masked.mean(), independent, independent)
    p_value = adjusted(link.chance, tests)
    return _Bias(against, rate, rate_of_rest, p_value) if p_value <= LEVEL else None


def _finding(subject: Subject, gate: str, judged: Ints, biases: list[_Bias]) -> Finding:
    facts = subject.facts
    masked = facts.masked_by[gate][judged]
    named = biases[:_MOST_NAMED]
    sentences = [f"The gate `{gate}` masked {masked.sum():,} of {counted(len(judged), 'sample')}, and not evenly."]
    for bias in named:
        rates = f"{percent(bias.rate)} of {bias.against.detail}, and {percent(bias.rate_of_rest)} of the rest"
        sentences += [f"It masked {rates}.", bias.against.harm]
    advice, command = _remedy(subject, gate)
    chosen = latest_of_each(judged[masked & biases[0].against.members], facts.prompt.codes)
    by_slice = {bias.against.key: {"rate": bias.rate, "rate_of_rest": bias.rate_of_rest} for bias in biases}
    return Finding(
        kind="gate_bias",
        title=f"The gate `{gate}` masks {listed([bias.against.name for bias in named])} more than the rest",
        text=" ".join(sentences),
        advice=advice,
        command=command,
        share=float(masked.sum() / len(facts)),
        p_value=min(bias.p_value for bias in biases),
        evidence={"masked": int(masked.sum()), "samples": len(judged), "against": by_slice},
        examples=subject.examples(("masked", sample) for sample in chosen),
        gate=gate,
    )


def _remedy(subject: Subject, name: str) -> tuple[str, str]:
    gate = next((gate for gate in gates_for(subject.recipe) if gate.name == name), None)
    if gate is None or gate.key is None:
        advice = "This gate has no switch, so remove the cause. Read what it masked:"
        return advice, subject.command("explain", "--reason", name)
    if gate.default_threshold:
        threshold = gate.threshold(subject.recipe)
        values = ",".join(f"{1 + (threshold - 1) * factor:g}" for factor in (1, 2, 4, 8))
        return "See what higher thresholds would mask:", subject.command("replay", "--sweep", f"{gate.key}={values}")
    advice = "See what would be trained on without the gate:"
    if name == "overlong":
        advice = "Raise `policy.generation.max_new_tokens`, or see what would be trained on without the gate:"
    return advice, subject.command("replay", f"{gate.key}=false")
