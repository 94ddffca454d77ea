"""Loads a checkpoint's language model in transformers, ready for decoding."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from rl_core.errors import BadInput
from rl_core.generator.embedded.cpu_linear import tune_for_decoding
from rl_core.generator.embedded.weights import WeightWriter, unnesting
from rl_core.model.files import TensorFolder
from rl_core.model.source import ModelSpec


def load_model(spec: ModelSpec) -> Any:
    """Returns the model on the GPU if there is one. A vision tower is left out."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        spec.folder, config=spec.config, dtype=spec.dtype, key_mapping=unnesting(spec), output_loading_info=True
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers.
        raise BadInput(f"The weights in {spec.folder} lack the tensor {min(report['missing_keys'])}.")
    model.config.output_router_logits = False  # It would compute a loss at each token.
    model.requires_grad_(False)
    if spec.dtype != torch.float32:
        WeightWriter(spec, model).restore_float32(TensorFolder(spec.folder))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tune_for_decoding(model)
    return model
