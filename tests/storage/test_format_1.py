"""Files that an earlier hbcore wrote must open, answer as they did, and go on."""

import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore.storage import kinds
from hbcore.storage.values import Reader
from tests.storage.format_1.write import FOLDER, FUNCTIONS, describe, figures
from tests.storage.mutations import read_members

pytestmark = pytest.mark.filterwarnings(
    "ignore::hbcore.ConvergenceWarning", "ignore:.*take over", "error:.*model again"
)
EXPECTED = json.loads((FOLDER / "figures.json").read_text())
PARTS = EXPECTED.pop("parts")


def load(name):
    return hb.load(FOLDER / f"{name}.hb", functions=FUNCTIONS.get(name))


def kinds_in(name):
    return {entry["kind"] for entry in read_members(FOLDER / f"{name}.hb")[0]["objects"]}


@pytest.mark.parametrize("name", EXPECTED)
def test_results_give_their_figures(name):
    found = figures(result := load(name))
    assert repr(result)
    assert EXPECTED[name]
    for figure, values in EXPECTED[name].items():
        assert_allclose(found[figure], values, rtol=1e-4, atol=1e-6, err_msg=figure)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "mcmc.Bookmark" in kinds_in(name)])
def test_chains_go_on_in_the_same_posterior(name):
    """By the share of draws below the old median, which heavy tails cannot upset."""
    post = load(name)
    longer, count = post.extend(200), post.settings["draws"]
    for variable in (name for name in post if post.thinning(name) == longer.thinning(name) == 1):
        below = (longer[variable] <= np.median(post[variable], axis=(0, 1))).astype(float)
        old, new = below[:, :count], below[:, count:]
        error = np.maximum(np.hypot(hb.mcse(old), hb.mcse(new)), 0.02)
        assert (abs(new.mean(axis=(0, 1)) - old.mean(axis=(0, 1))) < 5 * error).all(), variable


def test_a_hierarchy_predicts():
    post = load("hierarchy")
    residuals = post.predict(rng=1)["v"] - post["pair"][:, :, None]  # standard normal
    assert abs(np.mean(residuals**2) - 1) < 5 * np.sqrt(2 / residuals.size)


def test_distributions_and_labels():
    document, members = read_members(FOLDER / "parts.hb")
    parts = Reader(lambda name: np.load(io.BytesIO(members[name])), {}).read_document(document)
    assert list(map(describe, parts)) == PARTS


def test_the_files_cover_every_kind():
    known = {f"{area}.{name}" for area in kinds._AREAS for name in kinds._kinds(area)}
    documents = [read_members(path)[0] for path in FOLDER.parent.glob("format_*/*.hb")]
    assert {entry["kind"] for document in documents for entry in document["objects"]} == known
