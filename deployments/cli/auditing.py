"""The command `winnow audit`."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.cli.arguments import Json, Run
from deployments.cli.output import show
from rl_core.errors import BadInput, nearest
from rl_core.reports.formatting import cell, shortened

if TYPE_CHECKING:
    from rl_core.analysis.audit.finding import Audit, Example, Finding

_WIDTH = 100
_INDENT = "   "
_REPLY_CHARACTERS = 240


def audit(
    run: Run,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Exit with 1 if there is a finding of this kind. It may be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find what went wrong in a run: a gamed reward, wrong references, a collapse, a biased gate or wasted tokens.

    Example: winnow audit latest
    """
    from rl_core.analysis.audit import examine
    from rl_core.analysis.audit.finding import KINDS
    from tasks.tracking.lookup import locate_run

    for kind in fail_on or []:
        if kind not in KINDS:
            raise BadInput(f"--fail-on: there is no kind of finding called {kind}.{nearest(kind, KINDS)}")
    result = examine.audit(locate_run(run))
    show(as_json, result, _describe(result))
    if set(fail_on or []) & set(result.kinds):
        raise typer.Exit(1)


def _describe(result: "Audit") -> Iterator[str]:
    from rl_core.analysis.audit.wording import counted

    found = counted(len(result.findings), "finding") if result.findings else "Nothing stands out"
    yield f"Run {result.run_id}, {counted(result.samples, 'sample')} up to step {result.last_step}. {found}."
    for rank, finding in enumerate(result.findings, start=1):
        yield ""
        yield from _describe_finding(rank, finding)
    if result.notes:
        yield ""
    for note in result.notes:
        yield textwrap.fill(f"Note: {note}", _WIDTH)


def _describe_finding(rank: int, finding: "Finding") -> Iterator[str]:
    yield f"{rank}. {finding.title} [{finding.tag}]"
    yield _paragraph(finding.text)
    yield ""
    for example in finding.examples:
        yield from _describe_example(example, with_prompt=bool(finding.prompt_ids))
    yield ""
    yield _paragraph(finding.advice)
    yield f"{_INDENT}$ {finding.command}"


def _describe_example(example: "Example", *, with_prompt: bool) -> Iterator[str]:
    reference = f", reference {shortened(example.reference, 40)!r}" if example.reference else ""
    yield f"{_INDENT}{example.label}: {example.id} ({example.prompt_id}), reward {cell(example.reward)}{reference}"
    if with_prompt:
        yield f"{_INDENT}  {'…' * (len(example.prompt) > _WIDTH)}{example.prompt[-_WIDTH:]!r}"
    yield f"{_INDENT}> {shortened(example.completion, _REPLY_CHARACTERS)!r}"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT, break_on_hyphens=False)
