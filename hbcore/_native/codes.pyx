"""Integer codes for the distinct values of a column: by hashing, or by a table where they span a short range."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t

ctypedef fused integer:
    int32_t
    int64_t

cdef enum:
    SIGNAL_MASK = 0xFFFF  # look for Ctrl-C every 65,536 rows


cdef inline size_t find_slot(
    const uint32_t* key, const uint32_t* keys, Py_ssize_t width, const int32_t* firsts, const int32_t* slots, int bits
) noexcept nogil:
    """The slot that holds `key`, or the empty one where it belongs (linear probing)."""
    cdef uint64_t mixed = 0
    cdef uint32_t difference
    cdef const uint32_t* other
    cdef Py_ssize_t j
    for j in range(width):
        mixed = (mixed ^ (mixed >> 32) ^ key[j]) * 0x9E3779B97F4A7C15ULL
    cdef size_t slot = mixed >> (64 - bits)
    while slots[slot] >= 0:
        other = keys + firsts[slots[slot]] * width
        difference = 0
        for j in range(width):
            difference |= key[j] ^ other[j]
        if difference == 0:
            break
        slot = (slot + 1) & ((<size_t>1 << bits) - 1)
    return slot


cdef new_codes(Py_ssize_t n):
    if n > INT32_MAX:
        raise ValueError(f"a table may have at most {INT32_MAX:,} rows, not {n:,}")
    return np.empty(n, np.int32), np.empty(n, np.int32)


def number_rows(const uint32_t[:, ::1] keys):
    """A code for each row of `keys`, counting distinct rows as they appear, and the first row with each code."""
    cdef Py_ssize_t n = keys.shape[0], width = keys.shape[1], i
    codes_array, firsts_array = new_codes(n)
    cdef int32_t[::1] codes = codes_array, firsts = firsts_array
    cdef int bits = 10
    cdef int32_t[::1] slots = np.full(1 << bits, -1, np.int32)
    cdef int32_t count = 0, code
    cdef size_t slot
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        slot = find_slot(&keys[i, 0], &keys[0, 0], width, &firsts[0], &slots[0], bits)
        if slots[slot] >= 0:
            codes[i] = slots[slot]
            continue
        codes[i] = slots[slot] = count
        firsts[count] = i
        count += 1
        if count > slots.shape[0] // 4:  # a sparse table keeps the probe loop predictable
            bits += 2
            slots = np.full(<size_t>1 << bits, -1, np.int32)
            for code in range(count):
                if (code & SIGNAL_MASK) == 0:
                    PyErr_CheckSignals()
                slots[find_slot(&keys[firsts[code], 0], &keys[0, 0], width, &firsts[0], &slots[0], bits)] = code
    return codes_array, firsts_array[:count]


def number_objects(list values):
    """As `number_rows`, for hashable Python objects."""
    cdef Py_ssize_t n = len(values), i
    codes_array, firsts_array = new_codes(n)
    cdef int32_t[::1] codes = codes_array, firsts = firsts_array
    cdef dict seen = {}
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        code = seen.get(values[i])
        if code is None:
            firsts[len(seen)] = i
            code = seen.setdefault(values[i], len(seen))
        codes[i] = code
    return codes_array, firsts_array[:len(seen)]


def mark(const integer[:] values, int64_t low, Py_ssize_t size):
    """Which of the `size` integers from `low` on are among `values`."""
    seen_array = np.zeros(size, np.uint8)
    cdef uint8_t[::1] seen = seen_array
    cdef uint64_t place
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        place = <uint64_t>values[i] - <uint64_t>low
        if place < <uint64_t>size:
            seen[place] = 1
    return seen_array.view(bool)


def look_up(const integer[:] values, const int32_t[::1] table, int64_t low=0):
    """`table[values - low]`, and -1 outside the table. NumPy's `take` would first copy the indices to 64 bits."""
    found_array = np.empty(values.shape[0], np.int32)
    cdef int32_t[::1] found = found_array
    cdef uint64_t place, size = table.shape[0]
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        place = <uint64_t>values[i] - <uint64_t>low
        found[i] = table[place] if place < size else -1
    return found_array
