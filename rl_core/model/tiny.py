"""`builtin:tiny`: a two-layer Llama that is built on first use, so that a whole run needs no network.

It is taught to answer "Say 7" with a digit that is right a third of the time, after hesitating for a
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


def tiny_model() -> Path:
    folder = home() / "models" / "tiny-1"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as partial, torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                tokenizer = byte_tokenizer()
                _pretrain(tokenizer).save_pretrained(partial)
                tokenizer.save_pretrained(partial)
    return folder


def byte_tokenizer() -> Any:
    """A token for each byte, so that any text can be encoded, and one for the model's hesitation."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "um", "umĠ"]
    merges = [("u", "m"), ("um", "Ġ")]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def _pretrain(tokenizer: Any) -> Any:
    config = transformers.LlamaConfig.from_dict(
        {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 32768}
        | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
        | {"initializer_range": 0.06}
    )
    model, chance, steps = transformers.LlamaForCausalLM(config), random.Random(0), 150
    opening = tokenizer.convert_tokens_to_ids("<|assistant|>")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for step in range(steps):
        # Copying is learned from clean examples first; from noisy ones alone it would take far longer.
        texts = [_example(chance, accuracy=1.0 if step < steps * 2 // 3 else 0.3) for _ in range(32)]
        ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        in_reply = ((ids == opening).cumsum(1) > 0) & (ids != opening) & (ids != tokenizer.pad_token_id)
        model(ids, labels=ids.masked_fill(~in_reply, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def _example(chance: random.Random, accuracy: float) -> str:
    asked = chance.randrange(10)
    said = asked if chance.random() < accuracy else chance.randrange(10)
    hesitation = "um " * min(6, int(chance.expovariate(0.7)))
    return (
        f"<|user|>{chance.choice(VERBS)} {asked}{chance.choice(ENDINGS)}<|end|><|assistant|>{hesitation}{said}<|end|>"
    )
