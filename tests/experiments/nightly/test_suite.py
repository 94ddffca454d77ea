import pytest

from rl_core.config.stages import recipes_of
from rl_core.experiments.nightly.suite import load_suite


@pytest.mark.parametrize(("name", "count"), [("smoke", 7), ("objectives", 4), ("gpu", 5), ("cluster", 2)])
def test_bundled_suites_name_recipes_that_load(name, count):
    entries = load_suite(name)
    assert len(entries) == count
    for entry in entries:
        assert entry.checks
        assert not any(list(recipe.warnings()) for recipe in recipes_of(entry.recipe, entry.overrides))
