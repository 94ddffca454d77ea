"""Qwen3-VL: a Qwen3 whose image tokens have a row and a column, and get further features after its first layers."""

from dataclasses import replace
from typing import Any

from rl_core.model.families.qwen.qwen3 import QWEN3
from rl_core.model.families.serving import Serving
from rl_core.model.families.vision import Vision


def _grid(config: Any, pixels: Any) -> tuple[int, int]:
    ((_frames, rows, columns),) = pixels["image_grid_thw"].tolist()
    merged = config.vision_config.spatial_merge_size
    return rows // merged, columns // merged


QWEN_VISION = Vision(
    tower={"visual": "visual"},
    patches_per_token=lambda config: int(config.vision_config.spatial_merge_size**2),
    grid=_grid,
    # In `data` mode each rank holds the whole tower, so the number of ranks need not divide its heads.
    vllm_arguments={"mm_encoder_tp_mode": "data", "limit_mm_per_prompt": {"video": 0}},
)

QWEN3_VL = replace(
    QWEN3,
    model_type="qwen3_vl",
    rotary="qwen3_vl.modeling_qwen3_vl:Qwen3VLTextRotaryEmbedding",
    hf_roots=("model.language_model",),
    serving=Serving(prefix="language_model."),
    vision=replace(QWEN_VISION, deepstack=lambda config: len(config.vision_config.deepstack_visual_indexes)),
)
