from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core import BadInput
from rl_core.data import cache
from rl_core.data.prepare import prepare_datasets
from rl_core.data.sampler import PromptSampler
from rl_core.run.plan import plan_run
from tests.builders import recipe
from tests.running import write_rows


def numbered(path, count, start=0):
    path.parent.mkdir(exist_ok=True)
    return write_rows(path, [{"question": f"Say {n}", "answer": n} for n in range(start, start + count)])


def prepare(*overrides, tokenise=False):
    config = recipe(*overrides)
    return config, prepare_datasets(config, {}, plan_run(config).chat if tokenise else None, 4096)


def answers(prompts):
    return [prompts[number].answer for number in range(len(prompts))]


def test_the_split_comes_before_the_repeat(tmp_path):
    rows = numbered(tmp_path / "rows.jsonl", 20)
    _, data = prepare(f"data.train={{data_path: {rows}, split_validation_size: 0.25, repeat: 2}}")
    train = answers(*data.train)
    validation = answers(*data.validation)
    assert (len(train), len(validation), len({*train, *validation})) == (30, 5, 20)
    assert not set(train) & set(validation)


def test_every_row_is_accounted_for(tmp_path):
    rows = [
        {"question": q, "answer": a} for q, a in [("Say 1", 1), ("x" * 99, 1), (" ", 1), ("Say 2", None), ("Hi", 3)]
    ]
    train = write_rows(tmp_path / "train.jsonl", rows)
    validation = numbered(tmp_path / "validation.jsonl", 2)
    _, data = prepare(f"data={{train: {train}, validation: {validation}, max_input_seq_length: 50}}", tokenise=True)
    first, second = data.reports
    assert (first.rows_read, first.rows, second.also_in_train) == (5, 1, 0)
    assert first.first_left_out == {"too_long": 2, "blank_prompt": 3, "blank_answer": 4, "in_validation": 1}
    assert (first.prompt_tokens["min"], second.prompt_tokens["max"]) == (5, 8)


def test_preparation_is_cached_by_content_and_settings(tmp_path, monkeypatch):
    writes = []
    write = cache.Preparation._write
    monkeypatch.setattr(cache.Preparation, "_write", lambda *arguments: writes.append(1) or write(*arguments))
    for name, count, setting in [
        ("a", 3, "seed=1"),
        ("b", 3, "seed=2"),
        ("b", 4, "seed=2"),
        ("b", 4, "input_key=answer"),
    ]:
        rows = numbered(tmp_path / f"{name}.jsonl", count, start=7000)
        assert len(prepare(f"data.train.data_path={rows}", f"data.train.{setting}")[1].train[0]) == count
    assert len(writes) == 3


def test_files_of_the_same_name_get_distinct_tasks(tmp_path):
    files = [numbered(tmp_path / folder / "train.jsonl", 2) for folder in ("math", "code", "code")]
    _, data = prepare(f"data.train=[{', '.join(map(str, files))}]")
    assert [prompts.task for prompts in data.train] == ["math-train", "code-train", "code-train-3"]


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 50))
def test_weights_set_each_datasets_share_of_every_step(tmp_path_factory, first, second, step):
    folder = tmp_path_factory.getbasetemp()
    size = first + second
    sets = []
    for name, weight in [("a", first), ("b", second)]:
        path = numbered(folder / f"{name}.jsonl", 5)
        sets.append(f"{{data_path: {path}, weight: {weight}}}")
    config, data = prepare(
        f"data.train=[{', '.join(sets)}]", f"grpo={{num_prompts_per_step: {size}, max_num_steps: 99}}"
    )
    drawn = PromptSampler(data.train, config).draw(step * size).values()
    assert Counter(prompt.task for prompt in drawn) == {"a": first, "b": second}


def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path):
    rows = f"data.train={numbered(tmp_path / 'rows.jsonl', 12)}"
    config, data = prepare(rows, "grpo={num_prompts_per_step: 12, max_num_epochs: 2}")
    sampler = PromptSampler(data.train, config)
    first, second = ([prompt.answer for prompt in sampler.draw(position).values()] for position in (0, 12))
    assert first != second and sorted(first) == sorted(second) == sorted(answers(*data.train))
    assert sampler.total_steps == 2 and not sampler.can_draw(24)
    in_order = PromptSampler(data.train, recipe(rows, "data.shuffle=false", "grpo.num_prompts_per_step=12"))
    assert [prompt.answer for prompt in in_order.draw(0).values()] == answers(*data.train)
    with pytest.raises(BadInput, match="A step takes 32 prompts, and the run has only 12"):
        PromptSampler(data.train, recipe(rows))
