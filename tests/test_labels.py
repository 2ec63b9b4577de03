"""Inputs with an index are joined by label or refused."""

import numpy as np
import pandas as pd
import pytest

from hbcore._labels import in_order_of, joined

SERIES = pd.Series([10.0, 20.0, 30.0], ["a", "b", "c"])


def test_rows_are_reordered_and_extra_rows_left_out():
    assert in_order_of(pd.Index(["c", "a"]), SERIES, "weights", "data").tolist() == [30, 10]


def test_equal_indexes_may_repeat_a_label_and_arrays_go_by_position():
    repeated, array = SERIES.set_axis([0, 0, 1]), np.arange(3)
    assert in_order_of(pd.Index([0, 0, 1]), repeated, "weights", "data") is repeated
    assert in_order_of(SERIES.index, array, "weights", "data") is array


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", "d"], "weights lacks d"), (["a", "a"], "that of data repeats a"), ([("a", 1), ("b", 1)], "weights lacks")],
)
def test_labels_that_cannot_be_matched_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        in_order_of(pd.Index(labels), SERIES, "weights", "data")


def test_peers_are_joined_and_none_loses_rows():
    index, values = joined({"w": [1, 2, 3], "x": SERIES, "y": SERIES[::-1]})
    assert index.tolist() == ["a", "b", "c"]
    assert values["y"].tolist() == [10, 20, 30]
    with pytest.raises(ValueError, match="'x' lacks c"):
        joined({"x": SERIES[:2], "y": SERIES})
