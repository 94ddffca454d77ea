"""Converts the settings for images."""

from rl_core.config.base import flatten
from rl_core.config.nemo.conversion import Conversion

_FROZEN = "policy.megatron_cfg.freeze_vision_tower"
_FROZEN_IN_DTENSOR = "policy.dtensor_cfg.automodel_kwargs.freeze_config.freeze_vision_tower"
_IN_VLLM = "policy.generation.vllm_kwargs"


def convert_images(conversion: Conversion) -> None:
    """Call it after the trainer's keys are converted, and before the datasets are."""
    conversion.move(f"{_IN_VLLM}.language_model_only", "policy.language_model_only")
    if processor_settings := conversion.take(f"{_IN_VLLM}.mm_processor_kwargs"):
        conversion.put("policy.processor_kwargs", processor_settings)

    is_frozen = conversion.take(_FROZEN_IN_DTENSOR)
    has_images = "vlm_hf_data_processor" in flatten(conversion.peek("data")).values()
    if is_frozen or not (has_images or is_frozen is False):
        return
    if Conversion(conversion.recipe).peek("policy.megatron_cfg.peft.enabled"):
        conversion.notes.append("Winnow puts LoRA's adapters in the language model only, and not in the vision tower.")
    else:  # NeMo-RL trains the tower unless it is told not to.
        conversion.put(_FROZEN, False)
