# Dense matrices are row-major and packed; a symmetric or triangular one is held in its lower triangle.

cdef bint cholesky(double* a, Py_ssize_t n) noexcept nogil
cdef void solve_lower(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil
cdef void solve_upper(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil
cdef void invert_from_cholesky(double* lower, Py_ssize_t n) noexcept nogil
cdef void add_inner_product(const double* a, const double* b, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil
cdef void product(const double* a, bint transposed, const double* b, Py_ssize_t r, Py_ssize_t inner, Py_ssize_t w,
                  double* out) noexcept nogil
cdef void add_matrix_vector(double scale, const double* a, Py_ssize_t r, Py_ssize_t w, bint transposed, const double* x,
                            double* out) noexcept nogil
cdef void eigen(double* a, Py_ssize_t n, double* values, double* vectors) noexcept nogil


cdef inline void mirror(double* a, Py_ssize_t n) noexcept nogil:
    """Copy the lower triangle to the upper."""
    cdef Py_ssize_t i, j
    for i in range(n):
        for j in range(i):
            a[j * n + i] = a[i * n + j]


cdef inline void multiply(const double* a, bint transpose_a, const double* b, bint transpose_b, Py_ssize_t n,
                          double* out) noexcept nogil:
    """The product of two small square matrices."""
    cdef Py_ssize_t i, j, c
    cdef double total
    for i in range(n):
        for j in range(n):
            total = 0
            for c in range(n):
                total += a[c * n + i if transpose_a else i * n + c] * b[j * n + c if transpose_b else c * n + j]
            out[i * n + j] = total
