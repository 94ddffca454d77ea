import gc
import sys
from importlib import import_module

import pytest

from deployments.process import import_for_good, import_without_optional_kernels


def test_what_is_imported_for_good_is_hidden_from_the_collector_which_stays_on(tmp_path, monkeypatch):
    (tmp_path / "lasting.py").write_text("TABLE = [[]]")
    monkeypatch.syspath_prepend(tmp_path)
    import_for_good("lasting")
    table = sys.modules.pop("lasting").TABLE
    assert gc.isenabled() and not any(item is table for item in gc.get_objects())


def test_a_failed_import_leaves_the_collector_on():
    with pytest.raises(ModuleNotFoundError):
        import_for_good("absent_module")
    assert gc.isenabled()


def test_optional_kernels_are_left_out_of_the_imports_and_can_be_imported_afterwards(tmp_path, monkeypatch):
    (tmp_path / "slow_kernels.py").write_text("VALUE = 1")
    (tmp_path / "eager.py").write_text("try:\n    import slow_kernels\nexcept ImportError:\n    slow_kernels = None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("deployments.process._OPTIONAL_KERNELS", ("slow_kernels", "gc"))
    import_without_optional_kernels("eager")
    assert import_module("eager").slow_kernels is None
    assert import_module("slow_kernels").VALUE == 1
    assert import_module("gc") is gc
