"""Distributions and conjugate models, beside scipy.stats and plain NumPy."""

import numpy as np
from scipy import stats

import hbcore as hb

_UNIVARIATE = {
    "Normal(1, 2)": "norm(1, 2)",
    "StudentT(4.5, 1, 2)": "t(4.5, 1, 2)",
    "Cauchy(1, 2)": "cauchy(1, 2)",
    "Laplace(1, 2)": "laplace(1, 2)",
    "Uniform(0, 2)": "uniform(0, 2)",
    "HalfNormal(2)": "halfnorm(0, 2)",
    "HalfCauchy(2)": "halfcauchy(0, 2)",
    "HalfStudentT(4.5, 2)": "t(4.5, 0, 2)",
    "LogNormal(0, 2)": "lognorm(2)",
    "Exponential(2)": "expon(0, 0.5)",
    "Gamma(2.5, 2)": "gamma(2.5, 0, 0.5)",
    "InverseGamma(2.5, 2)": "invgamma(2.5, 0, 2)",
    "Beta(2.5, 4)": "beta(2.5, 4)",
    "Weibull(1.5, 2)": "weibull_min(1.5, 0, 2)",
    "GIG(0.7, 2, 2)": None,  # the suite `hyperbolic` has scipy's times, which are far longer
    "GH(0.7, 2, 2, 0, 0.3)": None,
    "Lomax(2.5, 2)": "lomax(2.5, 0, 2)",
    "Bernoulli(0.3)": "bernoulli(0.3)",
    "Binomial(40, 0.3)": "binom(40, 0.3)",
    "Poisson(6.5)": "poisson(6.5)",
    "NegativeBinomial(2.5, 0.3)": "nbinom(2.5, 0.3)",
    "BetaBinomial(40, 2.5, 4)": None,
    "Categorical(np.full(200, 0.005))": "rv_discrete(values=(range(200), np.full(200, 0.005)))()",
}


def univariate(large):
    """One point or 20,000, beside a frozen distribution of scipy.stats."""
    rng, size = np.random.default_rng(1), 20_000 if large else None
    variables, table = {"q": rng.random(size), "rng": rng, "size": size, "stats": stats}, []
    for ours, theirs in _UNIVARIATE.items():
        name = ours.partition("(")[0]
        dist = variables[name] = eval(f"hb.distributions.{ours}", {"hb": hb, "np": np})
        variables[f"{name}_x"], variables[f"{name}_scipy"] = dist.rvs(size, rng=1), theirs and eval(f"stats.{theirs}")
        log = "logpmf" if hasattr(dist, "logpmf") else "logpdf"
        calls = [f"{log}({name}_x)", f"cdf({name}_x)", f"sf({name}_x)", "ppf(q)", "rvs(size, rng=rng)"]
        calls += ["isf(q)"] if log == "logpdf" else []
        for call in calls if large else [*calls, "mean()", "median()", "interval(0.9)"]:
            table.append((f"{name}.{call}", theirs and f"{name}_scipy.{call.replace('rng=', 'random_state=')}"))
    return variables, table


def multivariate(large):
    """One point of 3 dimensions, or 1,000 of 40, beside scipy.stats; and one point of 500."""
    rng, size, k = np.random.default_rng(1), *((1000, 40) if large else (None, 3))
    cov, alpha, wide = np.eye(k) + 0.5, np.arange(1.0, k + 1), np.eye(500) + 0.5
    dists = {
        "normal": (hb.MultivariateNormal(alpha, cov), stats.multivariate_normal(alpha, cov)),
        "t": (hb.distributions.MultivariateT(5, alpha, cov), stats.multivariate_t(alpha, cov, 5)),
        "gh": (hb.MultivariateGH(-1, 2, 1, alpha, alpha / 99, cov), None),
        "dirichlet": (hb.Dirichlet(alpha), stats.dirichlet(alpha)),
        "wishart": (hb.InverseWishart(k + 3, cov), stats.invwishart(k + 3, cov)),
        "lkj": (hb.LKJ(2, k), None),
    }
    variables, table = {"rng": rng, "size": size, "alpha": alpha, "cov": cov, "wide": wide, "stats": stats}, []
    for name, (ours, theirs) in dists.items():
        variables |= {name: ours, f"{name}_scipy": theirs, f"{name}_x": ours.rvs(size, rng=1)}
        x = f"{name}_x.T" if name in ("dirichlet", "wishart") else f"{name}_x"
        table.append((f"{name}.logpdf({name}_x)", theirs and f"{name}_scipy.logpdf({x})"))
        table.append((f"{name}.rvs(size, rng=rng)", theirs and f"{name}_scipy.rvs(size or 1, random_state=rng)"))
    variables["counts"] = (counts := hb.Multinomial(50, alpha / alpha.sum())).rvs(size, rng=1)
    variables |= {"multinomial": counts, "multinomial_scipy": stats.multinomial(50, alpha / alpha.sum())}
    table.append(("multinomial.logpmf(counts)", "multinomial_scipy.logpmf(counts)"))
    table.append(("hb.MultivariateNormal(alpha, cov)", "stats.multivariate_normal(alpha, cov)"))
    if large:
        variables |= {"long": hb.MultivariateNormal(0, wide), "long_scipy": stats.multivariate_normal(cov=wide)}
        table.append(("long.logpdf(wide[0])", "long_scipy.logpdf(wide[0])"))
    return variables, table


def conjugate(large):
    """One observation or a million, beside the sums that an update needs."""
    rng, n = np.random.default_rng(1), 10**6 if large else None
    X, cj = rng.normal(size=(n or 1, 8)), hb.conjugate
    variables = {"x": rng.exponential(size=n), "k": rng.binomial(1, 0.4, n), "X": X, "y": X.sum(axis=1)}
    variables["counts"] = rng.multinomial(5, [0.2, 0.3, 0.5], n)
    models = {
        "beta": (cj.BetaBinomial(1, 1), "k", "np.sum(k)"),
        "dirichlet": (cj.DirichletMultinomial([1, 1, 1]), "counts", "scipy.special.gammaln(counts + 1).sum()"),
        "poisson": (cj.GammaPoisson(1, 1), "k", "np.sum(k), scipy.special.gammaln(k + 1).sum()"),
        "exponential": (cj.GammaExponential(1, 1), "x", "np.sum(x)"),
        "mean": (cj.NormalMean(0, 1, 1), "x", "np.mean(x), np.var(x)"),
        "variance": (cj.GIGVariance(1, 1, 1, 0), "x", "np.mean(x), np.var(x)"),
        "spread": (cj.NormalVariance(1, 1), "x", "np.mean(x), np.var(x)"),
        "both": (cj.NormalInverseGamma(0, 1, 1, 1), "x", "np.mean(x), np.var(x)"),
        "wishart": (cj.NormalInverseWishart(np.zeros(8), 1, 10, np.eye(8)), "X", "(Z := X - X.mean(axis=0)).T @ Z"),
        "known": (cj.KnownNoiseRegression(np.zeros(8), 1, 1), "X, y", "np.linalg.lstsq(X, y)"),
        "line": (cj.LinearRegression(np.zeros(8), 1, 1, 1), "X, y", "np.linalg.lstsq(X, y)"),
    }
    table = []
    for name, (state, data, baseline) in models.items():
        variables[name] = state
        table.append((f"{name}.update({data})", baseline))
        table.append((f"{name}.forgetting(0.99).update({data})", baseline))
        uses = "posterior", "log_evidence", f"merge({name})", "predictive(X)" if "y" in data else "predictive()"
        table += [] if large else [f"{name}.update({data}).{use}" for use in uses]
    return variables, table
