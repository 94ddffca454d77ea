"""Reads the experts that a vLLM server chose for each token."""

import base64
import io

import numpy as np
from numpy.typing import NDArray

from rl_core.model.source import ModelSpec
from rl_core.samples.arrays import ROUTED_EXPERTS


def read_routes(encoded: str | None, input_tokens: int, model: ModelSpec) -> NDArray[np.int16]:
    """Turns a choice's `routed_experts` into the array `ROUTED_EXPERTS`. Raises `ValueError` if it is not one.

    vLLM sends a `.npy` file in base64, of [input tokens, all layers, top k]. Layers without a router hold zeros.
    """
    if not encoded:
        raise ValueError(
            "it has no routed experts, which policy.router_replay.enabled needs. Start the server with "
            "--enable-return-routed-experts"
        )
    assert model.experts
    routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    expected = (input_tokens, model.config.num_hidden_layers, model.experts.top_k)
    # vLLM may have computed a further token before it found a stop string.
    routes = routes[:input_tokens]
    if routes.shape != expected:
        raise ValueError(f"its routed experts have the shape {routes.shape}, not {expected}")
    routes = np.sort(routes[:, model.family.router_layers(model.config)], axis=-1)
    repeats_an_expert = (routes[..., 1:] == routes[..., :-1]).any()
    if repeats_an_expert or routes.min() < 0 or routes.max() >= model.experts.count:
        raise ValueError(f"it does not route each token to {model.experts.top_k} of {model.experts.count} experts")
    return np.asarray(routes, dtype=ROUTED_EXPERTS.dtype)
