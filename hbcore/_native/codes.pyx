"""Number the distinct values of a column in order of first appearance, by hashing."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT32_MAX, int32_t, uint32_t, uint64_t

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
    """A code for each row of `keys`, equal for equal rows, and the first row that has each code."""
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
