"""Writing to what a result returns either fails or leaves the result as it was."""

from contextlib import suppress
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest

from tests.catalogue import genomic, herd
from tests.storage.results import DEAR, OTHERS, RESULTS, answers, assert_same, solution

CASES = {
    **OTHERS,
    **{name: RESULTS[name] for name in ["slopes fit", "traits fit", "student fit", "counts fit", "maternal fit"]},
    **{f"{name} posterior": RESULTS[f"{name} posterior"] for name in ["student", "pumps", "gh", "random walk"]},
    "means": lambda: RESULTS["regression fit"]().marginal_means("f"),
    "posterior means": lambda: RESULTS["regression posterior"]().marginal_means("f"),
    "pedigree": lambda: deepcopy(herd().pedigree),
    "genomic": genomic,
    "henderson": lambda: solution(G=1.0),
}


def is_plain(value):
    return isinstance(value, np.ndarray | pd.Series | pd.DataFrame | dict | list | tuple | str | float | int)


def overwrite(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            overwrite(item)
        if not isinstance(value, tuple):
            value.clear()
    elif isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        with suppress(ValueError, TypeError):
            (value if isinstance(value, np.ndarray) else value.iloc)[...] = 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_a_result_that_was_written_to_gives_the_same_answers(name):
    result, unasked = CASES[name](), DEAR + ["to_frame"] * (name == "pedigree")  # text with NaN does not compare
    found = {key: value for key, value in answers(result, unasked).items() if is_plain(value)}
    before = deepcopy(found)
    overwrite(list(found.values()))
    again = answers(result, unasked)
    assert_same({key: again[key] for key in before}, before, name)


@pytest.mark.parametrize(
    ("name", "attribute"), [("slopes fit", "fixed"), ("graph", "loglik"), ("smoothed", "mean"), ("gig fit", "se")]
)
def test_an_estimate_cannot_be_replaced(name, attribute):
    with pytest.raises(AttributeError):
        setattr(CASES[name](), attribute, 0)
