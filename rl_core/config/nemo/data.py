"""Converts datasets, their prompt files and their environments."""

from pathlib import Path
from typing import Any

from rl_core.config.data import DatasetOptions
from rl_core.config.draft import BUNDLED, find_in_checkout
from rl_core.config.known_datasets import KNOWN_DATASETS
from rl_core.config.nemo.conversion import MANDATORY, Conversion, Tree
from rl_core.config.nemo.variables import unresolved

_CARRIED_KEYS = ("data_path", "split", "subset", *DatasetOptions.model_fields)
_NAMES_OF_INPUT_KEY = ("prompt_key", "chat_key")
_NEVER_SPLIT = {*KNOWN_DATASETS, "NemoGymDataset"} - {"OpenMathInstruct-2", "gsm8k"}
_BUNDLED_PROMPTS = {"cot.txt": "boxed.txt", "math.txt": "boxed.txt"}
_GYM_PYTHON = unresolved("GYM_PYTHON", "python3.13")


def convert_datasets(conversion: Conversion, folder: Path, *, is_stored: bool) -> None:
    """`folder` is the recipe's, from which its checkout is sought. `is_stored` means SFT or DPO."""
    default = conversion.take("data.default", {})
    has_validation = bool(conversion.peek("data.validation"))
    used_environments = set()
    for split in ("train", "validation"):
        split_key = f"data.{split}"
        listed = conversion.take(split_key, [])
        if isinstance(listed, list):
            entries = {f"{split_key}.{index}": entry for index, entry in enumerate(listed)}
        else:
            entries = {split_key: listed}
        datasets = []
        for key, entry in entries.items():
            used_environments.add((default | entry).get("env_name"))
            dataset = _convert_dataset(conversion, key, entry, default, folder)
            if is_stored:  # NeMo-RL always does so, and Winnow by default not for rows in TRL's form.
                dataset.setdefault("apply_chat_template", True)
            is_never_split = (default | entry).get("dataset_name") in _NEVER_SPLIT
            if is_never_split and has_validation and dataset.pop("split_validation_size", None):
                conversion.dropped[f"{key}.split_validation_size"] = "NeMo-RL does not split this dataset"
            datasets.append(dataset)
        if datasets:
            conversion.put(split_key, datasets[0] if len(datasets) == 1 else datasets)
    for name, settings in list(conversion.peek("env", {}).items()):
        if isinstance(settings, dict) and name not in used_environments and None not in used_environments:
            conversion.drop(f"env.{name}", "no dataset uses this environment")


def _convert_dataset(conversion: Conversion, key: str, entry: Tree, default: Tree, folder: Path) -> Tree:
    """Returns the dataset at `key` as Winnow's, with the keys that it leaves out filled from `default`."""
    dataset: Tree = {}
    for name, value in (default | entry).items():
        source_key = f"{key if name in entry else 'data.default'}.{name}"
        is_unknown_env = name == "env_name" and value not in ("math", "nemo_gym")
        if name == "dataset_name" and value in KNOWN_DATASETS:
            dataset[name] = value
        elif name in _NAMES_OF_INPUT_KEY and value:
            dataset["input_key"] = value
        elif name not in _CARRIED_KEYS or is_unknown_env:
            conversion.drop_or_refuse(source_key, value)
        elif name == "split_validation_size":
            dataset[name] = value or 0
        elif value is None:
            conversion.dropped[source_key] = "it is off"
        elif name.endswith(("_path", "_file")):
            dataset[name] = _find_file(conversion, name, value, folder)
        else:
            dataset[name] = value
    if "dataset_name" not in dataset:
        dataset.setdefault("data_path", MANDATORY)
    return dataset


def _find_file(conversion: Conversion, name: str, path: Any, folder: Path) -> Any:
    """NeMo-RL's paths are relative to the root of its checkout, which need not be the working folder here."""
    if not isinstance(path, str):
        return path
    found = Path(path).absolute() if Path(path).exists() else find_in_checkout(path, folder)
    found = found or next((above / path for above in folder.parents if (above / path).exists()), None)
    if found:
        return str(found)
    stand_in = _BUNDLED_PROMPTS.get(path.removeprefix("examples/prompts/")) if "/" in path else None
    if name == "prompt_file" and stand_in:
        conversion.notes.append(f"{path} is not here, so Winnow's own {stand_in} asks for the answer in a box instead.")
        return str(BUNDLED / "prompts" / stand_in)
    return path


def convert_gym(conversion: Conversion) -> None:
    """Gym's own servers keep their settings. Winnow serves the policy, and starts no other model."""
    if not conversion.peek("env.nemo_gym.config_paths"):
        return
    conversion.move("env.nemo_gym.config_paths", "env.nemo_gym.config_paths")
    conversion.put("env.nemo_gym.python", _GYM_PYTHON)
    conversion.notes.append("Set GYM_PYTHON to the interpreter that has NeMo Gym.")
    for name, server in list(conversion.peek("env.nemo_gym").items()):
        if not isinstance(server, dict) or name == "policy_model":
            continue
        conversion.take(f"env.nemo_gym.{name}")
        if "responses_api_models" in server:
            conversion.refuse(f"env.nemo_gym.{name}", "a model server", "Winnow serves one model to Gym, the policy")
        else:
            conversion.put(f"env.nemo_gym.overrides.{name}", server)
