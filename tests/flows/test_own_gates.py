import json
import shutil

import pytest

from rl_core import BadInput, open_run
from rl_core.config.loading import BUNDLED
from tests.builders import smoke
from tests.running import BROUGHT, logged, rows

ONE_STEP = "grpo.max_num_steps=1"
HESITANT = f"grpo.gates.hesitant={{function: '{BROUGHT}:hesitations', threshold: 1}}"
WRONG = f"grpo.gates.wrong={{function: '{BROUGHT}:is_wrong', threshold: 5, enabled: false}}"
FRAGILE = f"grpo.gates.fragile={{function: '{BROUGHT}:fragile', timeout_s: 3}}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """All rows are on one line, so their ids need more than its number."""
    file = tmp_path_factory.mktemp("data") / "digits.json"
    file.write_text(json.dumps([{"question": f"Say {n}", "answer": str(n)} for n in range(10)]))
    return file


@pytest.fixture(scope="module")
def plain(train, data):
    return train(ONE_STEP, f"data.train={data}")


@pytest.fixture(scope="module")
def gated(train, data):
    return train(ONE_STEP, f"data.train={data}", HESITANT, WRONG, FRAGILE, charts=True)


def with_reason(run, gate):
    return [row["row"] for row in rows(run) if gate in row["reasons"]]


@pytest.mark.slow
def test_a_gate_masks_the_same_rows_in_training_and_in_the_replay_of_a_run_without_it(cli, plain, gated):
    samples = open_run(plain.path).samples().to_pylist()
    expected = [s["row"] for s in samples if s["completion"].count("um") + any(d in s["prompt"] for d in "13579") > 1]
    (replayed,) = cli("replay", plain.path, HESITANT, "--json").json["steps"]
    assert 0 < len(expected) < 64 and replayed["masked"] == with_reason(gated, "hesitant") == expected
    assert logged(gated, "train/gates/hesitant/fired") == [(1, len(expected))]
    assert logged(gated, "train/num_valid_samples") == [(1, 64 - len({*expected, 0, 1, 2}))]


@pytest.mark.slow
def test_a_gate_that_is_off_measures_and_true_fires_at_any_threshold(cli, gated):
    wrong = sum(row["reward"] < 1 for row in rows(gated))
    assert logged(gated, "train/gates/wrong/fired") == [(1, wrong)] and not with_reason(gated, "wrong")
    explained = {gate["name"]: gate for gate in cli("explain", gated.path, "--json").json["gates"]}
    assert (explained["wrong"]["enabled"], explained["wrong"]["fired"]) == (False, wrong)
    assert "Latest examples: hesitant" in gated.report.read_text()


@pytest.mark.slow
def test_a_gate_that_hangs_or_raises_fails_its_own_sample_unless_it_is_off(cli, gated):
    causes = ["timed out after 3 s", "ValueError: cannot tell", "expected a number or a bool, but got nan"]
    assert [row["failure"] for row in rows(gated)][:4] == [*(f"the gate fragile failed: {c}" for c in causes), None]
    assert with_reason(gated, "rollout_failed") == [0, 1, 2]
    assert "No sample changes" in cli("replay", gated.path).out
    off = "grpo.gates.fragile.enabled=false", "grpo.gates.hesitant.threshold=99"
    assert cli("replay", gated.path, *off, "--json").json["steps"][0]["masked"] == []


@pytest.mark.slow
def test_a_replay_needs_the_data_only_if_the_gate_reads_a_row(cli, plain, tmp_path):
    other = shutil.copy(BUNDLED / "data/digits-train.csv", tmp_path)
    done = cli("replay", plain.path, HESITANT, f"data.train={other}")
    assert done.status == 2 and "has changed since the run read it" in done.err
    on = "grpo.gates.wrong.enabled=true"
    assert cli("replay", plain.path, WRONG, on, f"data.train={other}", "--json").json["total"]["masked"] > 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.gates.overlong.function=a.py:f", "uses the name overlong itself"),
        ("grpo.gates={'a/b': {function: 'a.py:f'}}", "must begin with a letter"),
        ("grpo.gates.a={function: 'a.py:f', treshold: 1}", "Did you mean threshold"),
        ("grpo.gates.a.threshold=1", "override grpo.gates.a.threshold: grpo.gates.a.function is required"),
    ],
)
def test_a_bad_gate_is_refused(override, message):
    with pytest.raises(BadInput, match=message):
        smoke(override)


@pytest.mark.slow
def test_its_file_is_relative_to_the_recipe_and_it_can_leave_the_baseline(tmp_path):
    from rl_core.config.loading import load_recipe

    settings = {"gates": {"mine": {"function": "gates.py:f"}}, "exclude_from_baseline": ["mine"]}
    (tmp_path / "r.yaml").write_text(json.dumps({"defaults": "smoke", "grpo": settings}))
    assert load_recipe(str(tmp_path / "r.yaml")).grpo.gates["mine"].function == f"{tmp_path}/gates.py:f"
