"""The package's structure: what may import what."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "stepfn"
LAYERS = [
    {"core"},
    {"body"},
    {"parts"},
    {"compiler", "distributed"},
    {"backends", "state"},
    {"steps"},
    {"ipu"},
    {"build", "early_stopping"},
    {"testing"},
    {"", "doctor", "demo"},
]


def imports_of(path):
    """Every name that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def module_of(name):
    path = PACKAGE.parent.joinpath(*name.split("."))
    return name if path.is_dir() or path.with_suffix(".py").is_file() else name.rpartition(".")[0]


IMPORTS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).replace(".__init__", ""): set(imports_of(path))
    for path in PACKAGE.rglob("*.py")
}
OWN = {module: {module_of(name) for name in names if name.startswith("stepfn")} for module, names in IMPORTS.items()}


def part_of(module):
    return [*module.split("."), ""][1]


def layer_of(module):
    return next((number for number, parts in enumerate(LAYERS) if part_of(module) in parts), None)


def test_a_layer_imports_only_itself_and_lower_ones():
    assert [module for module in OWN if layer_of(module) is None] == ["stepfn.__main__"]
    upward = [
        (module, imported)
        for module in OWN.keys() - {"stepfn.__main__"}
        for imported in OWN[module] - ({"stepfn"} if module == "stepfn.demo" else set())  # it is a user's script
        if part_of(imported) != part_of(module) and layer_of(imported) >= layer_of(module)
    ]
    assert not upward


def test_no_imports_go_in_a_circle():
    graphlib = pytest.importorskip("graphlib", reason="needs Python 3.9")
    assert set(graphlib.TopologicalSorter(OWN).static_order()) == OWN.keys()


def test_the_cpus_tuning_has_one_way_in():
    outside = {module: names for module, names in OWN.items() if not module.startswith("stepfn.compiler.cpu")}
    found = [(module, name) for module, names in outside.items() for name in names if "compiler.cpu" in name]
    assert found == [("stepfn.backends.native", "stepfn.compiler.cpu")]


def test_the_product_uses_no_mocks_and_leaves_the_collector_alone():
    assert not [
        module for module, names in IMPORTS.items() for name in names if name.split(".")[0] in ("unittest", "gc")
    ]
