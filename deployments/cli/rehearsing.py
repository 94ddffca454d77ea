"""The command `winnow rehearse`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.cli.arguments import Json, Overrides, Recipe
from deployments.cli.output import show
from deployments.process import import_for_good
from rl_core.errors import BadInput, RunFailed

if TYPE_CHECKING:
    from rl_core.run.rehearsal.findings import Rehearsal


def rehearse(
    recipe: Recipe,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="Fail unless the real run fits this card, such as h100-80gb.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a cluster's recipe for two steps on this machine's CPU, with a tiny twin of its model.

    It needs the model's config and tokenizer, and not its weights. Any failure gives the exit status 1.

    Example: winnow rehearse qwen3-8b --gpu h100-80gb
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from deployments.cli.display import running_flows
    from rl_core.config.loading import load_recipe
    from rl_core.run.cards import card_gib
    from rl_core.run.rehearsal.findings import Rehearsal, check_run_folder
    from rl_core.store.folder import RunFolder

    if gpu:
        card_gib(gpu)
    try:
        load_recipe(recipe, overrides or [])  # These fail before Prefect starts.
        check_run_folder(Rehearsal())
        with running_flows(meanwhile=lambda: import_for_good("flows.rehearsal", "rl_core.run.starting")):
            from flows import rehearsal as flow

            found = flow.rehearse(recipe, overrides, gpu)
    except BadInput as error:
        raise RunFailed(str(error)) from None
    assert found.run_dir
    run = RunFolder(found.run_dir)
    result = {"run_id": run.manifest.run_id, **vars(found), "history": run.journal.history()}
    show(as_json, result, _describe(found))


def _describe(found: "Rehearsal") -> Iterator[str]:
    for title, lines in (("Warnings", found.warnings), ("Proved", found.proved), ("Not proved", found.not_proved)):
        if lines:
            yield "\n".join([f"\n{title}:", *(f"  - {line}" for line in lines)])
    yield "\nThe rehearsal passed."
