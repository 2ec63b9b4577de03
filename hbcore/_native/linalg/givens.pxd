cdef struct Information:
    # What is known of `size` coefficients b: the elements of (I + upper) b are independent, with these values and
    # variances. Rows are padded as in padded.pxd. The arrays are one block, in this order.
    Py_ssize_t size, ld
    Py_ssize_t n_flat    # how many of the variances are FLAT
    double* values
    double* variances
    double* growths      # the variances if every row had had variance 1: how rounding errors in the rows have grown
    double* norms        # of each column of the rows so far, squared
    double* upper        # strictly upper triangular


cdef struct Equation:
    # x' b = value + an error of this variance. Elimination turns these into the innovation and its variance.
    double value, variance
    double growth        # as above; it starts at 1
    double gross         # the size of the terms that were taken from the value
    double flat          # the squared loading, if the equation went to determine a coefficient; otherwise 0


cdef enum:
    FLAT = -1            # stands for an infinite variance
    ROTATION_ROWS = 3


cdef void place_information(Information* information, Py_ssize_t ld, double* memory) noexcept nogil
cdef void copy_information(const Information* source, Information* out) noexcept nogil
cdef void absorb(Information* information, double* x, Equation* equation, double* rotation) noexcept nogil
cdef void absorb_again(Information* information, double value, const double* rotation) noexcept nogil
cdef double reveal_rank(Information* information, double tolerance, double* inverse, double* reach,
                        double* work) noexcept nogil
cdef void back_substitute(const Information* information, double* out) noexcept nogil
cdef double shorten(const Information* information, const double* inverse, double* estimate,
                    double* work) noexcept nogil
