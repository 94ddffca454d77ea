"""Fetches the files of a model or a tokenizer from a folder, or from one commit of a repository on the hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import DryRunError, GatedRepoError, RevisionNotFoundError

from rl_core.errors import BadInput

_BUILTIN = "builtin:"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class Repository:
    """Where a model or a tokenizer comes from."""

    key: str
    """The recipe key that names it."""
    name: str
    """A folder, or a name on the hub."""
    commit: str | None
    """The commit on the hub that every file comes from. A folder has none."""
    folder: Path
    """The local folder. It has the configs and the tokenizer, and the weights only after `download_weights`."""

    def download_weights(self) -> None:
        if self.commit:
            with explaining_load_errors(self.key, self.name):
                snapshot_download(self.name, revision=self.commit, allow_patterns=_WEIGHT_FILES)

    def lacks_weights_on_the_hub(self) -> bool:
        """Asks the hub whether it has safetensors weights. If the hub cannot be reached, the answer is no."""
        with explaining_load_errors(self.key, self.name):
            try:
                return not snapshot_download(
                    self.name, revision=self.commit, allow_patterns=_WEIGHT_FILES, dry_run=True
                )
            except DryRunError:
                return False


def open_repository(key: str, name: str, revision: str | None = None) -> Repository:
    """Resolves a name on the hub to a commit, and downloads everything of that commit but the weights."""
    if name.startswith(_BUILTIN):
        name = str(_builtin_folder(key, name))
    if Path(name).is_dir():
        if revision:
            raise BadInput(f"{key}: {name} is a folder, so it has no revision {revision}. Leave the revision null.")
        return Repository(key, name, commit=None, folder=Path(name))
    if Path(name).is_absolute():
        raise BadInput(f"{key}: there is no folder {name}.")
    with explaining_load_errors(key, name):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES))
    return Repository(key, name, commit=folder.name, folder=folder)


def _builtin_folder(key: str, name: str) -> Path:
    from rl_core.model.tiny import SHAPES, tiny_model  # It loads the modelling code, which is not otherwise needed yet.

    if name.removeprefix(_BUILTIN) not in SHAPES:
        known = ", ".join(_BUILTIN + known_name for known_name in SHAPES)
        raise BadInput(f"{key}: there is no model {name}. The built-in models are {known}.")
    return tiny_model(name.removeprefix(_BUILTIN))


@contextmanager
def explaining_load_errors(key: str, name: str) -> Iterator[None]:
    """Turns a failure to load a model or a tokenizer into bad input that names the recipe key and the cause."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # The libraries have no common class for their errors.
        causes = list(_causes(error))
        if _any_is(causes, GatedRepoError):
            raise BadInput(
                f"{key}: {name} is a gated repository. Ask for access on its page on the hub, and then run "
                "`hf auth login` or set HF_TOKEN on every host of the run."
            ) from None
        if _any_is(causes, RevisionNotFoundError):
            raise BadInput(f"{key}: the hub has no such revision of {name}. Name a branch, tag or commit.") from None
        cause = " ".join(str(error).split())[:400]
        raise BadInput(f"{key}: cannot load {name} from a folder or the hub. {cause}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _any_is(errors: Sequence[BaseException], kind: type[BaseException]) -> bool:
    return any(isinstance(error, kind) for error in errors)
