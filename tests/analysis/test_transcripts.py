import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from rl_core.analysis.transcripts import exchanges, rows_to_read
from rl_core.chat.replies import ReplyParser
from rl_core.model.tiny import byte_tokenizer

REASONS = st.lists(st.lists(st.sampled_from("abc"), unique=True), min_size=1, max_size=12)


@given(REASONS, st.integers(1, 6))
def test_the_choice_is_bounded_and_every_gate_has_its_turn(reasons, limit):
    fates = ["masked" if row else "trained" for row in reasons]
    table = pa.table({"reasons": reasons, "fate": fates, "reward": list(range(len(reasons)))})
    choices = [rows_to_read(table, limit, step) for step in range(3)]
    assert all(len(set(rows)) == len(rows) == min(limit, len(reasons)) for rows in choices)
    assert {gate for rows in choices for row in rows for gate in reasons[row]} == {g for row in reasons for g in row}


def test_a_conversation_is_read_back_with_its_calls_and_their_results():
    tokenizer = byte_tokenizer()
    texts = ["Add.", '<tool_call>{"name": "add", "arguments": {"n": 2}}</tool_call>', "It is 4.", "4"]
    ids, ends = [], []
    for text in texts:
        ids += tokenizer.encode(text, add_special_tokens=False)
        ends.append(len(ids))
    turns = [{"start": ends[0], "end": ends[1]}, {"start": ends[2], "end": ends[3]}]
    first, second = exchanges({"token_ids": ids, "turns": turns}, ReplyParser(tokenizer))
    assert [first.seen, first.said, second.seen, second.said] == texts
    assert [(call.name, call.arguments) for call in first.tool_calls] == [("add", {"n": 2})] and not second.tool_calls
