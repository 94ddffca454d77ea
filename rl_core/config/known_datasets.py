"""The datasets that a recipe may name as NeMo-RL does. Their columns all have names that Winnow finds by itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownDataset:
    hub_name: str
    split: str = "train"
    subsets: tuple[str | None, ...] = (None,)
    """The rows of these configurations follow one another."""
    held_out: float = 0.0
    """The default of `split_validation_size`, when it is a training set."""


KNOWN_DATASETS = {
    "OpenMathInstruct-2": KnownDataset("nvidia/OpenMathInstruct-2", split="train_1M", held_out=0.05),
    "DeepScaler": KnownDataset("agentica-org/DeepScaleR-Preview-Dataset"),
    "DAPOMath17K": KnownDataset("BytedTsinghua-SIA/DAPO-Math-17k"),
    "DAPOMathAIME2024": KnownDataset("BytedTsinghua-SIA/AIME-2024"),
    "AIME2024": KnownDataset("HuggingFaceH4/aime_2024"),
    "AIME2025": KnownDataset("opencompass/AIME2025", split="test", subsets=("AIME2025-I", "AIME2025-II")),
    "AIME2026": KnownDataset("MathArena/aime_2026"),
    "gsm8k": KnownDataset("openai/gsm8k", subsets=("main",)),
}
