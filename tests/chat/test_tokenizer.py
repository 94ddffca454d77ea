"""What ends a reply. The tiny model ends each of its replies with `<|end|>`."""

import json
import shutil

import pytest

from rl_core.model.tiny import tiny_model
from tests.model.folders import edit_json
from tests.running import rows

BRIEF = ("grpo={max_num_steps: 1, num_prompts_per_step: 2}", "policy.generation.max_new_tokens=40")


@pytest.fixture
def base_model(tmp_path):
    """As in many base models, its EOS is not the token with which its template ends a turn."""
    folder = shutil.copytree(tiny_model(), tmp_path / "base")
    padding = json.loads((folder / "config.json").read_text())["eos_token_id"] + 1
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=padding)
    edit_json(folder / "tokenizer_config.json", eos_token="<|pad|>")
    return folder


def test_a_reply_stops_at_the_templates_end_of_turn_and_so_does_the_export(train, base_model):
    run = train(f"policy.model_name={base_model}", *BRIEF)
    (end,) = {row["token_ids"][-1] for row in rows(run)}
    assert not any(row["truncated"] for row in rows(run))
    assert json.loads((run.final / "generation_config.json").read_text())["eos_token_id"] == [end + 1, end]


def test_a_stop_string_that_is_a_special_token_stops_the_reply(train):
    run = train("policy.generation={stop_token_ids: [], stop_strings: ['<|end|>']}", *BRIEF)
    assert {row["finish_reason"] for row in rows(run)} == {"stop"}
