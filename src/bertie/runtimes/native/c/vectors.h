/* All that differs between instruction sets. The compiler's flags choose one. */
#pragma once
#include <string.h>

#include "steps.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* A tile of a product, ROWS by COLUMNS vectors, is as large as fits in the registers. */
#if defined(__AVX512VNNI__)
#include <immintrin.h>
enum { LANES = 16, ROWS = 6, COLUMNS = 4, LARGEST_WEIGHT = 127, BYTE_SHIFT = 0 };
#elif defined(__AVX2__)
#include <immintrin.h>
/* Two products of a byte and a weight are summed in 16 bits, where 2 * 255 * 64 fits. */
enum { LANES = 8, ROWS = 4, COLUMNS = 2, LARGEST_WEIGHT = 64, BYTE_SHIFT = 0 };
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
/* Its dot product takes signed bytes, so each is read as 128 less. */
enum { LANES = 4, ROWS = 5, COLUMNS = 4, LARGEST_WEIGHT = 127, BYTE_SHIFT = 128 };
#else
#error "The kernels need AVX-512 with VNNI, AVX2, or Arm's dot product."
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

INLINE Floats splat(float x) { return x - (Floats){0}; }

/* `dot` adds, in each lane, the products of its four bytes and its four weights.
   `at_least` gives NaN where `x` is NaN. `store_bytes` stores each lane's lowest. */
#if defined(__AVX512VNNI__)

INLINE Ints dot(Ints sums, Ints bytes, Ints weights) {
    /* GCC 12 copies the sums to and fro around the intrinsic. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(bytes), "v"(weights));
    return sums;
}
INLINE Floats at_least(Floats x, Floats low) { return _mm512_max_ps(low, x); }
INLINE float total_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t largest_of(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE void store_bytes(uint8_t *to, Ints x) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

#elif defined(__AVX2__)

INLINE Ints dot(Ints sums, Ints bytes, Ints weights) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)bytes, (__m256i)weights);
    __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("vpaddd %1, %0, %0" : "+x"(sums) : "x"(fours));
    return sums;
}
INLINE Floats at_least(Floats x, Floats low) { return _mm256_max_ps(low, x); }
INLINE float total_of(Floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    return (half[0] + half[2]) + (half[1] + half[3]);
}
INLINE Ints larger(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE int32_t largest_of(Ints x) {
    x = larger(x, (Ints)_mm256_permute4x64_epi64((__m256i)x, 0x4e));
    x = larger(x, (Ints)_mm256_shuffle_epi32((__m256i)x, 0x4e));
    return x[0] > x[1] ? x[0] : x[1];
}
INLINE void store_bytes(uint8_t *to, Ints x) {
    __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(low, high));
}

#else

INLINE Ints dot(Ints sums, Ints bytes, Ints weights) {
    int8x16_t shifted = veorq_s8((int8x16_t)bytes, vdupq_n_s8(-128));
    return (Ints)vdotq_s32((int32x4_t)sums, shifted, (int8x16_t)weights);
}
INLINE Floats at_least(Floats x, Floats low) {
    return (Floats)vmaxq_f32((float32x4_t)low, (float32x4_t)x);
}
INLINE float total_of(Floats x) { return vaddvq_f32((float32x4_t)x); }
INLINE Ints larger(Ints a, Ints b) { return (Ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE int32_t largest_of(Ints x) { return vmaxvq_s32((int32x4_t)x); }
INLINE void store_bytes(uint8_t *to, Ints x) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = (uint8_t)x[lane];
}

#endif

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

/* These two are for a row's end, where only `left` floats remain. The other lanes read as 0. */
INLINE Floats load_some(const float *from, Count left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float some[LANES] = {0};
    for (Count lane = 0; lane < left; lane++) some[lane] = from[lane];
    return load(some);
}

INLINE void store_some(float *to, Floats x, Count left) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, x);
        return;
    }
    float some[LANES];
    store(some, x);
    for (Count lane = 0; lane < left; lane++) to[lane] = some[lane];
}
