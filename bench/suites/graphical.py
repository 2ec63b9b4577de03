"""Queries on Bayesian networks, and proportional fitting of tables of a million cells."""

from itertools import combinations

import numpy as np

from bench.case import OURS, Case, Inputs, Job, Target


def network(nodes, reach, queries):
    """Each node has 2 to 4 states and up to three parents among the `reach` before it. A query sees up to five."""
    rng = np.random.default_rng(nodes)
    sizes, parents, tables = rng.integers(2, 5, nodes), {}, {}
    for v in range(nodes):
        above = rng.permutation(np.arange(max(v - reach, 0), v))[: rng.integers(1, 4)]
        parents[f"x{v}"], tables[f"x{v}"] = [f"x{a}" for a in above], rng.dirichlet(np.ones(sizes[v]), sizes[above])
    chosen = [[f"x{v}" for v in rng.permutation(nodes)[: min(6, nodes // 2)]] for _ in range(queries)]
    return parents, tables, [(target, dict.fromkeys(seen, 1)) for target, *seen in chosen]


def checksum(dists):
    return {"mean_probability": np.mean([dist.values[0] for dist in dists])}


def our_queries(data, every, **size):
    from hbcore.graphical import BayesianNetwork

    parents, tables, queries = network(**size)

    def run():
        net = BayesianNetwork(parents, tables)
        if every:
            return [dist for _, seen in queries for node, dist in net.marginals(seen).items() if node not in seen]
        return [net.query(target, given=seen) for target, seen in queries]

    return run, checksum


def pgmpy_queries(data, every, **size):
    """By variable elimination."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    parents, tables, queries = network(**size)

    def run():
        net = DiscreteBayesianNetwork([(parent, node) for node in parents for parent in parents[node]])
        for node, table in tables.items():
            *above, states = table.shape
            net.add_cpds(TabularCPD(node, states, table.reshape(-1, states).T, parents[node], above))
        engine = VariableElimination(net)
        wanted = [(node, seen) for target, seen in queries for node in (parents if every else [target])]
        return [engine.query([node], seen, show_progress=False) for node, seen in wanted if node not in seen]

    return run, checksum


def counts(shape, mean):
    """Counts in R's order, whose log means have random interactions between neighbouring axes."""
    import pandas as pd

    rng, logs, cells = np.random.default_rng(1), np.zeros(shape), np.indices(shape, sparse=True)
    for a in range(len(shape)):
        logs += rng.normal(0, 0.3, (shape[a - 1], shape[a]))[cells[a - 1], cells[a]]
    return pd.DataFrame({"Freq": rng.poisson(mean * np.exp(logs)).ravel("F")})


def our_fit(data, shape, margins):
    from hbcore.graphical import LogLinear

    table = np.ascontiguousarray(data["Freq"].to_numpy().reshape(shape, order="F"))

    def run():
        fit = LogLinear(table, margins).fit()
        return {"deviance": fit.deviance, "df": fit.df}

    return run, dict


# This eps is a relative error of about 1e-8 in a margin, a hundred times what hbcore allows itself.
LOGLIN = """function(data, shape, margins) {
  table <- array(as.numeric(data$Freq), shape)
  margins <- lapply(seq_len(nrow(margins)), function(k) margins[k, ] + 1)
  eps <- 1e-8 * sum(table) / prod(shape[margins[[1]]])
  run <- function() loglin(table, margins, fit = TRUE, eps = eps, iter = 1000, print = FALSE)
  list(run, function(fit) list(deviance = fit$lrt, df = fit$df))
}"""

QUERIES = [Job(OURS, our_queries), Job("pgmpy", pgmpy_queries, ["pgmpy"])]
FITS = [Job(OURS, our_fit), Job("loglin", LOGLIN)]


def query_case(name, nodes, reach, queries, every=False):
    inputs = Inputs(arguments={"nodes": nodes, "reach": reach, "queries": queries, "every": every})
    small = Inputs(arguments={"nodes": 8, "reach": 3, "queries": 1, "every": every})
    return Case(name, inputs, QUERIES, [Target(10)], warm_up=small)


def table_case(name, shape, margins, mean=5):
    inputs = Inputs(lambda: counts(shape, mean), {"shape": shape, "margins": margins})
    small = Inputs(lambda: counts((3, 3), 5), {"shape": (3, 3), "margins": [[0], [1]]})
    return Case(name, inputs, FITS, [Target(2)], warm_up=small)


CASES = [
    query_case("network-8", 8, 4, 100),
    query_case("network-40", 40, 8, 100),
    query_case("network-40-marginals", 40, 8, 3, every=True),
    query_case("network-500", 500, 8, 20),
    query_case("network-100-wide", 100, 100, 50),
    table_case("table-3-way", (100,) * 3, list(combinations(range(3), 2))),
    table_case("table-6-way", (10,) * 6, list(combinations(range(6), 2))),
    table_case("table-20-way", (2,) * 20, [(a, (a + 1) % 20) for a in range(20)]),
    table_case("table-sparse", (10,) * 6, [(a, (a + 1) % 6) for a in range(6)], mean=0.0003),
]
