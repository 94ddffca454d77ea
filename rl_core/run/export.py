"""Writes a run's weights as a Hugging Face model, with its tokenizer."""

import json
import shutil
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from rl_core.config.loading import load_recipe
from rl_core.config.policy import Policy
from rl_core.config.policy.parallelism import Parallelism
from rl_core.errors import BadInput
from rl_core.run.pins import check_same_model, pinned_recipe
from rl_core.store.checkpoints import Checkpoint
from rl_core.store.folder import RunFolder
from rl_core.system.files import atomic

if TYPE_CHECKING:
    from rl_core.model.source import ModelSpec
    from rl_core.trainer.protocol import Trainer
    from rl_core.trainer.state.stored import StoredWeights

_MERGE_ERROR_LIMIT = 0.1
_ONE_RANK = [f"policy.megatron_cfg.{key}={size}" for key, size in Parallelism().settings.items()]


def write_model(
    trainer: "Trainer | StoredWeights", model: "ModelSpec", policy: Policy, run: RunFolder, step: int, target: Path
) -> None:
    """Writes the trainer's weights, which are those of `step`, with the configs, the processor and the tokenizer."""
    from transformers import AutoTokenizer

    from rl_core.chat.tokenizer import end_of_turn_id
    from rl_core.model.files import write_index
    from rl_core.model.portable import make_portable, write_configs

    unrounded = needs_float32(run, step)
    if unrounded:
        model = replace(model, precision="float32")
    with atomic(target) as partial:
        trainer.publish(partial, unrounded=unrounded)
        trainer.publish_untrained(partial)
        write_index(partial)
        write_configs(model, partial, end_of_turn_id(AutoTokenizer.from_pretrained(run.tokenizer), policy.tokenizer))
        _write_processor(model, policy, partial)
        shutil.copytree(run.tokenizer, partial, dirs_exist_ok=True)
        make_portable(partial)


def _write_processor(model: "ModelSpec", policy: Policy, folder: Path) -> None:
    """Writes the processor's files, if the model has any. They are the source's own unless the recipe changed them."""
    from rl_core.chat.images import ImageProcessor
    from rl_core.model.portable import processor_files

    with tempfile.TemporaryDirectory() as changed:
        if policy.processor_kwargs:
            ImageProcessor(policy, model).save(Path(changed))
        for file in processor_files(Path(changed)) or processor_files(model.folder):
            shutil.copyfile(file, folder / file.name)


def write_adapter(trainer: "Trainer | StoredWeights", run: RunFolder, target: Path) -> None:
    """Writes LoRA's adapter, with the tokenizer and the chat template with which it was trained."""
    with atomic(target) as partial:
        trainer.publish_adapters(partial)
        shutil.copytree(run.tokenizer, partial, dirs_exist_ok=True)


def needs_float32(run: RunFolder, step: int) -> bool:
    """Says whether a merge in the run's precision would round away much of what LoRA had learned by `step`."""
    errors = run.journal.series().get("train/lora/merge_error", {})
    measured = [number for number in errors if number <= step]
    return bool(measured) and errors[max(measured)] > _MERGE_ERROR_LIMIT


def export_run(run: RunFolder, target: Path, step: int | None = None, *, adapter: bool = False) -> int:
    """Exports the checkpoint of `step`, or without one the newest weights. Returns the step that they are from."""
    from rl_core.model.portable import make_portable

    if target.is_file() or (target.exists() and any(target.iterdir())):
        raise BadInput(f"{target} already exists and is not an empty folder.")
    if adapter and not run.settings["policy"].get("megatron_cfg", {}).get("peft", {}).get("enabled"):
        raise BadInput(f"The run {run.path.name} has no adapter, because policy.megatron_cfg.peft.enabled was off.")
    try:
        if final := final_weights(run, step, adapter=adapter):
            final_step, folder = final
            with atomic(target) as partial:
                shutil.copytree(folder, partial)
                if not adapter:
                    make_portable(partial)  # They may be in the form that only transformers 5 reads.
            return final_step
        checkpoint = _find_checkpoint(run, step)
        _convert(run, checkpoint, target, adapter)
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error}") from None
    return checkpoint.progress.step


def final_weights(run: RunFolder, step: int | None, *, adapter: bool = False) -> tuple[int, Path] | None:
    """Returns the step and the folder of final weights that serve for a step, or without one for the newest weights.

    The checkpoint of a step that is named is preferred. So is one whose adapters the final weights round away.
    """
    final = run.final_adapter if adapter else run.final
    folders = {int(kept.name.removeprefix("step-")): kept / final.name for kept in run.earlier_finals.glob("step-*")}
    if run.status == "finished":
        folders[run.last_step] = final
    saved = [checkpoint.progress.step for checkpoint in run.checkpoints.all()]
    wanted = max([*folders, *saved], default=0) if step is None else step
    if step in saved or wanted not in folders or not folders[wanted].exists():
        return None
    folder = folders[wanted]
    _check_whole(folder)
    if wanted in saved and not adapter and needs_float32(run, wanted) and not _is_float32(folder):
        return None
    return wanted, folder


def _is_float32(folder: Path) -> bool:
    return bool(json.loads((folder / "config.json").read_bytes())["torch_dtype"] == "float32")


def _check_whole(folder: Path) -> None:
    """Refuses a folder of weights in which a file is missing or cut short."""
    from rl_core.model.files import weight_files

    for file in weight_files(folder) or [folder / "*.safetensors"]:
        try:
            safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{file} is damaged ({error}). With --step, a checkpoint serves instead.") from None


def _find_checkpoint(run: RunFolder, step: int | None) -> Checkpoint:
    checkpoints = {checkpoint.progress.step: checkpoint for checkpoint in run.checkpoints.all()}
    if step is None:
        step = max(checkpoints, default=0)
    if step not in checkpoints:
        kept = f"none of step {step}, only of {', '.join(map(str, checkpoints))}" if checkpoints else "none"
        raise BadInput(f"The export needs a checkpoint, and the run {run.path.name} has {kept}.")
    return checkpoints[step]


def _convert(run: RunFolder, checkpoint: Checkpoint, target: Path, adapter: bool) -> None:
    """Writes the checkpoint's weights or its adapter, whatever layout saved it."""
    from rl_core.model.source import describe_model
    from rl_core.trainer.protocol import TrainerSpec
    from rl_core.trainer.state.checkpoint_checks import check_intact
    from rl_core.trainer.state.stored import StoredWeights

    recipe = pinned_recipe(load_recipe(run.settings, _ONE_RANK), run)
    check_same_model(run, describe_model(recipe.policy), recipe)
    check_intact(checkpoint.trainer_folder)
    spec = TrainerSpec(policy=recipe.policy, loss=recipe.loss_fn, total_updates=1)
    with closing(StoredWeights(spec, checkpoint.trainer_folder)) as stored:
        if adapter:
            write_adapter(stored, run, target)
        else:
            write_model(stored, stored.model, recipe.policy, run, checkpoint.progress.step, target)
