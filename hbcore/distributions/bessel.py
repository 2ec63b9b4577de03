"""The modified Bessel function of the second kind, in forms that cannot overflow."""

from numpy.typing import ArrayLike

from . import _arrays
from .base import Values, finite, numbers, positive, require
from .labels import joins_labels

_SCALARS = (float, int)


def log_kv(nu: ArrayLike, x: ArrayLike) -> Values:
    """log K_nu(x), for any real order and x >= 0. The arguments broadcast; NaN gives NaN."""
    if isinstance(nu, _SCALARS) and isinstance(x, _SCALARS) and x >= 0:
        return _arrays.log_kv_scalar(nu, x)
    return _log_kv_of_arrays(nu, x)


@joins_labels
def _log_kv_of_arrays(nu: ArrayLike, x: ArrayLike) -> Values:
    x = numbers("x", x)
    require(~(x < 0), "x", x, "zero or positive")
    return _arrays.log_kv(numbers("nu", nu), x)


@joins_labels
def kv_ratio(nu: ArrayLike, x: ArrayLike) -> Values:
    """K_(nu + 1)(x) / K_nu(x). The derivative of log K in x is nu / x minus this."""
    x = positive("x", x)
    return _arrays.gig_cumulant(finite("nu", nu), x, x, 1)


@joins_labels
def log_kv_order_derivative(nu: ArrayLike, x: ArrayLike) -> Values:
    """The derivative of log K_nu(x) in nu."""
    x = positive("x", x)
    return _arrays.gig_mean_log(finite("nu", nu), x, x)
