"""Like things take like arguments, and every public name explains itself."""

import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import numpy as np
import pytest

import hbcore as hb
from hbcore import graphical, storage
from hbcore._fits import Fitted
from hbcore._saveable import Saveable
from tests.storage.results import RESULTS
from tests.storage.test_every_kind import descendants

for module in pkgutil.iter_modules(storage.__path__):  # which import every class that can be saved
    import_module(f"hbcore.storage.{module.name}")

PACKAGES = [hb, hb.conjugate, hb.datasets, hb.distributions, hb.graphical, hb.plots, hb.statespace]
EXPORTED = {getattr(package, name) for package in PACKAGES for name in getattr(package, "__all__", ())}
CLASSES = {cls for cls in EXPORTED | descendants(Saveable) if inspect.isclass(cls) and cls.__name__[0] != "_"}
CLASSES = {cls for cls in CLASSES if cls.__module__.startswith("hbcore")}


def members(cls):
    for name, member in inspect.getmembers(cls):
        if name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property | cached_property)):
            yield name, member


def signatures():
    functions = {function.__name__: function for function in EXPORTED if inspect.isfunction(function)}
    for cls in CLASSES:
        for name, member in members(cls):
            if inspect.isfunction(member) or inspect.ismethod(member):
                functions[f"{cls.__name__}.{name}"] = member
    return {name: inspect.signature(function).parameters for name, function in functions.items()}


def test_every_public_name_has_a_docstring():
    lacking = [thing.__name__ for thing in EXPORTED | CLASSES if not thing.__doc__]
    for cls in CLASSES:
        for name, _ in members(cls):
            if not any(vars(base)[name].__doc__ for base in cls.__mro__ if name in vars(base)):
                lacking.append(f"{cls.__name__}.{name}")
    assert not lacking


@pytest.mark.parametrize("argument", ["rng", "executor", "ax"])
def test_common_arguments_have_one_default(argument):
    assert {taken[argument].default for taken in signatures().values() if argument in taken} == {None}


def test_rng_is_always_a_keyword():
    kinds = {taken["rng"].kind for taken in signatures().values() if "rng" in taken}
    assert kinds == {inspect.Parameter.KEYWORD_ONLY}


def test_samplers_take_their_data_then_draws_then_keywords():
    ends = (".sample", ".sample_posterior", "metropolis", "gibbs")
    samplers = {name: taken for name, taken in signatures().items() if name.endswith(ends)}
    assert len(samplers) >= 10
    for name, taken in samplers.items():
        last = [each for each in taken.values() if each.kind is each.POSITIONAL_OR_KEYWORD][-1]
        assert (last.name, last.default) == ("draws", 1000), name


@pytest.mark.parametrize(
    "name",
    ["slopes fit", "gh fit", "autoregression", "variances", "table", "graph", "network", "empirical bayes"],
)
@pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
def test_every_fit_has_a_summary(name):
    fit = RESULTS[name]()
    assert isinstance(fit, Fitted)
    assert fit.converged in (True, False)
    assert str(fit.summary()) == str(fit)


def test_criteria_of_a_table():
    counts = np.array([[10, 20, 5], [7, 9, 30]])
    fit = graphical.LogLinear(counts, [0, 1]).fit()
    loglik = np.sum(counts * np.log(np.outer(counts.sum(axis=1), counts.sum(axis=0)) / 81**2))
    assert (fit.n_obs, fit.n_parameters) == (81, 1 + 2)
    assert (fit.aic, fit.bic) == pytest.approx((6 - 2 * loglik, 3 * np.log(81) - 2 * loglik))


def test_criteria_of_a_graph():
    x = np.random.default_rng(0).normal(size=(30, 3))
    fit = graphical.GaussianGraph(x, [(0, 1)]).fit()
    log_determinant = np.linalg.slogdet(np.cov(x[:, :2].T, bias=True))[1] + np.log(x[:, 2].var())
    assert (fit.n_obs, fit.n_parameters) == (30, 3 + 3 + 1)
    assert fit.aic == pytest.approx(14 + 30 * (log_determinant + 3 * np.log(2 * np.pi * np.e)))
