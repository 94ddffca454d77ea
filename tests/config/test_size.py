"""Settings that expand without bound are refused."""

import json

import pytest

from rl_core import BadInput
from rl_core.config.draft import Draft
from rl_core.config.loading import load_recipe
from rl_core.config.nemo.convert import convert
from rl_core.config.yaml_text import split_values
from rl_core.experiments.nightly.suite import load_suite
from tests.builders import smoke

LIMIT = "more than 10,000 values or 1,000,000 characters"
# Each level repeats the one before, which is called LAST, nine times.
REPEATS = {
    "text": "${LAST}" * 9,
    "list": ["${LAST}"] * 9,
    "mapping": dict.fromkeys("abcdefghi", "${LAST}"),
    "relative": "${.LAST}" * 9,
    "computed name": "${${oc.select:absent,LAST}}" * 9,
    "selected": "${oc.select:LAST}" * 9,
    "decoded": "${oc.decode:'" + "\\${LAST}" * 9 + "'}",
    "argument": "${add:" + "${LAST}" * 9 + ",x}",
}
ALIASES = "[&a0 x, " + ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 7)) + "]"
LONG_ALIASES = f"[&a {'x' * 10_000}{', *a' * 200}]"


def levels(repeat, first="x" * 10_000):
    """Four levels pass the limits, yet fit in memory if the limits should fail."""
    text = json.dumps(repeat)
    return {"a0": first} | {f"a{n}": json.loads(text.replace("LAST", f"a{n - 1}")) for n in range(1, 5)}


@pytest.mark.parametrize("kind", REPEATS)
def test_references_that_multiply_are_refused(kind):
    with pytest.raises(BadInput, match=rf"^a\d\S*: the references expand to {LIMIT}"):
        Draft(levels(REPEATS[kind])).resolve()


def test_references_that_take_time_but_no_room_are_refused():
    with pytest.raises(BadInput, match="more than 1,000 references"):
        Draft(levels(REPEATS["selected"], first="")).resolve()


def test_references_are_limited_in_files_overrides_and_imported_recipes(tmp_path):
    settings = levels(REPEATS["text"])
    file = tmp_path / "recipe.yaml"
    file.write_text(json.dumps(dict(reversed(settings.items()))))
    for load in (load_recipe, convert, lambda _: smoke(*(f"{key}={value}" for key, value in settings.items()))):
        with pytest.raises(BadInput, match=LIMIT):
            load(str(file))


@pytest.mark.parametrize("value", [ALIASES, LONG_ALIASES, "&a [*a]"], ids=["nested", "long", "circular"])
def test_aliases_are_limited_wherever_yaml_is_read(tmp_path, value):
    file = tmp_path / "recipe.yaml"
    file.write_text(f"a: {value}")
    for load in (
        load_recipe,
        convert,
        load_suite,
        lambda _: smoke(f"a={value}"),
        lambda _: split_values(f"a={value}", ""),
    ):
        with pytest.raises(BadInput, match=LIMIT):
            load(str(file))


def test_parent_files_that_multiply_are_refused(tmp_path):
    (tmp_path / "0.yaml").write_text("{}")
    for n in range(1, 5):
        (tmp_path / f"{n}.yaml").write_text(json.dumps({"defaults": [f"{n - 1}.yaml"] * 9}))
    with pytest.raises(BadInput, match="more than 100 files"):
        load_recipe(str(tmp_path / "4.yaml"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a": "${mul:x,10000000}"}, "mul takes two numbers"),
        ({"a0": 9} | {f"a{n + 1}": f"${{mul:${{a{n}}},${{a{n}}}}}" for n in range(20)}, "digits"),
        ({"a": {"x": "${b}"}, "b": {"y": "${a}"}}, "circle|(?i:recursion)"),
    ],
)
def test_products_and_circles_are_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        Draft(settings).resolve()


def test_counting_changes_no_value():
    settings = {"a": {"b": [1, "${..c}"], "c": "\\${kept}"}, "d": "${a}", "e": "${d.b.0} ${oc.select:no,'x, ${a.c}'}"}
    section = {"b": [1, "${kept}"], "c": "${kept}"}
    assert Draft(settings).resolve() == {"a": section, "d": section, "e": "1 x, ${kept}"}
