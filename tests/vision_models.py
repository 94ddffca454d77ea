"""A tiny model of each family that sees images, with a processor that works, and pictures to show it."""

from functools import cache

import numpy as np
from PIL import Image

from rl_core.system.machine import home
from tests.random_models import ARCHITECTURES

_SIGLIP = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_TOKENS]

VISION_FAMILIES = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3")
MARKERS = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], "<|vision_start|><|image_pad|><|vision_end|>"),
}
"""What each family's chat template writes for an image."""


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


@cache
def vision_model(family="idefics3", *, blocky=False):
    """Returns the folder of a model in which no weight keeps its initial value. A `blocky` one's MLPs fit FP8."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    build = {"idefics3": _idefics3, "gemma3": _gemma3}.get(family, _qwen)
    processor, text, settings = build(family)
    tokenizer = processor.tokenizer
    shape = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 2048}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": False}
    shape |= {"vocab_size": len(tokenizer) + len(tokenizer) % 2, "eos_token_id": tokenizer.eos_token_id}
    shape |= {"bos_token_id": None, "pad_token_id": None} | text
    if blocky:
        shape |= {"hidden_size": 128, "intermediate_size": 256}
    if "out_hidden_size" in settings["vision_config"]:
        settings["vision_config"] = settings["vision_config"] | {"out_hidden_size": shape["hidden_size"]}
    config = AutoConfig.for_model(
        family, text_config=shape, tie_word_embeddings=shape["tie_word_embeddings"], **settings
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for name, tensor in model.named_parameters():
            if name.endswith("A_log"):
                tensor.uniform_(-5, -1)  # The state decays slowly, so that a lost image shows in the reply.
            else:
                tensor += 0.08 * torch.randn_like(tensor)
    folder = home() / "random" / (f"{family}-vision" + "-blocky" * blocky)
    model.save_pretrained(folder)
    if family == "gemma3":
        _with_published_names(folder / "model.safetensors")
    processor.save_pretrained(folder)
    return folder


def _with_published_names(file):
    """Gemma 3's published checkpoints have a wrapper around SigLIP, which transformers no longer builds."""
    from safetensors.torch import load, save_file

    tensors = load(file.read_bytes())
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): tensors[name] for name in tensors}
    save_file(renamed, file, {"format": "pt"})


def _tokenizer(family, named_tokens, other_tokens=()):
    from transformers import PreTrainedTokenizerFast

    from rl_core.model.tiny import TEMPLATE, byte_tokenizer

    content = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}" + MARKERS[family] + "{% endif %}{% endfor %}{% endif %}"
    )
    backend = byte_tokenizer().backend_tokenizer
    backend.add_special_tokens([*named_tokens.values(), *other_tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        pad_token="<|pad|>",
        extra_special_tokens=named_tokens,
        chat_template=TEMPLATE.replace("{{ message.content }}", content),
    )


def _idefics3(family):
    """An image is scaled to 64 pixels on its longer side, and read as tiles of 32 and as a whole, in 4 tokens each."""
    from transformers import Idefics3ImageProcessor, Idefics3Processor

    tokenizer = _tokenizer(family, {"image_token": "<image>"}, _IDEFICS_TOKENS)
    images = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    settings = {"vision_config": _SIGLIP, "scale_factor": 4, "image_token_id": tokenizer.image_token_id}
    return processor, {"model_type": "llama", "is_llama_config": True}, settings  # SmolVLM has that entry.


def _gemma3(family):
    """An image has 16 tokens, which is more than the sliding window."""
    from transformers import Gemma3ImageProcessor, Gemma3Processor

    tokenizer = _tokenizer(family, _GEMMA_TOKENS)
    images = Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = Gemma3Processor(images, tokenizer, chat_template=tokenizer.chat_template, image_seq_length=16)
    settings = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in _GEMMA_TOKENS}
    settings |= {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 16}
    return processor, ARCHITECTURES["gemma3"] | {"sliding_window": 12}, settings


def _qwen(family):
    """An image has a token for each 8 by 8 pixels."""
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    tokenizer = _tokenizer(family, _QWEN_TOKENS)
    sizes = {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}, "patch_size": 4}
    processor = Qwen3VLProcessor(
        Qwen2VLImageProcessor(**sizes), tokenizer, Qwen3VLVideoProcessor(**sizes), tokenizer.chat_template
    )
    settings = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in _QWEN_TOKENS}
    if family != "qwen3_vl":
        return processor, ARCHITECTURES[family], settings | {"vision_config": _QWEN_TOWER}
    text = {"num_hidden_layers": 4, "rope_parameters": _MROPE, "tie_word_embeddings": True}
    return processor, text, settings | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
