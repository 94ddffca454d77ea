"""The `winnow` command. Each subcommand imports what it needs when it runs, so that the others start quickly."""

import sys
from importlib.metadata import version
from io import TextIOWrapper
from typing import Annotated

import typer

from deployments.cli import (
    chatting,
    checking,
    comparing,
    evaluating,
    experimenting,
    explaining,
    importing,
    operating,
    querying,
    rehearsing,
    replaying,
    training,
)
from deployments.cli.arguments import SingleUseOptions
from deployments.cli.output import fail
from rl_core.cluster.network import bypass_proxies_on_loopback
from rl_core.errors import WinnowError
from rl_core.system.files import reporting_full_disk
from rl_core.system.machine import turn_telemetry_off

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS = (
    training.train,
    checking.check,
    rehearsing.rehearse,
    training.export,
    evaluating.evaluate,
    chatting.chat,
    explaining.runs,
    explaining.explain,
    querying.query,
    replaying.replay,
    comparing.compare,
    comparing.report,
    experimenting.ab,
    experimenting.sweep,
    experimenting.nightly,
    operating.up,
    operating.deploy,
    operating.deliver,
    importing.import_recipe,
)
for command in _COMMANDS:
    app.command("eval" if command is evaluating.evaluate else None, cls=SingleUseOptions)(command)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"winnow {version('winnow-rl')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """GRPO post-training that accounts for every sample.

    Example: winnow train smoke
    """


def main() -> None:
    """Runs the command line, and reports a `WinnowError` as a message and an exit status."""
    turn_telemetry_off()
    bypass_proxies_on_loopback()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold what the locale cannot show
    try:
        with reporting_full_disk():
            app(prog_name="winnow")
    except WinnowError as error:
        fail(error, as_json="--json" in sys.argv)
