import hashlib
import threading
import time
import weakref
from functools import partial

import pytest
import torch

from rl_core.generator.protocol import Sharding
from rl_core.generator.vllm import checksums
from rl_core.generator.vllm.checksums import BackgroundChecksums, find_mismatches, for_sharding, predict_checksums
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.random_models import hf_model, random_model


@pytest.fixture
def model():
    return describe_model(recipe(model=random_model("qwen3_moe")).policy)


def test_background_checksums_equal_the_folders_for_each_sharding_in_any_order(model):
    tensors = TensorFolder(model.folder)
    shardings = [Sharding(1), Sharding(2), Sharding(2, whole_experts=True), Sharding(2, data=2)]
    with BackgroundChecksums(model, shardings) as background:
        for name in sorted(tensors, key=lambda name: name[::-1]):
            background.add_copy(name, tensors[name])
        result = background.result()
    for sharding in shardings:
        assert for_sharding(result, sharding) == predict_checksums(tensors, model, sharding)


def test_stacked_experts_give_the_checksums_of_separate_ones(model):
    tensors = TensorFolder(model.folder)
    stacked = hf_model(model.folder).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in stacked.keys() - tensors.keys()
    for sharding in (Sharding(2), Sharding(2, whole_experts=True)):
        assert predict_checksums(stacked, model, sharding) == predict_checksums(tensors, model, sharding)


def test_data_parallel_ranks_repeat_the_dense_weights_and_divide_the_experts(model):
    predict = partial(predict_checksums, TensorFolder(model.folder), model)
    dense = predict(Sharding(2))
    report = {}
    for (rank, name), checksum in predict(Sharding(4)).items():
        report[f"dp{rank // 2}:pp0:pcp0:tp{rank % 2}:{name}"] = checksum if "experts" in name else dense[rank % 2, name]
    assert find_mismatches(report, predict, model, whole_experts=False) == []


def test_only_a_few_tensors_are_held_at_a_time(model, monkeypatch):
    monkeypatch.setattr(checksums, "_BACKLOG_BYTES", 50_000)
    tensors = TensorFolder(model.folder)
    given = []
    held = []
    with BackgroundChecksums(model, [Sharding(2)]) as background:
        monkeypatch.setattr(checksums, "_checksum", lambda *_: time.sleep(0.005) or "")
        for name in sorted(tensors):
            tensor = tensors[name].clone()
            given.append((weakref.ref(tensor), tensor.nbytes))
            background.add(name, tensor)
            held.append(sum(size for reference, size in given if reference() is not None))
    assert max(held) < sum(size for _, size in given) / 3


def test_the_sender_goes_on_and_may_reuse_a_tensor_while_it_is_hashed(model, monkeypatch):
    name = "model.norm.weight"
    tensor = TensorFolder(model.folder)[name].clone()
    expected = predict_checksums({name: tensor}, model, Sharding())
    gone_on = threading.Event()

    def late(*arguments, real=checksums._checksum):
        assert gone_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(checksums, "_checksum", late)
    with BackgroundChecksums(model, [Sharding()]) as background:
        background.add_copy(name, tensor)
        tensor.zero_()
        gone_on.set()
        assert for_sharding(background.result(), Sharding()) == expected


def test_a_server_that_does_not_fuse_is_checked_tensor_by_tensor():
    model = describe_model(recipe().policy)
    tensors = dict(TensorFolder(model.folder).items())
    report = {}
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = torch.cat([tensor, tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])])
        report[f"dp0:pp0:pcp0:tp0:{name}"] = hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
    predict = partial(predict_checksums, tensors, model)
    assert find_mismatches(report, predict, model, whole_experts=False) == []
    stale = "dp0:pp0:pcp0:tp0:model.layers.0.self_attn.v_proj.weight"
    assert find_mismatches(report | {stale: "0"}, predict, model, whole_experts=False) == [stale]
