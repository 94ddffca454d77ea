import gc
import sys

import pytest

from deployments.process import import_for_good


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
