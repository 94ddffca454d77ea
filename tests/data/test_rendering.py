"""A prefill and a history's details, through the chat template and the tool loop."""

import pytest

from rl_core.chat.messages import PREFILL, chat_messages
from rl_core.model.tiny import TEMPLATE
from rl_core.run.plan import plan_run
from tests.builders import recipe
from tests.data.test_rows import HISTORY, said
from tests.rollout.scripted import call, stage
from tests.running import USER_CODE, write_rows


def chat_with(template):
    chat = plan_run(recipe()).chat
    chat.tokenizer.chat_template = template
    return chat


def test_a_prefill_starts_a_tool_call_and_only_sampled_tokens_are_trained_on(tmp_path):
    start, middle, end = call("add", amount=5).partition('"amount"')
    prefill = f"<think>Five{'.' * 20}</think>{start}"
    rows = [{"messages": [said("user", "Make 5"), said("assistant", prefill)], "answer": 5}]
    config = recipe(
        f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}",
        f"env.own={{tools: '{USER_CODE}:Counter'}}",
        "grpo={num_prompts_per_step: 1, num_generations_per_prompt: 2, max_rollout_turns: 4}",
    )
    with stage(config) as scene:
        sample = scene.play(lambda text, request: "Done" if "<|tool|>" in text else middle + end)[0]
        assert scene.checked.reward_probes[0].prompt.endswith(f"<|assistant|>{prefill}")
    whole = f"<|user|>Make 5<|end|><|assistant|>{prefill}{middle}{end}<|end|><|tool|>5<|end|><|assistant|>Done<|end|>"
    assert scene.chat.tokenizer.decode(sample.token_ids).endswith(whole)
    assert scene.generated(sample) == [f"{middle}{end}<|end|>", "Done<|end|>"]
    assert (sample.reward, sample.turns[0].invalid_tool_call, sample.turns[0].malformed_thinking) == (1, False, False)
    scene.assert_tokens_are_as_sampled(sample)


@pytest.mark.parametrize(
    ("template", "prefill", "ending"),
    [
        (TEMPLATE, "It is ", "It is "),
        (TEMPLATE.replace("message.content", "message.content | trim"), "It is ", "It is"),
        (TEMPLATE, "<think>\nSix", "<think>\nSix"),
        (TEMPLATE.replace("<|assistant|>", "<|assistant|><think>\n"), "<think>\nSix", "<think>\nSix"),
    ],
)
def test_a_prompt_ends_with_its_prefill(template, prefill, ending):
    chat = chat_with(template)
    text = chat.render([said("user", "Hi"), said("assistant", prefill) | {PREFILL: True}])
    assert text == f"<|user|>Hi<|end|><|assistant|>{ending}"
    assert chat.tokenizer.decode(chat.prefill_tokens(prefill, *chat.encode([text]))) == ending


def test_a_history_is_rendered_as_transformers_renders_it():
    chat = chat_with(TEMPLATE.replace("{{ message.content }}", "{{ message.name }}{{ message.reasoning_content }}"))
    text = chat.render(chat_messages(HISTORY))
    assert text == chat.tokenizer.apply_chat_template(HISTORY, add_generation_prompt=True, tokenize=False)
    assert "First wait." in text and "<|tool|>wait" in text
