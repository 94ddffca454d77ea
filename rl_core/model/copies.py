"""Writes changed copies of a model under `WINNOW_HOME`, so that every engine can load it as an ordinary folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from rl_core.model.files import INDEX_FILE, TensorFolder, weight_files, write_index, write_tensors
from rl_core.model.fp8 import SCALE_SUFFIX, quantization_config
from rl_core.model.naming import full_name, locate
from rl_core.model.source import ModelSpec
from rl_core.model.vllm_form import in_vllm_form
from rl_core.system.files import atomic, hash_json
from rl_core.system.machine import home

type Tensors = Iterable[tuple[str, Tensor]]


def changed_copy(model: ModelSpec, tensors: Tensors | None) -> ModelSpec:
    """Returns the model in a folder whose config.json holds `model.settings`. Without `tensors`, weights are linked."""

    def write(folder: Path) -> Mapping[str, Any]:
        if tensors is None:
            for number, file in enumerate(weight_files(model.folder)):
                (folder / f"model-{number:03}.safetensors").symlink_to(file.resolve())
        else:
            write_tensors(tensors, folder, "model")
        return model.settings

    return _copy_once(model, "consistent", write)


def served_model(model: ModelSpec) -> ModelSpec:
    """Returns the model on which a vLLM server starts."""
    return fp8_copy(model) if model.generates_in_fp8 else model


def fp8_copy(model: ModelSpec) -> ModelSpec:
    """Returns the copy on which an FP8 server starts. `model` must have come from `fetch_weights`."""

    def write(folder: Path) -> Mapping[str, Any]:
        write_tensors(in_vllm_form(TensorFolder(model.folder).items(), model), folder, "model")
        written = TensorFolder(folder)
        matrices = [name for name in written if name.endswith(".weight") and len(written.shape_of(name)) > 1]
        unquantised = [name for name in matrices if name + SCALE_SUFFIX not in written]
        modules = sorted({module for name in unquantised for module in _module_names(name, model)})
        return {**model.settings, "quantization_config": quantization_config(modules)}

    return _copy_once(model, "fp8", write)


def _module_names(weight_name: str, model: ModelSpec) -> Iterator[str]:
    """Yields the name of a matrix's module, and that of vLLM's fused one, which some families look up instead."""
    yield weight_name.removesuffix(".weight")
    place = locate(model.family, model.config, weight_name)
    if place and len(place.rule.hf) > 1 and not place.rule.is_routed:
        yield full_name(place.rule.vllm, weight_name.partition(".layers.")[0], place.layer)


def _copy_once(model: ModelSpec, kind: str, write: Callable[[Path], Mapping[str, Any]]) -> ModelSpec:
    """`write` fills a folder with weights, and returns the contents of its config.json."""
    sources = [file for file in sorted(model.folder.iterdir()) if file.is_file()]
    identity = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    folder = home() / "models" / f"{kind}-{hash_json([identity, json.dumps(model.settings)])[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as partial:
                partial.mkdir()
                settings = write(partial)
                write_index(partial)
                for file in sources:
                    if file.suffix in (".json", ".jinja", ".txt", ".model") and file.name != INDEX_FILE:
                        (partial / file.name).write_bytes(file.read_bytes())
                (partial / "config.json").write_text(json.dumps(settings, indent=2))
    return replace(model, repository=replace(model.repository, name=str(folder), commit=None, folder=folder))
