/* Instructions that compilers do not find by themselves. Each function writes `size` bytes to `r`
   and returns 1, or returns 0 if this CPU has nothing for them. `unit` is the size of a lane. */
#ifndef PSK_CPU_H
#define PSK_CPU_H

#if PSK_HAS_VECTORS && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define PSK_AVX2(...) __VA_ARGS__
#else
#define PSK_AVX2(...)
#endif
#if PSK_HAS_VECTORS && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define PSK_AVX512 PSK_AVX2
#else
#define PSK_AVX512(...)
#endif
#if PSK_HAS_VECTORS && defined(__aarch64__)
#include <arm_neon.h>
#define PSK_NEON(...) __VA_ARGS__
#else
#define PSK_NEON(...)
#endif

#define PSK_AS(type, x) (*(const type *)(x))
#define PSK_IF(condition, type, value) if (condition) { *(type *)r = (type)(value); return 1; }
#define PSK_I128(x) PSK_AS(__m128i, x)
#define PSK_I256(x) PSK_AS(__m256i, x)
#define PSK_I512(x) PSK_AS(__m512i, x)
#define PSK_F256(x) PSK_AS(__m256, x)
#define PSK_F512(x) PSK_AS(__m512, x)
#define PSK_D256(x) PSK_AS(__m256d, x)
#define PSK_D512(x) PSK_AS(__m512d, x)
#define PSK_IS(bytes, lane) (size == bytes && unit == lane)
#define PSK_MASK32(m) _mm512_movepi32_mask(PSK_I512(m))
#define PSK_MASK64(m) _mm512_movepi64_mask(PSK_I512(m))

#if defined(__GNUC__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
typedef const void *psk_in;

PSK_INLINE int psk_fma(void *r, int size, int unit, psk_in a, psk_in b, psk_in c) {
#define PSK_FMA(bytes, lane, type, name) \
  PSK_IF(PSK_IS(bytes, lane), type, name(PSK_AS(type, a), PSK_AS(type, b), PSK_AS(type, c)))
  PSK_AVX2(PSK_FMA(16, 4, __m128, _mm_fmadd_ps) PSK_FMA(16, 8, __m128d, _mm_fmadd_pd))
  PSK_AVX2(PSK_FMA(32, 4, __m256, _mm256_fmadd_ps) PSK_FMA(32, 8, __m256d, _mm256_fmadd_pd))
  PSK_AVX512(PSK_FMA(64, 4, __m512, _mm512_fmadd_ps) PSK_FMA(64, 8, __m512d, _mm512_fmadd_pd))
  PSK_NEON(if (unit == 4 && size % 16 == 0) {
    for (int n = 0; n < size / 4; n += 4) {
      const float32x4_t x = vld1q_f32((const float *)a + n), y = vld1q_f32((const float *)b + n);
      vst1q_f32((float *)r + n, vfmaq_f32(vld1q_f32((const float *)c + n), x, y));
    }
    return 1;
  })
  return 0;
}

PSK_INLINE int psk_sqrt(void *r, int size, int unit, psk_in a) {
  PSK_AVX2(PSK_IF(PSK_IS(32, 4), __m256, _mm256_sqrt_ps(PSK_F256(a))))
  PSK_AVX2(PSK_IF(PSK_IS(32, 8), __m256d, _mm256_sqrt_pd(PSK_D256(a))))
  PSK_AVX512(PSK_IF(PSK_IS(64, 4), __m512, _mm512_sqrt_ps(PSK_F512(a))))
  PSK_AVX512(PSK_IF(PSK_IS(64, 8), __m512d, _mm512_sqrt_pd(PSK_D512(a))))
  return 0;
}

PSK_INLINE int psk_select(void *r, int size, int unit, psk_in m, psk_in a, psk_in b) {
  PSK_AVX2(PSK_IF(size == 32 && unit >= 4, __m256,
                  _mm256_blendv_ps(PSK_F256(b), PSK_F256(a), PSK_F256(m))))
  return 0;
}

PSK_INLINE int psk_max(void *r, int size, int unit, psk_in a, psk_in b) {
  PSK_AVX2(PSK_IF(PSK_IS(16, 4), __m128i, _mm_max_epi32(PSK_I128(a), PSK_I128(b))))
  PSK_AVX2(PSK_IF(PSK_IS(32, 4), __m256i, _mm256_max_epi32(PSK_I256(a), PSK_I256(b))))
  PSK_AVX512(PSK_IF(PSK_IS(64, 4), __m512i, _mm512_max_epi32(PSK_I512(a), PSK_I512(b))))
  return 0;
}

PSK_INLINE int psk_load_some(void *r, int size, int unit, psk_in p, psk_in m) {
  PSK_AVX2(PSK_IF(size == 32 && unit >= 4, __m256, _mm256_maskload_ps(p, PSK_I256(m))))
  PSK_AVX512(PSK_IF(size == 64 && unit >= 4, __m512, _mm512_maskz_loadu_ps(PSK_MASK32(m), p)))
  return 0;
}

PSK_INLINE int psk_store_some(void *p, int size, int unit, psk_in x, psk_in m) {
  PSK_AVX2(if (size == 32 && unit >= 4) {
    /* A masked store is slow on some CPUs, and most masks are full. */
    if (_mm256_movemask_ps(PSK_F256(m)) == 255) _mm256_storeu_ps(p, PSK_F256(x));
    else _mm256_maskstore_ps(p, PSK_I256(m), PSK_F256(x));
    return 1;
  })
  PSK_AVX512(if (size == 64 && unit >= 4) {
    _mm512_mask_storeu_ps(p, PSK_MASK32(m), PSK_F512(x));
    return 1;
  })
  return 0;
}

/* Integers of `unit` bytes to wider or narrower ones. */
PSK_INLINE int psk_resize(void *r, int size, int lanes, psk_in a, int unit, int is_signed) {
#define PSK_WIDEN(bytes, n, lane, type, head, tail, x) \
  PSK_IF(PSK_IS(bytes, lane) && lanes == n, type, is_signed ? head##i##tail(x) : head##u##tail(x))
  PSK_AVX2(PSK_WIDEN(32, 8, 1, __m256i, _mm256_cvtep, 8_epi32, _mm_loadl_epi64(a)))
  PSK_AVX2(PSK_WIDEN(32, 8, 2, __m256i, _mm256_cvtep, 16_epi32, PSK_I128(a)))
  PSK_AVX2(PSK_WIDEN(32, 4, 4, __m256i, _mm256_cvtep, 32_epi64, PSK_I128(a)))
  PSK_AVX512(PSK_WIDEN(64, 16, 1, __m512i, _mm512_cvtep, 8_epi32, PSK_I128(a)))
  PSK_AVX512(PSK_WIDEN(64, 16, 2, __m512i, _mm512_cvtep, 16_epi32, PSK_I256(a)))
  PSK_AVX512(PSK_IF(PSK_IS(16, 4) && lanes == 16, __m128i, _mm512_cvtepi32_epi8(PSK_I512(a))))
  PSK_AVX512(PSK_IF(PSK_IS(32, 4) && lanes == 16, __m256i, _mm512_cvtepi32_epi16(PSK_I512(a))))
  PSK_AVX2(if (unit == 4 && lanes == 8 && size <= 16) {
    const __m256i low = _mm256_and_si256(PSK_I256(a), _mm256_set1_epi32((1 << size) - 1));
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    if (size == 8) words = _mm_packus_epi16(words, words);
    memcpy(r, &words, (size_t)size);
    return 1;
  })
  return 0;
}

PSK_INLINE int psk_from_half(void *r, int size, psk_in a) {
  PSK_AVX2(PSK_IF(size == 32, __m256, _mm256_cvtph_ps(PSK_I128(a))))
  PSK_AVX512(PSK_IF(size == 64, __m512, _mm512_cvtph_ps(PSK_I256(a))))
  return 0;
}

PSK_INLINE int psk_to_half(void *r, int size, psk_in a) {
  PSK_AVX2(PSK_IF(size == 16, __m128i, _mm256_cvtps_ph(PSK_F256(a), 0)))
  return 0;
}

PSK_INLINE int psk_dot_bytes(void *r, int size, psk_in a, psk_in b) {
  PSK_AVX2(PSK_IF(size == 32, __m256i, _mm256_maddubs_epi16(PSK_I256(a), PSK_I256(b))))
  PSK_AVX512(PSK_IF(size == 64, __m512i, _mm512_maddubs_epi16(PSK_I512(a), PSK_I512(b))))
  return 0;
}

PSK_INLINE int psk_dot_signed_bytes(void *r, int size, psk_in a, psk_in b) {
  PSK_AVX2(PSK_IF(size == 32, __m256i, _mm256_maddubs_epi16(
      _mm256_abs_epi8(PSK_I256(a)), _mm256_sign_epi8(PSK_I256(b), PSK_I256(a)))))
  PSK_AVX512(PSK_IF(size == 64, __m512i, _mm512_maddubs_epi16(
      _mm512_abs_epi8(PSK_I512(a)),
      _mm512_mask_sub_epi8(PSK_I512(b), _mm512_movepi8_mask(PSK_I512(a)), _mm512_setzero_si512(),
                           PSK_I512(b)))))
  return 0;
}

PSK_INLINE int psk_dot_words(void *r, int size, psk_in a, psk_in b) {
  PSK_AVX2(PSK_IF(size == 32, __m256i, _mm256_madd_epi16(PSK_I256(a), PSK_I256(b))))
  PSK_AVX512(PSK_IF(size == 64, __m512i, _mm512_madd_epi16(PSK_I512(a), PSK_I512(b))))
  return 0;
}

PSK_INLINE int psk_dot_quads(void *r, int size, psk_in a, psk_in b, psk_in c) {
#if defined(__AVX512VNNI__)
  PSK_AVX512(PSK_IF(size == 64, __m512i,
                    _mm512_dpbusd_epi32(PSK_I512(c), PSK_I512(a), PSK_I512(b))))
  PSK_AVX512(PSK_IF(size == 32, __m256i,
                    _mm256_dpbusd_epi32(PSK_I256(c), PSK_I256(a), PSK_I256(b))))
#elif defined(__AVXVNNI__)
  PSK_AVX2(PSK_IF(size == 32, __m256i,
                  _mm256_dpbusd_avx_epi32(PSK_I256(c), PSK_I256(a), PSK_I256(b))))
#endif
  /* Without VNNI: one product at a time fits 16 bits. */
  PSK_AVX2(if (size % 32 == 0) {
    const __m256i ones = _mm256_set1_epi16(1), even = _mm256_set1_epi16(255);
    for (int n = 0; n < size / 32; n++) {
      const __m256i x = ((const __m256i *)a)[n], y = ((const __m256i *)b)[n];
      const __m256i low = _mm256_madd_epi16(_mm256_maddubs_epi16(x & even, y), ones);
      const __m256i high = _mm256_madd_epi16(_mm256_maddubs_epi16(x & ~even, y), ones);
      ((__m256i *)r)[n] = _mm256_add_epi32(((const __m256i *)c)[n], _mm256_add_epi32(low, high));
    }
    return 1;
  })
  return 0;
}

#if defined(__GNUC__)
#pragma GCC diagnostic pop
#endif
#endif
