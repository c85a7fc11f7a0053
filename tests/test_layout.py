"""Which parts of the source may import which."""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for top in (ROOT / "fastdet", ROOT / "kernels" / "fastdet_kernels")
    for path in sorted(top.rglob("*.py"))
}


@cache
def imports_of(module):
    """The project's modules that one imports: at its top, in a function, or only for types."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def package_of(module):
    return ".".join(module.split(".")[:2])


def modules_in(package):
    return [module for module in MODULES if package_of(module) == package]


@pytest.mark.parametrize("unit", [str, package_of], ids=["modules", "packages"])
def test_there_is_no_import_cycle(unit):
    graph = defaultdict(set)
    for module in MODULES:
        graph[unit(module)] |= set(map(unit, imports_of(module))) - {unit(module)}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


@pytest.mark.parametrize("package", ["fastdet.store", "fastdet.report"])
def test_stored_results_are_read_without_jobs(package):
    imported = {package_of(x) for module in modules_in(package) for x in imports_of(module)}
    assert "fastdet.store" in imported
    assert "fastdet.jobs" not in imported


def test_store_and_report_load_no_pytorch():
    modules = ", ".join(modules_in("fastdet.store") + modules_in("fastdet.report"))
    program = f"import sys, {modules}; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr
