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

from rl_core.config.policy import Policy, Precision
from rl_core.errors import BadInput

TINY = "builtin:tiny"
ARCHITECTURES = ("llama", "qwen2", "qwen3")
DEFAULT_CONTEXT = 4096
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others change with a sequence's length


@dataclass(frozen=True)
class ModelSpec:
    """A model's description. Making one downloads no weights."""

    location: str
    config: Any
    precision: Precision
    context: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32

    @property
    def head_size(self) -> int:
        return int(getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads)

    def generation_config(self) -> Any:
        try:
            return GenerationConfig.from_pretrained(self.location)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    def weights_folder(self) -> Path:
        with loading("policy.model_name", self.location):
            local = Path(self.location).is_dir()
            folder = Path(self.location if local else snapshot_download(self.location, allow_patterns=_WEIGHT_FILES))
        if not weight_files(folder):
            raise BadInput(f"policy.model_name: {self.location} has no .safetensors weights.")
        return folder


_WEIGHT_FILES = ["model*.safetensors", "*.json"]


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return sorted(folder.glob("*.safetensors"))


def describe_model(policy: Policy) -> ModelSpec:
    location = locate(policy.model_name)
    with loading("policy.model_name", location):
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
    if problem := next(_unsupported(config), None):
        raise BadInput(f"policy.model_name: {policy.model_name} {problem}.")
    limit = config.max_position_embeddings
    if (policy.max_total_sequence_length or 0) > limit:
        raise BadInput(f"policy.max_total_sequence_length is above the {limit} positions of {policy.model_name}.")
    precision = _fastest_precision() if policy.precision == "auto" else policy.precision
    return ModelSpec(location, config, precision, policy.max_total_sequence_length or min(limit, DEFAULT_CONTEXT))


def locate(name: str) -> str:
    if name != TINY:
        return name
    from rl_core.model.tiny import tiny_model  # loads the modelling code, which a preflight does not otherwise need

    return str(tiny_model())


@contextmanager
def loading(key: str, location: str) -> Iterator[None]:
    if Path(location).is_absolute() and not Path(location).is_dir():
        raise BadInput(f"{key}: there is no folder {location}.")
    try:
        yield
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{key}: cannot load {location} from a folder or the hub. {str(error).splitlines()[0]}"
        ) from None


def _unsupported(config: Any) -> Iterator[str]:
    if config.model_type not in ARCHITECTURES:
        yield f"has the architecture {config.model_type}; Winnow trains {', '.join(ARCHITECTURES)}"
    if (rope := config.rope_parameters.get("rope_type", "default")) not in _STATIC_ROPE:
        yield f"uses {rope} RoPE scaling; Winnow supports {', '.join(_STATIC_ROPE)}"
    if config.hidden_act != "silu":
        yield f"uses the activation {config.hidden_act}; Winnow supports silu"
    for feature in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
        if getattr(config, feature, None) and (feature, config.model_type) != ("attention_bias", "qwen2"):
            yield f"sets {feature}, which Winnow does not support"


def _fastest_precision() -> Precision:
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    features = torch.cpu.get_capabilities()
    return "bfloat16" if features.get("avx512_bf16") or features.get("amx_bf16") else "float32"
