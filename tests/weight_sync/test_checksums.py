import threading

import pytest

from rl_core.generator.vllm import checksums
from rl_core.generator.vllm.checksums import BackgroundChecksums, for_server_size, predict_checksums
from rl_core.model.files import TensorFolder
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.random_models import random_model


@pytest.fixture
def model():
    return describe_model(recipe(model=random_model("qwen2")).policy)


def test_background_checksums_equal_the_folders_for_each_server_size(model):
    tensors = TensorFolder(model.folder)
    with BackgroundChecksums(model, [1, 2, 4]) as background:
        for name, tensor in tensors.items():
            background.add(name, tensor)
        result = background.result()
    for size in (1, 2, 4):
        assert for_server_size(result, size) == predict_checksums(tensors.items(), model, size)


def test_the_sender_goes_on_and_may_reuse_a_tensor_while_it_is_hashed(model, monkeypatch):
    name = "model.norm.weight"
    tensor = TensorFolder(model.folder)[name].clone()
    expected = predict_checksums([(name, tensor)], model, 1)
    gone_on = threading.Event()

    def late(*arguments, real=checksums._checksum):
        assert gone_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(checksums, "_checksum", late)
    with BackgroundChecksums(model, [1]) as background:
        background.add(name, tensor)
        tensor.zero_()
        gone_on.set()
        assert for_server_size(background.result(), 1) == expected
