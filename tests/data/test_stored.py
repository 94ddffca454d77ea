"""Rows for SFT and DPO, in each format that they come in."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_core.chat.template import Chat
from rl_core.data.prepare import prepare_datasets
from rl_core.data.sampler import PromptSampler
from rl_core.data.stored.marked import marked
from rl_core.errors import BadInput
from rl_core.model.source import describe_model
from rl_core.rollout.stored import StoredSource
from rl_core.store.checkpoints import Progress
from tests.builders import recipe
from tests.chat.call_formats import trl_template
from tests.running import write_rows

HI = {"role": "user", "content": "Hi"}
YO = {"role": "assistant", "content": "Yo"}
WHY = {"role": "user", "content": "Why?"}
SO = {"role": "assistant", "content": "So"}
NO = {"role": "assistant", "content": "No"}
ONE_TURN = "<|user|>Hi<|end|><|assistant|>[Yo<|end|>]"
BOTH_TURNS = f"{ONE_TURN}<|user|>Why?<|end|><|assistant|>[So<|end|>]"
LAST_TURN = "<|user|>Hi<|end|><|assistant|>Yo<|end|><|user|>Why?<|end|><|assistant|>[So<|end|>]"
SYSTEM = "<|system|>Be brief<|end|>"


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.fixture(scope="module")
def chat():
    policy = recipe().policy
    return Chat(policy, describe_model(policy))


@pytest.fixture
def prepare(chat, tmp_path):
    def prepare(rows, *overrides, section="sft", parquet=False, chat=chat):
        path = tmp_path / "rows.parquet"
        if parquet:
            pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
        else:
            path = write_rows(tmp_path / "rows.jsonl", rows)
        config = recipe(f"{section}={{}}", f"data.train.data_path={path}", *overrides)
        return config, prepare_datasets(config, {}, chat, 4096)

    return prepare


@pytest.fixture
def read(prepare, chat):
    """Returns the text of each of a row's samples, with the trained tokens in brackets."""

    def read(row, *overrides, **options):
        (examples,) = prepare([row], *overrides, **options)[1].train
        return [
            "".join(f"[{piece.text}]" if piece.trained else piece.text for context in contexts for piece in context)
            for contexts in (marked(sample, chat) for sample in examples[0].samples("a"))
        ]

    return read


@pytest.mark.parametrize("parquet", [False, True])
@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"messages": [HI, YO, WHY, SO]}, BOTH_TURNS),
        ({"prompt": "Hi", "messages": [HI, YO, WHY, SO, WHY]}, BOTH_TURNS),
        ({"messages": json.dumps([HI, YO])}, ONE_TURN),
        ({"messages": [HI, YO | {"weight": 0}, WHY, SO]}, LAST_TURN),
        ({"messages": [HI], "answer": "Yo"}, ONE_TURN),
        ({"prompt": [HI, YO, WHY], "completion": [SO]}, LAST_TURN),
        ({"prompt": [HI], "completion": [YO, WHY, SO]}, BOTH_TURNS),
        ({"prompt": "Hi", "completion": [YO]}, ONE_TURN),
        ({"prompt": "The sky is", "completion": " blue."}, "The sky is[ blue.<|end|>]"),
        ({"text": "Once."}, "O[nce.<|end|>]"),
        ({"prompt": "Hi", "response": "Yo"}, ONE_TURN),
        ({"prompt": [HI, YO], "completion": [WHY, SO]}, LAST_TURN),
        (
            {"question": "Hi", "answer": '{"from": "a", "value": 1}'},
            ONE_TURN.replace("Yo", '{"from": "a", "value": 1}'),
        ),
        ({"Question": "Hi", "Answer": "Yo"}, ONE_TURN),
        ({"question": "Hi", "reasoning": "Hm", "answer": "Yo"}, ONE_TURN.replace("[", "[<think>\nHm\n</think>\n\n")),
        ({"conversations": shared(("system", "Be brief"), ("human", "Hi"), ("gpt", "Yo"))}, SYSTEM + ONE_TURN),
        ({"system": "Be brief", "conversations": shared(("human", "Hi"), ("gpt", "Yo"))}, SYSTEM + ONE_TURN),
        ({"instruction": "Hi", "input": "", "output": "Yo", "text": "### Instruction"}, ONE_TURN),
        ({"instruction": "Hi", "input": "you", "output": "Yo"}, ONE_TURN.replace("Hi", "Hi\n\nyou")),
        ({"system": "Be brief", "history": [["Hi", "Yo"]], "instruction": "Why?", "output": "So"}, SYSTEM + BOTH_TURNS),
    ],
)
def test_sft_formats(read, row, text, parquet):
    assert read(row, parquet=parquet) == [text]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": [HI, YO, WHY], "chosen": [SO], "rejected": [NO]}, LAST_TURN),
        ({"chosen": [HI, YO, WHY, SO], "rejected": [HI, YO, WHY, NO]}, LAST_TURN),
        ({"prompt": "Why?", "chosen": [HI, YO, WHY, SO], "rejected": [HI, YO, WHY, NO], "messages": [HI]}, LAST_TURN),
        ({"history": [["Hi", "Yo"]], "instruction": "Why?", "chosen": "So", "rejected": "No"}, LAST_TURN),
        (
            {
                "conversations": shared(("human", "Hi"), ("gpt", "Yo"), ("human", "Why?")),
                "chosen": {"from": "gpt", "value": "So"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            LAST_TURN,
        ),
        ({"prompt": "Why?", "chosen": " So", "rejected": " No"}, "Why?[ So<|end|>]"),
        ({"chosen": "Why? xSo", "rejected": "Why? xNo"}, "Why?[ xSo<|end|>]"),
    ],
)
def test_preference_formats(read, row, text):
    assert read(row, section="dpo") == [text, text.replace("So", "No")]


def test_sharegpt_calls_and_results_are_those_of_openais_format(read):
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
    call = {"name": "add", "arguments": {"x": 1}}
    turns = shared(("human", "Hi"), ("function_call", json.dumps(call)), ("observation", "2"), ("gpt", "Yo"))
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    (text,) = read({"conversations": turns, "tools": json.dumps([tool])})
    assert text.endswith(f"[<tool_call>{json.dumps(call)}</tool_call><|end|>]<|tool|>2<|end|><|assistant|>[Yo<|end|>]")
    assert '"description": "Adds."' in text
    assert read({"messages": [HI, calling, {"role": "tool", "content": "2"}, YO], "tools": [tool]}) == [text]


def test_each_setting_changes_what_is_read(read, tmp_path):
    assert read({"messages": [HI, YO, WHY, SO]}, "sft.only_unmask_final=true") == [LAST_TURN]
    assert read({"prompt": "Hi", "completion": "Yo"}, "data.train.apply_chat_template=true") == [ONE_TURN]
    assert read({"question": "Hi", "answer": "Yo"}, "data.train.apply_chat_template=false") == ["Hi[Yo<|end|>]"]
    assert read({"a": "Hi", "b": "Yo", "answer": "No"}, "data.default={input_key: a, output_key: b}") == [ONE_TURN]
    assert read({"chosen": [HI, YO], "rejected": [HI, NO]}, "data.train.output_key=chosen") == [ONE_TURN]
    (tmp_path / "system.txt").write_text("Be brief")
    (tmp_path / "prompt.txt").write_text("{a}{b}")
    files = f"data.default={{system_prompt_file: {tmp_path}/system.txt, prompt_file: {tmp_path}/prompt.txt}}"
    assert read({"a": "H", "b": "i", "output": "Yo"}, files) == [SYSTEM + ONE_TURN]


def test_a_row_brings_its_own_template_options(read):
    policy = recipe().policy
    qwen = Chat(policy, describe_model(policy))
    qwen.tokenizer.chat_template = trl_template("qwen3").replace("<|im_end|>", "<|end|>")
    row = {"messages": [HI, YO], "chat_template_kwargs": {"enable_thinking": False}}
    assert read(row, chat=qwen)[0].endswith("assistant\n<think>\n\n</think>\n\n[Yo<|end|>]")
    assert read({"messages": [HI, YO]}, chat=qwen)[0].endswith("assistant\n[<think>\n\n</think>\n\nYo<|end|>]")


def test_rows_that_cannot_be_used_are_counted_and_none_is_cut(prepare):
    rows = [
        {"messages": [HI, YO]},
        {"messages": [HI, YO | {"content": "Yo!"}]},
        {"messages": [HI, YO | {"content": "x" * 2**17}]},
        {"messages": [HI]},
        {"messages": [HI | {"content": " "}, YO]},
        {"question": "Hi", "answer": " "},
        {"prompt": [HI], "completion": [NO], "label": False},
    ]
    _, data = prepare(rows, "data.max_input_seq_length=8")
    (report,) = data.reports
    assert (report.rows, report.rows_read, report.prompt_tokens["max"]) == (1, 7, 8)
    assert report.left_out == {"too_long": 2, "no_reply": 1, "blank_prompt": 1, "blank_reply": 1, "labelled_false": 1}
    assert report.first_left_out["too_long"] == 2

    pairs = [{"question": "Hi", "chosen": "Yo", "rejected": other} for other in ("No", "Yo", "No!", "")]
    (report,) = prepare(pairs, "data.max_input_seq_length=8", section="dpo")[1].reports
    assert (report.rows, report.left_out) == (1, {"equal_replies": 1, "too_long": 1, "blank_reply": 1})


@pytest.mark.parametrize(
    ("section", "row", "message"),
    [
        ("sft", {"question": "Hi"}, "no conversation among the columns question"),
        ("sft", {"messages": "Hi"}, "should be a list of messages"),
        ("sft", {"messages": [HI, {"role": "critic", "content": "Hm"}]}, "role should be one of"),
        ("sft", {"messages": [HI, YO | {"weight": 0.5}]}, "weight should be 1"),
        ("sft", {"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, "preference pair"),
        ("sft", {"instruction": "Sum up", "context": "A text", "response": "Yo"}, "context does not reach the model"),
        ("sft", {"conversations": shared(("human", "Hi"), ("function_call", "add(1)"))}, "should be JSON"),
        ("dpo", {"task": "Hi", "chosen": "two", "rejected": "three"}, "none of the columns task, chosen, rejected"),
        ("dpo", {"messages": [HI, YO]}, "needs the columns chosen and rejected"),
        ("dpo", {"chosen": [HI, YO], "rejected": [WHY, NO]}, "should have the same prompt"),
    ],
)
def test_a_row_in_no_format_is_refused_with_its_line(read, section, row, message):
    with pytest.raises(BadInput, match=f"rows.jsonl, line 1: .*{message}"):
        read(row, section=section)


def test_replies_to_one_prompt_stay_on_one_side_of_the_split(prepare):
    rows = [{"question": f"Say {number}", "answer": reply} for number in range(10) for reply in ("a", "b")]
    _, data = prepare(rows, "data.train.split_validation_size=5")
    trained, held_out = (
        {each[index].row["question"] for index in range(len(each))} for each in data.train + data.validation
    )
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())


def test_each_epoch_has_every_row_once_and_a_resumed_source_goes_on_alike(prepare, chat):
    rows = [{"question": f"Say {number}", "chosen": "a", "rejected": "b"} for number in range(6)]
    config, data = prepare(rows, "dpo.max_num_epochs=2", "policy.train_global_batch_size=4", section="dpo")
    source = StoredSource(PromptSampler(data.train, config), data, chat.replies, Progress())
    draws = [source.draw(step, None) for step in (1, 2, 3)]
    assert [(draw.position, draw.last) for draw in draws] == [(4, False), (8, False), (12, True)]
    order = [sample.prompt_id for draw in draws for sample in draw.samples if sample.preferred]
    assert sorted(order[:6]) == sorted(order[6:]) == [f"rows:{line}" for line in range(1, 7)]
    assert order[:6] != order[6:]
    chosen, rejected, *_ = draws[0].samples
    assert (chosen.completion, rejected.completion) == ("a", "b")
    assert chosen.prompt == f"<|user|>{chosen.row['question']}<|end|><|assistant|>"
    assert all(len({sample.id for sample in draw.samples}) == 8 for draw in draws)

    resumed = StoredSource(PromptSampler(data.train, config), data, chat.replies, Progress(step=2, position=8))
    facts = [[(each.id, each.prompt_id) for each in draw.samples] for draw in (resumed.draw(3, None), draws[2])]
    assert facts[0] == facts[1]
    assert not resumed.has_step_after(Progress(step=3, position=12))
