"""The dense operations of a wide supernode, on several cores.

A triangle is halved recursively (Gustavson, 1997), which leaves nearly all the work in products. Each product is cut
into strips by its size alone, and a strip is one call of a single-threaded BLAS. BLAS's own threads would wait for each
other by spinning, which costs tenfold on a busy machine, and their rounding would depend on their number.

Within this file matrices are column-major, as in BLAS, so a triangle is an upper one, U.
"""

from scipy.linalg.cython_blas cimport dgemm, dsymm, dsyrk, dtrmm, dtrsm
from scipy.linalg.cython_lapack cimport dlauum, dpotrf, dtrtri
from scipy_blas cimport blas_int

from hbcore._native.base.threads cimport MOST_PARTS, boundary, run_parts
from hbcore._native.linalg cimport dense

cdef enum:
    LEAF = 128             # the order up to which a triangle is left to LAPACK
    LEAST_WORK = 200_000   # multiplications in a strip
    STRIP_WIDTH = 24       # columns, times the number of strips, since each one packs the shared matrix again

cdef double ONE = 1


cdef enum Operation:
    SOLVE_LEFT      # out = inv(op(U)) out, where U is a
    MULTIPLY_LEFT   # out = scale U out
    MULTIPLY_RIGHT  # out = out op(U)
    SYMMETRIC       # out = b a, for a symmetric a
    INNER           # the upper triangle of out = keep out + scale a' b
    OUTER           # the same with a b'


cdef struct Matrix:
    double* values
    blas_int stride


cdef struct Product:
    Operation operation
    bint transposed
    Matrix a, b, out
    blas_int n_rows, n_columns, depth  # of out, and of the sum
    double scale, keep
    Py_ssize_t n_strips


cdef inline Matrix from_entry(Matrix matrix, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return Matrix(matrix.values + row + column * <Py_ssize_t>matrix.stride, matrix.stride)


cdef void add_to_triangle(Product* p, Py_ssize_t strip) noexcept nogil:
    """A strip is a rectangle above a square on the diagonal."""
    cdef blas_int first = triangle_boundary(p.n_columns, strip, p.n_strips)
    cdef blas_int count = triangle_boundary(p.n_columns, strip + 1, p.n_strips) - first
    cdef bint is_inner = p.operation == INNER, is_square = p.a.values == p.b.values
    cdef blas_int height = first if is_square else first + count
    cdef char* left = "T" if is_inner else "N"
    cdef char* right = "N" if is_inner else "T"
    cdef double* own = (from_entry(p.b, 0, first) if is_inner else from_entry(p.b, first, 0)).values
    if height:
        dgemm(left, right, &height, &count, &p.depth, &p.scale, p.a.values, &p.a.stride, own, &p.b.stride, &p.keep,
              from_entry(p.out, 0, first).values, &p.out.stride)
    if is_square:
        dsyrk("U", left, &count, &p.depth, &p.scale, own, &p.b.stride, &p.keep, from_entry(p.out, first, first).values,
              &p.out.stride)


cdef void multiply_symmetric(Product* p, blas_int first, blas_int count, double* out) noexcept nogil:
    """Those columns of a are a square on the diagonal, what is above it, and the mirror image of what is beside it."""
    cdef blas_int end = first + count, n_later = p.n_columns - end
    dsymm("R", "U", &p.n_rows, &count, &p.scale, from_entry(p.a, first, first).values, &p.a.stride,
          from_entry(p.b, 0, first).values, &p.b.stride, &p.keep, out, &p.out.stride)
    if first:
        dgemm("N", "N", &p.n_rows, &count, &first, &p.scale, p.b.values, &p.b.stride, from_entry(p.a, 0, first).values,
              &p.a.stride, &ONE, out, &p.out.stride)
    if n_later:
        dgemm("N", "T", &p.n_rows, &count, &n_later, &p.scale, from_entry(p.b, 0, end).values, &p.b.stride,
              from_entry(p.a, first, end).values, &p.a.stride, &ONE, out, &p.out.stride)


cdef void run_strip(void* job, Py_ssize_t strip) noexcept nogil:
    cdef Product* p = <Product*>job
    cdef bint by_rows = p.operation == MULTIPLY_RIGHT
    cdef Py_ssize_t length = p.n_rows if by_rows else p.n_columns, first = boundary(length, strip, p.n_strips)
    cdef blas_int count = boundary(length, strip + 1, p.n_strips) - first
    cdef double* out = (from_entry(p.out, first, 0) if by_rows else from_entry(p.out, 0, first)).values
    cdef char* op = "T" if p.transposed else "N"
    if p.operation == SOLVE_LEFT:
        dtrsm("L", "U", op, "N", &p.n_rows, &count, &p.scale, p.a.values, &p.a.stride, out, &p.out.stride)
    elif p.operation == MULTIPLY_LEFT:
        dtrmm("L", "U", op, "N", &p.n_rows, &count, &p.scale, p.a.values, &p.a.stride, out, &p.out.stride)
    elif p.operation == MULTIPLY_RIGHT:
        dtrmm("R", "U", op, "N", &count, &p.n_columns, &p.scale, p.a.values, &p.a.stride, out, &p.out.stride)
    elif p.operation == SYMMETRIC:
        multiply_symmetric(p, first, count, out)
    else:
        add_to_triangle(p, strip)


cdef inline Py_ssize_t count_strips(Py_ssize_t length, double each) noexcept nogil:
    """Of `length` columns that take `each` multiplications."""
    cdef Py_ssize_t n = 2
    while n <= MOST_PARTS and length >= n * n * STRIP_WIDTH and length * each >= n * LEAST_WORK:
        n *= 2
    return n // 2


cdef void by_triangle(Operation operation, bint transposed, double scale, Matrix triangle, Matrix out,
                      Py_ssize_t n_rows, Py_ssize_t n_columns) noexcept nogil:
    cdef Py_ssize_t order = n_columns if operation == MULTIPLY_RIGHT else n_rows
    cdef Product p = Product(operation, transposed, triangle, triangle, out, n_rows, n_columns, order, scale, 0,
                             count_strips(n_rows + n_columns - order, 0.5 * order * order))
    run_parts(run_strip, &p, p.n_strips)


cdef void update_triangle(Operation operation, double scale, Matrix a, Matrix b, double keep, Matrix out,
                          Py_ssize_t n, Py_ssize_t depth) noexcept nogil:
    cdef Product p = Product(operation, False, a, b, out, n, n, depth, scale, keep, count_strips(n, 0.5 * n * depth))
    run_parts(run_strip, &p, p.n_strips)


cdef bint factor(Matrix a, blas_int n, volatile bint* cancelled) noexcept nogil:
    cdef blas_int half = n // 16 * 8, info = 0
    cdef Matrix corner = from_entry(a, 0, half), last = from_entry(a, half, half)
    if n <= LEAF:
        dpotrf("U", &n, a.values, &a.stride, &info)
        return info == 0
    if not factor(a, half, cancelled) or cancelled[0]:
        return False
    by_triangle(SOLVE_LEFT, True, 1, a, corner, half, n - half)
    update_triangle(INNER, -1, corner, corner, 1, last, n - half, half)
    return factor(last, n - half, cancelled)


cdef void invert_triangle(Matrix a, blas_int n, volatile bint* cancelled) noexcept nogil:
    cdef blas_int half = n // 16 * 8, info = 0
    cdef Matrix corner = from_entry(a, 0, half), last = from_entry(a, half, half)
    if n <= LEAF:
        dtrtri("U", "N", &n, a.values, &a.stride, &info)
    elif not cancelled[0]:
        invert_triangle(a, half, cancelled)
        by_triangle(MULTIPLY_LEFT, False, -1, a, corner, half, n - half)
        invert_triangle(last, n - half, cancelled)
        by_triangle(MULTIPLY_RIGHT, False, 1, last, corner, half, n - half)


cdef void square_triangle(Matrix a, blas_int n, volatile bint* cancelled) noexcept nogil:
    """Overwrite U with the upper triangle of U U'."""
    cdef blas_int half = n // 16 * 8, info = 0
    cdef Matrix corner = from_entry(a, 0, half), last = from_entry(a, half, half)
    if n <= LEAF:
        dlauum("U", &n, a.values, &a.stride, &info)
    elif not cancelled[0]:
        square_triangle(a, half, cancelled)
        update_triangle(OUTER, 1, corner, corner, 1, a, half, n - half)
        by_triangle(MULTIPLY_RIGHT, True, 1, last, corner, half, n - half)
        square_triangle(last, n - half, cancelled)


cdef bint cholesky(double* a, Py_ssize_t n, volatile bint* cancelled) noexcept nogil:
    return dense.cholesky(a, n) if n <= LEAF else factor(Matrix(a, n), n, cancelled) and a[n * n - 1] > 0


cdef void invert_from_cholesky(double* lower, Py_ssize_t n, volatile bint* cancelled) noexcept nogil:
    if n <= LEAF:
        dense.invert_from_cholesky(lower, n)
    else:
        invert_triangle(Matrix(lower, n), n, cancelled)
        square_triangle(Matrix(lower, n), n, cancelled)


cdef void solve_lower(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil:
    if n_rows <= LEAF or n < 4:
        dense.solve_lower(lower, n, rows, n_rows)
    else:
        by_triangle(SOLVE_LEFT, True, 1, Matrix(<double*>lower, n), Matrix(rows, n), n, n_rows)


cdef void solve_upper(const double* lower, Py_ssize_t n, double* rows, Py_ssize_t n_rows) noexcept nogil:
    if n_rows <= LEAF or n < 4:
        dense.solve_upper(lower, n, rows, n_rows)
    else:
        by_triangle(SOLVE_LEFT, False, 1, Matrix(<double*>lower, n), Matrix(rows, n), n, n_rows)


cdef void outer_product(const double* panel, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil:
    """out = the lower triangle of P P', for an r x w panel P."""
    update_triangle(INNER, 1, Matrix(<double*>panel, w), Matrix(<double*>panel, w), 0, Matrix(out, r), r, w)


cdef void add_inner_product(const double* a, const double* b, Py_ssize_t r, Py_ssize_t w, double* out) noexcept nogil:
    if w < 4 * STRIP_WIDTH or r == 0:
        dense.add_inner_product(a, b, r, w, out)
    else:
        update_triangle(OUTER, 1, Matrix(<double*>b, w), Matrix(<double*>a, w), 1, Matrix(out, w), w, r)


cdef void symmetric_product(const double* a, const double* panel, Py_ssize_t r, Py_ssize_t w,
                            double* out) noexcept nogil:
    """out = A P, for a symmetric A and an r x w panel P."""
    cdef Product p = Product(SYMMETRIC, False, Matrix(<double*>a, r), Matrix(<double*>panel, w), Matrix(out, w), w, r,
                             r, 1, 0, count_strips(r, <double>r * w))
    run_parts(run_strip, &p, p.n_strips)
