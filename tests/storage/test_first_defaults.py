"""A posterior keeps the default priors under which it was drawn."""

import json
import pickle

import numpy as np
import pytest

import hbcore as hb
from hbcore.storage import mixed
from tests.storage.first_defaults.write import FOLDER, models

pytestmark = pytest.mark.filterwarnings(
    "ignore::hbcore.ConvergenceWarning", "ignore:There is separation", "ignore:.*take over"
)
PRIORS = json.loads((FOLDER / "priors.json").read_text())


@pytest.mark.parametrize("name", PRIORS)
def test_an_earlier_posterior_prints_its_priors_and_goes_on_under_them(name, tmp_path):
    post = hb.load(FOLDER / f"{name}.hb")
    assert post.priors == PRIORS[name] != models()[name].priors
    post.save(tmp_path / "again.hb")
    longer = pickle.loads(pickle.dumps(hb.load(tmp_path / "again.hb"))).extend(400)
    assert longer.priors == PRIORS[name]
    for variable in {"beta", "sd_g", "sigma"} & set(post):
        below = (longer[variable] <= np.median(post[variable], axis=(0, 1))).astype(float)
        old, new = below[:, :200], below[:, 200:]
        assert (abs(new.mean(axis=(0, 1)) - 0.5) < 4.5 * np.hypot(hb.mcse(old), hb.mcse(new))).all(), variable


def test_a_new_posterior_keeps_the_present_defaults_and_later_ones_are_refused(tmp_path, monkeypatch):
    post = models()["binary"].sample(20, chains=1, rng=1)
    post.save(tmp_path / "now.hb")
    assert hb.load(tmp_path / "now.hb").priors == post.priors
    with monkeypatch.context() as patch:
        patch.setattr(mixed, "_DEFAULTS", 99)
        post.save(tmp_path / "later.hb")
    with pytest.raises(ValueError, match="later version"):
        hb.load(tmp_path / "later.hb")
