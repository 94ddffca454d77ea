"""Writes the figures and names in a finding's text."""

from collections.abc import Sequence

from rl_core.samples.sample import Ints


def percent(share: float) -> str:
    """A share that is not quite 0 or 1 keeps a decimal, so that it does not read as none or all."""
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def stretch(steps: Ints | Sequence[int]) -> str:
    """Names the steps from the first of these to the last."""
    first = min(steps)
    last = max(steps)
    return f"step {first}" if first == last else f"steps {first}–{last}"


def listed(items: Sequence[str], most: int = 5) -> str:
    shown = list(items) if len(items) <= most else [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def quoted(text: str, limit: int = 60) -> str:
    one_line = text.replace("\n", "\\n")
    return f'"{one_line}"' if len(one_line) <= limit else f'"{one_line[:limit]}…"'


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
