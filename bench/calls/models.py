"""State-space models, hierarchies, graphical models and Henderson's equations on arrays."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

import hbcore as hb
from bench.calls import Fresh
from hbcore import graphical
from hbcore.statespace import level, seasonal, trend


def state_space(large):
    """50 or 20,000 steps, with one state or thirteen. An online update is beside the same step in NumPy."""
    rng, n = np.random.default_rng(1), 20_000 if large else 50
    y = pd.Series(rng.normal(size=n).cumsum() + rng.normal(size=n), pd.date_range("2000", periods=n))
    one = hb.StateSpace.from_parts(level(1), noise_sd=1)
    monthly = hb.StateSpace.from_parts(trend(1, 0.1), seasonal(12, 0.1), noise_sd=1)

    def step(state, value):
        mean, cov = state.mean, state.cov
        identity, z = np.eye(len(mean)), np.ones(len(mean))
        mean, cov = identity @ mean, identity @ cov @ identity.T + identity
        gain = cov @ z / (variance := z @ cov @ z + 1)
        error = value - z @ mean
        return mean + gain * error, cov - np.outer(gain, gain) * variance, np.log(variance) + error**2 / variance

    variables = {"y": y, "values": y.to_numpy(), "one": one, "monthly": monthly, "step": step, "level": level}
    variables |= {"last": one.filter(y.to_numpy()).last, "last_month": monthly.filter(y.to_numpy()).last}
    variables["unknown"] = hb.StateSpace.from_parts(level(), noise_sd=None)
    return variables, [
        "hb.StateSpace(transition=1, observation=1, state_cov=1, obs_cov=1)",
        "one.loglik(values)",
        "one.filter(values).mean",
        "one.smooth(y).mean",
        "str(one.smooth(y))",
        "monthly.smooth(y).interval()",
        "monthly.forecast(y, 12).interval()",
        "monthly.draw_states(y, 10, rng=1)",
        ("last.update(1.5)", "step(last, 1.5)"),
        ("last.update(1.5).mean", "step(last, 1.5)"),
        ("last_month.update(1.5).mean", "step(last_month, 1.5)"),
        "last.forecast(1).mean",
        "monthly.innovations(y)",
        "monthly.check(y)",
        "hb.StateSpace.from_parts(hb.statespace.autoregressive([None, None]), noise_sd=1).fit(y.diff())",
        "hb.StateSpace.from_parts(level(1), hb.statespace.regression(np.cos(values), sd=0), noise_sd=1).smooth(y)",
        "unknown.fit(y)",
        "unknown.sample(y, draws=200, states=False, rng=1)",
    ]


def hierarchies(large):
    """Poisson counts with gamma rates, in 10 groups or 2,000."""
    rng, n = np.random.default_rng(1), 2000 if large else 10
    hours = rng.uniform(1, 20, n)
    counts = rng.poisson(hours * rng.gamma(2, 0.5, n))

    def state():
        h = hb.Hierarchy()
        rates = h.add("rates", hb.Gamma(h.add("a", hb.Exponential(1)), h.add("b", hb.Gamma(2, 1))), size=n)
        h.observe("counts", hb.Poisson(rates * hours), counts)
        return h

    variables = {"state": state, "h": Fresh(state), "post": state().sample(rng=1), "hours": hours, "counts": counts}
    variables |= {"used": state(), "at": {"a": 2, "b": 2, "rates": np.ones(n)}}
    joint = "scipy.stats.gamma.logpdf(at['rates'], 2, 0, 0.5).sum() + scipy.stats.poisson.logpmf(counts, hours).sum()"
    return variables, [
        "state()",
        "str(h), str(h.plan())",
        "h.sample(rng=1)",
        ("used.log_joint(at)", joint),
        (
            "used.level('a', 'b').log_likelihood(a=2, b=2)",
            "scipy.stats.nbinom.logpmf(counts, 2, 2 / (2 + hours)).sum()",
        ),
        "h.given(a=2, b=2).sample(rng=1)",
        "h.log_evidence(rng=1)",
        "h.laplace().distance(post)",
        "hb.bayes_factor(used, h.given(a=2), rng=1)",
        "used.level('a', 'b').log_posterior_by_mixing(post, a=2, b=2)",
        "h.to_dot()",
        "post.loo()",
        "h.empirical_bayes('a', 'b')",
        "h.prior_predictive(1000, rng=1)",
        ("post.predict(rng=1)", "np.random.default_rng(1).poisson(post['rates'] * hours)"),
        "post.log_evidence(rng=1)",
        "str(post)",
    ]


def nodes(large):
    """A hierarchy with each special node, of 50 or 1,000 values: 100 draws of one chain."""
    rng, n = np.random.default_rng(1), 1000 if large else 50
    y = rng.normal(size=n) + 3 * (np.arange(n) // 10 % 2)

    def sample(observed):
        h = hb.Hierarchy()
        h.observe("y", observed(h, h.add("a", hb.Uniform(0, 1))), y)
        return h.sample(100, warmup=100, chains=1, rng=1, progress=False)

    means = "h.add('m', hb.Ordered(hb.Normal(0, 5)), size=2)"
    observed = [
        "hb.Truncated(hb.Normal(a, 2), lower=-9)",
        "hb.Censored(hb.Normal(a, 2), upper=y.max())",
        "hb.Likelihood(-((y - a) ** 2) / 8)",
        "hb.Normal(hb.scan(lambda last, x: a * last + x, 0.0, np.r_[0, y[:-1] / 4]), 2)",
        "hb.Normal(hb.cumsum(h.add('z', hb.Normal(0, a), size=len(y))), 1)",
        f"hb.Normal({means}[h.add('s', hb.MarkovChain([0.5, 0.5], 0.1 + 0.8 * np.eye(2)), size=len(y))], a + 0.5)",
        "hb.Normal(hb.softmax(h.add('z', hb.Normal(), size=len(y))) + hb.normal_cdf(a), 2)",
    ]
    return {"sample": sample, "y": y}, [f"sample(lambda h, a: {each})" for each in observed]


def graphs(large):
    """6 variables and 200 cases, or 60 and 100,000. Tables have the first five of the variables."""
    import networkx as nx

    rng, k, n = np.random.default_rng(1), *((60, 100_000) if large else (6, 200))
    names = [f"v{i}" for i in range(k)]
    parents = {name: names[max(i - 2, 0) : i] for i, name in enumerate(names)}
    tables = {name: rng.dirichlet([2, 2, 2], (3,) * len(own)) for name, own in parents.items()}
    net, ring = graphical.BayesianNetwork(parents, tables), nx.cycle_graph(names)
    cases, walk = net.simulate(n, rng=1), pd.DataFrame(rng.normal(size=(n, k)).cumsum(axis=1), columns=names)
    variables = {"gm": graphical, "nx": nx, "net": net, "cases": cases, "walk": walk, "ring": ring, "n": n}
    variables |= {"parents": parents, "tables": tables, "five": cases[names[:5]], "chain": list(pairwise(names[:5]))}
    variables |= {"dag": nx.DiGraph((p, name) for name, own in parents.items() for p in own), "end": names[-1]}
    variables |= {"gappy": cases.mask(rng.random(cases.shape) < 0.05)[: n // 20], "grid": nx.grid_2d_graph(k, 8)}
    return variables, [
        "gm.BayesianNetwork(parents, tables)",
        "net.query('v1', given={end: 0})",
        "net.marginals({end: 0})",
        "net.probability({end: 0})",
        "net.simulate(n, rng=1)",
        ("gm.BayesianNetwork.learn(parents, cases)", "[cases.value_counts([*p, v]) for v, p in parents.items()]"),
        "gm.BayesianNetwork.learn(parents, gappy, rng=1)",
        ("gm.separated(dag, 'v0', end, given='v2')", "nx.is_d_separator(dag, 'v0', end, 'v2')"),
        "gm.markov_blanket(dag, 'v2'), gm.moral_graph(dag)",
        "gm.Potts(grid, 3, 0.3).sample(200, rng=1)",
        "gm.Ising(grid, 0.3).log_partition()",
        ("gm.cliques(ring)", "list(nx.find_cliques(ring))"),
        ("gm.is_decomposable(ring)", "nx.is_chordal(ring)"),
        ("gm.LogLinear(five, chain, counts=None).fit().p_value", "five.value_counts()"),
        "gm.LogLinear(five, chain, counts=None).posterior().rvs(100, rng=1)",
        "gm.LogLinear.search(five, counts=None)",
        ("gm.GaussianGraph(walk, ring).fit()", "np.linalg.inv(walk.cov())"),
        "gm.GaussianGraph(walk, ring).fit().edge_tests()",
        "gm.GaussianGraph(walk[five.columns], chain).posterior().sample(1000, rng=1)",
        "gm.GaussianGraph.search(walk[five.columns])",
        "gm.Ising(grid, 0.3).sample(200, rng=1)",
        "gm.Ising(grid, 0.3).marginals()",
    ]


def arrays(large):
    """Henderson's equations for 10 or 20,000 levels, beside forming them for `spsolve`; and the users' samplers."""
    rng, m = np.random.default_rng(1), 20_000 if large else 10
    X, y = rng.normal(size=(8 * m, 4)), rng.normal(size=8 * m)
    Z = sparse.csr_array((np.ones(8 * m), (np.arange(8 * m), rng.integers(m, size=8 * m))), (8 * m, m))

    def solve():
        W = sparse.hstack([Z, X], format="csc")
        return sparse.linalg.spsolve(W.T @ W + sparse.diags_array(np.r_[np.ones(m), np.zeros(4)]), W.T @ y, "NATURAL")

    variables = {"X": X, "y": y, "Z": Z, "solve": solve, "k": 20 if large else 1}
    wide = {"y": y[:200], "X": rng.normal(size=(len(y[:200]), 200 if large else 5))}
    variables["shrunk"] = lambda prior: hb.MixedModel("y ~ X", wide, priors={"beta": {"X": prior}})
    return variables, [
        ("hb.henderson(y, X, Z, G=1, R=1).u", "solve()"),
        "hb.henderson(y, X, Z, G=1, R=1).u_variance",
        ("hb.metropolis(lambda x: -x @ x, np.zeros(k), rng=1)", "[-x @ x for x in np.zeros((8000, k))]"),
        *(f"shrunk(hb.{name}()).sample(200, rng=1, progress=False)" for name in ("Lasso", "Horseshoe", "NormalGamma")),
        "hb.gibbs({'x': lambda state, rng: rng.normal(size=k)}, {'x': np.zeros(k)}, rng=1)",
    ]
