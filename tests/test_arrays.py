"""Every array argument of every public call, in every awkward form: the clean array's answer, or a clear refusal."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore as hb
from hbcore import conjugate as cj
from hbcore import distributions as dists
from hbcore import graphical as gm
from hbcore import statespace as ss
from tests.oracles.refusals import refused_clearly

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")

# Whole numbers and eighths, which float32 holds exactly.
RNG = np.random.default_rng(0)
N = 24
GROUP = np.arange(N) % 4 + 1.0
X = np.c_[np.ones(N), RNG.integers(-5, 6, N)]
Y = np.round(10 * RNG.normal(size=N) + 9 * GROUP + 60)
WEIGHT = RNG.integers(1, 4, N).astype(float)
BINARY = RNG.integers(2, size=N).astype(float)
PAIRS = np.round(20 * RNG.standard_t(4, (60, 2)))
DRAWS = np.round(100 * RNG.normal(size=(2, 60, 2)))
TWO, SHARES, COV = np.array([3.0, 4]), np.array([0.25, 0.75]), np.array([[4.0, 1], [1, 3]])
KIN = 2 * np.eye(4) + np.eye(4, k=1) + np.eye(4, k=-1)
GENOTYPES = np.array([[0.0, 1, 2, 1, 0], [1, 1, 0, 2, 1], [2, 0, 1, 1, 2], [0, 2, 1, 0, 1]])
IDS, SIRES, DAMS = np.arange(1.0, 5), np.array([0.0, 0, 1, 1]), np.array([0.0, 0, 2, 3])
TABLE = {"y": Y, "x": X[:, 1], "g": GROUP}
FORMULA = "y ~ x + (1 | g)"
SHORT = {"draws": 8, "warmup": 8, "chains": 1, "rng": 1}


class Case(NamedTuple):
    make: Callable[..., Any]  # takes the arrays
    read: Callable[[Any], Any]  # gives numbers from what was made, perhaps after the arrays have changed
    arrays: dict[str, np.ndarray]
    missing: str  # the arguments in which NaN is a missing value
    pointwise: bool  # whether NaN and infinity may pass through to the result


CASES: dict[str, Case] = {}


def case(name, make, read=lambda made: made, /, *, missing="", pointwise=False, **arrays):
    CASES[name] = Case(make, read, {key: np.array(value, float) for key, value in arrays.items()}, missing, pointwise)


def methods(name, make, names, **arrays):
    """Pointwise methods of one argument."""
    for method in names.split():
        case(f"{name}.{method}", lambda x, method=method: getattr(make(), method)(x), pointwise=True, **arrays)


def draws_and_mean(dist):
    return dist.rvs(rng=1), dist.mean()


# Distributions
for function in hb.log_kv, hb.kv_ratio, hb.log_kv_order_derivative:
    case(function.__name__, function, pointwise=True, nu=TWO, x=COV)
UNIVARIATE = {
    **dict.fromkeys([hb.Normal, hb.LogNormal], "mu sd"),
    **dict.fromkeys([hb.Cauchy, hb.Laplace], "mu scale"),
    **dict.fromkeys([hb.HalfNormal, hb.HalfCauchy], "scale"),
    **dict.fromkeys([hb.InverseGamma, dists.Lomax, hb.Weibull], "shape scale"),
    **dict.fromkeys([hb.Exponential, hb.Poisson], "rate"),
    **dict.fromkeys([hb.Binomial, hb.NegativeBinomial], "n p"),
    **dict.fromkeys([hb.Bernoulli, hb.Categorical], "p"),
    hb.StudentT: "df mu scale",
    hb.HalfStudentT: "df scale",
    hb.Gamma: "shape rate",
    hb.Beta: "a b",
    hb.Uniform: "upper",
    hb.GIG: "lam chi psi",
    hb.GH: "lam chi psi mu beta",
    hb.PolyaGamma: "shape tilt",
    dists.BetaBinomial: "n a b",
}
for kind, names in UNIVARIATE.items():
    given = {name: SHARES if name == "p" else TWO for name in names.split()}
    label, dist = kind.__name__, cache(lambda kind=kind, given=given: kind(**given))
    case(label, kind, lambda dist: (dist.rvs(rng=1), dist.cdf(1)), **given)
    density = "logpmf" if issubclass(kind, dists.Discrete) else "logpdf"
    methods(label, dist, f"cdf sf {density}", x=COV / 8 if kind is hb.Beta else COV - 1)
    methods(label, dist, "ppf interval", x=[SHARES, SHARES / 2])
methods("GIG", lambda: hb.GIG(1, 2, 30), "log_mgf moment", x=COV)
methods("GH", lambda: hb.GH(1, 2, 30), "log_mgf", x=COV)
methods("GH", lambda: hb.GH(1, 2, 30), "value_at_risk expected_shortfall isf", x=0.5 + SHARES / 2)
case("GH.affine", hb.GH(1, 2, 3).affine, draws_and_mean, scale=TWO, shift=TWO)
case("GH.mixing_given", hb.GH(1, 2, 3).mixing_given, draws_and_mean, x=TWO)
case("GH.nig", hb.GH.nig, draws_and_mean, alpha=2 * TWO, beta=TWO, delta=TWO, mu=TWO)
case("GH.from_scipy", hb.GH.from_scipy, draws_and_mean, p=TWO, a=2 * TWO, b=TWO, loc=TWO, scale=TWO)
case("GH.skew_t", hb.GH.skew_t, draws_and_mean, df=2 * TWO, mu=TWO, scale=TWO, beta=TWO)
case("GH.fit", lambda x: hb.GH.fit(x, family="nig"), lambda fit: (fit.loglik, fit.se), x=PAIRS[:, 0])
case("GIG.fit", lambda x: hb.GIG.fit(x, lam=1), lambda fit: (fit.loglik, fit.se), x=Y)
case("GH.posterior", lambda x: hb.GH.sample_posterior(x, family="nig", **SHORT), lambda p: p["mu"], x=PAIRS[:, 0])
case("MultivariateGH.fit", lambda x: hb.MultivariateGH.fit(x, family="nig"), lambda fit: fit.se, x=PAIRS)
case("GHAutoregression.fit", lambda x: hb.GHAutoregression.fit(x, family="nig"), lambda f: f.rho_se, x=Y)
methods("GHAutoregression", lambda: hb.GHAutoregression(hb.GH(-0.5, 1, 1), 0.5), "autocorrelation", x=TWO)
MULTIVARIATE = {
    hb.MultivariateNormal: ({"mean": TWO, "cov": COV}, PAIRS[:3]),
    hb.MultivariateGH: ({"lam": 1, "chi": 2, "psi": 300, "mu": TWO, "beta": TWO, "dispersion": COV}, PAIRS[:3]),
    dists.MultivariateT: ({"df": TWO, "mu": TWO, "dispersion": COV}, PAIRS[:2]),
    hb.InverseWishart: ({"df": 2 * TWO, "scale": COV}, COV),
    hb.Dirichlet: ({"alpha": TWO}, SHARES),
    hb.Multinomial: ({"n": 7, "p": SHARES}, TWO),
    dists.DirichletMultinomial: ({"n": 7, "alpha": TWO}, TWO),
    dists.NormalInverseGamma: ({"mu": TWO, "count": TWO, "shape": TWO, "scale": TWO}, None),
    dists.MultivariateNormalInverseGamma: ({"mu": TWO, "cov": COV, "shape": 3, "scale": 2}, None),
    dists.NormalInverseWishart: ({"mu": TWO, "count": 2, "df": 6, "scale": COV}, None),
}
for kind, (given, point) in MULTIVARIATE.items():
    case(kind.__name__, kind, draws_and_mean, **given)
    if point is not None:
        density = "logpdf" if hasattr(kind, "logpdf") else "logpmf"
        methods(kind.__name__, lambda kind=kind, given=given: kind(**given), density, x=point)
methods("LKJ", lambda: hb.LKJ(2), "logpdf", x=[[1, 0.25], [0.25, 1]])
JOINT = hb.MultivariateGH(**MULTIVARIATE[hb.MultivariateGH][0])
methods("MultivariateGH", lambda: JOINT, "log_mgf", x=SHARES)
case("MultivariateGH.linear", JOINT.linear, draws_and_mean, matrix=COV, shift=TWO)
case("MultivariateGH.portfolio", JOINT.portfolio, draws_and_mean, weights=TWO)
case("MultivariateGH.conditional", lambda values: JOINT.conditional([0], values), draws_and_mean, values=[2])
case("MultivariateGH.mixing_given", JOINT.mixing_given, draws_and_mean, x=COV)


# Conjugate models
def belief(state):
    return state.log_evidence, state.posterior.mean()


for kind, prior, data in [
    (cj.BetaBinomial, {"a": TWO, "b": TWO}, {"successes": COV, "trials": 2 * COV}),
    (cj.DirichletMultinomial, {"alpha": TWO}, {"counts": COV}),
    (cj.GammaPoisson, {"shape": TWO, "rate": TWO}, {"counts": COV, "exposure": COV}),
    (cj.GammaExponential, {"shape": TWO, "rate": TWO}, {"x": COV}),
    (cj.NormalMean, {"mean": TWO, "sd": TWO, "noise_sd": TWO}, {"x": COV}),
    (cj.NormalVariance, {"shape": TWO, "scale": TWO, "mean": TWO}, {"x": COV}),
    (cj.GIGVariance, {"lam": TWO, "chi": TWO, "psi": TWO, "mean": TWO}, {"x": COV}),
    (cj.NormalInverseGamma, {"mean": TWO, "count": TWO, "shape": TWO, "scale": TWO}, {"x": COV}),
    (cj.NormalInverseWishart, {"mean": TWO, "count": 2, "df": 6, "scale": COV}, {"x": PAIRS}),
    (cj.LinearRegression, {"mean": TWO, "cov": COV, "shape": 3, "scale": 2}, {"X": X, "y": Y}),
    (cj.KnownNoiseRegression, {"mean": TWO, "cov": COV, "noise_sd": 2}, {"X": X, "y": Y}),
]:
    case(f"conjugate.{kind.__name__}", kind, lambda state, data=data: belief(state.update(**data)), **prior)
    case(f"conjugate.{kind.__name__}.update", kind(**prior).update, belief, **data)
case("conjugate.predictive", cj.LinearRegression(TWO, COV, 3, 2).predictive, draws_and_mean, X=X)
methods("conjugate", lambda: cj.GammaPoisson(1, 1), "log_predictive", x=TWO)

# Samplers and diagnostics
case("diagnose", hb.diagnose, pointwise=True, draws=DRAWS)
case(
    "metropolis",
    lambda start: hb.metropolis(lambda x: -np.sum(x**2), start, **SHORT),
    lambda post: post["x"],
    start=TWO,
)
case(
    "gibbs",
    lambda x: hb.gibbs({"x": lambda state, rng: state["x"] / 2 + rng.normal(size=2)}, {"x": x}, **SHORT),
    lambda post: post["x"],
    x=TWO,
)
case(
    "bridge_sampling",
    lambda draws: hb.bridge_sampling(draws, lambda x: -np.square(x / 100).sum(axis=1) / 2, rng=1).value,
    draws=DRAWS,
)


# Mixed models
@cache
def fitted():
    return hb.MixedModel(FORMULA, TABLE).fit()


@cache
def sampled():
    return hb.MixedModel(FORMULA, TABLE).sample(**SHORT)


def estimates(model):
    fit = model.fit()
    return fit.fixed, fit.loglik, fit.predict(TABLE)


def solution(found):
    return found.beta, found.u


Z = np.eye(4)[GROUP.astype(int) - 1]
case("henderson", hb.henderson, solution, y=Y, X=X, Z=Z, G=KIN, R=WEIGHT)
case("henderson inverses", lambda **inverses: hb.henderson(Y, X, Z, **inverses), solution, G_inv=KIN, R_inv=WEIGHT)
case("MixedModel", lambda **table: hb.MixedModel(FORMULA, table), estimates, missing="y x g", **TABLE)
for name in "weights", "known_se":
    case(name, lambda **given: hb.MixedModel(FORMULA, TABLE, **given), estimates, missing=name, **{name: WEIGHT})
for family, y in ("binomial", BINARY), ("poisson", Y), ("student_t", Y):
    case(family, lambda y, f=family: hb.MixedModel(FORMULA, TABLE | {"y": y}, family=f), estimates, missing="y", y=y)
case(
    "ar1",
    lambda t: hb.MixedModel("y ~ x", TABLE | {"t": t}, ar1=("t", "g")),
    estimates,
    missing="t",
    t=np.arange(N) // 4,
)
case(
    "CrossProducts",
    lambda **table: hb.CrossProducts(FORMULA).update(table),
    lambda sums: estimates(sums.model()),
    missing="y x g",
    **TABLE,
)
case("given", lambda v: hb.MixedModel(FORMULA, TABLE).fit(given={"var_g": v, "sigma": 2}), lambda f: f.se, v=[[3]])
case("refit", lambda y: fitted().refit(y), lambda fit: (fit.fixed, fit.residuals()), y=Y[::-1])
case("contrast", lambda weights: fitted().contrast(weights), weights=COV)
case("marginal_means", lambda x: fitted().marginal_means("x", at={"x": x}).table, x=TWO)
for name, result in ("fit", fitted), ("posterior", sampled):
    case(f"{name}.predict", lambda r=result, **table: r().predict(table), missing="x g", x=X[:, 1], g=GROUP)
    case(f"{name}.simulate", lambda weights, r=result: r().simulate(2, TABLE, weights=weights, rng=1), weights=WEIGHT)
case("summary", lambda quantiles: sampled().summary("beta", quantiles=quantiles), quantiles=SHARES)
case("expected_squared_error", lambda x: sampled().expected_squared_error("beta", x), x=TWO)


# Relations
def in_a_model(relation):
    return hb.MixedModel(FORMULA, TABLE, relations={"g": relation}).fit(given={"var_g": 3, "sigma": 2}).random["g"]


PEDIGREE = hb.Pedigree(IDS, SIRES, DAMS)
case(
    "Pedigree", hb.Pedigree, lambda pedigree: pedigree.inbreeding, missing="sires dams", ids=IDS, sires=SIRES, dams=DAMS
)
case("Pedigree.dot", PEDIGREE.dot, values=GENOTYPES)
case("Pedigree.relationship", PEDIGREE.relationship, ids=TWO)
case("Pedigree.prune", PEDIGREE.prune, lambda pedigree: pedigree.inbreeding, ids=TWO)
case("Relationship", hb.Relationship, in_a_model, ids=IDS, covariance=KIN)
case("Relationship precision", lambda precision: hb.Relationship(IDS, precision=precision), in_a_model, precision=KIN)
case(
    "Relationship.from_graph",
    lambda adjacency: hb.Relationship.from_graph(adjacency=adjacency, ids=IDS, dependence=0.5),
    in_a_model,
    adjacency=KIN - 2 * np.eye(4),
)
GENOMIC = hb.GenomicRelationship(GENOTYPES, IDS, frequencies=0.375)
case(
    "GenomicRelationship",
    lambda genotypes, frequencies: hb.GenomicRelationship(genotypes, IDS, frequencies=frequencies),
    lambda genomic: (in_a_model(genomic), genomic.frequencies),
    missing="genotypes",
    genotypes=GENOTYPES,
    frequencies=np.full(5, 0.375),
)
case("marker_effects", GENOMIC.marker_effects, breeding_values=IDS)
case("SingleStep", hb.SingleStep(PEDIGREE, GENOMIC, blend=0.1, tune=False).marker_effects, breeding_values=IDS)


# Hierarchies
def hierarchy(y=Y, X=X, x=WEIGHT, sd=TWO):
    model = hb.Hierarchy()
    beta = model.add("beta", hb.Normal(0, sd), size=2)
    model.observe("y", hb.Normal(X @ beta + beta[0] * x + hb.constant(x), 10), y)
    return model


case("Hierarchy", hierarchy, lambda model: model.sample(**SHORT)["beta"], missing="y", y=Y, X=X, x=WEIGHT, sd=TWO)
case("Hierarchy.log_joint", hierarchy().log_joint, pointwise=True, beta=TWO)
case("Hierarchy.given", hierarchy().given, lambda model: model.log_joint(), beta=TWO)
case("Level", lambda beta: hierarchy().level("beta").log_likelihood(beta=beta).value, pointwise=True, beta=TWO)

# State-space models
MATRICES = {
    "transition": COV / 8,
    "observation": COV,
    "state_cov": COV,
    "obs_cov": COV,
    "initial_mean": TWO,
    "initial_cov": COV,
    "state_input": COV,
    "obs_input": COV,
}
SYSTEM, LEVEL = hb.StateSpace(**MATRICES), hb.StateSpace.from_parts(ss.level())
SERIES = {"missing": "y", "y": PAIRS[:6], "inputs": PAIRS[6:12]}
case("StateSpace", hb.StateSpace, lambda model: model.smooth(PAIRS, inputs=PAIRS).mean, **MATRICES)
for method in SYSTEM.filter, SYSTEM.smooth, SYSTEM.start().filter:
    case(method.__qualname__, method, lambda states: (states.mean, states.cov, states.loglik), **SERIES)
case("StateSpace.loglik", SYSTEM.loglik, **SERIES)
case("StateSpace.draw_states", lambda **given: SYSTEM.draw_states(draws=2, rng=1, **given), **SERIES)
case(
    "StateSpace.forecast",
    lambda y, inputs: SYSTEM.forecast(y, 2, inputs=inputs).mean,
    **SERIES | {"inputs": PAIRS[:8]},
)
case(
    "FilterState.update",
    SYSTEM.start().update,
    lambda s: s.forecast(1, inputs=[TWO]).mean,
    missing="y",
    y=TWO,
    inputs=TWO,
)
case(
    "FilterState.forecast",
    lambda inputs: SYSTEM.start().update(TWO, inputs=TWO).forecast(2, inputs=inputs).mean,
    inputs=COV,
)
case("StateSpace.fit", LEVEL.fit, lambda fit: fit.loglik, missing="y", y=Y)
case("StateSpace.sample", lambda y: LEVEL.sample(y, **SHORT), lambda post: post.summary()["mean"], missing="y", y=Y)
for part, given in (ss.regression, {"x": X}), (ss.autoregressive, {"coefficients": SHARES / 2}):
    case(
        part.__name__,
        lambda part=part, **given: part(**given, sd=1),
        lambda part: hb.StateSpace.from_parts(part, noise_sd=1).loglik(Y),
        **given,
    )

# Graphical models
case("LogLinear", lambda data: gm.LogLinear(data, [[0], [1]]), lambda model: model.fit().deviance, data=COV)
case(
    "LogLinear counts",
    lambda Freq: gm.LogLinear({"a": GROUP, "b": BINARY, "Freq": Freq}, [["a"], ["b"]], counts="Freq"),
    lambda model: model.fit().deviance,
    Freq=WEIGHT,
)
case("GaussianGraph", lambda data: gm.GaussianGraph(data, []), lambda m: m.fit().loglik, missing="data", data=PAIRS)
case(
    "GaussianGraph.from_covariance",
    lambda cov, mean: gm.GaussianGraph.from_covariance(cov, 20, [], mean=mean),
    lambda model: (model.fit().loglik, model.fit().mean),
    cov=COV,
    mean=TWO,
)
case(
    "BayesianNetwork",
    lambda a, b: gm.BayesianNetwork([("a", "b")], {"a": a, "b": b}),
    lambda network: network.probability({"b": 1}),
    a=SHARES,
    b=[SHARES, SHARES[::-1]],
)
case(
    "BayesianNetwork.learn",
    lambda **data: gm.BayesianNetwork.learn([("a", "b")], data, rng=1, max_iterations=3).loglik,
    missing="a b",
    a=GROUP,
    b=BINARY,
)
case("Ising", gm.Ising, lambda field: field.log_partition(), graph=KIN - 2 * np.eye(4), field=IDS)
case("Potts", lambda field: gm.Potts([(0, 1)], 2, field=field), lambda field: field.log_partition(), field=COV)


def flat(result):
    if isinstance(result, dict):
        result = tuple(result.values())
    if isinstance(result, tuple):
        return np.concatenate(list(map(flat, result)))
    return np.array(result, float).ravel()


def clean(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def outcome(call, name, array):
    """The numbers, or None for a clear refusal."""
    with refused_clearly({name: array}):
        return flat(call.read(call.make(**clean(call.arrays) | {name: array})))
    return None


def read_only(array):
    return np.frombuffer(array.tobytes()).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(bytearray(b"x" + array.tobytes()), offset=1).reshape(array.shape)


FORMS = {
    "plain": np.array,
    "read-only": read_only,
    "unaligned": unaligned,
    "strided": lambda array: np.stack([-array, array], axis=-1)[..., 1],
    "reversed": lambda array: np.flip(np.flip(array).copy()) if array.ndim else array.copy(),
    "Fortran": lambda array: np.array(array, order="F"),
    "big-endian": lambda array: array.astype(">f8"),
    "float32": lambda array: array.astype(np.float32),
    "integer": lambda array: array.astype(">i2" if (array % 1 == 0).all() else float),
    "unsigned": lambda array: array.astype(np.uint8 if np.isin(array, range(256)).all() else float),
    "nothing masked": lambda array: np.ma.array(array, mask=False, copy=True),
}


@pytest.mark.parametrize("label", CASES)
def test_any_layout_gives_one_answer_and_stays_the_callers(label):
    call = CASES[label]
    want = flat(call.read(call.make(**clean(call.arrays))))
    assert np.isfinite(want).any()
    for form, convert in FORMS.items():
        arrays = {name: convert(array) for name, array in call.arrays.items()}
        made = call.make(**arrays)
        for name, array in arrays.items():
            assert_array_equal(array, call.arrays[name], f"{form} {name} was changed")
            if form != "read-only":
                array[...] = 1
        assert_allclose(flat(call.read(made)), want, rtol=1e-7, atol=1e-12, err_msg=form)


def test_genotypes_are_not_copied_but_a_change_is_noticed():
    genotypes = GENOTYPES.copy()
    genomic = hb.GenomicRelationship(genotypes, IDS, frequencies=0.375)
    genotypes[[0, 1], 0] = genotypes[[1, 0], 0]
    with pytest.raises(ValueError, match="genotypes have changed"):
        genomic.marker_effects(IDS)


def test_a_point_at_infinity_has_no_density():
    for dist in hb.MultivariateNormal(TWO, COV), dists.MultivariateT(3, TWO, COV), JOINT:
        assert_array_equal(dist.logpdf([[1, np.inf], [np.inf, np.inf], [np.nan, 1]]), [-np.inf, -np.inf, np.nan])


def with_last(array, value):
    changed = array.astype(type(value))
    changed.flat[-1] = value
    return changed


@pytest.mark.parametrize(("label", "name"), [(label, name) for label in CASES for name in CASES[label].arrays])
def test_bad_values_are_refused_or_show(label, name):
    call = CASES[label]
    array = call.arrays[name]
    assert outcome(call, name, with_last(array, 1j)) is None, "an imaginary part was ignored"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        gap = outcome(call, name, with_last(array, np.nan))
        masked = outcome(call, name, np.ma.array(array, mask=np.isnan(with_last(array, np.nan))))
        if name in call.missing.split():
            assert gap is not None
            assert_array_equal(masked, gap)
        else:
            assert masked is None, "a mask was ignored"
            assert gap is None or (call.pointwise and not np.isfinite(gap).all()), "NaN gave a number"
        for infinity in np.inf, -np.inf:
            assert outcome(call, name, with_last(array, infinity)) is None or call.pointwise, "infinity was accepted"
        if array.ndim:
            for misshapen in np.array(array.flat[0]), array[:0], array[..., :0], array[..., None, None]:
                outcome(call, name, misshapen)
