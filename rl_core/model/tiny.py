"""Builds the `builtin:` models on first use, so that a whole run needs no network.

Each is taught to answer "Say 7" with a digit that is right less than half of the time, after hesitating for a
random while. That gives GRPO something to sharpen in a few steps, and replies of different lengths.
"""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rl_core.system.files import atomic
from rl_core.system.machine import home

TEMPLATE = (
    "{% if tools %}<|system|>{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    'Call one as <tool_call>{"name": ..., "arguments": {...}}</tool_call><|end|>{% endif %}'
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VERBS = ("Say", "Type", "Echo", "Write", "Print", "Repeat")
ENDINGS = ("", ".", "!", " now")

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TWO_LAYERS = {"num_hidden_layers": 2, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"model_type": "llama", **_TWO_LAYERS},
    "tiny-vision": {"model_type": "llama", "num_hidden_layers": 2, "pad_token_id": None},
    "tiny-moe": {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True, **_EXPERTS, **_TWO_LAYERS},
    "tiny-hybrid": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*E",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
        "pad_token_id": None,
        **_EXPERTS,
    },
}
"""For each built-in model, the entries of its config that it does not share with the others."""

_WITH_TOWER = "tiny-vision"
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_PICTURE_EDGE = 32
_IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_CONTENT_WITH_IMAGES = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
)

_PRETRAINING_STEPS = 150
_BATCH_SIZE = 32
_IGNORED_LABEL = -100  # transformers computes no loss for it


def tiny_model(name: str = "tiny") -> Path:
    """Returns the model's folder, and builds the model first if it is not there."""
    folder = home() / "models" / f"{name}-1"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as partial, torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                build = _build_with_tower if name == _WITH_TOWER else _build
                for part in build(name, byte_tokenizer()):
                    part.save_pretrained(partial)
    return folder


def _build(name: str, tokenizer: Any) -> tuple[Any, Any]:
    return _pretrain(_config(name, tokenizer), tokenizer), tokenizer


def _build_with_tower(name: str, tokenizer: Any) -> tuple[Any, Any]:
    """Returns an Idefics3 and its processor. An image is four tokens, from a tower that has learned nothing."""
    tokenizer.add_special_tokens({"extra_special_tokens": _IMAGE_TOKENS})
    tokenizer.chat_template = TEMPLATE.replace("{{ message.content }}", _CONTENT_WITH_IMAGES)
    language_model, _ = _build(name, tokenizer)
    config = transformers.AutoConfig.for_model(
        "idefics3",
        text_config=language_model.config.to_dict(),
        vision_config=_TOWER | {"image_size": _PICTURE_EDGE, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.text_model.load_state_dict(language_model.model.state_dict())
    model.lm_head.load_state_dict(language_model.lm_head.state_dict())
    edge = {"longest_edge": _PICTURE_EDGE}
    images = transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge, do_image_splitting=False)
    return model, transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)


def byte_tokenizer() -> Any:
    """Builds a tokenizer with a token for each byte, so that any text can be encoded, and one for the hesitation."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "um", "umĠ"]  # Ġ stands for a space
    merges = [("u", "m"), ("um", "Ġ")]
    vocabulary = {token: token_id for token_id, token in enumerate(alphabet)}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def _config(name: str, tokenizer: Any) -> Any:
    common = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 32768,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
        "initializer_range": 0.06,
    }
    return transformers.AutoConfig.for_model(**common, **SHAPES[name])


def _pretrain(config: Any, tokenizer: Any) -> Any:
    """Trains a new model on generated chats, with a loss on the replies only."""
    model = transformers.AutoModelForCausalLM.from_config(config)
    rng = random.Random(0)
    assistant_id = tokenizer.convert_tokens_to_ids("<|assistant|>")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1.0, end_factor=0.05, total_iters=_PRETRAINING_STEPS
    )
    for step in range(_PRETRAINING_STEPS):
        # Copying is learned from clean examples first; from noisy ones alone it would take far longer.
        accuracy = 1.0 if step < _PRETRAINING_STEPS * 2 // 3 else 0.3
        texts = [_example(rng, accuracy) for _ in range(_BATCH_SIZE)]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        is_marker = ids == assistant_id
        after_marker = (is_marker.cumsum(1) > 0) & ~is_marker
        in_reply = after_marker & (ids != tokenizer.pad_token_id)
        labels = ids.masked_fill(~in_reply, _IGNORED_LABEL)
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def _example(rng: random.Random, accuracy: float) -> str:
    """Generates one chat. The reply copies the digit with probability `accuracy`, and is otherwise a random digit."""
    asked = rng.randrange(10)
    said = asked if rng.random() < accuracy else rng.randrange(10)
    hesitation = "um " * min(6, int(rng.expovariate(0.7)))
    verb = rng.choice(VERBS)
    ending = rng.choice(ENDINGS)
    return f"<|user|>{verb} {asked}{ending}<|end|><|assistant|>{hesitation}{said}<|end|>"
