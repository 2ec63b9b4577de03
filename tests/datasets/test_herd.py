import numpy as np
import pandas as pd
import pytest

import hbcore as hb
from hbcore.relations import resolve


def assert_covariance(sample, expected):
    """Of independent rows with mean zero, within five standard errors."""
    expected, sample = np.asarray(expected), np.asarray(sample)
    errors = np.sqrt((np.outer(expected.diagonal(), expected.diagonal()) + expected**2) / len(sample))
    assert (abs(sample.T @ sample / len(sample) - expected) < 5 * errors).all()


@pytest.mark.parametrize("overlap", [1, 3])
def test_values_and_records_have_the_stated_covariances(overlap):
    options = {"maternal": 0.1, "genetic_correlation": 0.6, "residual_correlation": -0.3, "lactations": 2}
    herd = hb.datasets.simulate_herd(60_001, generations=8, n_sires=2, overlap=overlap, rng=overlap, **options)
    assert herd.pedigree.inbreeding.mean() > 0.02
    root = resolve(herd.pedigree, [1], name="animal").root
    sd = np.sqrt([0.3 * 25, 0.3 * 0.04, 0.1 * 25])
    assert_covariance(root @ herd.breeding_values.to_numpy() / sd, [[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]])

    records, values, fixed = herd.records.dropna(), herd.breeding_values, herd.truth["fixed"]
    x = np.column_stack([np.ones(len(records)), records["diet"] == "supplement", records["lactation"]])
    rest = records[["milk", "fat"]] - x @ fixed.to_numpy() - values.loc[records["animal"], ["milk", "fat"]].to_numpy()
    rest["milk"] -= values.loc[records["dam"], "maternal"].to_numpy()
    rest = (rest - rest.groupby(records["herd"]).transform("mean")).to_numpy() / [5, 0.2]
    residual = np.array([[0.5, -0.3 * 0.3**0.5], [-0.3 * 0.3**0.5, 0.6]])
    assert_covariance(rest.reshape(-1, 4), np.kron(np.eye(2), residual) + np.kron(np.ones((2, 2)), 0.1 * np.eye(2)))


def test_markers_are_inherited_and_add_up_to_the_breeding_values():
    herd = hb.datasets.simulate_herd(200, n_markers=20_000, rng=1)
    offsets = herd.genotypes @ herd.truth["marker_effects"] - herd.breeding_values
    assert np.ptp(offsets.to_numpy()) < 1e-9
    founders = herd.genotypes.iloc[:40].mean() / 2
    g, a = hb.GenomicRelationship(herd.genotypes, frequencies=founders).to_frame(), herd.pedigree.relationship()
    centring = np.eye(200) - 1 / 200
    assert abs(centring @ (g - a).to_numpy() @ centring).max() < 0.08


def test_a_seed_repeats_and_bad_arguments_are_named():
    pd.testing.assert_frame_equal(*(hb.datasets.simulate_herd(rng=3).records for _ in range(2)))
    assert len(hb.datasets.simulate_herd(3, generations=1).records) == 1
    for name, value in [("n_animals", 3), ("heritability", 1), ("n_sires", 999), ("genetic_correlation", 2)]:
        with pytest.raises(ValueError, match=name):
            hb.datasets.simulate_herd(**{name: value})
