"""Every kind of result answers every question alike after a file or a pickle."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hbcore as hb
from hbcore._saveable import Saveable
from hbcore.hierarchy.replay import OPERATIONS
from hbcore.storage.kinds import kind_of
from tests.catalogue import as_stored, assert_same_draws, pumps, table
from tests.storage import results
from tests.storage.results import DEAR, FUNCTIONS, OTHERS, RESULTS, SHORT, answers, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning")
QUICK = [*OTHERS, "slopes fit", "student fit", "serial fit", "counts fit", "iterative fit", "counts posterior"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in RESULTS]
)
def test_all_answers_are_the_same(name, tmp_path):
    result = RESULTS[name]()
    result.save(tmp_path / "result.hb")
    copies = hb.load(tmp_path / "result.hb", functions=FUNCTIONS.get(name)), pickle.loads(pickle.dumps(result))
    unasked = DEAR * (name in QUICK and hasattr(result, "n_obs"))
    expected = answers(result, unasked)
    # A mixed fit is rebuilt from the user's units, and differences or iteration magnify the rounding.
    rtol = 1e-9
    if isinstance(result, hb.mixed.MixedFit):
        rtol = 2e-3 if result._engine.tails else 5e-4 if result._form.predictors else 1e-6
    for each in copies:
        assert_same(answers(each, unasked), expected, rtol=rtol)


def descendants(cls):
    return {cls}.union(*map(descendants, cls.__subclasses__()))


def test_whatever_has_a_save_method_has_a_kind():
    for package in (hb, hb.conjugate, hb.distributions, hb.graphical, hb.statespace, hb.hierarchy, hb.mixed):
        for name in dir(package):
            getattr(package, name)
    classes = descendants(Saveable) | descendants(hb.mcmc.Source)
    lacking = {
        cls.__name__
        for cls in classes
        if cls.__module__.startswith("hbcore")
        and cls.__name__[0] != "_"
        and not getattr(cls, "__abstractmethods__", None)
        if not kind_of(object.__new__(cls))
    }
    assert lacking == {"Saveable", "PlainSource"}


def test_the_example_hierarchy_takes_every_step():
    assert {step.operation for step in results.every_operation()._statement()["steps"]} == set(OPERATIONS)


@pytest.mark.parametrize("through", [as_stored, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_long_chains_of_expressions(through):
    h = hb.Hierarchy()
    x = total = h.add("x", hb.Normal(0, 1))
    for _ in range(1500):
        total = hb.logistic(total) + x
    h.observe("y", hb.Normal(total, 1), 2.0)
    assert through(h).log_joint(x=0.3) == h.log_joint(x=0.3)
    if through is not as_stored:
        assert str(through(total)) == str(total)


def test_nodes_stay_those_of_their_model():
    h = pumps()
    level, theta, h = pickle.loads(pickle.dumps((h.level("alpha", "beta"), h["theta"], h)))
    h.define("total", theta.sum())
    assert level.log_likelihood(alpha=1, beta=2) == pumps().level("alpha", "beta").log_likelihood(alpha=1, beta=2)


def test_a_loaded_state_asks_for_its_functions(tmp_path):
    state = RESULTS["own family"]()
    state.save(tmp_path / "state.hb")
    assert_array_equal(hb.load(tmp_path / "state.hb").statistics, state.statistics)
    with pytest.raises(ValueError, match="needs your function 'statistic'"):
        hb.load(tmp_path / "state.hb").update(2.0)
    merged = hb.load(tmp_path / "state.hb", functions=FUNCTIONS["own family"]).update(2.0).merge(state)
    assert merged.log_evidence == pytest.approx(state.update([2, 1.5, 4]).log_evidence)


def test_a_loaded_filter_goes_on():
    inputs = np.arange(12.0)
    last = as_stored(results.driven().filter(results.series()[:7], inputs=inputs[:7], many=True).last)
    whole = results.driven().filter(results.series(), inputs=inputs, many=True)
    assert_same(last.filter(results.series()[7:], inputs=inputs[7:]).loglik, whole.loglik)


@pytest.mark.parametrize("sample", [hb.GH.sample_posterior, hb.StateSpace.from_parts(hb.statespace.level()).sample])
def test_later_changes_to_the_data_do_not_reach_the_chains(sample):
    y = np.array(table().y)
    post, whole = sample(y, draws=4, **SHORT), sample(y, draws=8, **SHORT)
    y += 10
    assert_same_draws(post.extend(4), whole)
    assert_same_draws(as_stored(post).extend(4), whole)


@pytest.mark.parametrize("options", [{"G": np.eye(12) + 1}, {"G_inv": 2.0, "solver": "iterative"}])
def test_solutions_of_hendersons_equations(options, tmp_path):
    solution = results.solution(**options)
    solution.save(tmp_path / "solution.hb")
    for each in (hb.load(tmp_path / "solution.hb"), pickle.loads(pickle.dumps(solution))):
        assert_same(answers(each), answers(solution))
