"""The embedded generator runs only transformers' own code, whatever else is installed or on the Hub."""

import asyncio
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from rl_core.generator.embedded.engine import EmbeddedGenerator
from rl_core.generator.protocol import Request, Stops
from rl_core.model.source import describe_model
from tests.builders import recipe
from tests.random_models import random_model


def start():
    return EmbeddedGenerator(describe_model(recipe(model=random_model("qwen3_5_text")).policy), Stops(frozenset()), str)


def test_it_asks_the_hub_for_no_kernels(monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *arguments, **_: asked.append(arguments))
    generator = start()
    asyncio.run(generator.aclose())
    assert not asked


def test_it_leaves_an_installed_scan_unused(monkeypatch):
    def installed_scan(*_, **__):
        raise LookupError("The installed scan was called.")

    package = module_from_spec(ModuleSpec("installed", None))
    package.scan = installed_scan
    monkeypatch.setitem(sys.modules, "installed", package)
    own_scan = modeling_qwen3_5.torch_chunk_gated_delta_rule
    prefers_installed = hub_kernels.use_kernel_func_from_hub_with_fallback("scan", "installed")
    scan = prefers_installed(lambda *arguments, **options: own_scan(*arguments, **options))
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", scan)
    with pytest.raises(LookupError):
        scan()

    generator = start()
    completion = asyncio.run(generator.generate(Request((5, 6, 7), 3, 1.0, 0)))
    asyncio.run(generator.aclose())
    assert len(completion.token_ids) == 3
