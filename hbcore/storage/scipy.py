"""Sparse matrices."""

from typing import Any

import numpy as np
from scipy import sparse

from hbcore.storage.kinds import Kind, expect


def _read(shape: tuple[int, int], values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> Any:
    # SciPy's own check skips the order of the starts if the last is zero.
    expect((starts[:-1] <= starts[1:]).all(), "rows of a matrix")
    matrix = sparse.csr_array((values, columns, starts), shape)
    matrix.check_format(full_check=True)
    return matrix


KINDS = {
    "csr_array": Kind(
        sparse.csr_array,
        lambda matrix: {
            "shape": matrix.shape,
            "values": matrix.data,
            "columns": matrix.indices,
            "starts": matrix.indptr,
        },
        _read,
    )
}
