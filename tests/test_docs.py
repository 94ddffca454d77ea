import dataclasses
import os
import re
import sys
from pathlib import Path

import pytest

from docs.generate import pages
from rl_core.config.base import schema_keys
from rl_core.config.recipe import Recipe
from rl_core.experiments.nightly.suite import load_suite
from rl_core.model.tiny import tiny_model
from tests.builders import smoke
from tests.deployments.stack import winnow_up
from tests.running import ROOT, command

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]
BRIEF = {
    "WINNOW_GRPO__MAX_NUM_STEPS": "1",
    "WINNOW_GRPO__NUM_PROMPTS_PER_STEP": "2",
    "WINNOW_GRPO__MAX_VAL_SAMPLES": "4",
}
NEMO_RECIPE = """
policy: {model_name: "builtin:tiny", max_total_sequence_length: 64}
data: {train: {data_path: train.parquet}}
grpo: {num_prompts_per_step: 4, num_generations_per_prompt: 4}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def shell(script, folder, home, **environment):
    """As in a terminal with the environment activated."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = command("bash", "-ec", script, cwd=folder, timeout=1200, PATH=path, WINNOW_HOME=str(home), **environment)
    assert done.status == 0, done.out + done.err
    return done.out


@pytest.fixture
def own_home(tmp_path, prefect_server):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/models").symlink_to(tiny_model().parent)
    return tmp_path / "home"


def test_the_generated_pages_are_up_to_date():
    assert [page.name for page, text in pages().items() if page.read_text() != text] == [], "Run `make docs`."


def test_the_reference_explains_every_key_and_parameter():
    for page in ("configuration", "commands"):
        assert re.findall(r"^\| `(.+?)` .*\|  \|$", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE) == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], (page, anchor)


def test_the_examples_of_settings_and_code_work(tmp_path):
    methods = re.findall(
        r"^\| (?:GRPO|DAPO|GSPO|CISPO|REINFORCE\+\+) \|(.*)", (ROOT / "docs/algorithms.md").read_text(), re.MULTILINE
    )
    assert len({repr(smoke(*re.findall(r"`([\w.]+=[^`]+)`", row))) for row in methods}) == 5
    exec(blocks("docs/gates.md", "python")[0], {})
    (tmp_path / "suite.yaml").write_text(blocks("docs/deploying.md", "yaml")[0])
    assert len(load_suite(str(tmp_path / "suite.yaml"))[0].checks) == 2


@pytest.mark.verify
def test_make_demo(own_home):
    """It runs without `tests/startup`, so that its processes start exactly as a user's do."""
    assert blocks("README.md", "sh")[0].startswith("make demo")
    assert "Validation accuracy:" in shell("make demo", ROOT, own_home, PYTHONPATH=str(ROOT), **BRIEF)


@pytest.mark.verify
def test_the_install_page_and_the_tutorial(own_home, tmp_path):
    install, activate, first_run = blocks("docs/install.md", "sh")[0].splitlines()
    assert (install, activate) == ("make install", "source .venv/bin/activate")
    assert "Validation accuracy:" in shell(first_run, tmp_path, own_home)
    output = shell("".join(blocks("docs/tutorial.md", "sh")), tmp_path, own_home)
    assert "The models differ" in output and (tmp_path / "my-model/config.json").exists()


@pytest.mark.verify
def test_the_readmes_commands(own_home, tmp_path):
    _, start, deployment, experiments = blocks("README.md", "sh")
    assert start == "winnow up\n"
    assert re.search(r"(?s)Verdict: .*The suite smoke passed all", shell(experiments, tmp_path, own_home))
    with winnow_up(own_home, tmp_path) as up:
        exports = "".join(f"export {name}={value}\n" for name, value in up.exports.items())
        assert "Completed" in shell(exports + deployment, tmp_path, own_home)


@pytest.mark.verify
def test_the_way_from_a_verl_file_to_an_evaluated_model_and_the_python_examples(own_home, tmp_path):
    (tmp_path / "examples/configs").mkdir(parents=True)
    (tmp_path / "examples/configs/grpo_math_1B.yaml").write_text(NEMO_RECIPE)
    output = shell("".join(blocks("docs/moving.md", "sh")), tmp_path, own_home)
    assert "The models differ" in output and (tmp_path / "my-model/config.json").exists()
    (tmp_path / "examples.py").write_text("".join(blocks("docs/python.md", "python")))
    shell("python examples.py", tmp_path, own_home)


def test_the_table_of_other_trainers_settings_names_keys_that_exist():
    before_nemo_rl, _ = (ROOT / "docs/moving.md").read_text().split("## From NeMo-RL")
    first_column = re.findall(r"^\| (`.*?) \|", before_nemo_rl, re.MULTILINE)
    named = {name for cell in first_column for name in re.findall(r"`(\w+\.[\w.]+)", cell) if "NAME" not in name}
    assert len(named) > 20 and named <= set(schema_keys(Recipe))


def test_the_settings_for_trls_defaults_are_those_of_its_config():
    from trl import GRPOConfig

    theirs = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    rows = re.findall(r"^\| (?:Their|No KL|TRL's).*? \| (.*) \|$", (ROOT / "docs/moving.md").read_text(), re.MULTILINE)
    ours = smoke(*re.findall(r"`(.*?)`", " ".join(rows)))
    megatron, loss = ours.policy.megatron_cfg, ours.loss_fn
    assert (megatron.optimizer.lr, megatron.optimizer.weight_decay) == (theirs["learning_rate"], theirs["weight_decay"])
    assert megatron.scheduler.lr_decay_style == theirs["lr_scheduler_type"]
    assert loss.reference_policy_kl_penalty == theirs["beta"]
    assert loss.use_importance_sampling_correction == theirs["vllm_importance_sampling_correction"]
    assert loss.truncated_importance_sampling_ratio == theirs["vllm_importance_sampling_clip_max"]
    assert theirs["vllm_importance_sampling_mode"] == "sequence_mask"
