from hbcore._native.belief cimport Belief

cdef enum:
    MOST_IN_BLOCK = 12  # variables; the work grows as their cube


cdef struct Block:
    # p observed variables. Rows of p values are padded, as are those of the m states.
    Py_ssize_t p
    const double* rows    # the observation matrix, packed
    double* columns       # its transpose
    double* noise         # the errors' covariance
    double* work          # 2 p rows, each of p and then m values
    double[MOST_IN_BLOCK] variances  # of each innovation given those before it; 1 at a gap
    double squares        # the sum of the squared innovations over those
    Py_ssize_t n_missing


cdef bint update_at_once(Block* block, const double* y, Belief* belief, double* mean) noexcept nogil
