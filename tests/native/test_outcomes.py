import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hbcore._native.families.outcomes import Kind, Outcomes


def negative_binomial(y, mean, dispersion):
    size = 1 / mpmath.mpf(dispersion)
    rising = mpmath.loggamma(y + size) - mpmath.loggamma(size)
    return rising + y * mpmath.log(mean / (size + mean)) - size * mpmath.log1p(mean / size)


def binomial(cdf):
    return lambda y, eta, _: y * mpmath.log(cdf(eta)) + (3 - y) * mpmath.log(cdf(-eta))


EXACT = {
    Kind.LOGIT: binomial(mpmath.sigmoid),
    Kind.PROBIT: binomial(mpmath.ncdf),
    Kind.POISSON: lambda y, eta, _: y * eta - mpmath.exp(eta),
    Kind.NEGATIVE_BINOMIAL: lambda y, eta, dispersion: negative_binomial(y, mpmath.exp(eta), dispersion),
}
CASES = [(kind, y, 0) for kind in (Kind.LOGIT, Kind.PROBIT, Kind.POISSON) for y in (0, 1, 3)]
CASES += [(Kind.NEGATIVE_BINOMIAL, y, dispersion) for y in (0, 7, 31, 5000) for dispersion in (1e-12, 1e-3, 0.5, 80)]


@pytest.mark.parametrize(("kind", "y", "dispersion"), CASES)
def test_values_and_derivatives_match_mpmath(kind, y, dispersion):
    counted = ([y], [1]) if kind == Kind.NEGATIVE_BINOMIAL else ()
    outcomes = Outcomes(kind, [y], [3 if kind in (Kind.LOGIT, Kind.PROBIT) else 1], [0], 0, *counted)
    with mpmath.workdps(50):
        for eta in (-45, -8.5, -1.3, 0, 1e-3, 0.7, 4, 12):
            value, score, curvature = mpmath.diffs(lambda x: EXACT[kind](y, x, dispersion), eta, 2)
            want = np.array([value, score, -curvature], float)
            assert_allclose(np.hstack(outcomes.expand([eta], dispersion)), want, rtol=1e-11, atol=1e-14)
