"""A model that version 0.1.0 saved encodes new data as it did then."""

import json

import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from tests.storage.first_formulas.write import HERE, figures, table

FIGURES = json.loads((HERE / "figures.json").read_text())


@pytest.mark.parametrize("name", ["rows", "chunks"])
def test_fits_mean_what_they_did_also_once_saved_again(name, tmp_path):
    fit = hb.load(HERE / f"{name}.hb")
    fit.save(tmp_path / "again.hb")
    for each in fit, hb.load(tmp_path / "again.hb"):
        assert_allclose(figures(each), FIGURES[name], atol=1e-9)


def test_sums_read_further_rows_as_they_did():
    sums = hb.load(HERE / "sums.hb")
    assert sums.update(table()[45:]).model().fit().fixed.to_dict() == pytest.approx(FIGURES["sums"], rel=1e-5)
    with pytest.raises(ValueError, match=r"in one chunk and|read this formula differently"):
        sums.merge(hb.CrossProducts(sums.formula).update(table()))
