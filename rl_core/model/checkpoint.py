"""Checks and fetches a model's weights, so that every engine loads the same model that transformers would."""

import copy
import json
from dataclasses import replace
from typing import Any

import torch

from rl_core.errors import BadInput
from rl_core.model.copies import changed_copy
from rl_core.model.dequantise import dequantise
from rl_core.model.families.family import EMBEDDING_MODULE, OUTPUT_MODULE
from rl_core.model.files import INDEX_FILE, SINGLE_FILE, TensorFolder, weight_files
from rl_core.model.naming import find_root
from rl_core.model.source import ModelSpec, find_quantisation, read_settings


def check_weights(model: ModelSpec) -> None:
    """Refuses a model whose weights could not be loaded. It downloads none, and reads only the files' headers."""
    repository = model.repository
    if repository.commit:
        if repository.lacks_weights_on_the_hub():
            raise _no_safetensors(model)
        return
    tensors = _open_weights(model)
    for name, shape in _required_matrices(model, tensors).items():
        if name not in tensors:
            raise BadInput(f"policy.model_name: the weights in {model.folder} lack the tensor {name}.")
        if tensors.shape_of(name) != shape:
            raise BadInput(
                f"policy.model_name: {name} in {model.folder} has the shape {tensors.shape_of(name)}, and config.json "
                f"says {shape}. Restore the config.json that belongs to these weights."
            )


def fetch_weights(model: ModelSpec) -> ModelSpec:
    """Downloads the weights, and returns a description whose folder has them.

    transformers tolerates a stale shard index, and a config that says "tied" when the weights are not. Megatron and
    vLLM would load such a model differently, so they are given a consistent copy of it. Quantised weights and a config
    with overrides reach all engines in the same way.
    """
    model.weights_folder()
    tensors = _open_weights(model)
    embedding, head = embedding_names(model, tensors)
    if model.config.tie_word_embeddings and embedding in tensors and head in tensors:
        model = model if torch.equal(tensors[embedding], tensors[head]) else _untied(model)
    original = read_settings(model.folder / "config.json")
    quantisation = find_quantisation(original)
    if quantisation or embedding not in tensors:
        plain = dequantise(tensors, quantisation) if quantisation else tensors.items()
        renamed = {} if embedding in tensors or not model.config.tie_word_embeddings else {head: embedding}
        return changed_copy(model, ((renamed.get(name, name), tensor) for name, tensor in plain))
    has_stale_index = (model.folder / SINGLE_FILE).exists() and (model.folder / INDEX_FILE).exists()
    if has_stale_index or json.dumps(model.settings) != json.dumps(original):
        return changed_copy(model, tensors=None)
    return model


def _untied(model: ModelSpec) -> ModelSpec:
    config = copy.deepcopy(model.whole_config)
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    settings: dict[str, Any] = model.settings | {"tie_word_embeddings": False}
    if "text_config" in settings:
        settings["text_config"] = settings["text_config"] | {"tie_word_embeddings": False}
    return replace(model, whole_config=config, settings=settings)


def _open_weights(model: ModelSpec) -> TensorFolder:
    if not weight_files(model.folder):
        raise _no_safetensors(model)
    return TensorFolder(model.folder)


def _no_safetensors(model: ModelSpec) -> BadInput:
    return BadInput(
        f"policy.model_name: {model.repository.name} has no .safetensors weights. Winnow does not read pickled .bin "
        "files: load the model in transformers, write it with save_pretrained, and name that folder."
    )


def embedding_names(model: ModelSpec, tensors: TensorFolder) -> tuple[str, str]:
    """Returns the checkpoint's names for the embedding and for the output layer."""
    embedding, head = (model.family.rule_for(module).hf[0] for module in (EMBEDDING_MODULE, OUTPUT_MODULE))
    embedding = embedding.format(root=find_root(model.family, tensors))
    return f"{embedding}.weight", f"{head}.weight"


def _required_matrices(model: ModelSpec, tensors: TensorFolder) -> dict[str, list[int]]:
    """Returns the shapes of the embeddings that the checkpoint must have. Of two tied ones, either is enough."""
    embedding, head = embedding_names(model, tensors)
    names = [embedding, head]
    if model.config.tie_word_embeddings:
        names = [name for name in names if name in tensors] or [embedding]
    return {name: [model.config.vocab_size, model.config.hidden_size] for name in names}
