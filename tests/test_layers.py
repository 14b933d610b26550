"""Imports go only downwards, and the private names of PyTorch and Triton stay in the files that wrap them."""

import ast
import graphlib
import re
from pathlib import Path

import cann_bench

ROOT = Path(cann_bench.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
TRITON_FAMILIES = [path.parent.name for path in ROOT.glob("backends/triton/*/family.py")]
# From the bottom up. A module may import from its own layer and from those before it.
LAYERS = {
    "cann_bench": [
        "spec",
        "backends",
        "runtime",
        "api",
        "integrations",
        "reference accuracy plot",
        "",
        "bench",
        "__main__",
    ],
    "cann_bench.backends.cpu": [
        "compiler",
        "formats",
        "data",
        "isa",
        "micro",
        "schedule",
        "kernels",
        "scratch launch probes",
        "plan",
        "prefetch_tuning",
        "warmup",
        "backend",
    ],
    "cann_bench.backends.triton": [
        "version internals interpreter targets views head_dim",
        "",
        "formats score_mod_ir sizes",
        "configs",
        "steps",
        "kernel",
        "layout launch",
        "call",
        "partition",
        " ".join(TRITON_FAMILIES),
        "plan",
        "self_check",
        "backend",
    ],
}


def find_imports(path):
    """Return the package's own modules that `path` imports, including imports inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module for alias in node.names
            }
    return names & MODULES.keys()


GRAPH = {name: find_imports(path) for name, path in MODULES.items()}


def get_layer_index(module, package):
    component = module.removeprefix(package).lstrip(".").partition(".")[0]
    return next(index for index, components in enumerate(LAYERS[package]) if component in components.split(" "))


def test_imports_go_downwards():
    upwards = [
        (module, imported)
        for package in LAYERS
        for module, imports in GRAPH.items()
        for imported in imports
        if module.startswith(package) and imported.startswith(package)
        if get_layer_index(imported, package) > get_layer_index(module, package)
    ]
    assert GRAPH["cann_bench.api.cann"] and upwards == []


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == MODULES.keys()


def test_the_back_ends_do_not_know_each_other():
    for own, other in ("cpu", "triton"), ("triton", "cpu"):
        imports = set().union(*(GRAPH[name] for name in GRAPH if name.startswith(f"cann_bench.backends.{own}")))
        assert imports and not [name for name in imports if name.startswith(f"cann_bench.backends.{other}")]


def test_triton_kernel_families_do_not_import_each_other():
    assert "portable" in TRITON_FAMILIES
    for family in TRITON_FAMILIES:
        imports = set().union(
            *(GRAPH[name] for name in GRAPH if name.startswith(f"cann_bench.backends.triton.{family}"))
        )
        imported = {name.split(".")[3] for name in imports if name.startswith("cann_bench.backends.triton.")}
        assert imported & set(TRITON_FAMILIES) == {family}


def test_private_names_of_triton_are_in_two_files():
    """Any private attribute counts, since a compiled kernel's are reached without Triton's name."""
    private = re.compile(
        r"(?<!\bself)\._(?!(fields|make|replace)\b)[a-zA-Z]|__triton|from triton\S* import .*\b_[a-zA-Z]"
    )
    users = {
        name for name, path in MODULES.items() if ".backends.triton" in name and private.search(path.read_text("utf-8"))
    }
    assert users == {"cann_bench.backends.triton.internals", "cann_bench.backends.triton.interpreter"}


def test_private_names_of_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch|Tensor)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    users = [name for name, path in MODULES.items() if private.search(path.read_text("utf-8"))]
    assert users == ["cann_bench.runtime.internals"]


def test_private_names_of_transformers_are_in_one_file():
    package = "cann_bench.integrations.transformers"
    users = {
        name
        for name, path in MODULES.items()
        if name.startswith(package)
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if (isinstance(node, ast.Attribute) and not ast.unparse(node).startswith("self._"))
        or isinstance(node, (ast.Constant, ast.alias))
        if re.fullmatch(r"_(?!replace$|.*cann_bench)[a-z]\w*", ast.unparse(node).strip("'").rpartition(".")[2])
    }
    assert users == {f"{package}.internals", f"{package}.migrations"}  # the latter lists this package's old names


def test_the_cpu_back_end_uses_numba_and_private_names_of_llvmlite_in_one_file_each():
    def find_users(pattern):
        modules = [name for name in MODULES if name.startswith("cann_bench.backends.cpu")]
        return [MODULES[name].name for name in modules if re.search(pattern, MODULES[name].read_text("utf-8"))]

    assert find_users(r"(import|from) numba\b") == ["numba_frontend.py"]
    assert find_users(r"\b(MDValue|intrinsic_name)\b|\b(ir|binding)\._") == ["llvmlite_internals.py"]
    assert find_users(r"\bunittest\b") == []


def test_no_two_public_classes_share_a_name():
    class_modules = {}
    for name, path in MODULES.items():
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                class_modules.setdefault(node.name, []).append(name)
    assert class_modules and {name: modules for name, modules in class_modules.items() if len(modules) > 1} == {}
