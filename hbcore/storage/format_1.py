"""The migration of a mixed model's fit from format 1, which kept some results only among its private `workings`.

Their units are written out here as they were, so that the fitting code is free to change its own.
"""

import math
from typing import Any

import numpy as np

Fields = dict[str, Any]


def migrate_fit(engine: Any, options: Fields, found: Fields, kind: str, workings: Fields) -> tuple[Fields, ...]:
    """The `options`, `found` and `approximation` of format 2."""
    point, parameters, method = workings["point"], dict[str, Any](), options["method"]
    approximation: Fields = {"solver": "direct"}
    if kind in ("gaussian", "iterative", "robust"):
        parameters["sigma"] = math.sqrt(found["residual_cov"].item())
    if kind == "iterative":
        probing = workings["probing"]
        approximation = {"solver": kind, "probes": probing["count"], "numerical_error": probing}
    elif kind == "discrete":
        if engine.family.name == "negative_binomial":
            parameters["dispersion"] = max(float(point[-1 - len(found["beta"])]), 0.0)
        options = options | {"method": workings.get("asked", method)}
        nodes = workings["nodes"] if "nodes" in workings else [workings["n_nodes"]]
        approximation |= {"nodes": nodes, "is_accurate": workings.get("is_accurate", True)}
    elif kind == "structured":
        parameters = _residual_parameters(engine.form, found["residual_cov"], workings)
        # Lower floors were tried only while they gained, so the last one means that the search was held up.
        is_held_up = workings["floor"] < 1e-11 and not options["given"] and _is_singular(parameters["residual"])
        approximation |= {"floor": workings["floor"], "is_accurate": not is_held_up}
    elif kind == "robust":
        for tail, fitted in zip(engine.tails, workings["laws"], strict=True):
            parameters.update(zip(tail.names, fitted["values"], strict=True))
        approximation |= _heavy_tailed_items(engine, workings)
    roots = {name: _root(covariance) for name, covariance in found["cov"].items()}
    found = found | {"method": method, "gain": workings["gain"], "cov_root": roots, "parameters": parameters}
    return options, found, approximation


def _root(covariance: np.ndarray) -> np.ndarray:
    sds = np.sqrt(covariance.diagonal()) + 1e-150
    values, vectors = np.linalg.eigh(covariance / sds / sds[:, None])
    return sds[:, None] * vectors * np.sqrt(np.maximum(values, 0))


def _is_singular(covariances: np.ndarray) -> bool:
    sds = np.sqrt(covariances.diagonal(axis1=1, axis2=2)) + 1e-150
    return bool(np.linalg.eigvalsh(covariances / sds[:, None] / sds[..., None]).min() < 1e-10)


def _residual_parameters(form: Any, residual_cov: np.ndarray, workings: Fields) -> Fields:
    """The point held the covariances that no row bears on, in the traits' own units, and last the AR(1)'s decay."""
    records, standard = form.records, np.zeros(residual_cov.shape)
    standard[:, workings["lower"]] = workings["point"][workings["own"]].reshape(len(standard), -1)
    completed = (standard + standard.swapaxes(1, 2)) * np.outer(form.residual_units, form.residual_units)
    x, phi = float(workings["point"][-1]), 0.0
    if records.may_alternate:
        phi = math.copysign(abs(math.tanh(x)) ** (1 / records.least_gap), x)
    elif records.serial and x >= 1e-9:
        phi = (x / (1 + x)) ** (1 / records.least_gap)
    return {"residual": np.where(np.isnan(residual_cov), completed, residual_cov), "phi": phi}


def _heavy_tailed_items(engine: Any, workings: Fields) -> Fields:
    """Propagation's sites lay side by side, the errors' first: a precision, and that times a mean."""
    scales, items = workings["scales"], {}
    sizes = [engine.form.n] + [tail.n for tail in engine.tails if tail.group]
    parts = list(zip(np.split(workings["sites"], np.cumsum(sizes)[:-1], axis=1), scales, strict=False))
    for place, (tail, fitted) in enumerate(zip(engine.tails, workings["laws"], strict=True)):
        sites = np.array([fitted["inverses"], fitted["skew"] * (1 / fitted["inverses"] - 1)])
        if parts:
            (precisions, products), scale = parts[place + len(sizes) - len(engine.tails)]
            sites = np.array([precisions * scale**2, products / precisions / scale])
        names = {"mean": "along", "variance": "across", "weight": "inverses", "mixing": "means"}
        own = {
            "cavities": fitted["cavities"],
            "scale": fitted["scale"],
            "sites": sites,
            "slope": workings["slopes"][place],
        }
        items[tail.owner] = {name: fitted[old] for name, old in names.items()} | own
    return {"is_propagated": bool(parts), "items": items}
