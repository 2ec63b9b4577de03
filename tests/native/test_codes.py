import numpy as np
import pandas as pd
import pytest

from hbcore._native.codes import look_up, mark, number_objects, number_rows


@pytest.mark.parametrize(("n", "distinct"), [(0, 1), (1, 1), (500, 7), (5_000, 300), (40_000, 10**9)])
@pytest.mark.parametrize("stride", [1, 2**32])
def test_numbering_is_that_of_pandas(n, distinct, stride):
    values = np.random.default_rng(n).integers(distinct, size=n) * stride
    expected, uniques = pd.factorize(values)
    for codes, firsts in number_rows(values.view(np.uint32).reshape(n, 2)), number_objects(values.tolist()):
        np.testing.assert_array_equal(codes, expected)
        np.testing.assert_array_equal(values[firsts], uniques)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_values_outside_a_table_are_ignored(dtype):
    values = np.array([np.iinfo(dtype).min, -3, -2, 0, 1, np.iinfo(dtype).max], dtype)
    assert mark(values, -2, 3).tolist() == [True, False, True]
    assert look_up(values, np.array([7, 8, 9], np.int32), -2).tolist() == [-1, -1, 7, 9, -1, -1]
