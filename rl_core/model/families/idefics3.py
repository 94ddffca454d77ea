"""Idefics3, and SmolVLM: a Llama that reads an image as square tiles, each encoded by SigLIP."""

from dataclasses import replace

from rl_core.model.families.llama import LLAMA
from rl_core.model.families.serving import Serving
from rl_core.model.families.vision import SIGLIP_SPLITS, Vision

IDEFICS3 = replace(
    LLAMA,
    model_type="idefics3",
    required={**LLAMA.required, "model_type": "llama"},
    hf_roots=("model.text_model",),
    serving=Serving(root="model.text_model"),
    vision=Vision(
        tower={"vision_model": "model.vision_model", "connector": "model.connector"},
        patches_per_token=lambda config: int(config.scale_factor**2),
        language_model="text_model",
        vllm_splits=SIGLIP_SPLITS,
    ),
)
