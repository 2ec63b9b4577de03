"""The direction of imports, what light uses may load, and the extras."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hbcore as hb
from hbcore._extras import _REQUIREMENTS

PACKAGE = Path(hb.__file__).parent
MODELS = {"mixed", "hierarchy", "graphical", "statespace"}
# A part never imports from a layer before its own. Private modules at the top level are the last layer.
LAYERS = [
    {"plots", "comparison", "datasets", "storage"},
    MODELS,
    {"conjugate", "relations", "families"},
    {"formula"},
    {"distributions", "mcmc"},
    {"_kernels", "capi", "_optimise"},
    {"_native"},
]
# The same within hbcore.mixed, where a part may import only from those after it.
MIXED_PARTS = [
    *(
        "__init__",
        "planning",
        "model",
        "posterior",
        "sampling",
        "updating",
        "stated_model",
        "fit",
        "statement",
        "chunks",
    ),
    *("inference", "analysis", "fitting", "engines", "priors", "parameters", "families", "form", "fields"),
    "equations",
]
MIXED_FOLDERS = {"mme", "families", "fitting", "moves"}  # of hbcore._native
CYTHON_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+c?import\s+\(?\s*(\w+)|c?import\s+([\w.]+))", re.MULTILINE)


def imports_of(path, annotations=True):
    """Absolute names, including those imported inside functions and, if `annotations`, for the type checker alone."""
    package, text = ".".join(path.relative_to(PACKAGE.parent).parts[:-1]), path.read_text("utf-8")
    if path.suffix in (".pyx", ".pxd"):
        for module, name, plain in CYTHON_IMPORT.findall(text):
            yield plain or f"{resolve_name(module, package)}.{name}"
        return
    tree = ast.parse(text)
    if not annotations:
        tree.body = [x for x in tree.body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer(part):
    places = [k for k, parts in enumerate(LAYERS) if part in parts]
    assert places or part.startswith("_"), f"{part} has no place in LAYERS"
    return places[0] if places else len(LAYERS)


def test_imports_run_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].partition(".")[0], name.split(".")[1]): path.name
        for path in PACKAGE.rglob("*.p[xy]*")
        if path.suffix in (".py", ".pyx", ".pxd")
        for name in imports_of(path)
        if name.startswith("hbcore.")
    }
    assert {("mixed", "formula"), ("capi", "_native")} <= edges.keys()
    wrong = {(source, target): file for (source, target), file in edges.items() if layer(source) > layer(target)}
    assert wrong.keys() <= {("_saveable", "storage")}  # a result's `save` hands over to the format
    assert not [edge for edge in edges if len(MODELS.intersection(edge)) == 2]


def test_imports_run_one_way_within_mixed():
    edges = {
        (path.relative_to(PACKAGE).parts[1].removesuffix(".py"), name.split(".")[2]): path.name
        for path in (PACKAGE / "mixed").rglob("*.py")
        for name in imports_of(path, annotations=False)
        if name.startswith("hbcore.mixed.")
    }
    assert {("engines", "priors"), ("priors", "form")} <= edges.keys()
    wrong = {edge: file for edge, file in edges.items() if MIXED_PARTS.index(edge[0]) > MIXED_PARTS.index(edge[1])}
    assert not wrong


@cache
def import_graph():
    """For each module, those that it imports in any way. A .pyx and its .pxd are one module."""
    paths = [path for path in PACKAGE.rglob("*.p[xy]*") if path.suffix in (".py", ".pyx", ".pxd")]
    modules = {path: path.relative_to(PACKAGE.parent).with_suffix("").parts for path in paths}
    modules = {path: ".".join(parts).removesuffix(".__init__") for path, parts in modules.items()}
    graph = {module: set() for module in modules.values()}
    for path, module in modules.items():
        # The parts of an estimate are handed the estimate, and name its class in annotations alone.
        for name in imports_of(path, annotations=path.parent != PACKAGE / "mixed" / "fitting"):
            while name and name not in graph:
                name = name.rpartition(".")[0]
            graph[module] |= {name} - {"", module}
    graph["hbcore._saveable"] = {name for name in graph["hbcore._saveable"] if not name.startswith("hbcore.storage")}
    return graph


def test_no_modules_import_in_a_circle():
    order = list(TopologicalSorter(import_graph()).static_order())  # it raises at a circle, and names it
    assert order.index("hbcore.hierarchy.ops") < order.index("hbcore.hierarchy.model")


def test_the_compiled_folders_import_one_way():
    folders = defaultdict(set)
    for module, names in import_graph().items():
        if module.startswith("hbcore._native."):
            own = module.split(".")[2]
            folders[own] |= {name.split(".")[2] for name in names if name.startswith("hbcore._native.")} - {own}
    order = list(TopologicalSorter(folders).static_order())
    assert order.index("base") < order.index("linalg") < order.index("mme")
    folders["hierarchy"] -= {"families"}  # whose densities are its nodes' too
    assert not any(folders[shared] & MIXED_FOLDERS for shared in folders.keys() - MIXED_FOLDERS)


def test_array_work_does_not_import_pandas():
    script = """
import sys
import numpy as np
import hbcore as hb

x = hb.GH(-0.5, 1, 1, beta=0.2).rvs(300, rng=1)
dist = hb.GH.fit(x, family="nig").dist
dist.cdf(x), dist.ppf(0.1), hb.log_kv(1, 2), hb.GIG(1, 1, 1).rvs(rng=1)
hb.Poisson(2).cdf(1), hb.PolyaGamma().rvs(rng=1)
hb.MultivariateNormal([0, 0], np.eye(2)).logpdf([1, 1])
hb.henderson(x, np.ones((300, 1)), np.eye(3).repeat(100, 0), G=1, R=1).u
hb.conjugate.BetaBinomial(1, 1).update([0, 1]).posterior.mean()
walk = hb.metropolis(lambda x: -x @ x, [0.0], chains=1, rng=1)
hb.r_hat(walk["x"]), walk.mean("x"), str(walk)
hb.gibbs({"x": lambda state, rng: rng.normal()}, {"x": 0.0}, rng=1)["x"]
print(*{"pandas", "narwhals", "pyarrow", "polars", "matplotlib", "arviz"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert (done.returncode, done.stdout.split()) == (0, []), done.stderr


def test_messages_ask_for_what_the_extras_declare():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    assert set(_REQUIREMENTS.values()) <= {item for name in extras if name != "test" for item in extras[name]}


def test_drawing_a_hierarchy_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match='pip install "matplotlib'):
        hb.Hierarchy().draw()


def test_abstract_classes_and_improper_distributions_say_what_they_lack():
    with pytest.raises(TypeError, match=r"abstract.*_quantile"):
        hb.distributions.Continuous()
    with pytest.raises(ValueError, match="improper"):
        hb.HalfFlat().rvs()
