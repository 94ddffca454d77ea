"""The command `winnow import-recipe`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from deployments.cli.arguments import Json
from deployments.cli.output import show
from rl_core.errors import BadInput
from rl_core.reports.formatting import printable


def import_recipe(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A NeMo-RL recipe for GRPO, SFT or DPO.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file to write. The default is standard output.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a NeMo-RL recipe. The exit status is 1 if it needs something that Winnow does not have.

    Example: winnow import-recipe examples/configs/grpo_math_1B.yaml --output math.yaml
    """
    import yaml

    from deployments.cli.display import quiet
    from rl_core.config.base import flatten
    from rl_core.config.nemo.conversion import MANDATORY
    from rl_core.config.nemo.convert import convert
    from rl_core.run.importing import check_against_model

    conversion = convert(file)
    with quiet(Path(os.devnull)):
        check_against_model(conversion)
    text = yaml.safe_dump(conversion.recipe, sort_keys=False, allow_unicode=True)
    try:
        if output:
            with output.open("x", encoding="utf-8") as target:
                target.write(text)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None

    dropped_by_reason: dict[str, list[str]] = {}
    for key, reason in conversion.dropped.items():
        dropped_by_reason.setdefault(reason, []).append(key)
    notes = [f"Dropped ({reason}): {', '.join(keys)}\n" for reason, keys in dropped_by_reason.items()]
    notes += [f"Note: {note}" for note in conversion.notes]
    notes += [f"To fill in: {key}" for key, value in flatten(conversion.recipe).items() if value == MANDATORY]
    notes += [f"UNSUPPORTED {key} = {reason}" for key, reason in conversion.unsupported.items()]
    result = {
        "recipe": conversion.recipe,
        "dropped": list(conversion.dropped),
        "unsupported": list(conversion.unsupported),
        "reasons": conversion.dropped | conversion.unsupported,
        "notes": conversion.notes,
    }
    show(as_json, result, [] if output else [text])
    if not as_json:
        print(printable("\n".join(notes)), file=sys.stderr)
    raise typer.Exit(bool(conversion.unsupported))
