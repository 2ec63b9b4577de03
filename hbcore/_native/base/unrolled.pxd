# For code that is unrolled for many sizes, and so takes long to compile. Where `simd` would clone a function, one that
# returns `unrolled_void` exists only for AVX2. Its caller asks `can_unroll`, and keeps a general version for old CPUs.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
    #define HB_UNROLLED __attribute__((target("avx2,fma,bmi,bmi2"), flatten))
    #define hb_can_unroll() (__builtin_cpu_supports("x86-64-v3") != 0)
    #else
    #define HB_UNROLLED
    #define hb_can_unroll() 1
    #endif
    """
    ctypedef void unrolled_void "HB_UNROLLED void"
    bint can_unroll "hb_can_unroll"() noexcept nogil
