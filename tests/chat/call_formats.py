"""Each family's chat template, on a byte tokenizer in which all of the family's tags are special tokens."""

import importlib.util
import json
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from rl_core.model.tiny import byte_tokenizer
from rl_core.run.plan import plan_run
from rl_core.system.machine import home
from tests.builders import recipe
from tests.random_models import random_model


def trl_template(name):
    """Reads one of the real templates that TRL ships, without importing it."""
    package = importlib.util.find_spec("trl")
    assert package, "These tests read TRL's chat templates. `make install` adds it."
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


# TRL has no template in these three formats. Each of ours has only what its format says about calls and results.
OWN_TEMPLATES = {
    "nemotron_nano_v2": (
        "<SPECIAL_10>System\n{{ tools | tojson }}\n{% for m in messages %}"
        "{% if m.role == 'assistant' %}<SPECIAL_11>Assistant\n{{ m.content }}{% if m.tool_calls %}"
        "<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}"
        "{{ '\\n<SPECIAL_12>\\n' }}"
        "{% elif m.role == 'tool' %}<SPECIAL_11>User\n<TOOL_RESPONSE>[{{ m.content }}]</TOOL_RESPONSE>\n"
        "{% else %}<SPECIAL_11>User\n{{ m.content }}\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<SPECIAL_11>Assistant\n<think>\n{% endif %}"
    ),
    "mistral_v0_3": (
        "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% for m in messages %}"
        "{% if m.tool_calls %}[TOOL_CALLS] [{% for call in m.tool_calls %}"
        "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
        "{{ dict(call.function, id=call.id) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}</s>"
        "{% elif m.role == 'tool' %}"
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
        "[TOOL_RESULTS] {{ dict(content=m.content, call_id=m.tool_call_id) | tojson }}[/TOOL_RESULTS]"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% else %}[INST] {{ m.content }}[/INST]{% endif %}"
        "{% endfor %}"
    ),
    # Like Granite's own, it only says how to call a tool. An earlier call is part of its message's content.
    "granite": (
        "<|start_of_role|>system<|end_of_role|>Write <|tool_call|> and a JSON list. {{ tools | tojson }}"
        "<|end_of_text|>\n{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
        "<|end_of_text|>\n{% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>"
        "{% endif %}"
    ),
}


@dataclass(frozen=True)
class Dialect:
    eos: str
    """The only stop token that the model's files name."""
    tags: str
    header: str
    """What comes just before a conversation's first reply."""
    call_end: str
    several_calls: bool = True


QWEN = Dialect(
    "<|endoftext|>",
    "<|im_start|> <|im_end|> <think> </think> <tool_call> </tool_call>",
    "<|im_start|>assistant\n",
    "<|im_end|>",
)
LLAMA = Dialect(
    "<|end_of_text|>",
    "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
    "assistant<|end_header_id|>\n\n",
    "<|eot_id|>",
    several_calls=False,
)
DEEPSEEK = Dialect(
    "<｜end▁of▁sentence｜>",
    "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜>",
    "<｜Assistant｜>",
    "<｜end▁of▁sentence｜>",
)
GLM = Dialect(
    "<|endoftext|>",
    "<|observation|> <think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    "<|assistant|>",
    "<|observation|>",
)
MISTRAL = Dialect("</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]", "[/INST]", "</s>")
GEMMA4 = Dialect(
    "<eos>",
    '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    "<|turn>model\n",
    "<|tool_response>",
)
DIALECTS = {
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "qwen2_5": QWEN,
    "qwen3": QWEN,
    "qwen3_5_think": QWEN,
    "qwen3_5_nothink": QWEN,
    "nemotron_3_nano": QWEN,
    "nemotron_3_super": QWEN,
    "nemotron_nano_v2": Dialect("</s>", "<SPECIAL_11> <SPECIAL_12>", "<SPECIAL_11>Assistant\n", "<SPECIAL_12>"),
    "deepseekv3": DEEPSEEK,
    "deepseekv3_v2": DEEPSEEK,
    "deepseekv3_v3": DEEPSEEK,
    "deepseekv3_v4": DEEPSEEK,
    "deepseekv3_v5": DEEPSEEK,
    "glm4moe": GLM,
    "glm4_7": GLM,
    "mistral_medium_3_5": MISTRAL,
    "mistral_v0_3": MISTRAL,
    "gptoss": Dialect(
        "<|endoftext|>",
        "<|start|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        "<|end|><|start|>assistant",
        "<|call|>",
        several_calls=False,
    ),
    "granite": Dialect("<|end_of_text|>", "<|start_of_role|> <|end_of_role|> <|tool_call|>", "", "<|end_of_text|>"),
    "gemma3": Dialect("<eos>", "<start_of_turn> <end_of_turn>", "<start_of_turn>model\n", "<end_of_turn>"),
    "gemma4": GEMMA4,
    "gemma4_v2": replace(GEMMA4, call_end="<turn|>"),  # This older one gives results a turn of their own.
    "gemma4_v10": GEMMA4,
}


@cache
def model_with(name):
    """Returns the folder of a tiny model that has the named template and its tokens."""
    dialect = DIALECTS.get(name, QWEN)
    folder = home() / "formats" / name
    shutil.copytree(random_model(vocab_size=300, max_position_embeddings=16384), folder, dirs_exist_ok=True)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(dialect.tags.split(), special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": dialect.eos, "bos_token": "<s>"})
    tokenizer.chat_template = OWN_TEMPLATES.get(name) or trl_template(name)
    tokenizer.save_pretrained(folder)
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": tokenizer.eos_token_id}))
    return folder


@cache
def chat_with(name):
    return plan_run(recipe(model=model_with(name))).chat
