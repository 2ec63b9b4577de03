"""Products with genotypes that stay packed as PLINK has them: a row for each marker, and four animals to a byte.

A marker's `table` gives the value of each of its four codes, so that centring and missing calls cost nothing. Sums run
in single precision over short stretches, and those are added in double precision.

A block is 128 animals, or eight words of 32 bits. The k-th codes of those words are looked up together, so vectors
over the animals are held in that order: see `interleaved`.
"""

from libc.string cimport memcpy, memset

from hbcore._native.base.cache cimport prefetch

import numpy as np


cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define HB_AVX2 __attribute__((target("avx2,fma"), flatten))
    #define hb_has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    static inline HB_AVX2 void hb_add_values(const float* table, const void* block, int k, const float* x, float* out) {
        __m256i codes = _mm256_srli_epi32(_mm256_loadu_si256((const __m256i*)block), 2 * k);
        __m256 values = _mm256_permutevar_ps(_mm256_loadu_ps(table), codes), sums = _mm256_loadu_ps(out);
        _mm256_storeu_ps(out, x ? _mm256_fmadd_ps(values, _mm256_loadu_ps(x), sums) : _mm256_add_ps(values, sums));
    }
    #pragma GCC diagnostic ignored "-Wattributes"
    #else
    #define HB_AVX2
    #define hb_has_avx2() 0
    #define hb_add_values(...)
    #endif
    """
    # No compiler finds this shuffle in the loop of `add_values`, and it is ten times as fast.
    ctypedef void avx2_void "HB_AVX2 void"
    ctypedef float* Unshared "float* __restrict"  # so that the codes stay in registers while it is written
    bint has_avx2 "hb_has_avx2"() noexcept nogil
    void add_by_shuffle "hb_add_values"(const float* table, const void* block, int k, const float* x,
                                        float* out) noexcept nogil

cdef enum:
    TOGETHER = 4   # markers, which share each pass over the animals
    STRETCH = 32   # blocks, or runs of markers, that are summed in single precision


cdef inline void add_values(bint avx2, const float* table, const unsigned char* block, int k, const float* x,
                            float* out) noexcept nogil:
    """Add to eight sums the values of the k-th codes of a block's words, times x unless that is NULL."""
    cdef int word
    if avx2:
        add_by_shuffle(table, block, k, x, out)
        return
    for word in range(8):
        out[word] += table[block[4 * word + (k >> 2)] >> 2 * (k & 3) & 3] * (1 if x == NULL else x[word])


cdef struct Markers:
    const unsigned char* rows[TOGETHER]
    unsigned char tails[TOGETHER][BYTES]  # the last block of each, which may reach past its row
    float tables[TOGETHER][8]             # each holds its four values twice
    Py_ssize_t n_whole  # blocks before that


cdef void select(const unsigned char[:, ::1] data, const Py_ssize_t[::1] rows, const double[:, ::1] tables,
                 Py_ssize_t first, Markers* out) noexcept nogil:
    """The markers from `first`. Any past the last have tables of zeros."""
    cdef Py_ssize_t j, code, last = rows.shape[0] - 1
    out.n_whole = data.shape[1] // BYTES
    memset(out.tails, 0, sizeof(out.tails))
    for j in range(TOGETHER):
        out.rows[j] = &data[rows[min(first + j, last)], 0]
        memcpy(out.tails[j], out.rows[j] + out.n_whole * BYTES, data.shape[1] % BYTES)
        for code in range(8):
            out.tables[j][code] = tables[first + j, code & 3] if first + j <= last else 0


cdef inline void find_block(const Markers* markers, Py_ssize_t block, const unsigned char** out) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(TOGETHER):
        out[j] = markers.rows[j] + block * BYTES if block < markers.n_whole else &markers.tails[j][0]
        prefetch(markers.rows[j] + block * BYTES + 16 * BYTES)


cdef inline void add_markers(bint avx2, const Markers* markers, float* sums) noexcept nogil:
    cdef const unsigned char* codes[TOGETHER]
    cdef float[TOGETHER * 8] tables
    cdef Py_ssize_t block
    cdef int j, k
    memcpy(tables, markers.tables, sizeof(tables))
    for block in range(markers.n_whole + 1):
        find_block(markers, block, codes)
        for k in range(16):
            for j in range(TOGETHER):
                add_values(avx2, tables + 8 * j, codes[j], k, NULL, sums + ANIMALS * block + 8 * k)


cdef inline void dot_markers(bint avx2, const Markers* markers, const float* x, double* out) noexcept nogil:
    cdef const unsigned char* codes[TOGETHER]
    cdef float[TOGETHER * 8] tables, sums
    cdef Py_ssize_t stretch, block
    cdef int j, k
    memcpy(tables, markers.tables, sizeof(tables))
    for stretch in range(markers.n_whole // STRETCH + 1):
        memset(sums, 0, sizeof(sums))
        for block in range(stretch * STRETCH, min((stretch + 1) * STRETCH, markers.n_whole + 1)):
            find_block(markers, block, codes)
            for k in range(16):
                for j in range(TOGETHER):
                    add_values(avx2, tables + 8 * j, codes[j], k, x + ANIMALS * block + 8 * k, sums + 8 * j)
        for j in range(TOGETHER * 8):
            out[j // 8] += sums[j]


cdef avx2_void add_markers_avx2(const Markers* markers, Unshared sums) noexcept nogil:
    add_markers(True, markers, sums)


cdef avx2_void dot_markers_avx2(const Markers* markers, const float* x, double* out) noexcept nogil:
    if x != NULL:  # which the loops then need not test
        dot_markers(True, markers, x, out)


cdef inline double dot_one(bint avx2, const unsigned char* row, Py_ssize_t n_blocks, const double* values,
                           const float* x) noexcept nogil:
    cdef float[8] table
    cdef float[32] sums  # four sets, so that additions need not wait for each other
    cdef Py_ssize_t stretch, block
    cdef int j, k
    cdef double total = 0
    for k in range(8):
        table[k] = values[k & 3]
    for stretch in range((n_blocks + STRETCH - 1) // STRETCH):
        memset(sums, 0, sizeof(sums))
        for block in range(stretch * STRETCH, min((stretch + 1) * STRETCH, n_blocks)):
            prefetch(row + block * BYTES + 32 * BYTES)
            for k in range(4):
                for j in range(4):
                    add_values(avx2, table, row + block * BYTES, 4 * k + j, x + ANIMALS * block + 8 * (4 * k + j),
                               sums + 8 * j)
        for k in range(8):
            total += (sums[k] + sums[k + 8]) + (sums[k + 16] + sums[k + 24])
    return total


cdef inline void add_one(bint avx2, const unsigned char* row, Py_ssize_t n_blocks, const double* values, double scale,
                         const float* weights, float* out) noexcept nogil:
    cdef unsigned char[BYTES] codes  # a copy, which the stores cannot change
    cdef float[8] table
    cdef Py_ssize_t block, place
    cdef int k
    for k in range(8):
        table[k] = scale * values[k & 3]
    for block in range(n_blocks):
        memcpy(codes, row + block * BYTES, BYTES)
        for k in range(16):
            place = ANIMALS * block + 8 * k
            add_values(avx2, table, codes, k, <const float*>NULL if weights == NULL else weights + place, out + place)


cdef avx2_void dot_one_avx2(const unsigned char* row, Py_ssize_t n_blocks, const double* table, const float* x,
                            double* out) noexcept nogil:
    if x != NULL:
        out[0] = dot_one(True, row, n_blocks, table, x)


cdef avx2_void add_one_avx2(const unsigned char* row, Py_ssize_t n_blocks, const double* table, double scale,
                            const float* weights, float* out) noexcept nogil:
    if weights == NULL:
        add_one(True, row, n_blocks, table, scale, NULL, out)
    else:
        add_one(True, row, n_blocks, table, scale, weights, out)


cdef double dot_marker(const unsigned char* row, Py_ssize_t n_blocks, const double* table,
                       const float* x) noexcept nogil:
    """One marker's values times x. It reads whole blocks of both."""
    cdef double total = 0
    if not has_avx2():
        return dot_one(False, row, n_blocks, table, x)
    dot_one_avx2(row, n_blocks, table, x, &total)
    return total


cdef void add_marker(const unsigned char* row, Py_ssize_t n_blocks, const double* table, double scale,
                     const float* weights, float* out) noexcept nogil:
    """Add scale times one marker's values, times the weights unless they are NULL."""
    if has_avx2():
        add_one_avx2(row, n_blocks, table, scale, weights, out)
    else:
        add_one(False, row, n_blocks, table, scale, weights, out)


cdef Py_ssize_t padded_size(data, rows, tables, Py_ssize_t n) except -1:
    if data.shape[1] != (n + 3) // 4 or tables.shape != (len(rows), 4) or not n or not len(rows):
        raise ValueError("the genotypes and their tables differ in size")
    if not 0 <= rows.min() <= rows.max() < len(data):
        raise ValueError("a marker is out of range")
    return ANIMALS * (data.shape[1] // BYTES + 1)


def interleaved(values):
    """A view of a vector over whole blocks, in the order in which the kernels meet the animals."""
    return values.reshape(-1, 8, 16).transpose(0, 2, 1)


def sum_over_markers(data, rows, tables, Py_ssize_t n, bint portable=False):
    """For each of n animals, the sum of the values of its codes in these `rows` of `data`."""
    cdef Py_ssize_t size = padded_size(data, rows, tables, n), run, n_runs = (len(rows) - 1) // TOGETHER + 1, i
    cdef const unsigned char[:, ::1] packed = data
    cdef const Py_ssize_t[::1] chosen = rows
    cdef const double[:, ::1] values = tables
    cdef float[::1] sums = np.zeros(size, np.float32)
    cdef double[::1] totals = np.zeros(size)
    cdef Markers markers
    with nogil:
        for run in range(n_runs):
            select(packed, chosen, values, run * TOGETHER, &markers)
            if has_avx2() and not portable:
                add_markers_avx2(&markers, &sums[0])
            else:
                add_markers(False, &markers, &sums[0])
            if run % STRETCH == STRETCH - 1 or run == n_runs - 1:
                for i in range(size):
                    totals[i] += sums[i]
                    sums[i] = 0
    result = np.empty(size)
    interleaved(result)[:] = np.reshape(totals, (-1, 16, 8))
    return result[:n]


def sum_over_animals(data, rows, tables, weights, bint portable=False):
    """For each of these `rows` of `data`, the weighted sum of the values of its codes."""
    cdef Py_ssize_t size = padded_size(data, rows, tables, len(weights)), run, n_runs = (len(rows) - 1) // TOGETHER + 1
    cdef const unsigned char[:, ::1] packed = data
    cdef const Py_ssize_t[::1] chosen = rows
    cdef const double[:, ::1] values = tables
    cdef const float[::1] x = interleaved(np.pad(weights, (0, size - len(weights)))).astype(np.float32, "C").ravel()
    cdef double[::1] totals = np.zeros(n_runs * TOGETHER)
    cdef Markers markers
    with nogil:
        for run in range(n_runs):
            select(packed, chosen, values, run * TOGETHER, &markers)
            if has_avx2() and not portable:
                dot_markers_avx2(&markers, &x[0], &totals[run * TOGETHER])
            else:
                dot_markers(False, &markers, &x[0], &totals[run * TOGETHER])
    return np.asarray(totals)[:len(rows)]
