"""Positive definite matrices that keep a triangular root, whose condition number is the square root of their own."""

from typing import Any

import numpy as np

from .base import Values


class Factored(np.ndarray):
    """The read-only root @ root.mT, which may be singular to rounding. Whatever is computed from it has no root."""

    root: np.ndarray | None = None

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (np.array, (np.asarray(self),)) if self.root is None else (from_root, (self.root,))

    def __deepcopy__(self, memo: Any) -> Any:
        return np.array(self) if self.root is None else self

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def from_root(root: np.ndarray) -> Factored:
    """From upper or lower triangles with no zero on the diagonal."""
    matrix = (root @ root.mT).view(Factored)
    matrix.root = root * np.sign(np.diagonal(root, axis1=-2, axis2=-1))[..., None, :]
    matrix.flags.writeable = False
    return matrix


def has_root(matrix: object) -> bool:
    return isinstance(matrix, Factored) and matrix.root is not None


def root_of(matrix: Values) -> np.ndarray:
    """An upper or lower triangle with a positive diagonal, such that the matrix is root @ root.mT."""
    return matrix.root if has_root(matrix) else np.linalg.cholesky(matrix)


def per_matrix(values: Values) -> np.ndarray:
    """Numbers shaped to scale a stack of matrices."""
    return np.expand_dims(values, (-1, -2))


def scaled(matrix: Values, factors: Values) -> np.ndarray:
    """Each matrix times a positive number, with its root if it has one."""
    return from_root(matrix.root * per_matrix(np.sqrt(factors))) if has_root(matrix) else matrix * per_matrix(factors)
