"""Graphical models, their fits and their posteriors. Graphs are stored by their variables' names or places."""

from typing import Any

import numpy as np
import pandas as pd

from hbcore._checks import as_integer, as_real
from hbcore.graphical import BayesianNetwork, GaussianGraph, Ising, LogLinear, Potts, support
from hbcore.graphical.cases import Cases, as_levels, checked_counts
from hbcore.graphical.em import check_effort
from hbcore.graphical.fields import FieldSource
from hbcore.graphical.gaussian import GaussianGraphFit, NormalMoments
from hbcore.graphical.hyper_dirichlet import HyperDirichlet
from hbcore.graphical.hyper_wishart import HyperInverseWishart, Update
from hbcore.graphical.learning import NetworkFit
from hbcore.graphical.loglinear import LogLinearFit
from hbcore.graphical.structure import adjacency_of, checked_edges, perfect_cliques, perfect_parents
from hbcore.storage.kinds import Kind, expect, expect_codes, expect_numbers, record


def _check_cases(cases: Cases) -> None:
    n = len(checked_counts(cases.weights, "the data"))
    expect_numbers(cases.weights, (n,), "counts")
    expect(cases.codes.dtype == np.int32 and len({levels.name for levels in cases.levels}) == len(cases.codes), "cases")
    for levels, codes in zip(cases.levels, cases.codes, strict=True):
        expect_codes(codes, n, len(as_levels(levels.name, levels)), f"states of {levels.name}", least=-1)


def _write_loglinear(model: LogLinear) -> dict[str, Any]:
    own = {"margins": model.margins, "structural_zeros": None if model._possible.all() else ~model._possible}
    if model._rows is None:
        return own | {"data": model.table, "variables": model.names}
    return own | {"data": model._rows, "index": model._row_index}


def _read_loglinear(data: Any, margins: Any, structural_zeros: Any, variables: Any = None, index: Any = None) -> Any:
    if isinstance(data, Cases):
        expect(index is None or len(index) == len(data.weights), "rows' labels")
        return LogLinear._of_cases(data, index, margins, structural_zeros)
    return LogLinear(data, margins, variables=variables, structural_zeros=structural_zeros)


def _read_dirichlet(cases: Cases, cliques: Any, prior_count: float) -> HyperDirichlet:
    parents = support.decomposition(len(cases.levels), cliques) or {}
    expect(len(parents) == len(cases.levels) and cases.complete.all(), "cliques")
    return HyperDirichlet(cases, cliques, parents, as_real("prior_count", prior_count, above=0))


def _write_graph(model: GaussianGraph) -> dict[str, Any]:
    """The sums cover the complete rows. They and the other rows are measured from the origin."""
    sums = {"origin": model._origin, "sums": model._sums, "products": model._products}
    return {"names": model.names, "edges": model.edges, "n_obs": model.n_obs, **sums, "partial_rows": model._partial}


def _read_graph(
    names: Any, edges: Any, n_obs: int, origin: np.ndarray, sums: np.ndarray, products: np.ndarray, partial_rows: Any
) -> GaussianGraph:
    model, p = GaussianGraph.__new__(GaussianGraph), len(names)
    model._join(names, checked_edges(edges))
    for values, shape in [(origin, (p,)), (sums, (p,)), (products, (p, p))]:
        expect_numbers(values, shape, "sums")
    expect_numbers(partial_rows, (len(partial_rows), p), "rows with gaps", finite=False)
    model.n_obs = as_integer("n_obs", n_obs, minimum=max(len(partial_rows), 2))
    model._origin, model._sums, model._products, model._partial = origin, sums, products, partial_rows
    return model


def _write_graph_fit(fit: GaussianGraphFit) -> dict[str, Any]:
    normal = {name: getattr(fit._normal, name) for name in ("mean", "cov", "precision")}  # less the origin
    return {"model": fit.model, "effort": fit._effort, **normal, "history": fit.history, "converged": fit.converged}


def _read_graph_fit(
    model: GaussianGraph, effort: Any, history: Any, converged: bool, **normal: Any
) -> GaussianGraphFit:
    return GaussianGraphFit(model, check_effort(*effort), NormalMoments(**normal), history, converged)


def _read_wishart(cliques: Any, **arguments: Any) -> HyperInverseWishart:
    update = Update(**arguments)
    parents = perfect_parents(adjacency_of(len(update.names), cliques))
    expect(parents, "cliques")
    return HyperInverseWishart(update, parents or {})


_NETWORK_FIT = "network counts loglik history converged"


def _write_network_fit(fit: NetworkFit) -> dict[str, Any]:
    return record(NetworkFit, _NETWORK_FIT).write(fit) | {"prior": fit._prior, "complete": fit._complete}


def _read_network_fit(network: BayesianNetwork, counts: Any, prior: Any, complete: bool, **fields: Any) -> NetworkFit:
    expect(tuple(counts) == tuple(prior) and set(counts) == set(network.names), "nodes")
    for node, table in network.tables.items():
        for values in (counts[node], prior[node]):
            expect_numbers(values, table.shape, f"counts of {node}")
    return NetworkFit(network, counts, **fields, _prior=prior, _complete=complete)


def _named(field: Any, names: pd.Index) -> Any:
    expect(isinstance(names, pd.Index) and len(names) == len(field.names), "nodes")
    field.names = names
    return field


KINDS = {
    "Cases": record(Cases, "levels codes weights", _check_cases),
    "LogLinear": Kind(LogLinear, _write_loglinear, _read_loglinear),
    "LogLinearFit": record(
        LogLinearFit,
        "model table deviance history converged",
        lambda fit: expect_numbers(fit.table, fit.model.table.shape, "fitted counts"),
    ),
    "HyperDirichlet": Kind(
        HyperDirichlet,
        lambda x: {"cases": x._cases, "cliques": x._cliques, "prior_count": x._prior_count},
        _read_dirichlet,
    ),
    "GaussianGraph": Kind(GaussianGraph, _write_graph, _read_graph),
    "GaussianGraphFit": Kind(GaussianGraphFit, _write_graph_fit, _read_graph_fit),
    "HyperInverseWishart": Kind(
        HyperInverseWishart,
        lambda x: x._update.arguments | {"cliques": perfect_cliques(x._parents)},
        _read_wishart,
    ),
    "BayesianNetwork": Kind(
        BayesianNetwork,
        lambda network: {"graph": network.parents, "tables": network.tables, "states": network.states},
        BayesianNetwork,
    ),
    "NetworkFit": Kind(NetworkFit, _write_network_fit, _read_network_fit),
    "Potts": Kind(
        Potts,
        lambda potts: {"names": potts.names, "couplings": potts._bonds, "field": potts._field},
        lambda names, couplings, field: _named(Potts(couplings, field.shape[1], field=field), names),
    ),
    "Ising": Kind(
        Ising,
        lambda ising: {"names": ising.names, "couplings": ising._bonds / 2, "field": ising._field[:, 1]},
        lambda names, couplings, field: _named(Ising(couplings, field=field), names),
    ),
    "FieldSource": record(FieldSource, "field"),
}
