"""Tables of every kind, missing values and levels."""

import datetime
import re
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hbcore
from hbcore.formula import build_design
from tests.catalogue import as_stored


def chunked(frame):
    return pa.concat_tables(pa.Table.from_pandas(part, preserve_index=False) for part in (frame[:20], frame[20:]))


CONVERSIONS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "pandas on arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars categorical": lambda frame: pl.from_pandas(frame).cast({pl.String: pl.Categorical}),
    "arrow": chunked,
    "arrow views": lambda frame: pa.table(pl.from_pandas(frame)),
    "narwhals": lambda frame: narwhals.from_native(pl.from_pandas(frame)),
    "arrays": lambda frame: {name: column.to_numpy() for name, column in frame.items()},
    "lists": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_records(),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_incomplete_rows_go_before_any_transform(data, kind):
    formula = "y ~ scale(x) + poly(z, 2) + f + (x | h/g)"
    holes = data.assign(unused=np.nan, w=data.z)
    for row, name in enumerate(["y", "x", "z", "f", "g", "h", "w"]):
        holes[name] = holes[name].mask(holes.index == 3 * row)
    kept = np.setdiff1d(np.arange(48), 3 * np.arange(7))
    design = build_design(formula, CONVERSIONS[kind](holes), row_values={"weights": "w", "known_se": None})
    expected = build_design(formula, data.iloc[kept])
    assert (design.n_input, design.n_dropped, expected.rows) == (48, 7, None)
    assert_array_equal(design.rows, kept)
    assert_array_equal(design.y, data.y[kept])
    assert_array_equal(design.row_values["weights"], data.z[kept])
    assert_allclose(design.X, expected.X)
    assert design.fixed_names == expected.fixed_names
    for got, want in zip(design.factors, expected.factors, strict=True):
        assert_array_equal(got.codes, want.codes)
        assert got.levels.tolist() == want.levels.tolist()


def test_masked_arrays_are_missing():
    y = np.ma.masked_equal([1, -999, 3], -999)
    assert_array_equal(build_design("y ~ 1", {"y": y}).y, [1, 3])


def test_the_index_has_no_effect(data):
    shuffled = data.set_axis([5, 3, 3, 1] * 12)
    design = build_design("y ~ x + f", shuffled, row_values={"weights": shuffled.z})
    assert_array_equal(design.X, build_design("y ~ x + f", data).X)
    assert design.index is shuffled.index


def test_a_design_shares_no_memory_with_the_table():
    column = np.array([1.0, 2, 3])
    categories = pd.Categorical(np.arange(40_000))  # enough for pandas to hold the codes as int32
    codes = build_design("y ~ (1 | g)", {"y": np.zeros(40_000), "g": categories}).factors[0].codes
    assert not np.shares_memory(codes, categories.codes)
    design = build_design("y ~ 0 + offset(x) + (0 + x | g)", dict.fromkeys("yxg", column), row_values={"w": column})
    for array in design.y, design.offset, design.row_values["w"], design.factors[0].Z:
        assert not np.shares_memory(array, column)


@pytest.mark.parametrize(
    "ids",
    [
        [-5, 2**62, 2**62 + 1],
        [0.5, 1.0, 2.5],
        ["02003", "2003", "é"],
        [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        list(pd.date_range("2020-01-01", periods=3, tz="Asia/Tokyo")),
        list(pd.period_range("2020-01", periods=3, freq="M")),
        [uuid.UUID(int=i) for i in range(3)],
    ],
    ids=lambda ids: type(ids[0]).__name__,
)
def test_ids_are_kept_as_given(ids):
    column = pd.Series([ids[2], ids[0], None, ids[1], ids[0]], dtype=object)
    for g in column, pd.Series(pd.array(column.tolist(), "Int64" if type(ids[0]) is int else None)):
        design = build_design("y ~ (1 | g)", pd.DataFrame({"y": 0.0, "g": g}))
        assert design.factors[0].levels.tolist() == ids
        assert design.factors[0].codes.tolist() == [2, 0, 1, 0]
        assert design.encoder.encode({"g": ids}).factors[0].codes.tolist() == [0, 1, 2]


@pytest.mark.parametrize("series", [pl.Series, pa.array])
def test_long_ids_with_nulls_keep_their_digits(series):
    design = build_design("y ~ (1 | g)", {"y": [1, 2, 3], "g": series([2**62 + 1, None, 2**62])})
    assert design.factors[0].levels.tolist() == [2**62, 2**62 + 1]


def test_long_ids_are_never_rounded_together():
    table = {"y": [1, 2, 3], "g": [2**62 + 1, np.nan, 2**62]}
    assert build_design("y ~ (1 | g)", table).factors[0].n_levels == 2
    with pytest.raises(ValueError, match=r"'g'.*lose digits as floats"):
        build_design("y ~ (1 | g)", pd.DataFrame(table))


ORDER, VALUES = ["low", "unused", "mid", "high"], ["high", None, "low", "mid"]


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(VALUES, ORDER),
        pl.Series(VALUES, dtype=pl.Enum(ORDER)),
        pa.array(pd.Categorical(VALUES, ORDER, ordered=True)),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_categories_keep_their_order_and_lose_unused_levels(column):
    design = build_design("y ~ f + (1 | f)", {"y": [1, 2, 3, 4], "f": column})
    assert design.fixed_names == ["Intercept", "f[T.mid]", "f[T.high]"]
    assert design.factors[0].levels.tolist() == ["low", "mid", "high"]
    assert design.factors[0].codes.tolist() == [2, 0, 1]


def test_dates_and_decimals_are_numbers():
    days = [datetime.date(1970, 1, 2), datetime.date(1970, 2, 1)]
    for column in days, np.array(days, "M8[ns]"), pl.Series(days), pd.to_datetime(days, utc=True):
        design = build_design("y ~ t + I(t > '1970-01-15')", {"y": [Decimal("1.5"), Decimal(2)], "t": column})
        assert_array_equal(design.X, [[1, 1, 0], [1, 31, 1]])
        assert_array_equal(design.y, [1.5, 2])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "."], "'.' is not a number"),
        ([1.5, 2.5, "."], "'.' is not a number"),
        (["1,5", "2,25", "3"], "'1,5' is not a number"),
        ([*map(str, range(50)), "<0.1"], "'<0.1' is not a number"),
        ([f"{i}.5" for i in range(50)], "50 different numbers as text"),
    ],
)
def test_numbers_read_as_text_are_refused(values, message):
    table = {"y": np.zeros(len(values)), "x": values}
    with pytest.raises(ValueError, match=f"'x'.*{re.escape(message)}"):
        build_design("y ~ x", table)
    assert build_design("y ~ factor(x)", table).X.shape[1] == len(values)


@pytest.mark.parametrize("labels", [["0", "1", "2", "3+"], ["1", "2", "3", "K"], [str(y) for y in range(1980, 2020)]])
def test_labels_that_look_like_numbers_are_factors(labels):
    assert build_design("y ~ x", {"y": np.zeros(len(labels)), "x": labels}).X.shape[1] == len(labels)


def test_bad_tables(data):
    infinite = data.assign(x=data.x.mask(data.index == 9, np.inf), y=data.y.mask(data.index == 2))
    for formula in "y ~ x", "y ~ I(x > 0)", "y ~ (1 | x)":
        with pytest.raises(ValueError, match="column 'x' is inf in row 9"):
            build_design(formula, infinite)
    for table, message in [
        (data[:0], "has no rows"),
        (data.assign(x=None), "no rows are left.*'x' in 48"),
        (data.set_index("x"), "reset_index"),
        (data.rename(columns={"z": "x"}), "several columns named 'x'"),
        ({"y": [1, 2], "x": [1, 2, 3]}, "'x' has 3 values, but the data has 2 rows"),
        ({"y": [1, 2], "x": 1}, "'x'.*one value a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_design("y ~ x", table)
    for table, message in [(None, "not NoneType"), (pl.LazyFrame(), "collect"), (data.assign(x=1j), "'x'.*complex")]:
        with pytest.raises(TypeError, match=message):
            build_design("y ~ x", table)


def test_bad_row_values(data):
    for values, message in [
        ([1, 2], "weights has 2 values"),
        (np.full(48, np.inf), "'weights'.*inf in row 0"),
        ("f", "'weights'.*'p' is not a number"),
        (data.z[:0:-1], "the index of weights lacks 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_design("y ~ x", data, row_values={"weights": values})


def test_a_dict_needs_no_table_library():
    program = (
        "import sys; from hbcore.formula import build_design;"
        "build_design('y ~ f + (1 | g)', {'y': [1, 2], 'f': ['a', 'b'], 'g': [1, 2]});"
        "assert not {'pandas', 'narwhals', 'scipy.interpolate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(hbcore.__file__).parent.parent)


def test_an_unordered_arrow_dictionary_is_sorted_as_text_is():
    words = ["yes", "no", None, "yes"]
    parts = [pa.array(part).dictionary_encode() for part in (words[:1], words[1:])]
    for column in pa.chunked_array(parts), pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(parts))):
        design = build_design("y ~ 1", {"y": column}, categorical_response=True)
        assert (design.response_labels, design.y.tolist()) == (("no", "yes"), [1, 0, 1])


BINARY = [bytes([255 - k]) * 15 + b"\0" for k in (0, 1, 0, 2)]
UUIDS = [uuid.UUID(bytes=each) for each in BINARY]


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (BINARY, BINARY),
        (pd.Series(BINARY), BINARY),
        (pl.Series(BINARY), BINARY),
        (pa.array(BINARY, pa.binary(16)), BINARY),
        (pa.array(BINARY).dictionary_encode(), BINARY),
        (pa.array(BINARY, pa.uuid()), UUIDS),
        (pl.Series(UUIDS, dtype=pl.Object), UUIDS),
        (np.array([b"b", b"a", b"b", b"c"]), ["b", "a", "b", "c"]),
    ],
)
def test_binary_ids(column, ids):
    design = build_design("y ~ g + (1 | g)", {"y": np.zeros(4), "g": column})
    (factor,) = design.factors
    assert factor.levels[factor.codes].tolist() == ids
    for new in column, ids:
        assert_array_equal(as_stored(design.encoder).encode({"g": new}).factors[0].codes, factor.codes)


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_is_na_keeps_the_rows_that_it_gives_a_value(data, kind):
    holes = data.assign(
        g=data.g.mask(data.index % 5 == 0), f=data.f.mask(data.index % 7 == 0), x=data.x.mask(data.index == 1)
    )
    formula = "y ~ x + is.na(g) + ifelse(is.na(g), 0, g) + ifelse(is.na(f), 'none', f)"
    filled = holes.assign(gap=holes.g.isna(), g=holes.g.fillna(0), f=holes.f.fillna("none"))
    design = build_design(formula, CONVERSIONS[kind](holes))
    assert design.n_dropped == 1
    assert_array_equal(design.X, build_design("y ~ x + gap + g + f", filled).X)
    assert_array_equal(design.encoder.encode(as_stored(design).predictors).X, design.X)
    assert_array_equal(design.encoder.encode({"x": [data.x[0]], "g": [None], "f": [None]}).X, design.X[:1])
