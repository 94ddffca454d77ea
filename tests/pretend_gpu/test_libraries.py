"""The stand-ins have the signatures of the installed libraries, which cannot be imported without a GPU."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.pretend_gpu.device.libraries import PARAMETERS

pytestmark = pytest.mark.pretend_gpu


@pytest.mark.parametrize(("module", "function"), PARAMETERS)
def test_a_stand_in_has_the_real_parameters(module, function):
    package, *inner = module.split(".")
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} comes with the extra `vllm`.")
    path = Path(spec.origin).parent.joinpath(*inner)
    source = (path / "chunk.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    (definition,) = (node for node in ast.parse(source).body if getattr(node, "name", None) == function)
    assert [parameter.arg for parameter in definition.args.args] == PARAMETERS[module, function].split()
