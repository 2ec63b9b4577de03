# Short vector loops, and run-time choice of AVX2.
#
# A module-private function that returns `cloned_void` or `cloned_double` is compiled twice where the toolchain
# can do so, and the loader picks the AVX2 copy if the CPU has it. Inline functions are compiled into each copy.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
    #define HB_CLONED __attribute__((target_clones("arch=x86-64-v3", "default"), flatten))
    #pragma GCC diagnostic ignored "-Wattributes"  /* Cython repeats the return type on a local variable */
    #else
    #define HB_CLONED
    #endif
    """
    ctypedef void cloned_void "HB_CLONED void"
    ctypedef double cloned_double "HB_CLONED double"


cdef inline double dot(const double* x, const double* y, Py_ssize_t n) noexcept nogil:
    # Separate partial sums, because the compiler may not reorder a single one.
    cdef double s0 = 0, s1 = 0, s2 = 0, s3 = 0
    cdef Py_ssize_t i, quads = n >> 2
    for i in range(quads):
        s0 += x[4 * i] * y[4 * i]
        s1 += x[4 * i + 1] * y[4 * i + 1]
        s2 += x[4 * i + 2] * y[4 * i + 2]
        s3 += x[4 * i + 3] * y[4 * i + 3]
    for i in range(4 * quads, n):
        s0 += x[i] * y[i]
    return (s0 + s2) + (s1 + s3)


cdef inline void axpy(double a, const double* x, double* y, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        y[i] += a * x[i]
