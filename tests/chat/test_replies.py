import pytest

from rl_core.chat.replies import ReplyParser
from rl_core.model.tiny import byte_tokenizer

CALL = '{"name": "add", "parameters": {}}'
TOOL = {"type": "function", "function": {"name": "add"}}


@pytest.fixture(scope="module")
def parse():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<answer>", "</answer>", "<think>", "</s>", "<|python_tag|>", "<|eom|>"], special_tokens=True)
    tokenizer.chat_template = "calls are bare"
    return lambda text: ReplyParser(tokenizer).parse([], tokenizer.encode(text), [TOOL])


@pytest.mark.parametrize(
    ("sampled", "text"),
    [
        ("<answer>7</answer><|end|>", "<answer>7</answer>"),
        ("<answer>7</answer>", "<answer>7</answer>"),
        ("7<think>", "7<think>"),
        ("7<|eom|>", "7"),
        ("7</s>", "7"),
        ("7<|pad|><|end|>", "7<|pad|>"),
        ("", ""),
    ],
)
def test_only_the_token_that_ends_the_turn_is_removed(parse, sampled, text):
    assert parse(sampled).text == parse(sampled).content == text


@pytest.mark.parametrize(("before", "calls"), [("", 1), (" ", 1), ("<|python_tag|>", 1), ("Like ", 0), ("<think>", 0)])
def test_a_bare_call_may_follow_a_special_token(parse, before, calls):
    assert len(parse(f"{before}{CALL}<|eom|>").tool_calls) == calls
