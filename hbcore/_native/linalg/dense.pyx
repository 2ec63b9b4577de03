"""Dense linear algebra: plain loops for small sizes, where a call costs more than the work, and LAPACK above.

A row-major lower triangle is LAPACK's column-major upper one, hence "U" in every call.
"""

from libc.math cimport copysign, fabs, hypot, sqrt
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport dgemm, dgemv, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpotrf, dpotri, dsyev
from scipy_blas cimport blas_int

from hbcore._native.base.simd cimport axpy, cloned_void, dot

cdef enum:
    SMALL_ORDER = 20
    SMALL_WORK = 2000  # multiplications

cdef double ONE = 1, ZERO = 0


cdef bint cholesky(double* a, Py_ssize_t n) noexcept nogil:
    """Overwrite a with L, where L L' = a. False if a is not positive definite."""
    cdef blas_int order = n, info = 0
    cdef Py_ssize_t i, j
    cdef double pivot
    if n > SMALL_ORDER:
        dpotrf("U", &order, a, &order, &info)
        return info == 0 and a[n * n - 1] > 0  # a NaN reaches the last pivot, and not every LAPACK reports it
    for j in range(n):
        pivot = a[j * n + j] - dot(a + j * n, a + j * n, j)
        if not pivot > 0:
            return False
        a[j * n + j] = sqrt(pivot)
        pivot = 1 / a[j * n + j]
        for i in range(j + 1, n):
            a[i * n + j] = (a[i * n + j] - dot(a + i * n, a + j * n, j)) * pivot
    return True


cdef cloned_void substitute(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows,
                            bint transposed) noexcept nogil:
    cdef Py_ssize_t step, i, j
    cdef double reciprocal
    cdef double* x
    for step in range(n):
        j = n - 1 - step if transposed else step
        reciprocal = 1 / lower[j * n + j]
        for i in range(n_rows):
            x = rows + i * n
            if transposed:
                x[j] *= reciprocal
                axpy(-x[j], lower + j * n, x, j)
            else:
                x[j] = (x[j] - dot(lower + j * n, x, j)) * reciprocal


cdef void solve_triangle(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows,
                         bint transposed) noexcept nogil:
    cdef blas_int order = n, count = n_rows
    if n_rows < 3 or n < 4 or n * n * n_rows < SMALL_WORK:
        substitute(lower, n, rows, n_rows, transposed)
    elif transposed:
        dtrsm("L", "U", "N", "N", &order, &count, &ONE, <double*>lower, &order, rows, &order)
    else:
        dtrsm("L", "U", "T", "N", &order, &count, &ONE, <double*>lower, &order, rows, &order)


cdef void solve_lower(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil:
    """Replace each row x with the solution of L z = x."""
    solve_triangle(lower, n, rows, n_rows, False)


cdef void solve_upper(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil:
    """Replace each row x with the solution of L' z = x."""
    solve_triangle(lower, n, rows, n_rows, True)


cdef void invert_from_cholesky(double* lower, Py_ssize_t n) noexcept nogil:
    """Overwrite L with the lower triangle of the inverse of L L'."""
    cdef blas_int order = n, info = 0
    cdef Py_ssize_t i, j, c
    cdef double total
    if n > SMALL_ORDER:
        dpotri("U", &order, lower, &order, &info)
        return
    for i in range(n):
        lower[i * n + i] = 1 / lower[i * n + i]
        for j in range(i):
            total = 0
            for c in range(j, i):
                total += lower[i * n + c] * lower[c * n + j]
            lower[i * n + j] = -total * lower[i * n + i]
    for i in range(n):
        for j in range(i + 1):
            total = 0
            for c in range(i, n):
                total += lower[c * n + i] * lower[c * n + j]
            lower[i * n + j] = total


cdef void add_inner_product(const double* a, const double* b, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil:
    """out += A' B, for r x w panels. Only the lower triangle of out has meaning afterwards."""
    cdef blas_int rows = r, width = w
    cdef Py_ssize_t i, j
    if a == b and w > 2 * SMALL_ORDER and r:
        dsyrk("U", "N", &width, &rows, &ONE, <double*>a, &width, &ONE, out, &width)
        return
    if w * w * r >= SMALL_WORK:
        dgemm("N", "T", &width, &width, &rows, &ONE, <double*>b, &width, <double*>a, &width, &ONE, out, &width)
        return
    for i in range(r):
        for j in range(w):
            axpy(a[i * w + j], b + i * w, out + j * w, j + 1)


cdef void product(const double* a, bint transposed, const double* b, Py_ssize_t r, Py_ssize_t inner, Py_ssize_t w,
                  double* out) noexcept nogil:
    """out = A B or A' B, which is r x w."""
    cdef blas_int rows = r, depth = inner, width = w
    if w == 1:
        memset(out, 0, r * sizeof(double))
        add_matrix_vector(1, a, inner if transposed else r, r if transposed else inner, transposed, b, out)
    elif w and transposed:
        dgemm("N", "T", &width, &rows, &depth, &ONE, <double*>b, &width, <double*>a, &rows, &ZERO, out, &width)
    elif w:
        dgemm("N", "N", &width, &rows, &depth, &ONE, <double*>b, &width, <double*>a, &depth, &ZERO, out, &width)


cdef cloned_void add_narrow_product(double scale, const double* a, Py_ssize_t r, Py_ssize_t w, bint transposed,
                                    const double* x, double* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef double first = 0, second = 0
    if w == 1 and transposed:
        out[0] += scale * dot(a, x, r)
    elif w == 1:
        axpy(scale * x[0], a, out, r)
    elif transposed:
        for i in range(r):
            first, second = first + a[2 * i] * x[i], second + a[2 * i + 1] * x[i]
        out[0], out[1] = out[0] + scale * first, out[1] + scale * second
    else:
        first, second = scale * x[0], scale * x[1]
        for i in range(r):
            out[i] += a[2 * i] * first + a[2 * i + 1] * second


cdef void add_matrix_vector(double scale, const double* a, Py_ssize_t r, Py_ssize_t w, bint transposed, const double* x,
                            double* out) noexcept nogil:
    """out += scale A x, or scale A' x, for an r x w matrix A."""
    cdef blas_int rows = r, width = w, step = 1
    if w > 2 and transposed:
        dgemv("N", &width, &rows, &scale, <double*>a, &width, <double*>x, &step, &ONE, out, &step)
    elif w > 2:
        dgemv("T", &width, &rows, &scale, <double*>a, &width, <double*>x, &step, &ONE, out, &step)
    elif w > 0:
        add_narrow_product(scale, a, r, w, transposed, x, out)


cdef inline void rotate(double* x, double* y, Py_ssize_t n, Py_ssize_t stride, double c, double s) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        x[i * stride], y[i * stride] = c * x[i * stride] - s * y[i * stride], s * x[i * stride] + c * y[i * stride]


cdef void eigen_by_lapack(double* a, blas_int n, double* values, double* vectors) noexcept nogil:
    cdef blas_int n_work = n * n, info, i, j
    memcpy(vectors, a, n * n * sizeof(double))
    dsyev("V", "L", &n, vectors, &n, values, a, &n_work, &info)
    for i in range(n):
        for j in range(i):
            vectors[i * n + j], vectors[j * n + i] = vectors[j * n + i], vectors[i * n + j]


cdef void eigen(double* a, Py_ssize_t n, double* values, double* vectors) noexcept nogil:
    """Eigenvalues, unordered, and eigenvectors in columns, by Jacobi's rotations. Needs both triangles; destroys a."""
    cdef Py_ssize_t i, j, _sweep
    cdef double gap, tangent, cosine
    cdef bint rotated
    if n > 16:  # where the rotations are several times slower
        eigen_by_lapack(a, n, values, vectors)
        return
    for i in range(n):
        for j in range(n):
            vectors[i * n + j] = i == j
    for _sweep in range(40):
        rotated = False
        for i in range(n):
            for j in range(i):
                if not fabs(a[i * n + j]) > 1e-16 * (fabs(a[i * n + i]) + fabs(a[j * n + j])):
                    continue
                rotated = True
                gap = (a[i * n + i] - a[j * n + j]) / (2 * a[i * n + j])
                tangent = copysign(1, gap) / (fabs(gap) + hypot(gap, 1))
                cosine = 1 / sqrt(tangent * tangent + 1)
                rotate(a + j, a + i, n, n, cosine, tangent * cosine)
                rotate(a + j * n, a + i * n, n, 1, cosine, tangent * cosine)
                rotate(vectors + j, vectors + i, n, n, cosine, tangent * cosine)
                a[i * n + j] = a[j * n + i] = 0
        if not rotated:
            break
    for i in range(n):
        values[i] = a[i * n + i]
