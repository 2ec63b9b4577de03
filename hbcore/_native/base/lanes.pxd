# Kernels that are written once for a `Value`: a double, or eight floats that are computed side by side.
#
# A compiler without vector types has one float, so code must count the lanes by `n_lanes`.

cdef extern from *:
    """
    #ifdef __GNUC__
    typedef float hb_lanes __attribute__((vector_size(32), aligned(4)));
    #pragma GCC diagnostic ignored "-Wpsabi"  /* every function that takes them is inlined */
    #else
    typedef float hb_lanes;
    #endif
    """
    ctypedef float Lanes "hb_lanes"
    const Lanes NO_LANES "((hb_lanes){0})"

ctypedef fused Value:
    double
    Lanes

cdef enum:
    MOST_LANES = 8


cdef inline Py_ssize_t n_lanes(bint is_single) noexcept nogil:
    return sizeof(Lanes) // sizeof(float) if is_single else 1


cdef inline Value times(double a, Value x) noexcept nogil:
    if Value is double:
        return a * x
    else:
        return <float>a * x


cdef inline void clear(Value* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if Value is double:
            x[i] = 0
        else:
            x[i] = NO_LANES


cdef inline void add_by_lane(Value x, double* totals) noexcept nogil:
    cdef Py_ssize_t lane
    if Value is double:
        totals[0] += x
    else:
        for lane in range(n_lanes(True)):
            totals[lane] += (<float*>&x)[lane]


cdef inline double over_lanes(Value x) noexcept nogil:
    cdef float[4] half
    cdef Py_ssize_t lane
    if Value is double:
        return x
    else:
        if n_lanes(True) == 1:
            return (<float*>&x)[0]
        for lane in range(4):
            half[lane] = (<float*>&x)[lane] + (<float*>&x)[lane + 4]
        return (half[0] + half[2]) + (half[1] + half[3])


cdef inline Value inner(const Value* x, const Value* y, Py_ssize_t k) noexcept nogil:
    cdef Value total = x[0] * y[0]
    cdef Py_ssize_t a
    for a in range(1, k):
        total += x[a] * y[a]
    return total


cdef inline Value entry_times(const void* numbers, Py_ssize_t place, Value x) noexcept nogil:
    """The numbers have the precision of x, as converting one would take longer than multiplying by it."""
    if Value is double:
        return (<double*>numbers)[place] * x
    else:
        return (<float*>numbers)[place] * x


cdef inline void product(const void* blocks, Py_ssize_t i, const Value* x, Py_ssize_t k, Value* out) noexcept nogil:
    """Of block i."""
    cdef Py_ssize_t a, c
    cdef Value total
    for a in range(k):
        total = entry_times(blocks, (i * k + a) * k, x[0])
        for c in range(1, k):
            total = total + entry_times(blocks, (i * k + a) * k + c, x[c])
        out[a] = total
