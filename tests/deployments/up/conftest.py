import pytest

from tests.deployments.stack import winnow_up


@pytest.fixture(scope="package")
def up(tmp_path_factory, home):
    """In a project that has a `flows/` and a `tasks.py` of its own.

    It ends with this folder's tests, because its idle servers and workers would slow down the tests that follow.
    """
    from rl_core.model.tiny import tiny_model

    project, own_home = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("up")
    (project / "flows").mkdir()
    for name in ("flows/__init__.py", "tasks.py"):
        (project / name).write_text("raise RuntimeError('the user\\'s own module was imported')")
    (own_home / "models").symlink_to(tiny_model().parent)
    with winnow_up(own_home, project, "--engine-pool=trainers", "--engine-pool=generators", "--cron=0 0 29 2 *") as up:
        yield up
