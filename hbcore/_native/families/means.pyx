"""The inverse link of a batch of rows, in a loop of its own, so that a family is not compiled again for each link."""

from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.families cimport links
from hbcore._native.families.density cimport MEAN, VALUES, WHOLE, Order, store
from hbcore._native.families.jets cimport variable


cdef struct Predictors:
    Py_ssize_t n
    const double* eta
    double by_t, by_s, unit


cdef inline void write_at(Order order, Link link, Predictors rows, Means* out) noexcept nogil:
    cdef Linked mean
    cdef Py_ssize_t i
    for i in range(rows.n):
        mean = links.inverse_link(link, variable(rows.eta[i], rows.by_t, rows.by_s), rows.unit)
        store(mean.value, order, &out.value, i)
        store(mean.log, order, &out.log, i)
        store(mean.log_complement, order, &out.complement, i)


cdef inline void write_with(Link link, Order order, Predictors rows, Means* out) noexcept nogil:
    if order == VALUES:
        write_at(VALUES, link, rows, out)
    else:
        write_at(WHOLE, link, rows, out)


cdef cloned_void write(Link link, Order order, Predictors rows, Means* out) noexcept nogil:
    # Each call has a constant link, for which the compiler makes a vectorised loop.
    if link == links.LOGIT:
        write_with(links.LOGIT, order, rows, out)
    elif link == links.PROBIT:
        write_with(links.PROBIT, order, rows, out)
    elif link == links.CLOGLOG:
        write_with(links.CLOGLOG, order, rows, out)
    elif link == links.LOG:
        write_with(links.LOG, order, rows, out)
    elif link == links.POSITIVE_IDENTITY:
        write_with(links.POSITIVE_IDENTITY, order, rows, out)
    elif link == links.INVERSE:
        write_with(links.INVERSE, order, rows, out)
    elif link == links.SQRT:
        write_with(links.SQRT, order, rows, out)
    elif link == links.LOG_OF_CHANCE:
        write_with(links.LOG_OF_CHANCE, order, rows, out)
    elif link == links.IDENTITY_OF_CHANCE:
        write_with(links.IDENTITY_OF_CHANCE, order, rows, out)
    else:
        write_with(links.IDENTITY, order, rows, out)


cdef void find_means(Link link, const Pass* rows, const Batch* batch, Means* out) noexcept nogil:
    """Of `rows` from `batch_of`, or if that is NULL of the batch."""
    if rows != NULL:
        write(link, WHOLE if rows.score else VALUES, Predictors(rows.n, rows.eta, 1, 0, rows.unit), out)
    else:
        write(link, batch.order, Predictors(batch.n, &batch.eta[<int>MEAN][0], batch.by_t[<int>MEAN],
                                            batch.by_s[<int>MEAN], batch.unit), out)
