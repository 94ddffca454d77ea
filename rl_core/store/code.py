"""Keeps a copy of the files of a run's rewards and gates, as they were when the run imported them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rl_core.config.secrets import hide_known
from rl_core.system.files import atomic

type Sources = Mapping[str, Mapping[Path, bytes]]
"""The content of each file, under the recipe's key whose code it is, such as `env.mine`."""


class KeptCode:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, sources: Sources) -> None:
        """A key's files keep their places relative to each other, so that they can still import each other.

        Credentials that the environment holds are hidden. Others may be in a private file, so its copy is private.
        """
        for key, files in sources.items():
            if not files:
                continue
            root = os.path.commonpath([file.parent for file in files])
            with atomic(self._folder_of(key)) as partial:
                for file, content in files.items():
                    copy = partial / file.relative_to(root)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileNotFoundError):  # The file may be gone since it was imported.
                        copy.touch(file.stat().st_mode & 0o666 | 0o600)
                    text = hide_known(content.decode(errors="surrogateescape"))
                    copy.write_bytes(text.encode(errors="surrogateescape"))

    def copy_of(self, key: str, file: Path) -> Path | None:
        """Returns the copy of the file that a key names, if there is one."""
        for start in range(1, len(file.parts)):
            copy = self._folder_of(key).joinpath(*file.parts[start:])
            if copy.is_file():
                return copy
        return None

    def _folder_of(self, key: str) -> Path:
        return self.folder / key.replace("/", "_")
