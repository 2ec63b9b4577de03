"""Returns: volatility, generalised hyperbolic models and measures of risk."""

import numpy as np
import pandas as pd

import hbcore as hb
from bench.calls import Fresh, lazily


def volatility(large):
    """200 or 5,000 returns."""
    import polars as pl
    import pyarrow as pa

    rng, n = np.random.default_rng(1), 5000 if large else 200
    h = np.convolve(rng.normal(0, 0.25, n + 100), 0.95 ** np.arange(101), "valid")
    y = pd.Series(np.exp(h / 2) * rng.standard_t(9, n), pd.bdate_range("2000", periods=n))
    model = hb.StochasticVolatility(y[:-5], errors="student_t", leverage=True)
    variables = {"y": y, "polars": pl.Series(y.to_numpy()), "arrow": pa.array(y), "model": model}
    variables |= {"post": lazily(lambda: model.sample(250, rng=1, progress=False)), "fit": lazily(model.fit)}
    return variables, [
        *(f"hb.StochasticVolatility({kind})" for kind in ("y", "polars", "arrow")),
        "model.fit().se",
        "model.sample(250, rng=1, progress=False)",
        "str(fit)",
        "str(post)",
        "post.volatility()",
        "post.forecast(10, rng=1).expected_shortfall(0.975)",
        ("post.update(y[-5:], rng=1, progress=False)", "model.sample(250, rng=1, progress=False)"),
        "post.save('volatility.hb'), hb.load('volatility.hb')",
    ]


def returns(large):
    """200 returns of 3 assets, or 20,000 of 20."""
    n, k = (20_000, 20) if large else (200, 3)
    many = hb.MultivariateGH(-1, 2, 0.5, mu=0.1, beta=np.linspace(-0.1, 0, k), dispersion=0.5 + 0.5 * np.eye(k))
    table, process = pd.DataFrame(many.rvs(n, rng=1)), hb.GHAutoregression(hb.GH.nig(2, 0.5, 1), rho=0.7)
    variables = {"many": many, "table": table, "x": table[0], "one": Fresh(lambda: many.marginal(0)), "n": n}
    variables |= {"process": process, "path": process.simulate(n, rng=1), "weights": np.full(k, 1 / k)}
    variables["w"] = hb.GIG(-1.3, 2, 0.5).rvs(n, rng=1)
    return variables, [
        "hb.GH.fit(x).se",
        "hb.GIG.fit(w).se",
        "hb.MultivariateGH.fit(table).se",
        "hb.GH.sample_posterior(x[:2000], 250, family='nig', rng=1, progress=False).dist.value_at_risk(0.99)",
        "hb.MultivariateGH.sample_posterior(table[:500], 250, rng=1, progress=False)",
        "hb.GHAutoregression.fit(path[:2000], family='nig')",
        "process.simulate(n, rng=1)",
        "process.innovations(n, rng=1), process.autocorrelation(range(20))",
        "one.value_at_risk(0.99), one.expected_shortfall(0.975)",
        "one.skewness(), one.kurtosis(), one.mgf(0.1), one.affine(2, 1)",
        "one.mixing_given(x).mean()",
        "many.mixing_given(table).mean_log()",
        "many.conditional([0], [-3.0]), many.linear(np.eye(len(weights))[:2])",
        "many.portfolio(weights).expected_shortfall(0.975)",
        "many.risk_contributions(weights, 0.975)",
        "many.least_shortfall(0.975)",
        "hb.backtest(x, 3.0, level=0.95)",
        ("hb.log_kv(1.3, w)", "np.log(scipy.special.kv(1.3, w))"),
        ("hb.kv_ratio(1.3, w)", "scipy.special.kve(2.3, w) / scipy.special.kve(1.3, w)"),
        "hb.log_kv_order_derivative(1.3, w)",
        "hb.PolyaGamma(1, x.to_numpy()).rvs(rng=1)",
    ]
