"""The examples of stepped environments and of the sandbox, as their pages say to run them."""

import numpy as np
import pytest

from tests.running import ROOT, rows

EXAMPLES = ROOT / "examples"
verify = pytest.mark.verify


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("stepped", marks=pytest.mark.slow),
        pytest.param("trl", marks=pytest.mark.slow),
        pytest.param("code", marks=pytest.mark.sandbox),
        pytest.param("sandbox", marks=pytest.mark.sandbox),
        pytest.param("openenv", marks=verify),
    ],
)
def test_an_example_passes_its_check(cli, name):
    done = cli("check", EXAMPLES / name / "recipe.yaml", "--json")
    assert (done.status, done.json["warnings"]) == (0, [])


@verify
@pytest.mark.parametrize("name", ["stepped", "openenv"])
def test_the_tiny_model_learns_an_episode_of_two_turns(train, name):
    run = train(recipe=str(EXAMPLES / name / "recipe.yaml"))
    series = run.journal.series()
    rewards = list(series["train/reward"].values())
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert max(series["train/token_mult_prob_error"].values()) < 1.001
    assert all(row["failure"] is None and (row["truncated"] or len(row["turns"]) == 2) for row in rows(run))


@verify
@pytest.mark.parametrize("name", ["trl", "code", "sandbox"])
def test_an_example_trains_and_scores_every_sample(train, name):
    samples = rows(train(recipe=str(EXAMPLES / name / "recipe.yaml")))
    assert samples and not any(row["failure"] or row["reward_error"] for row in samples)
    assert any(row["reward"] for row in samples) == (name != "code")


@verify
@pytest.mark.parametrize("name", ["stepped", "trl", "openenv", "code", "sandbox"])
def test_an_example_rehearses(prefect_server, name):
    from flows.rehearsal import rehearse

    found = rehearse(str(EXAMPLES / name / "recipe.yaml"), [])
    assert any("Step 2 trained the twin" in line for line in found.proved)


@verify
def test_episodes_that_could_not_begin_are_in_the_ledger(train, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,level\nPlay,easy\nPlay,huge\n")
    game = f"env.echo.stepped={ROOT}/tests/envs/stepped/games.py:Guess"
    size = "grpo={max_num_steps: 1, num_prompts_per_step: 2, max_rollout_turns: 2}"
    run = train(game, size, f"data.train={tmp_path}/rows.csv", recipe=str(EXAMPLES / "stepped/recipe.yaml"))
    assert sum("rollout_failed" in row["reasons"] for row in rows(run)) == 8
