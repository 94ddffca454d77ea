"""Sparse patches, from real ranks to vLLM's own `sparse_disk` engine."""

import httpx
import pytest
from safetensors import safe_open
from transformers import AutoTokenizer

from rl_core import RunFailed
from rl_core.model.files import TensorFolder
from tests.builders import local_trainer, smoke
from tests.generator.vllm.real_vllm import AUTHORIZED, ON_CPU, vllm_server
from tests.generator.vllm.syncing import engines_on, update
from tests.random_models import hf_model, random_model

pytestmark = [pytest.mark.vllm, pytest.mark.verify]

PATCHES = "policy.generation.weight_transport=patches"


@pytest.mark.parametrize(("architecture", "stages"), [("qwen3", 1), ("qwen3_moe", 2)])
def test_only_changes_travel_and_a_server_that_lost_its_weights_catches_up(architecture, stages, tmp_path):
    """Each sync is checked against the trainer's checksums, so none passes unless the server has every change."""
    source = tmp_path / "model"
    hf_model(random_model(architecture)).bfloat16().save_pretrained(source)
    AutoTokenizer.from_pretrained(random_model(architecture)).save_pretrained(source)
    settings = PATCHES, f"policy.model_name={source}", "policy.precision=bfloat16"
    trainer = f"cluster.gpus_per_node={stages}", f"policy.megatron_cfg.pipeline_model_parallel_size={stages}"
    entries = sum(tensor.numel() for tensor in TensorFolder(source).values())

    def changed_entries():
        """Returns how many entries each patch that is kept holds."""
        files = [safe_open(file, "pt") for file in sorted(tmp_path.rglob("patch-*"))]
        return [len(file.get_tensor("0.values")) if file.offset_keys() else 0 for file in files]

    with (
        vllm_server(smoke(*ON_CPU, *settings), tmp_path) as url,
        engines_on(url, tmp_path, *settings, *trainer, "policy.megatron_cfg.optimizer.lr=1e-5") as engines,
    ):
        assert changed_entries() == [0]
        for version in (1, 2):
            update(engines)
            engines.sync(version)
            (changed,) = changed_entries()
            assert 0 < changed < entries / 3
        httpx.post(f"{url}/update_weight_version", json={"new_version": "default"}, headers=AUTHORIZED, timeout=120)
        update(engines)
        engines.sync(3)
        *earlier, since_the_start = changed_entries()
        assert earlier == [0, 0, 0] and since_the_start > changed
        update(engines)
        engines.sync(4)
        assert engines.generator.take_metrics()["stale_servers"] == 1


def test_a_checkpoint_in_another_dtype_is_refused(tmp_path):
    with local_trainer(smoke("policy.precision=bfloat16")) as trainer, pytest.raises(RunFailed, match="bfloat16"):
        trainer.publish_changes(tmp_path, from_base=True)
