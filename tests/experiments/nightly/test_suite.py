import pytest

from rl_core.config.loading import load_recipe
from rl_core.experiments.nightly.suite import load_suite


@pytest.mark.parametrize(("name", "count"), [("smoke", 6), ("gpu", 5), ("cluster", 2)])
def test_bundled_suites_name_recipes_that_load(name, count):
    entries = load_suite(name)
    assert len(entries) == count
    assert all(entry.checks and not list(load_recipe(entry.recipe, entry.overrides).warnings()) for entry in entries)
