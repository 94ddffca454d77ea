"""Exports keep their source's files, and give the same tokens and logprobs in transformers 4.57."""

import json

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_core.model.tiny import TEMPLATE
from tests.builders import hf_logprobs
from tests.model.folders import copy_of_model, edit_json
from tests.random_models import DENSE, random_model
from tests.running import ROOT, command
from tests.store.test_formats import FORMATS, unpack

OLD_PYTHON = ROOT / ".cache/transformers-4/bin/python"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_STEP = "grpo={max_num_steps: 1, num_prompts_per_step: 1}"
CHAT = [{"role": "user", "content": "What is  1234 + 29?\n\n  Ünïcode, 数学, it's"}]
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57"), transformers.__version__
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = torch.tensor(tokenizer.apply_chat_template(json.loads(sys.argv[2]), add_generation_prompt=True))
logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
print(json.dumps([ids.tolist(), logprobs.tolist()]))
"""


def settings(file):
    return json.loads(file.read_text())


def test_a_source_in_the_old_form_keeps_its_own_keys_and_gets_the_template_that_training_used(train, tmp_path):
    folder = copy_of_model(tmp_path)
    edit_json(folder / "config.json", rope_parameters=None, dtype=None, rope_theta=500000.0, own_key=1)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE)
    (tmp_path / "other.jinja").write_text(used := "<|pad|>" + TEMPLATE)
    run = train(f"policy.model_name={folder}", f"policy.tokenizer.chat_template={tmp_path}/other.jinja", ONE_STEP)
    assert settings(run.final / "config.json") == settings(folder / "config.json") | {"torch_dtype": "float32"}
    expected = settings(folder / "tokenizer_config.json") | {"chat_template": used}
    assert settings(run.final / "tokenizer_config.json") == expected
    assert (run.final / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert AutoTokenizer.from_pretrained(run.final).chat_template == used


def test_a_source_in_the_new_form_gets_the_old_keys_too(train):
    run = train(f"policy.model_name={random_model('llama')}", ONE_STEP)
    config = settings(run.final / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500, "llama3")
    assert settings(run.final / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    source, exported = (AutoModelForCausalLM.from_pretrained(path).config for path in (random_model(), run.final))
    assert exported.rope_parameters == source.rope_parameters


def tokens_here(folder):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def tokens_and_logprobs_in_transformers_4(folder):
    assert OLD_PYTHON.exists(), "The environment with transformers 4.57 is missing: run `make verify`."
    return command(OLD_PYTHON, "-c", IN_TRANSFORMERS_4, folder, json.dumps(CHAT)).json


def assert_same_logprobs_here(folder, ids, logprobs):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    np.testing.assert_allclose(logprobs, hf_logprobs(model, ids, range(1, len(ids))).detach(), atol=1e-4)


def assert_alike_in_transformers_4(folder):
    ids, logprobs = tokens_and_logprobs_in_transformers_4(folder)
    assert ids == tokens_here(folder)
    assert_same_logprobs_here(folder, ids, logprobs)


@pytest.mark.verify
@pytest.mark.parametrize("architecture", DENSE)
def test_an_export_of_each_family_is_alike_in_transformers_4(train, architecture):
    assert_alike_in_transformers_4(train(f"policy.model_name={random_model(architecture)}", ONE_STEP).final)


@pytest.mark.verify
def test_an_export_of_the_demo_is_alike_in_transformers_4(train, cli, tmp_path):
    run = train(ONE_STEP, "data.validation=null", recipe="demo")
    export = tmp_path / "model"
    assert cli("export", run.path, export).status == 0
    ids, logprobs = tokens_and_logprobs_in_transformers_4(export)
    assert_same_logprobs_here(export, ids, logprobs)

    # The two versions split this source's text differently at two spaces before a digit, so each is held to the source.
    source = snapshot_download(DEMO_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    assert ids == tokens_and_logprobs_in_transformers_4(source)[0]
    assert tokens_here(export) == tokens_here(source)


@pytest.mark.verify
def test_an_export_of_the_first_releases_run_is_alike_in_transformers_4(cli, tmp_path):
    assert cli("export", unpack(FORMATS / "1-9cced9c.tar.xz", tmp_path).path, tmp_path / "model").status == 0
    assert_alike_in_transformers_4(tmp_path / "model")
