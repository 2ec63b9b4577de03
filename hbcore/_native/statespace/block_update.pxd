from hbcore._native.statespace.belief cimport Belief

cdef enum:
    MOST_IN_BLOCK = 12  # variables, since the work grows as their cube; and states, since each size has its own code
    BLOCK_WORK = (4 * MOST_IN_BLOCK + 5) * (MOST_IN_BLOCK + 4)


cdef struct Block:
    # p observed variables. Rows of p values are padded, as are those of the states.
    Py_ssize_t p
    double* columns  # the transpose of the observation matrix
    double* noise    # the errors' covariance
    double* work     # BLOCK_WORK values
    double product   # of the variances of the innovations, each given those before it
    double squares   # the sum of the squared innovations over their variances
    Py_ssize_t n_missing


cdef bint update_at_once(Block* block, const double* y, Belief* belief, double* mean) noexcept nogil
