import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hbcore.formula import build_design

NAN = np.nan
TABLE = {
    "a": np.array([1, NAN, NAN, 4, 5, 6]),
    "b": np.array([1, 4, NAN, NAN, 9, 16]),
    "x": np.array([1, 2, 3, 4, NAN, 6]),
    "g": ["u", "v", "w", "u", "v", None],
}


def test_a_row_needs_one_trait_and_all_its_predictors():
    design = build_design("cbind(a, root = sqrt(b)) ~ x", TABLE, traits=True)
    assert design.response_names == ["a", "root"]
    assert_array_equal(design.rows, [0, 1, 3, 5])
    assert_array_equal(design.y, [[1, 1], [NAN, 2], [4, NAN], [6, 4]])
    assert_array_equal(build_design("cbind(a, b) ~ x", TABLE).rows, [0, 5])
    assert_array_equal(build_design("cbind(a, b) ~ I(b > 2)", TABLE, traits=True).rows, [0, 1, 4, 5])


def test_row_labels_drop_their_missing_rows():
    design = build_design("x ~ 1", TABLE, row_labels={"by": "g"})
    assert list(design.row_labels["by"].labels()) == ["u", "v", "w", "u"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [("cbind(a, a) ~ x", "same trait twice"), ("cbind(a, none) ~ x", "none is missing in every")],
)
def test_bad_traits(formula, message):
    with pytest.raises(ValueError, match=message):
        build_design(formula, TABLE | {"none": np.full(6, NAN)}, traits=True)
