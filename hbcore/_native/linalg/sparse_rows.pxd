cdef struct SparseRows:
    # A padded square matrix, and the places of its nonzero entries, which are found when they are first needed.
    Py_ssize_t m, ld
    double* dense
    int* starts   # ld + 1 offsets into `columns`
    int* columns  # m x m at most
    bint indexed  # clear it after changing `dense`


cdef void index_rows(SparseRows* a) noexcept nogil
cdef void sparse_multiply(SparseRows* a, const double* b, double* out) noexcept nogil
cdef void sparse_sandwich(SparseRows* a, const double* s, double* work, double* out) noexcept nogil
