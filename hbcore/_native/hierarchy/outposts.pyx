"""A component of a reference that lies at no mode: on a tail that bends away, or in a funnel."""

from libc.math cimport sqrt
from libc.string cimport memset

from hbcore._native.mcmc.reference cimport Component
from hbcore._native.mcmc.warp cimport KNOTS_A_SIDE

cdef double WIDENING = 1.3  # of the points' sds, since a short walk sees only a part of its region
cdef double FLOOR = 1e-4    # added to each variance, in units of the whole posterior's
cdef double WEIGHT = 0.1    # until the reference is next refitted


cdef void add_outpost(Reference reference, const double* points, Py_ssize_t count) noexcept nogil:
    """With the mean and the covariance of these points. The reference must have room for it."""
    cdef Py_ssize_t n = reference.n, i, j, k
    cdef Component* component = reference.components + reference.n_components
    cdef double* mean = component.mode
    cdef double total
    for i in range(n):
        mean[i] = 0
        for k in range(count):
            mean[i] += points[k * n + i] / count
        for j in range(i + 1):
            total = FLOOR if i == j else 0
            for k in range(count):
                total += (points[k * n + i] - mean[i]) * (points[k * n + j] - mean[j]) / count
            component.covariance[i * n + j] = component.covariance[j * n + i] = total
        for j in range(2 * i, 2 * i + 2):
            for k in range(KNOTS_A_SIDE + 1):
                component.sides[j].z[k] = k
                component.sides[j].x[k] = k * WIDENING * sqrt(component.covariance[i * n + i])
    component.n_ridges, component.count, component.share = 0, 0, 0
    memset(component.sums, 0, n * sizeof(double))
    memset(component.products, 0, n * n * sizeof(double))
    reference.fit_scale(component, 0)
    reference.set_weight(component, WEIGHT)
    reference.n_components += 1
