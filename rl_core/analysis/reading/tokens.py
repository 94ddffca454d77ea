"""Decodes a run's tokens, as one text or with the text of each token apart."""

from collections.abc import Iterator

from tokenizers import Tokenizer

from rl_core.store.folder import RunFolder

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_WAIT = 64
"""After this many tokens that finish no character, their bytes are taken to be broken."""


class Decoder:
    """Decodes with the run's tokenizer. If the run has none, the text lists the ids."""

    def __init__(self, run: RunFolder) -> None:
        file = run.tokenizer / "tokenizer.json"
        self._tokenizer = Tokenizer.from_file(str(file)) if file.exists() else None

    def text(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return "".join(f"{number} " for number in ids)
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def pieces(self, ids: list[int]) -> Iterator[tuple[slice, str]]:
        """Yields each token's place and text. Tokens that share a character come together.

        Each is decoded after the one before it, because many tokenizers drop the space that begins a text.
        """
        previous = 0
        start = 0
        for end in range(1, len(ids) + 1):
            text = self.text(ids[previous:end])
            if text.endswith(_UNFINISHED) and end < len(ids) and end - start < _LONGEST_WAIT:
                continue
            yield slice(start, end), text[len(self.text(ids[previous:start])) :]
            previous = start
            start = end
