"""A Gaussian model of a Dask DataFrame, on a cluster of processes on this machine."""

import os

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream
from numpy.testing import assert_allclose

import hbcore as hb

FORMULA = "y ~ x + f + (x | g) + (1 | h)"


def simulate(n=40_000):
    """Sorted by f, so that most partitions lack most of its levels."""
    rng = np.random.default_rng(0)
    g, h, x, u = rng.integers(30, size=n), rng.integers(8, size=n), rng.normal(size=n), rng.normal(size=(3, 30))
    y = 1e9 + u[0, g] + u[1, g] * x + u[2, h] + rng.normal(size=n)
    f, x[::50] = np.repeat(list("dbca"), n // 4), np.nan
    return pd.DataFrame({"y": y, "x": x, "f": f, "g": g, "h": h, "w": rng.gamma(2, size=n), "unused": 0})


DATA = simulate()


def fit(data):
    return hb.MixedModel(FORMULA, data, weights="w").fit()


@pytest.fixture
def client(dask_client):
    """The settings name no client, because Dask pickles them when it starts a worker again."""
    with dask.config.set(scheduler="distributed"), dask_client.as_current():
        yield dask_client


def test_partitions_reduce_to_the_fit_of_one_table_on_the_workers(client):
    frame = dd.from_pandas(DATA, npartitions=11)
    with get_task_stream(client) as stream:
        ours = fit(frame)
    whole = fit(DATA)
    assert_allclose(ours.loglik, whole.loglik, rtol=0, atol=1e-5)
    assert_allclose(ours.predict(DATA) - 1e9, whole.predict() - 1e9, atol=1e-5)
    assert ours.fixed.index.equals(whole.fixed.index)
    assert sum("_with_table" in str(task["key"]) for task in stream.data) == 11


def test_a_worker_that_dies_costs_no_bit(client, tmp_path):
    marker, parent = tmp_path / "died", os.getpid()

    def die_once(part):
        if os.getpid() != parent and len(part) and part.index[0] >= 30_000 and not marker.exists():
            marker.touch()
            os._exit(1)
        return part

    frame = dd.from_pandas(DATA, npartitions=11)
    unbroken, broken = fit(frame), fit(frame.map_partitions(die_once, meta=frame._meta))
    assert marker.exists()
    assert broken.loglik == unbroken.loglik
    assert broken.fixed.equals(unbroken.fixed)


def test_a_fault_on_a_worker_names_its_partition(client):
    frame = dd.from_pandas(DATA.assign(w=np.where(DATA.index == 39_999, -1, 1)), npartitions=4)
    with pytest.raises(ValueError, match=r"(?s)weights must be positive.*partition 3"):
        fit(frame)
