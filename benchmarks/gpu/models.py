"""Writes models of published shapes, with random weights and a tokenizer of their own. It needs no network."""

import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu_plan.shapes import shape_of
from rl_core.model.tiny import TEMPLATE

END_TOKEN = 0
_SPECIAL_TOKENS = ["<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_QWEN3_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": shape_of("Qwen/Qwen3-0.6B") | _QWEN3_ROPE,
    # These two have only their first layers, and a vocabulary that is cut about in proportion.
    "qwen3-8b": shape_of("Qwen/Qwen3-8B", layers=8) | _QWEN3_ROPE | {"vocab_size": 32768},
    "qwen3-30b-a3b": shape_of("Qwen/Qwen3-30B-A3B", layers=3) | _QWEN3_ROPE | {"vocab_size": 12288},
    "qwen3.5-0.8b": shape_of("Qwen/Qwen3.5-0.8B"),
}
_TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_TINY |= {"head_dim": 32, "vocab_size": 272, "initializer_range": 0.08, "num_hidden_layers": 2}
_TINY_LAYERS = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32}
    | {"linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
}


def config_of(name: str) -> Any:
    """Returns a model's transformers config. `tiny-NAME` has the same kinds of layers as NAME."""
    shape = _SHAPES[name.removeprefix("tiny-")]
    if name.startswith("tiny-"):
        shape = shape | _TINY | _TINY_LAYERS[shape["model_type"]]
    return AutoConfig.for_model(**shape, eos_token_id=END_TOKEN, bos_token_id=None, pad_token_id=None)


@torch.no_grad()
def save_model(name: str, folder: Path, mean_reply_tokens: int | None = None) -> None:
    """Writes the model in bfloat16, so that every precision has the same weights."""
    config = config_of(name)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms of 1 and biases of 0 would hide a wrong mapping.
                parameter += 0.08 * torch.randn_like(parameter)
        if mean_reply_tokens:
            _set_chance_of_ending(model, 1 / mean_reply_tokens)
    model.to(torch.bfloat16).cpu().save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)


def _set_chance_of_ending(model: Any, chance: float) -> None:
    """Makes the end token equally likely everywhere, so that the replies' lengths are geometric.

    The model has no bias for its logits. So every embedding gets one large coordinate, which reaches the last layer
    nearly unchanged, and the end token's row of the output layer reads more of it than the other rows do.
    """
    model.get_input_embeddings().weight[:, 0] = 30
    model.model.norm.weight[0] = 0.001
    rows = model.get_output_embeddings().weight
    hidden = model.model(torch.randint(END_TOKEN + 1, len(rows), (4, 256))).last_hidden_state
    for _ in range(4):
        reached = (hidden @ rows.T).softmax(-1)[..., END_TOKEN].mean()
        rows[END_TOKEN, 0] += (math.log(chance / (1 - chance)) - reached.logit()) / hidden[..., 0].mean()


def _tokenizer(size: int) -> Any:
    """Encodes a byte as a token. Every other id decodes to a word, so that different replies differ as text too."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{number}" for number in range(len(tokens), size)]  # Ġ stands for a space
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )
