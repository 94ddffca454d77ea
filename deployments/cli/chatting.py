"""The command `winnow chat`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deployments.cli.arguments import Json, Overrides, Run, step_option
from deployments.cli.output import console, show, warn
from rl_core.errors import BadInput

if TYPE_CHECKING:
    from rl_core.run.chatting.dialogue import Answer, Dialogue

_HINT = "/new begins again, /image FILE adds an image to the next message, and Ctrl-D ends."


def chat(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[str | None, step_option("Take this step's checkpoint instead of the last weights.")] = None,
    messages: Annotated[
        list[str] | None,
        typer.Option("--message", "-m", metavar="TEXT", help="Say this, and end. May be given several times."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt, in place of the run's.")] = None,
    bare: Annotated[bool, typer.Option("--bare", help="Leave out the run's prompt_file and system prompt.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="The seed from which replies are sampled.")] = 0,
    as_json: Json = False,
) -> None:
    """Talk to a run's weights, with the run's own template.

    Each line is a message. /new begins again, and /image FILE adds an image to the next message.

    Example: winnow chat latest --step best -m "What is 17 * 3?"
    """
    from deployments.cli.display import quiet
    from rl_core.run.chatting.dialogue import Dialogue, Opening
    from rl_core.run.chatting.serving import serve, serving_recipe
    from rl_core.run.evaluation import Candidate
    from rl_core.store.folder import new_id
    from rl_core.system.machine import home
    from tasks.tracking.lookup import locate_run

    folder = locate_run(run)
    recipe = serving_recipe(folder, overrides or [])
    opening = Opening.of_run(folder, bare=bare)
    if system is not None:
        opening = replace(opening, system_prompt=system)
    if any(override.lstrip("+~").startswith("policy.tokenizer.") for override in overrides or []):
        opening = replace(opening, apply_chat_template=True)  # These settings are for the chat template.
    is_interactive = not messages and sys.stdin.isatty()
    log = home() / "logs" / f"{new_id()}.log"
    with ExitStack() as stack:
        with quiet(log):
            served = stack.enter_context(serve(recipe, Candidate.of_run(folder, step)))
            dialogue = Dialogue(served, folder, opening, seed)
        if is_interactive:
            console(sys.stderr).print(f"Step {served.step} of {folder.path.name}. {_HINT}")
        for message in messages or _read_messages("> " if is_interactive and not as_json else ""):
            try:
                with quiet(log):
                    answer = _respond(dialogue, message)
            except BadInput as refusal:
                if not is_interactive:
                    raise
                warn([str(refusal)])
                continue
            if answer:
                _print_answer(answer, as_json)
    show(as_json, {"run_id": folder.manifest.run_id, "step": served.step, "turns": dialogue.answers}, [])


def _read_messages(prompt: str) -> Iterator[str]:
    """Yields the lines of standard input. A line that ends in a backslash goes on in the next."""
    if prompt:
        with suppress(ImportError):
            import_module("readline")  # It gives `input` line editing and a history.
    message = ""
    try:
        while True:
            message += input(prompt).removeprefix("\N{BYTE ORDER MARK}").removesuffix("\r")
            if message.endswith("\\"):
                message = message.removesuffix("\\") + "\n"
            else:
                yield message
                message = ""
    except EOFError:
        yield message
    except UnicodeDecodeError:
        raise BadInput(f"The input is not text in {sys.stdin.encoding}.") from None


def _respond(dialogue: "Dialogue", message: str) -> "Answer | None":
    """Carries out a command, or returns the answer to a message that is not blank."""
    try:
        message.encode()
    except UnicodeEncodeError:
        raise BadInput(f"The message {message!a:.60} has bytes that are not text.") from None
    match message.strip().split(maxsplit=1):
        case []:
            pass
        case ["/new"]:
            dialogue.restart()
        case ["/image"]:
            raise BadInput("/image needs a file, as in /image photo.png.")
        case ["/image", file]:
            dialogue.attach(Path(file).expanduser())
        case _:
            return dialogue.ask(message)
    return None


def _print_answer(answer: "Answer", as_json: bool) -> None:
    if not as_json:
        show(False, None, [answer.reply])
    if answer.finish_reason == "length":
        warn([f"The reply was cut off after {answer.tokens:,} tokens."])
