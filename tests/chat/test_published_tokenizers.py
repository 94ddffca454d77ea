"""Tokenizers with the quirks of published models."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from rl_core import BadInput
from rl_core.chat.template import Chat
from rl_core.model.portable import write_tokenizer
from rl_core.model.source import describe_model
from rl_core.model.tiny import byte_tokenizer
from tests.builders import recipe
from tests.model.folders import copy_of_model, edit_json
from tests.running import write_rows

IMAGE = "<image_soft_token>"
HELLO = [{"role": "user", "content": "Hello"}]


def chat_of(folder):
    policy = recipe(model=folder).policy
    return Chat(policy, describe_model(policy))


@pytest.mark.vllm  # It brings mistral-common.
def test_mistrals_own_tokenizer_file_does_not_replace_the_one_with_the_chat_template(tmp_path):
    folder = copy_of_model(tmp_path, "mistral")
    expected = chat_of(folder)
    shutil.copy(Path(find_spec("mistral_common").origin).parent / "data/tekken_240718.json", folder / "tekken.json")
    chat = chat_of(folder)
    assert chat.encode([chat.render(HELLO)]) == expected.encode([expected.render(HELLO)])
    write_tokenizer(chat.tokenizer, folder, tmp_path / "saved")
    assert not (tmp_path / "saved/tekken.json").exists()  # Exports and `explain` load this folder.


@pytest.fixture
def one_token_too_many(tmp_path):
    """As in Gemma 3 1B, the token for images comes just after the model's vocabulary."""
    folder = copy_of_model(tmp_path, "gemma3_text")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<unused0>", "<unused1>", IMAGE], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert len(tokenizer) == describe_model(recipe(model=folder).policy).config.vocab_size + 1
    return folder


def test_an_added_token_beyond_the_vocabulary_is_refused_only_in_a_text(one_token_too_many):
    chat = chat_of(one_token_too_many)
    assert chat.encode(["<unused1>"]) == [[len(chat.tokenizer) - 2]]
    with pytest.raises(BadInput, match=f"no embedding for the token {IMAGE}, which a text has after 'Describe '"):
        chat.encode(["Hello", f"Describe {IMAGE}"])


@pytest.mark.slow
def test_such_a_model_trains_unless_a_prompt_has_that_token(one_token_too_many, train, tmp_path):
    settings = f"policy.model_name={one_token_too_many}", "grpo={max_num_steps: 1, num_prompts_per_step: 1}"
    assert train(*settings).status == "finished"
    data = write_rows(tmp_path / "rows.jsonl", [{"question": f"Describe {IMAGE}", "answer": 1}])
    with pytest.raises(BadInput, match=f"no embedding for the token {IMAGE}"):
        train(*settings, f"data.train={data}")


def test_a_tokenizer_whose_own_vocabulary_is_too_large_is_refused(tmp_path):
    folder = copy_of_model(tmp_path)
    edit_json(folder / "config.json", vocab_size=200, eos_token_id=0)
    with pytest.raises(BadInput, match="more tokens than the model's 200"):
        chat_of(folder)


def test_a_tokenizer_that_is_code_is_refused_with_advice_that_works(tmp_path):
    folder = copy_of_model(tmp_path, "deepseek_v3:moonlight")
    auto_map = {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer", auto_map=auto_map)
    with pytest.raises(BadInput, match=r"Winnow runs no such code\. Name a copy that has a tokenizer\.json") as refusal:
        chat_of(folder)
    assert "trust_remote_code" not in str(refusal.value)
    edit_json(folder / "tokenizer_config.json", auto_map=None)
    assert "Hello" in chat_of(folder).render(HELLO)
