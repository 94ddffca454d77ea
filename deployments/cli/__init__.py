"""The `winnow` command. Each subcommand imports what it needs when it runs, so that the others start quickly."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from io import TextIOWrapper
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from deployments.cli import (
    auditing,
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
    viewing,
)
from deployments.cli.arguments import SingleUseOptions
from deployments.cli.output import fail
from rl_core.cluster.network import bypass_proxies_on_loopback
from rl_core.errors import WinnowError
from rl_core.system.files import reporting_full_disk
from rl_core.system.machine import turn_telemetry_off

COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Train": [checking.check, rehearsing.rehearse, training.train, importing.import_recipe],
    "Use a model": [training.export, evaluating.evaluate, chatting.chat],
    "Inspect a run": [
        explaining.runs,
        auditing.audit,
        viewing.view,
        explaining.explain,
        querying.query,
        replaying.replay,
        comparing.compare,
        comparing.report,
    ],
    "Experiment": [experimenting.ab, experimenting.sweep, experimenting.nightly],
    "Operate": [operating.up, operating.deploy, operating.deliver],
}


def name_of(command: Callable[..., None]) -> str:
    return "eval" if command is evaluating.evaluate else command.__name__.replace("_", "-")


class _GroupedHelp(TyperGroup):
    """Lists the commands under their headings, each with its whole first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, commands in COMMANDS.items():
            names = map(name_of, commands)
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


app = typer.Typer(cls=_GroupedHelp, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in chain(*COMMANDS.values()):
    app.command(name_of(command), cls=SingleUseOptions)(command)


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
