import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from hbcore._native.base.codes import look_up, mark, number_objects, number_rows, number_text


@pytest.mark.parametrize(("n", "distinct"), [(0, 1), (1, 1), (500, 7), (5_000, 300), (40_000, 10**9)])
@pytest.mark.parametrize("stride", [1, 2**32])
def test_numbering_is_that_of_pandas(n, distinct, stride):
    values = np.random.default_rng(n).integers(distinct, size=n) * stride
    expected, uniques = pd.factorize(values)
    for codes, firsts in number_rows(values.view(np.uint8).reshape(n, 8)), number_objects(values.tolist()):
        np.testing.assert_array_equal(codes, expected)
        np.testing.assert_array_equal(values[firsts], uniques)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_values_outside_a_table_are_ignored(dtype):
    values = np.array([np.iinfo(dtype).min, -3, -2, 0, 1, np.iinfo(dtype).max], dtype)
    assert mark(values, -2, 3).tolist() == [True, False, True]
    assert look_up(values, np.array([7, 8, 9], np.int32), -2).tolist() == [-1, -1, 7, 9, -1, -1]


@pytest.mark.parametrize("layout", [pa.string(), pa.large_string(), pa.string_view(), "polars"], ids=str)
def test_text_is_read_through_slices_chunks_and_nulls(layout):
    rng = np.random.default_rng(0)
    texts = [None, *("".join(rng.choice(["a", "b", "é"], size)) for size in rng.integers(0, 20, 3000))]
    texts += ["\0" * size for size in range(20)] + ["a" * i + "b" + "a" * (n - i) for n in range(30) for i in range(n)]
    texts = [texts[i] for i in rng.integers(len(texts), size=20_000)] + [None, ""]
    parts = texts[:7001], [], texts[7001:]
    if layout == "polars":
        column = pl.concat([pl.Series(part, dtype=pl.String) for part in parts], rechunk=False)
    else:
        column = pa.chunked_array(parts, layout)
    codes, labels = number_text(column[3:])
    assert labels.tolist() == [text for text in dict.fromkeys(texts[3:]) if text is not None]
    assert np.where(codes < 0, None, labels[codes]).tolist() == texts[3:]
    assert [len(part) for part in number_text(column[:0])] == [0, 0]


def test_only_text_is_read_as_text():
    with pytest.raises(TypeError, match="not text"):
        number_text(pl.Series([1, 2]))
