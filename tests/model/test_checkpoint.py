"""Checkpoints that transformers tolerates train as transformers loads them, and broken ones are named by `check`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl_core.store.ledger import samples_of
from tests.builders import hf_logprobs
from tests.model.folders import EMBEDDING, HEAD, copy_of_model, edit_json, edit_weights
from tests.running import reward

pytestmark = pytest.mark.slow


def another_head(folder):
    edit_weights(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}))


def only_a_head(folder):
    edit_weights(folder, lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}))


def stale_index(folder):
    stale = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(stale, folder / "model-1-of-1.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(stale, "model-1-of-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("spoil", [another_head, only_a_head, stale_index])
def test_it_trains_and_is_exported_as_transformers_loads_it(train, tmp_path, spoil):
    folder = copy_of_model(tmp_path)
    spoil(folder)
    still = "policy.megatron_cfg.optimizer.lr=0.0"
    run = train(f"policy.model_name={folder}", still, "grpo={max_num_steps: 1, num_prompts_per_step: 1}")
    for model in map(AutoModelForCausalLM.from_pretrained, (folder, run.final)):
        for sample in samples_of(run.ledger.table(1)):
            expected = hf_logprobs(model, sample.token_ids, sample.positions).detach()
            np.testing.assert_allclose(sample.policy_logprobs, expected, atol=1e-4)
            np.testing.assert_allclose(sample.generation_logprobs, expected, atol=1e-4)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def pickled_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


BROKEN = {
    "trailing comma": (write("generation_config.json", '{"eos_token_id": [2, 7],}'), "generation_config.json is not"),
    "cut config": (write("config.json", '{"model_type": "llama"'), "config.json is not valid JSON"),
    "config is a list": (write("config.json", "[]"), "config.json should hold a JSON object"),
    "cut tokenizer config": (write("tokenizer_config.json", "{"), "tokenizer_config.json is not valid JSON"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    "no model type": (configure(model_type=None), "has no model_type"),
    "text for a number": (configure(hidden_size="wide"), "hidden_size"),
    "heads do not divide": (configure(num_key_value_heads=3), "num_key_value_heads"),
    "another model's config": (configure(vocab_size=999), "config.json says [999, 64]"),
    "untied without a head": (configure(tie_word_embeddings=False), "lack the tensor lm_head.weight"),
    "4-bit weights": (configure(quantization_config={"quant_method": "awq"}), "the method awq"),
    "pickled weights": (pickled_weights, "does not read pickled .bin"),
    "a pointer for weights": (write("model.safetensors", "version https://git-lfs"), "cannot be read"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_check_names_what_is_wrong_with_a_model(cli, tmp_path, fault):
    spoil, message = BROKEN[fault]
    folder = copy_of_model(tmp_path)
    spoil(folder)
    done = cli("check", "smoke", f"policy.model_name={folder}", reward("digit"), "--json")
    assert done.status == 2 and message in done.json["error"]
