cdef void sandwich(const double* a, const double* a_transposed, const double* s, Py_ssize_t m, double* work,
                   double* out) noexcept nogil
cdef void multiply(const double* a, const double* b, Py_ssize_t ld, bint add, double* out) noexcept nogil
cdef void add_gram(const double* a, Py_ssize_t m, double* work, double* s) noexcept nogil
