"""Finds a model by hub name or folder, and refuses one that the trainer would get wrong."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, GenerationConfig

from rl_core.config.parallelism import SplitLimits
from rl_core.config.policy import Policy, Precision
from rl_core.errors import BadInput
from rl_core.model.families import families
from rl_core.model.families.family import Family, head_size

TINY = "builtin:tiny"
DEFAULT_CONTEXT = 4096
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # The other kinds change with the length of a sequence.
_WEIGHT_FILES = ["model*.safetensors", "*.json"]


@dataclass(frozen=True)
class ModelSpec:
    """The description of a model. Making one downloads no weights."""

    location: str
    """A folder, or a name on the hub."""
    config: Any
    """The model's transformers config."""
    precision: Precision
    context: int
    """The most tokens that a sample may have, prompt included."""

    @property
    def family(self) -> Family:
        return families()[self.config.model_type]

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def head_size(self) -> int:
        return head_size(self.config)

    @property
    def split_limits(self) -> SplitLimits:
        return self.family.split_limits(self.config)

    def generation_config(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.location)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    def weights_folder(self) -> Path:
        """Returns the folder with the model's weights, after downloading them if they are not here yet."""
        folder = Path(self.location)
        with explaining_load_errors("policy.model_name", self.location):
            if not folder.is_dir():
                folder = Path(snapshot_download(self.location, allow_patterns=_WEIGHT_FILES))
        if not weight_files(folder):
            raise BadInput(f"policy.model_name: {self.location} has no .safetensors weights.")
        return folder


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(folder.glob("*.safetensors"))
    names = set(json.loads(index.read_text())["weight_map"].values())
    return [folder / name for name in sorted(names)]


def describe_model(policy: Policy) -> ModelSpec:
    """Reads the model's config, checks that Winnow can train it, and chooses the precision and the context."""
    location = locate(policy.model_name)
    with explaining_load_errors("policy.model_name", location):
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
    if problem := next(_unsupported_features(config), None):
        raise BadInput(f"policy.model_name: {policy.model_name} {problem}.")
    limit = config.max_position_embeddings
    context = policy.max_total_sequence_length or min(limit, DEFAULT_CONTEXT)
    if context > limit:
        raise BadInput(f"policy.max_total_sequence_length is above the {limit} positions of {policy.model_name}.")
    precision = _fastest_precision() if policy.precision == "auto" else policy.precision
    return ModelSpec(location, config, precision, context)


def locate(name: str) -> str:
    """Returns the folder of the built-in tiny model for its name, and any other name as it is."""
    if name != TINY:
        return name
    from rl_core.model.tiny import tiny_model  # It loads the modelling code, which a preflight does not otherwise need.

    return str(tiny_model())


@contextmanager
def explaining_load_errors(key: str, location: str) -> Iterator[None]:
    """Turns a failure to load `location` into bad input that names the recipe key."""
    if Path(location).is_absolute() and not Path(location).is_dir():
        raise BadInput(f"{key}: there is no folder {location}.")
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise BadInput(f"{key}: cannot load {location} from a folder or the hub. {cause}") from None


def _unsupported_features(config: Any) -> Iterator[str]:
    family = families().get(config.model_type)
    if family is None:
        yield f"has the architecture {config.model_type}; Winnow trains {', '.join(families())}"
        return
    rope = config.rope_parameters.get("rope_type", "default")
    if rope not in _STATIC_ROPE:
        yield f"uses {rope} RoPE scaling; Winnow supports {', '.join(_STATIC_ROPE)}"
    if config.hidden_act != "silu":
        yield f"uses the activation {config.hidden_act}; Winnow supports silu"
    for feature in (*family.unsupported, "quantization_config"):
        if getattr(config, feature, None):
            yield f"sets {feature}, which Winnow does not support"


def _fastest_precision() -> Precision:
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"
