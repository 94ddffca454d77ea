import base64
import io

import numpy as np
import pytest

from rl_core.generator.vllm.routes import read_routes
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.random_models import random_model

TOKEN = [[5, 1], [0, 0], [0, 7]]  # The model's second layer has no router.


def read(tokens, input_tokens=2):
    file = io.BytesIO()
    np.save(file, np.array(tokens, dtype=np.uint8))
    model = describe_model(recipe(model=random_model("qwen3_moe")).policy)
    return read_routes(base64.b64encode(file.getvalue()).decode(), input_tokens, model)


def test_routes_are_sorted_and_cover_the_input_tokens_in_the_layers_that_have_a_router():
    expected = np.array([[[1, 5], [0, 7]]] * 2, dtype=np.int16)
    np.testing.assert_array_equal(read([TOKEN] * 3), expected, strict=True)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([TOKEN], r"shape \(1, 3, 2\), not \(2, 3, 2\)"),
        ([TOKEN, [[0, 0]] * 3], "each token to 2 of 8 experts"),
        ([TOKEN, [[1, 8]] * 3], "each token to 2 of 8 experts"),
    ],
)
def test_routes_that_are_short_unwritten_or_out_of_range_are_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        read(tokens)
