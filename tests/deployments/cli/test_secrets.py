"""No credential is stored, or reaches code that has not asked for it."""

import json
import os

import pyarrow.parquet as pq
import pytest

from rl_core.config.references import stored_settings
from rl_core.config.secrets import scrub
from rl_core.envs.conversation import Outcome
from rl_core.envs.protocol import clean_outcomes
from rl_core.envs.workers.pickled import pickle_function
from tests.builders import smoke
from tests.running import NO_REWARD, rows

pytestmark = pytest.mark.slow

VARIABLES = {"JUDGE_LOGIN": "made-up-login-1", "JUDGE_API_KEY": "made-up-key-2", "DATABRICKS_TOKEN": "made-up-token-3"}
OVERRIDES = ("logger.mlflow.tags.api_key=made-up-tag-4", "logger.mlflow.tags.db=postgres://me:made-up-password-5@db")
LEAKY = """
import os

def reward(completion, row):
    login, key = os.environ["JUDGE_LOGIN"], os.environ["JUDGE_API_KEY"]
    print(login, key)
    if row["answer"] < "3":
        raise ValueError(f"cannot log in as {login}")
    seen = sorted({"DATABRICKS_TOKEN", "PREFECT_CLOUD_API_KEY", "MLFLOW_TRACKING_PASSWORD"} & set(os.environ))
    return {"reward": len(completion), "request": {"headers": [key], login: 1}, "seen": seen}
"""


def holds(file, text):
    if file.suffix == ".parquet":
        return text in str(pq.read_table(file).to_pylist())
    return text.encode() in file.read_bytes()


def test_no_file_holds_a_secret_and_the_run_still_resumes(trained, project, home, monkeypatch):
    for name, value in (VARIABLES | {"PREFECT_CLOUD_API_KEY": "short", "MLFLOW_TRACKING_PASSWORD": "other"}).items():
        monkeypatch.setenv(name, value)
    project("leaky.py", LEAKY)
    reward = "env.own={function: 'leaky.py:reward', inherit_env: [MLFLOW_TRACKING_PASSWORD]}"
    tags = "logger.mlflow.tags={who: '${oc.env:JUDGE_LOGIN}', note: 'key made-up-key-2'}", *OVERRIDES
    run = trained("smoke", *NO_REWARD, "checkpointing.enabled=true", reward, *tags)
    for name in [name for name in os.environ if name.startswith("WINNOW_SECRET_")]:
        del os.environ[name]  # A later command has none of these.
    assert trained("--resume", run.path, "grpo.max_num_steps=3").ledger.steps() == [1, 2, 3]

    assert run.settings["logger"]["mlflow"]["tags"]["who"] == "${oc.env:JUDGE_LOGIN}"
    assert [file for file in home.rglob("*") if file.is_file() and holds(file, "made-up-")] == []
    info = next(json.loads(row["reward_info"]) for row in rows(run) if row["reward_info"])
    assert info == {"request": {"headers": ["***"], "***": 1}, "seen": ["MLFLOW_TRACKING_PASSWORD"]}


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
