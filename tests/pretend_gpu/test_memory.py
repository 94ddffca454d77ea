"""The estimate of a rank's memory against the real trainer's peak on meta tensors."""

import pytest

from benchmarks.gpu_plan.memory import compare
from rl_core.generator.embedded import engine
from rl_core.model import files
from rl_core.run import footprint, trainer_memory
from rl_core.trainer import logprobs
from rl_core.trainer.kernels import logprobs as fused_logprobs

pytestmark = pytest.mark.pretend_gpu


@pytest.mark.parametrize("recipe", ["qwen3-0.6b", "qwen3-8b"])
def test_the_estimate_is_within_15_percent_of_the_peak(recipe):
    assert abs(compare(recipe)["error"]) <= 0.15


def test_the_estimate_has_the_limits_of_the_code_that_it_describes():
    assert trainer_memory.FUSED_SLICE == fused_logprobs.SLICE
    assert logprobs.CHUNK_LOGITS["cuda"] == trainer_memory.PLAIN_CHUNK_LOGITS
    assert footprint._EMBEDDED_CACHE_GIB * 2**30 == engine._MAX_CACHE_BYTES
    assert footprint._WEIGHT_FILE_GIB * 2**30 == files._SHARD_BYTES
