import gc
import sys
from importlib import import_module

import pytest

from rl_core.system.imports import hiding
from tests.running import command


def test_a_hidden_package_can_be_imported_afterwards(tmp_path, monkeypatch):
    (tmp_path / "slow_kernels.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with hiding("slow_kernels", "gc"):
        assert import_module("gc") is gc
        with pytest.raises(ImportError):
            import_module("slow_kernels")
    assert import_module("slow_kernels").VALUE == 1


@pytest.mark.verify
@pytest.mark.parametrize("entry", ["rl_core.run.starting", "rl_core.trainer.ranks.rank"])
def test_a_trainers_process_imports_no_optional_kernels(entry):
    code = f"import sys, {entry}; print([name for name in ('flashinfer', 'fla') if name in sys.modules])"
    assert command(sys.executable, "-c", code, PYTHONPATH="").out.splitlines()[-1] == "[]"
