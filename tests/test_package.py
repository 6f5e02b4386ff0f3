"""The shape of the package: what imports what."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import tinyq as tq

PACKAGE = Path(tq.__file__).parent
ENGINE = [
    "errors",
    "table",
    "backend",
    "seeding",
    "autodiff",
    "module",
    "quantizers",
    "nn",
    "optim",
]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(name):
    """The tinyq modules that a module imports when it runs."""
    found, body = set(), ast.parse(FILES[name].read_text()).body
    running = [top for top in body if not ast.unparse(top).startswith("if TYPE_CHECKING")]
    for node in (node for top in running for node in ast.walk(top)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tinyq"):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {module if module in FILES else node.module for module in inner}
    return found


def test_each_part_of_the_engine_imports_only_those_before_it():
    for name in FILES:
        if (part := f"{name}.".split(".")[1]) in ENGINE:
            used = {module.split(".")[1] for module in imports(name)}
            assert used <= set(ENGINE[: ENGINE.index(part) + 1]), name


def test_the_only_cycle_is_between_tensor_and_its_ops():
    graph = {name: imports(name) for name in FILES}
    graph["tinyq.autodiff.tensor"].remove("tinyq.autodiff.ops")
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_importing_tinyq_loads_numpy_alone():
    code = "import sys; old = {*sys.modules}; import tinyq; print(*{*sys.modules} - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"numpy", "tinyq"}


def test_every_exported_name_exists():
    for module in (tq, tq.nn, tq.optim, tq.quantizers, tq.data, tq.integer, tq.plot):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
