"""Each test here runs on a real GPU in `make test-gpu`, and at a tiny size on a CPU in `make verify`."""

import gc
from contextlib import nullcontext

import pytest
import torch

from rl_core.model.operators import plain_scans

pytest.register_assert_rewrite("tests.gpu.cases", "tests.gpu.distances")

SIZES = [pytest.param(False, marks=pytest.mark.gpu, id="gpu"), pytest.param(True, marks=pytest.mark.verify, id="tiny")]


@pytest.fixture(params=SIZES)
def tiny(request):
    assert request.param or torch.cuda.is_available(), "There is no GPU. `make test-gpu TINY=1` needs none."
    return request.param


@pytest.fixture
def device(tiny, monkeypatch):
    """The real GPU, or the pretend one. As a reference, transformers must run its own code, and not the Hub's."""
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    if tiny:
        from tests.pretend_gpu.device import pretend_gpu  # It needs torch's private names, which a real run must not.
    with plain_scans(), pretend_gpu(has_fla=True) if tiny else nullcontext():
        yield torch.device("cuda", 0)
        torch.cuda.synchronize()  # A kernel's error appears later than its launch.
        gc.collect()
        torch.cuda.empty_cache()
