"""No credential is stored, or reaches code that has not asked for it."""

import json
import os
import re

import pyarrow.parquet as pq
import pytest

from rl_core.config.loading import load_recipe
from rl_core.config.references import stored_settings, variable_digests
from rl_core.config.secrets import scrub
from rl_core.envs.conversation import Outcome
from rl_core.envs.protocol import clean_outcomes
from rl_core.envs.workers.pickled import pickle_function
from rl_core.errors import BadInput
from rl_core.run.resume import recipe_for
from rl_core.store.folder import RunFolder
from tests.builders import smoke
from tests.running import NO_REWARD, rows

pytestmark = pytest.mark.slow

VARIABLES = {"JUDGE_LOGIN": "made-up-login-1", "JUDGE_API_KEY": "made-up-key-2", "DATABRICKS_TOKEN": "made-up-token-3"}
VARIABLES["JUDGE_ACCOUNT"] = "{user: 'made-up-user-6', headers: [made-up-header-7]}"
DECODED = "policy.tokenizer.chat_template_kwargs=${oc.decode:${oc.env:JUDGE_ACCOUNT}}"
OVERRIDES = ("logger.mlflow.tags.api_key=made-up-tag-4", "logger.mlflow.tags.db=postgres://me:made-up-password-5@db")
SECRET = re.compile("made-up-|4815162342")
LEAKY = """
import os

def reward(completion, row):
    login, key = os.environ["JUDGE_LOGIN"], os.environ["JUDGE_API_KEY"]
    user = os.environ["JUDGE_ACCOUNT"].split("'")[1]
    print(login, key)
    if row["answer"] < "3":
        raise ValueError(f"cannot log in as {login}")
    seen = sorted({"DATABRICKS_TOKEN", "PREFECT_CLOUD_API_KEY", "MLFLOW_TRACKING_PASSWORD"} & set(os.environ))
    return {"reward": len(completion), "request": {"headers": [key, user], login: 1}, "seen": seen}
"""


def holds(file, text):
    if file.suffix == ".parquet":
        return text in str(pq.read_table(file).to_pylist())
    return text.encode() in file.read_bytes()


def test_no_file_holds_a_secret_and_the_run_still_resumes(trained, winnow, project, home, monkeypatch):
    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    for name, value in (VARIABLES | {"PREFECT_CLOUD_API_KEY": "short", "MLFLOW_TRACKING_PASSWORD": "other"}).items():
        monkeypatch.setenv(name, value)
    project("leaky.py", LEAKY)
    reward = "env.own={function: 'leaky.py:reward', inherit_env: [MLFLOW_TRACKING_PASSWORD]}"
    tags = "logger.mlflow.tags={who: '${oc.env:JUDGE_LOGIN}', note: 'key made-up-key-2'}", *OVERRIDES
    run = trained("smoke", *NO_REWARD, "checkpointing.enabled=true", reward, *tags, DECODED)
    for name in [name for name in os.environ if name.startswith("WINNOW_SECRET_")]:
        del os.environ[name]  # A later command has none of these.
    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    assert trained("--resume", run.path, "grpo.max_num_steps=3").ledger.steps() == [1, 2, 3]

    assert run.settings["logger"]["mlflow"]["tags"]["who"] == "${oc.env:JUDGE_LOGIN}"
    assert [file for file in home.rglob("*") if file.is_file() and holds(file, "made-up-")] == []
    info = next(json.loads(row["reward_info"]) for row in rows(run) if row["reward_info"])
    assert info == {"request": {"headers": ["***", "***"], "***": 1}, "seen": ["MLFLOW_TRACKING_PASSWORD"]}

    monkeypatch.delenv("JUDGE_ACCOUNT")
    assert winnow("replay", run.path).status == winnow("export", run.path, "model").status == 0


@pytest.mark.parametrize(
    ("value", "setting"),
    [
        ("'made-up-1'", "${oc.decode:${oc.env:JUDGE}}"),
        (" made-up-1 ", "Bearer ${oc.decode:${oc.env:JUDGE}}"),
        ("{a: made-up-1, b: [made-up-1, 3], c: {d: made-up-2}}", "${oc.decode:${oc.env:JUDGE}}"),
        ('{"user name": "made-up-1", "a/b": "made-up-\\u0032"}', "${oc.create:${oc.env:JUDGE}}"),
        ("made-up-1,made-up-2", "${oc.decode:'[${oc.env:JUDGE}]'}"),
        ("{a: made-up-1}", "${oc.decode:${oc.env:UNSET,${oc.env:JUDGE}}}"),
        ("made-up-1", "${oc.env:${logger.mlflow.tags.variable}}"),
        ("made-up-1", "${oc.decode:${oc.env:POINTER}}"),
        ("4815162342", "${oc.decode:${oc.env:JUDGE}}"),
    ],
)
def test_a_variable_is_stored_as_a_reference_however_it_reaches_a_setting(monkeypatch, value, setting):
    for name, text in {"WINNOW_HIDDEN_VARIABLES": "", "JUDGE": value, "POINTER": "${oc.env:JUDGE}"}.items():
        monkeypatch.setenv(name, text)
    settings = json.dumps({"judge": setting, "copy": "${.judge}"})
    recipe = smoke("logger.mlflow.tags.variable=JUDGE", f"env.nemo_gym.overrides={settings}")
    stored = stored_settings(recipe)
    assert not SECRET.search(str(stored)) and not SECRET.search(scrub(str(recipe.env.nemo_gym.overrides)))

    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    resumed = load_recipe(stored)
    assert resumed.model_dump() == recipe.model_dump() and stored_settings(resumed) == stored
    assert variable_digests(resumed) == variable_digests(recipe) != {}
    monkeypatch.delenv("JUDGE")
    assert load_recipe(stored).env.nemo_gym.overrides == stored["env"]["nemo_gym"]["overrides"]


def test_a_resume_reads_each_part_from_its_own_place_and_names_a_variable_that_lacks_it(monkeypatch, tmp_path):
    def resumed(value):
        monkeypatch.setenv("JUDGE", value)
        return recipe_for(None, [], RunFolder(tmp_path))

    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    monkeypatch.setenv("JUDGE", "{a: same, b: same}")
    monkeypatch.setenv("STEPS", "7")
    decoded = "env.nemo_gym.overrides=${oc.decode:${oc.env:JUDGE}}", "grpo.max_num_steps=${oc.decode:${oc.env:STEPS}}"
    RunFolder(tmp_path).write_recipe(smoke(*decoded))
    monkeypatch.delenv("STEPS")
    recipe = resumed("{b: two, a: one}")
    assert (recipe.env.nemo_gym.overrides, recipe.grpo.max_num_steps) == ({"a": "one", "b": "two"}, 7)
    with pytest.raises(BadInput, match=r"env\.nemo_gym\.overrides\.b\. Set JUDGE"):
        resumed("{a: one}")


def test_a_piece_of_a_variable_that_no_reference_can_name_is_hidden(monkeypatch):
    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    monkeypatch.setenv("JUDGE", "made-up-1, b: made-up-2")
    recipe = smoke("env.nemo_gym.overrides=" + json.dumps("${oc.decode:'{a: ${oc.env:JUDGE}}'}"))
    stored = stored_settings(recipe)
    assert stored["env"]["nemo_gym"]["overrides"]["b"] == "***" and not SECRET.search(str(stored))


def test_only_its_owner_can_read_a_pickled_function(tmp_path):
    pickle_function(lambda completion, row: 0, tmp_path)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600]


@pytest.mark.parametrize(
    ("value", "is_hidden"),
    [
        ("/abcDEF123+xyz", True),
        ("https://hooks.example/services/Zq81hunterXYZq81hunterXY", True),
        ("http://judge.example:8000/v1", False),
        ("/tmp/judge.sock", False),
    ],
)
def test_a_variable_is_hidden_in_messages_unless_it_is_a_place(monkeypatch, value, is_hidden):
    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    monkeypatch.setenv("JUDGE", value)
    stored = stored_settings(smoke("""logger.mlflow.tags.judge=${oc.env:'JUDGE'}"""))
    assert stored["logger"]["mlflow"]["tags"]["judge"] == "${oc.env:JUDGE}"
    assert scrub(value) == ("***" if is_hidden else value)


def test_a_variables_value_stays_in_a_path_and_a_plain_word_in_a_rewards_result(monkeypatch):
    monkeypatch.setenv("WINNOW_HIDDEN_VARIABLES", "")
    monkeypatch.setenv("WHO", "somebody")
    stored = stored_settings(smoke("logger.mlflow.tags.who=${oc.env:WHO}", "policy.model_name=/models/somebody/m"))
    assert stored["policy"]["model_name"] == "/models/somebody/m"
    (outcome,) = clean_outcomes([Outcome(1.0, info={"first_token": "yes", "secret": "elephant", "token": "made-up-6"})])
    assert outcome.info == {"first_token": "yes", "secret": "elephant", "token": "***"}
