"""One result of each kind that can be saved, and a way to ask any result everything."""

import inspect
import re
import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse, special

import hbcore as hb
from hbcore import conjugate, graphical, statespace
from tests.catalogue import FUNCTIONS as STEPS
from tests.catalogue import MIXED, SAMPLERS, WITHOUT_FIT, pumps, table

SHORT = {"chains": 2, "warmup": 30, "rng": 1}


def every_operation():
    h, rng = hb.Hierarchy(), np.random.default_rng(0)
    centre, scale = h.add("centre", hb.Flat()), h.add("scale", hb.HalfFlat())
    learnt = conjugate.KnownNoiseRegression(0, [1, 1], 1).update(rng.normal(size=(3, 2)), [1, 2, 3]).posterior
    pair, held = h.add("pair", learnt), h.add("held", hb.Normal(0, 1), size=(2, 3))
    label = h.add("label", hb.Categorical(h.add("p", hb.Dirichlet([2, 2]))))
    mixed = sparse.csc_matrix(rng.normal(size=(6, 2)).round()) @ pair + (held.T @ pair)[np.arange(6) % 3]
    mean = centre + np.concatenate([mixed[:4], -hb.stack([pair[label], abs(pair[..., 0])])])
    h.observe("y", hb.Normal(mean, scale), [*rng.normal(size=(4, 6)), [0, None, 1, 0, None, 2]])
    h.observe("v", hb.MultivariateNormal(pair, np.eye(2)), [[1, np.nan], [0, 1]])
    inside = hb.logistic(held.reshape(-1)[None, 1::2].mean(axis=1) + centre)
    h.define(
        "smooth", special.logit(inside) * hb.log(scale) / hb.sqrt(np.log1p(hb.exp(centre))) - np.square(scale) ** 2
    )
    h.define("special", np.logaddexp(np.tanh(centre), special.gammaln(scale)))
    h.define("signs", hb.where(centre < 0, (centre > 1) + (label == 0), (centre <= 1) + (centre >= 1) + (label != 0)))
    small = 0.5 * np.sin(centre) * np.cos(centre)
    for function in np.expm1, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.arcsinh, np.arctanh:
        small = 0.3 * function(small)
    h.define("everyday", np.log2(scale) + np.log10(hb.normal_cdf(small)) + special.log_ndtr(np.clip(centre, -1, 1)))
    h.define("logic", (centre > 0) & ~(label == 0) | (scale > 1))
    states = hb.scan(lambda state, x: 0.5 * state + x, centre, hb.cumsum(hb.softmax(pair)))
    h.define("arrays", hb.logsumexp(states) + hb.cholesky(hb.diag(hb.exp(pair))).sum())
    return h.given(held=rng.normal(size=(2, 3)))


def series():
    days = pd.date_range("2024-03-25", periods=12, tz="Europe/Paris")
    return pd.DataFrame(np.reshape(table().z[:24], (12, 2)), days, ["north", "south"])


def driven(noise=0.5):
    parts = (
        statespace.level(0.3),
        statespace.autoregressive([0.5], 1),
        statespace.regression(table().x.to_numpy()[:20], 0, names="x"),
    )
    return hb.StateSpace.from_parts(*parts, noise_sd=noise, state_input=[[1], [0], [0]], obs_input=0.5)


def smoothed():
    return driven().smooth(series(), inputs=table().se[:12].to_numpy(), many=True)


def cases():
    data = table()[:40]
    return pd.DataFrame({"f": data.f, "yes": data.yes, "third": data.g % 3, "z": (data.z > 0).where(data.z.notna())})


def statistic(x):
    return [np.log(x)]


def log_normaliser(statistics, count):
    return special.gammaln(count) - count * np.log(statistics[0])


def solution(**options):
    data = table()
    Z = sparse.eye_array(12, format="csr")[data.g.to_numpy()]
    return hb.henderson(data.y, np.c_[np.ones(120), data.x], Z, R=data.se, **options)


def _updated(state, *data):
    return lambda: state.update(*data)


_X = np.random.default_rng(0).normal(size=(9, 2))
_LINKS = [("x", "y"), ("y", "z")]
OTHERS = {
    "hierarchy": lambda: every_operation().sample(20, **SHORT),
    "empirical bayes": lambda: pumps().empirical_bayes(),
    "normal approximation": lambda: pumps().given(alpha=0.7).laplace(),
    "gh fit": lambda: hb.GH.fit(table().y, family="nig"),
    "multivariate gh fit": lambda: hb.MultivariateGH.fit(table()[["x", "y"]], family="student_t"),
    "gig fit": lambda: hb.GIG.fit(table().se),
    "autoregression": lambda: hb.GHAutoregression.fit(table().y, family="nig"),
    "variances": lambda: hb.StateSpace.from_parts(statespace.level()).fit(series().north),
    "volatility fit": lambda: hb.StochasticVolatility(table().y, "student_t", regressors=table().x).fit(),
    "volatility forecast": lambda: OTHERS["volatility fit"]().forecast(2, paths=1000, regressors=[0, 1], rng=1),
    "start": lambda: hb.StateSpace.from_parts(statespace.trend(1, 1), noise_sd=1).start().update(2.0),
    "smoothed": smoothed,
    "forecast": lambda: smoothed().last.update([1, 2], inputs=1).forecast(3, inputs=[0, 1, 2]),
    "many series": lambda: driven(None).sample(series(), inputs=np.arange(12), many=True, draws=20, **SHORT),
    "ising": lambda: graphical.Ising([("a", "b", 2), ("c", "a", -1)], 0.3, {"c": 1}).sample(20, **SHORT),
    "table": lambda: graphical.LogLinear([[0, 2, 3], [4, 5, 7]], [0, 1], structural_zeros=[{0: 0, 1: 0}]).fit(),
    "cases": lambda: graphical.LogLinear(cases(), ["f:yes", "yes:z"], None).fit(),
    "dirichlet": lambda: graphical.LogLinear(cases(), ["f:yes", "yes:third"], None).posterior(2),
    "graph": lambda: graphical.GaussianGraph(table(), _LINKS, variables=list("xyz")).fit(),
    "wishart": lambda: graphical.GaussianGraph(table().dropna(), _LINKS, variables=list("zxy")).posterior(mean=1, df=5),
    "exact draws": lambda: graphical.GaussianGraph(_X).posterior().sample(20, rng=1),
    "network": lambda: graphical.BayesianNetwork.learn({"yes": ["third", "f"], "f": "third"}, cases()),
    "sums": lambda: hb.CrossProducts("y ~ f + x + (1 | g)").update(table()),
    "successes": _updated(conjugate.BetaBinomial([1, 2], 3), [[1, 0], [2, 2]], 4),
    "categories": _updated(conjugate.DirichletMultinomial([1, 2, 3]), [4, 0, 1]),
    "rates": _updated(conjugate.GammaPoisson(2, 3), np.ones((2, 3)), 0.5),
    "waits": _updated(conjugate.GammaExponential(2, 3), [0.5, 4]),
    "own family": _updated(conjugate.ExponentialFamily(statistic, log_normaliser, [2], 3), [1.5, 4]),
    "mean": _updated(conjugate.NormalMean(1, 2, 3), _X),
    "variance": _updated(conjugate.NormalVariance(3, 2, 1), _X[0]),
    "gig variance": lambda: conjugate.GIGVariance(1, 2, 3, 4),
    "mean and variance": _updated(conjugate.NormalInverseGamma(1, 2, 3, 4), _X[0]),
    "mean and covariance": _updated(conjugate.NormalInverseWishart(1, 2, 5, np.eye(2)), _X),
    "line": _updated(conjugate.LinearRegression(0, [1, 2], 3, 4), _X, np.arange(9)),
    "line with known noise": _updated(conjugate.KnownNoiseRegression([0, 1], 2, 3), _X, np.arange(9)),
}
FITS = {f"{name} fit": lambda name=name: MIXED[name]().fit() for name in MIXED if name not in WITHOUT_FIT}
POSTERIORS = {f"{name} posterior": partial(sample, 20, **SHORT) for name, sample in SAMPLERS.items()}
RESULTS = OTHERS | FITS | POSTERIORS
FUNCTIONS = {f"{name} posterior": functions for name, functions in STEPS.items()}
FUNCTIONS["own family"] = {"statistic": statistic, "log_normaliser": log_normaliser}

DEAR = ["loo", "confint", "log_evidence"]
_UNASKED = {"save", "seconds", "to_arviz", "draw", "search", "learn", "from_covariance", "from_parts", "log_predictive"}
_UNASKED |= {"influence", "cross_validate"}  # many fits each
_ARGUMENTS = {"draws": 20, "size": 3, "n": 3, "steps": 2, "replicates": 3, "rng": 1}


def answers(result, unasked=()):
    """By name, every public attribute, and what each method gives if it needs nothing or only counts and seeds."""
    found = {"repr": _outcome(partial(repr, result))}
    for name in sorted({name for name in dir(result) if name[0] != "_"} - _UNASKED - set(unasked)):
        found[name] = _outcome(partial(_ask, result, name))
    return found


def _ask(result, name):
    value = getattr(result, name)
    if not inspect.ismethod(value):
        return value
    arguments = _ARGUMENTS.copy()
    if isinstance(result, hb.Posterior):
        arguments["name"] = result.names[-1]
    if hasattr(result, "_form"):
        arguments |= {"weights": np.ones(len(result._form.fixed_names)), "by": "f"}
        arguments |= {"group": result._form.groups[0].factor.name} if result._form.groups else {}
    return value(**{key: x for key, x in arguments.items() if key in inspect.signature(value).parameters})


def _outcome(call):
    try:
        with warnings.catch_warnings(action="ignore"):
            return call()
    except (ValueError, TypeError) as error:
        return error


def assert_same(found, expected, where="", rtol=1e-9):
    same = partial(assert_same, rtol=rtol)
    if hasattr(expected, "elpd_loo"):  # ArviZ's Series of arrays
        return same(np.asarray(found.loo_i), np.asarray(expected.loo_i), where)
    if isinstance(expected, np.ndarray | np.generic | float):
        assert np.shape(found) == np.shape(expected), where
        if np.asarray(expected).dtype.kind != "f":
            return np.testing.assert_array_equal(found, expected, err_msg=where)
        return np.testing.assert_allclose(found, expected, rtol, 1e-3 * rtol, err_msg=where)
    assert type(found) is type(expected), f"{where}: {found!r}"
    if isinstance(expected, pd.DataFrame | pd.Series):
        for ours, theirs in zip(found.axes, expected.axes, strict=True):
            pd.testing.assert_index_equal(ours, theirs, obj=where)
        for ours, theirs in zip(pd.DataFrame(found).items(), pd.DataFrame(expected).items(), strict=True):
            same(np.asarray(ours[1]), np.asarray(theirs[1]), where)
    elif isinstance(expected, Mapping | hb.Posterior):
        assert list(found) == list(expected), where
        for key in expected:
            least = 1e-4 if key == "confint" and rtol > 1e-9 else 0  # a profile's limits come from a search
            assert_same(found[key], expected[key], f"{where}.{key}", max(rtol, least))
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            same(ours, theirs, where)
    elif isinstance(expected, hb.distributions.Distribution):
        same(found.parameters, expected.parameters, where)
    elif rtol >= 1e-4:  # which may tip the last of four printed digits
        ours, theirs = (re.split(r"(\d+\.\d+)", repr(x)) for x in (found, expected))
        assert ours[::2] == theirs[::2], where
        np.testing.assert_allclose(np.array(ours[1::2], float), np.array(theirs[1::2], float), 1e-3, err_msg=where)
    else:
        assert repr(found) == repr(expected), where
