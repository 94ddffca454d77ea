import hashlib
import time
import weakref

import pytest
import torch

from rl_core.generator.protocol import ChecksumRequest, Sharding
from rl_core.generator.vllm import checksums
from rl_core.generator.vllm.checksums import find_mismatches, predict_checksums
from rl_core.model.files import TensorFolder, write_tensors
from rl_core.model.source import describe_model
from rl_core.weight_sync.transports import UntrainedWeights
from tests.builders import recipe
from tests.generator.vllm.real_vllm import checksums_of
from tests.random_models import hf_model, random_model

SHARDINGS = Sharding(1), Sharding(2), Sharding(2, whole_experts=True), Sharding(2, data=2), Sharding(4)


@pytest.fixture
def model():
    return describe_model(recipe(model=random_model("qwen3_moe")).policy)


def test_checksums_depend_neither_on_the_tensors_order_nor_on_the_other_shardings(model):
    tensors = TensorFolder(model.folder)
    shuffled = [(name, tensors[name]) for name in sorted(tensors, key=lambda name: name[::-1])]
    together = predict_checksums(shuffled, model, ChecksumRequest(shardings=SHARDINGS, kinds=("sha256", "fingerprint")))
    for sharding in SHARDINGS:
        assert checksums.for_sharding(together, sharding) == checksums_of(tensors, model, sharding)(sharding)


def test_stacked_experts_give_the_checksums_of_separate_ones(model):
    tensors = TensorFolder(model.folder)
    stacked = hf_model(model.folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked.keys() - tensors.keys()
    for sharding in (Sharding(2), Sharding(2, whole_experts=True)):
        assert checksums_of(stacked, model, sharding)(sharding) == checksums_of(tensors, model, sharding)(sharding)


def test_data_parallel_ranks_repeat_the_dense_weights_and_divide_the_experts(model):
    predict = checksums_of(TensorFolder(model.folder), model, *SHARDINGS)
    dense = predict(Sharding(2))
    report = {}
    for (rank, name), checksum in predict(Sharding(4)).items():
        acceptable = checksum if "experts" in name else dense[rank % 2, name]
        report[f"dp{rank // 2}:pp0:pcp0:tp{rank % 2}:{name}"] = acceptable.split()[0]
    assert find_mismatches(report, predict, model, whole_experts=False) == []


def test_only_a_few_tensors_are_held_at_a_time(model, monkeypatch):
    monkeypatch.setattr(checksums, "_BACKLOG_BYTES", 50_000)
    monkeypatch.setattr(checksums, "_sha256", lambda _: time.sleep(0.005) or "")
    tensors = TensorFolder(model.folder)
    given = []
    held = []

    def copies():
        for name in sorted(tensors):
            tensor = tensors[name].clone()
            given.append((weakref.ref(tensor.untyped_storage()), tensor.nbytes))
            yield name, tensor
            held.append(sum(size for reference, size in given if reference() is not None))

    predict_checksums(copies(), model, ChecksumRequest(shardings=(Sharding(2),), kinds=("sha256", "fingerprint")))
    assert 0 < max(held) < sum(size for _, size in given) / 3


def test_a_server_that_does_not_fuse_is_checked_tensor_by_tensor():
    model = describe_model(recipe().policy)
    tensors = dict(TensorFolder(model.folder).items())
    report = {}
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = torch.cat([tensor, tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])])
        report[f"dp0:pp0:pcp0:tp0:{name}"] = hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
    predict = checksums_of(tensors, model, Sharding(fuses=False))
    assert find_mismatches(report, predict, model, whole_experts=False) == []
    stale = "dp0:pp0:pcp0:tp0:model.layers.0.self_attn.v_proj.weight"
    assert find_mismatches(report | {stale: "0"}, predict, model, whole_experts=False) == [stale]


def test_a_stored_copy_of_a_tied_head_is_neither_sent_nor_expected(tmp_path):
    plain = describe_model(recipe().policy)
    tensors = dict(TensorFolder(plain.folder).items())
    for file in plain.folder.glob("*.json*"):
        if "index" not in file.name:
            (tmp_path / file.name).write_bytes(file.read_bytes())
    write_tensors((tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}).items(), tmp_path, "model")
    with_head = UntrainedWeights(describe_model(recipe(model=tmp_path).policy))
    with_head.publish_for_vllm(tmp_path / "sent")
    request = ChecksumRequest(shardings=(Sharding(),), kinds=("sha256",))
    assert TensorFolder(tmp_path / "sent").keys() == tensors.keys()
    assert with_head.checksums(request) == UntrainedWeights(plain).checksums(request)
