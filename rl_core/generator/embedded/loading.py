"""Loads a checkpoint in transformers, ready for decoding."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rl_core.errors import BadInput
from rl_core.generator.embedded.cpu_linear import tune_for_decoding
from rl_core.generator.embedded.weights import WeightWriter, unnesting
from rl_core.model.files import TensorFolder
from rl_core.model.operators import logits_of
from rl_core.model.source import ModelSpec


class _Float32Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return logits_of(input.flatten(0, -2), self.weight, in_float32=True).view(*input.shape[:-1], -1)


class LanguageModel(nn.Module):
    """Shows a model that has a vision tower as a causal language model. Images must come as their embeddings."""

    def __init__(self, whole: Any, name: str) -> None:
        super().__init__()
        self.base = whole.model
        self.model = getattr(whole.model, name)
        self.lm_head = whole.lm_head
        self.config = self.model.config
        self.device = whole.device

    def forward(self, input_ids: Tensor | None = None, *, logits_to_keep: int = 0, **inputs: Any) -> Any:
        # Only the base model can make the masks by which the tokens of an image see one another.
        model = self.base if "token_type_ids" in inputs else self.model
        hidden = model(input_ids=input_ids, **inputs).last_hidden_state
        return SimpleNamespace(logits=self.lm_head(hidden[:, -logits_to_keep:]))


def load_model(spec: ModelSpec) -> Any:
    """Returns the model on the GPU if there is one. It has its vision tower only if the run sees images."""
    kind: Any = AutoModelForImageTextToText if spec.vision else AutoModelForCausalLM
    loaded: Any = kind.from_pretrained(
        spec.folder,
        config=spec.whole_config if spec.vision else spec.config,
        dtype=spec.dtype,
        key_mapping=unnesting(spec),
        output_loading_info=True,
        use_kernels=False,  # Otherwise transformers downloads kernels from the Hub, and runs them.
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise BadInput(f"The weights in {spec.folder} lack the tensor {min(report['missing_keys'])}.")
    model.config.get_text_config().output_router_logits = False  # It would compute a loss at each token.
    model.requires_grad_(False)
    if spec.dtype != torch.float32:
        WeightWriter(spec, model).restore_float32(TensorFolder(spec.folder))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tune_for_decoding(model)
    if spec.float32_logits and spec.dtype != torch.float32:
        model.lm_head.__class__ = _Float32Head
    return model
