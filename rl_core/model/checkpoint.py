"""Checks and fetches a model's weights, so that every engine loads the same model that transformers would."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock

from rl_core.errors import BadInput
from rl_core.model.families.family import EMBEDDING_MODULE, OUTPUT_MODULE
from rl_core.model.files import INDEX_FILE, SINGLE_FILE, TensorFolder, weight_files, write_index, write_tensors
from rl_core.model.naming import find_root
from rl_core.model.source import ModelSpec, read_settings
from rl_core.system.files import atomic, hash_json
from rl_core.system.machine import home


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
    vLLM would load such a model differently, so they are given a consistent copy of it.
    """
    model.weights_folder()
    tensors = _open_weights(model)
    embedding, head = embedding_names(model, tensors)
    tied = bool(model.config.tie_word_embeddings)
    if tied and embedding in tensors and head in tensors:
        tied = torch.equal(tensors[embedding], tensors[head])
    has_stale_index = (model.folder / SINGLE_FILE).exists() and (model.folder / INDEX_FILE).exists()
    if tied == bool(model.config.tie_word_embeddings) and embedding in tensors and not has_stale_index:
        return model
    config = copy.deepcopy(model.whole_config)
    config.tie_word_embeddings = tied
    config.get_text_config().tie_word_embeddings = tied
    folder = _consistent_copy(model, tensors, tied)
    return replace(
        model, whole_config=config, repository=replace(model.repository, name=str(folder), commit=None, folder=folder)
    )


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


def _consistent_copy(model: ModelSpec, tensors: TensorFolder, tied: bool) -> Path:
    """Writes the model under `WINNOW_HOME` with one index, a true config and an embedding. It does so only once."""
    sources = [file for file in sorted(model.folder.iterdir()) if file.is_file()]
    identity = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    folder = home() / "models" / f"consistent-{hash_json(identity)[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    embedding, head = embedding_names(model, tensors)
    names = {name: name for name in tensors if not (tied and name == head)}
    if embedding not in tensors and tied:
        names[embedding] = head
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as partial:
                partial.mkdir()
                write_tensors(((name, tensors[source]) for name, source in names.items()), partial, "model")
                write_index(partial)
                for file in sources:
                    if file.suffix in (".json", ".jinja", ".txt", ".model") and file.name != INDEX_FILE:
                        (partial / file.name).write_bytes(file.read_bytes())
                config = read_settings(model.folder / "config.json") | {"tie_word_embeddings": tied}
                if "text_config" in config:
                    config["text_config"]["tie_word_embeddings"] = tied
                (partial / "config.json").write_text(json.dumps(config, indent=2))
    return folder
