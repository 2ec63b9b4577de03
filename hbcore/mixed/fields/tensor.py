"""The Precision of `te()`, whose parameters weigh each later margin's penalty against the first's."""

import numpy as np
import scipy

from hbcore._native.terms.penalties import Penalties
from hbcore.formula import GroupingFactor
from hbcore.formula.syntax import label
from hbcore.mixed.fields.hyperparameter import Hyperparameter, Tabulated

_PRIOR_SCALE = 2.0  # of the logistic distribution of a log ratio


def _default() -> Tabulated:
    logs = np.arange(-20, 20.01, 0.25)
    return Tabulated(logs[0], 0.25, -2 * np.log(np.cosh(logs / (2 * _PRIOR_SCALE))))


def first_shares(factor: GroupingFactor) -> np.ndarray:
    """The mean square of each function of the basis, over the first rows."""
    if factor.first_shares is not None:
        return factor.first_shares
    assert factor.basis is not None
    codes = factor.codes[: factor.n_first]
    return np.bincount(codes, minlength=len(factor.basis)) @ np.square(factor.basis) / len(codes)


def tensor_precision(factor: GroupingFactor) -> Penalties:
    assert factor.special
    assert factor.penalties is not None
    words = f"its log is logistic, with scale {_PRIOR_SCALE:g}"
    ratios = [
        Hyperparameter(f"stiffness_{label(node)}", (0, np.inf), (1e-7, 1e7), (1.0, 100.0, 0.01), _default, words, True)
        for node in factor.special.variables[1:]
    ]
    starts, shares = np.arange((m := factor.n_levels) + 1, dtype=np.int32), first_shares(factor)
    return Penalties(scipy.sparse.csr_array((np.ones(m), starts[:m], starts), (m, m)), ratios, factor.penalties, shares)
