"""Finds recipe keys that no code reads. mypy says which section each attribute is read from."""

from collections import defaultdict

from mypy import build
from mypy.find_sources import create_source_list
from mypy.nodes import ClassDef, Decorator, FuncDef, MemberExpr, Var
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions
from mypy.types import Instance, TypeVarType, UnionType, get_proper_type

from tests.running import ROOT

PACKAGES = ("rl_core", "tasks", "flows")
SECTION = "rl_core.config.base.Section"


def unread_keys(replaced):
    """Returns the keys, as `Class.key`, that nothing reads. `replaced` gives some modules another text.

    A read in a section's own method counts only if that method is used, so validators and warnings do not count.
    Using a method uses its overrides too.
    """
    result, modules = analyse(replaced)
    keys = set()
    pending = []
    reads_of_method = defaultdict(list)
    overrides = defaultdict(list)
    for module in modules:
        for statement in result.files[module].defs:
            if not (isinstance(statement, ClassDef) and statement.info.has_base(SECTION)):
                pending += reads_in(statement, result.types)
                continue
            if module.startswith("rl_core.config."):
                keys.update(keys_of(statement.info))
            for member in statement.defs.body:
                if isinstance(member, FuncDef | Decorator) and member.name != "unused_keys":
                    reads_of_method[f"{statement.name}.{member.name}"] += reads_in(member, result.types)
                    for base in statement.info.mro[1:]:
                        overrides[f"{base.name}.{member.name}"].append(f"{statement.name}.{member.name}")
    while pending:
        name = pending.pop()
        keys.discard(name)
        pending += reads_of_method.pop(name, []) + overrides.pop(name, [])
    return keys


def analyse(replaced):
    options = Options()
    options.python_executable = None  # Leaving installed libraries out saves minutes.
    options.ignore_missing_imports = True
    options.incremental = False
    options.preserve_asts = True
    options.export_types = True
    sources = create_source_list([str(ROOT / package) for package in PACKAGES], options)
    for source in sources:
        source.text = replaced.get(source.module)
    return build.build(sources, options), [source.module for source in sources]


def keys_of(section):
    for name, symbol in section.names.items():
        if isinstance(symbol.node, Var) and name != "model_config" and not name.startswith("_"):
            yield f"{section.name}.{name}"


def reads_in(node, types):
    """Yields `Class.name` for each attribute of a section that the code names. The class is the one that defines it."""
    for expression in get_subexpressions(node):
        if isinstance(expression, MemberExpr):
            for section in sections_in(types.get(expression.expr)):
                if owner := section.get_containing_type_info(expression.name):
                    yield f"{owner.name}.{expression.name}"


def sections_in(kind):
    kind = get_proper_type(kind)
    if isinstance(kind, UnionType):
        for item in kind.items:
            yield from sections_in(item)
    elif isinstance(kind, TypeVarType):
        yield from sections_in(kind.upper_bound)
    elif isinstance(kind, Instance) and kind.type.has_base(SECTION):
        yield kind.type
