"""The GPUs that a recipe can be checked against."""

from rl_core.errors import BadInput, nearest

CARDS = {
    "a10-24gb": 22,
    "l4-24gb": 22,
    "rtx4090-24gb": 23,
    "a100-40gb": 39,
    "l40s-48gb": 44,
    "a6000-48gb": 47,
    "a100-80gb": 79,
    "h100-80gb": 79,
    "h100-nvl-94gb": 93,
    "h200-141gb": 139,
    "b200": 178,
}
"""The GiB that CUDA can use on each card, rounded down. It is less than the size in the card's name."""


def card_gib(name: str) -> int:
    if name.lower() not in CARDS:
        raise BadInput(f"Winnow knows no GPU named {name}.{nearest(name.lower(), CARDS)}")
    return CARDS[name.lower()]
