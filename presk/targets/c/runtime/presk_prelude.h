/* The scalar instructions of the kernels. Each is one correctly rounded IEEE operation, or one
   integer operation that wraps. */
#ifndef PSK_PRELUDE_H
#define PSK_PRELUDE_H

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "presk_team.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "fast-math changes the results: build without it"
#endif
#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "this compiler computes floats in a wider type: on x86, add -msse2 -mfpmath=sse"
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian, and this machine is not"
#endif
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#endif

#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define PSK_INLINE PSK_LOCAL __attribute__((always_inline))
#else
#define PSK_INLINE PSK_LOCAL
#endif

typedef char *ptr;
typedef _Bool i1;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef _Bool u1;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

/* Whether the compiler has joined a multiplication and an addition, which changes the bits. */
PSK_LOCAL int psk_fuses(void) {
  volatile float x = 1.0f + 0x1p-12f, square = 1.0f + 0x1p-11f;
  return x * x - square != 0;
}

#define PSK_SCALAR(T)                                                                \
  PSK_INLINE T load_##T(const char *p) { T x; memcpy(&x, p, sizeof x); return x; }   \
  PSK_INLINE void store_##T(char *p, T x) { memcpy(p, &x, sizeof x); }               \
  PSK_INLINE T load_some_##T(const char *p, i1 m) { return m ? load_##T(p) : 0; }    \
  PSK_INLINE void store_some_##T(char *p, T x, i1 m) { if (m) store_##T(p, x); }     \
  PSK_INLINE T select_##T(i1 m, T a, T b) { return m ? a : b; }                      \
  PSK_INLINE i1 lt_##T(T a, T b) { return a < b; }                                   \
  PSK_INLINE i1 le_##T(T a, T b) { return a <= b; }                                  \
  PSK_INLINE i1 eq_##T(T a, T b) { return a == b; }

#define PSK_SCALAR_BITS(T)                                  \
  PSK_SCALAR(T)                                             \
  PSK_INLINE T and_##T(T a, T b) { return (T)(a & b); }     \
  PSK_INLINE T or_##T(T a, T b) { return (T)(a | b); }      \
  PSK_INLINE T xor_##T(T a, T b) { return (T)(a ^ b); }

#define PSK_SCALAR_INTEGER(T, U, bits)                                          \
  PSK_SCALAR_BITS(T)                                                            \
  typedef U T##_unsigned;                                                       \
  PSK_INLINE T add_##T(T a, T b) { return (T)((u64)a + (u64)b); }               \
  PSK_INLINE T sub_##T(T a, T b) { return (T)((u64)a - (u64)b); }               \
  PSK_INLINE T mul_##T(T a, T b) { return (T)((u64)a * (u64)b); }               \
  PSK_INLINE T div_##T(T a, T b) { return (T)((U)a / (U)b); }                   \
  PSK_INLINE T min_##T(T a, T b) { return a < b ? a : b; }                      \
  PSK_INLINE T max_##T(T a, T b) { return a < b ? b : a; }                      \
  PSK_INLINE T shl_##T(T a, T b) { return (T)((u64)a << (b & (bits - 1))); }    \
  PSK_INLINE T shr_##T(T a, T b) { return (T)((U)a >> (b & (bits - 1))); }      \
  PSK_INLINE T sar_##T(T a, T b) { return (T)(a >> (b & (bits - 1))); }

#define PSK_BITCAST_BY_MEMORY(FROM, TO) \
  PSK_INLINE TO bitcast_##FROM##_##TO(FROM x) { TO y; memcpy(&y, &x, sizeof y); return y; }

#define PSK_SCALAR_FLOAT(T, I, suffix)                                    \
  PSK_SCALAR(T)                                                           \
  PSK_BITCAST_BY_MEMORY(T, I)                                             \
  PSK_BITCAST_BY_MEMORY(I, T)                                             \
  typedef T T##_unsigned;                                                 \
  PSK_INLINE T add_##T(T a, T b) { return a + b; }                        \
  PSK_INLINE T sub_##T(T a, T b) { return a - b; }                        \
  PSK_INLINE T mul_##T(T a, T b) { return a * b; }                        \
  PSK_INLINE T div_##T(T a, T b) { return a / b; }                        \
  PSK_INLINE T neg_##T(T a) { return -a; }                                \
  PSK_INLINE T abs_##T(T a) { return fabs##suffix(a); }                   \
  PSK_INLINE T sqrt_##T(T a) { return sqrt##suffix(a); }                  \
  PSK_INLINE T fma_##T(T a, T b, T c) { return fma##suffix(a, b, c); }

PSK_SCALAR_BITS(i1)
PSK_SCALAR_INTEGER(i8, u8, 8)
PSK_SCALAR_INTEGER(i16, u16, 16)
PSK_SCALAR_INTEGER(i32, u32, 32)
PSK_SCALAR_INTEGER(i64, u64, 64)
PSK_SCALAR_FLOAT(f32, i32, f)
PSK_SCALAR_FLOAT(f64, i64, )

/* An f16 is held as its bits. */
PSK_INLINE f32 from_half_f32(i16 half) {
  const i32 size = half & 0x7fff;
  const i32 bits = size < 0x400 ? bitcast_f32_i32((f32)size * 0x1p-24f)
                                : (size << 13) + ((size < 0x7c00 ? 112 : 224) << 23);
  return bitcast_i32_f32(bits | shl_i32(half & 0x8000, 16));
}

PSK_INLINE i16 to_half_f32(f32 x) {
  const i32 bits = bitcast_f32_i32(x), size = bits & 0x7fffffff;
  i32 half = 0x7c00;
  if (size > 0x7f800000) half = 0x7e00;
  else if (size < 113 << 23) half = bitcast_f32_i32(fabsf(x) + 0.5f) - (126 << 23);
  else if (size < 143 << 23) half = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return (i16)(half | (shr_i32(bits, 16) & 0x8000));
}

/* An address to prefetch may lie outside its array, where adding to a pointer is undefined. */
PSK_INLINE ptr ahead(const char *p, i64 bytes) { return (ptr)((uintptr_t)p + (uintptr_t)bytes); }

PSK_INLINE void prefetch(const char *p, i64 displacement) {
#if defined(__GNUC__)
  __builtin_prefetch(ahead(p, displacement), 0, 2);
#else
  (void)p, (void)displacement;
#endif
}

#endif
