"""Imports go one way, those inside functions too, and no private name crosses a module."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "ppl_models",
    *["errors", "linalg", "tracing", "model", "rows", "samplers", "posteriors"],
    *["diagnostics", "graphs", "storage", "api", "plots", "__init__"],
]
TREES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]): ast.parse(
        path.read_text()
    )
    for folder, package in [("inference", "ppl_inference"), ("ppl_models", "ppl_models")]
    for path in (ROOT / folder).rglob("*.py")
}
# The members of named tuples, and two fields of NumPyro's that have no public name.
OUTSIDE_NAMES = {"_replace", "_fields", "_asdict", "_mask", "_unpack_latent"}


def imports(module):
    """Each name that a module takes from the project's own, with the module that it is from."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            pairs = [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            pairs = [(base, alias.name) for alias in node.names]
        else:
            continue
        for base, name in pairs:
            sources = [m for m in (f"{base}.{name}", base, f"{base}.__init__") if m in TREES]
            yield from ((source, name) for source in sources[:1])


def layer(module):
    package, folder, *_ = module.split(".")
    return LAYERS.index(package if package == "ppl_models" else folder)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_files_form_a_cycle():
    graph = {module: {source for source, _ in imports(module)} for module in TREES}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("ppl_inference.linalg.dense") < order.index("ppl_inference.api.exact")


def test_each_folder_imports_only_from_those_before_it():
    upward = {(m, source) for m in TREES for source, _ in imports(m) if layer(source) > layer(m)}
    assert not upward


def test_no_private_name_crosses_a_module():
    crossing = {(m, name) for m in TREES for _, name in imports(m) if is_private(name)}
    for module, tree in TREES.items():
        nodes = list(ast.walk(tree))
        own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {n.id for n in nodes if isinstance(n, ast.Name)}
        attributes = [n for n in nodes if isinstance(n, ast.Attribute) and is_private(n.attr)]
        own |= {n.attr for n in attributes if isinstance(n.ctx, ast.Store)}
        crossing |= {(module, n.attr) for n in attributes if n.attr not in own | OUTSIDE_NAMES}
    assert not crossing


def test_general_code_knows_no_built_in_model():
    built_in = {"regression", "default_prior", "smoothness", "graph_factor", "graph_normal"}
    built_in = {f"ppl_models.{name}" for name in (*built_in, "__init__")}
    general = [m for m in TREES if m.startswith("ppl_inference") and "graph" not in m]
    # A stored result names its built-in model.
    general = [m for m in general if not m.startswith("ppl_inference.storage")]
    assert not {(m, source) for m in general for source, _ in imports(m) if source in built_in}
