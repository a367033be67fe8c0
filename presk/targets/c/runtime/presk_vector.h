/* The vector instructions of the kernels: `add_f32x8` is `add_f32` on each of eight lanes.

   GCC and Clang get vector types, and a few of the CPU's own instructions. Any other compiler, or
   -DPRESK_PLAIN, gets structs and loops. The bits are the same. A mask has integer lanes, with
   every bit set for true. */
#ifndef PSK_VECTOR_H
#define PSK_VECTOR_H

#include "presk_prelude.h"

#define PSK_EACH(V, i) for (int i = 0; i < V##_lanes; i++)
#define PSK_BY_LANES(V, value) V r = PSK_ZERO; PSK_EACH(V, i) LANE(r, i) = (value); return r;

#if !defined(PRESK_PLAIN) && (defined(__clang__) || __GNUC__ >= 9)
#define PSK_HAS_VECTORS 1
/* No vector crosses a call to another file. */
#pragma GCC diagnostic ignored "-Wpragmas"
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#endif
#pragma GCC diagnostic ignored "-Wpsabi"
#define PSK_TYPE(V, T, N) typedef T V __attribute__((vector_size(sizeof(T) * N)));
#define PSK_ZERO {0}
#define LANE(v, i) (v)[i]
#define VECTOR(V, ...) ((V){__VA_ARGS__})
#define PSK_EITHER(V, whole, lane) return (V)(whole);
#define PSK_BITCAST(FROM, TO) PSK_INLINE TO bitcast_##FROM##_##TO(FROM x) { return (TO)x; }
#else
#define PSK_HAS_VECTORS 0
#define PSK_TYPE(V, T, N) typedef struct { T lanes[N]; } V;
#define PSK_ZERO {{0}}
#define LANE(v, i) (v).lanes[i]
#define VECTOR(V, ...) ((V){{__VA_ARGS__}})
#define PSK_EITHER(V, whole, lane) PSK_BY_LANES(V, lane)
#define PSK_BITCAST PSK_BITCAST_BY_MEMORY
#endif

#if PSK_HAS_VECTORS && (defined(__clang__) || __GNUC__ >= 12)
#define SHUFFLE(TO, FROM, a, b, ...) ((TO)__builtin_shufflevector(a, b, __VA_ARGS__))
#else
#define SHUFFLE(TO, FROM, a, b, ...) shuffle_##FROM##_##TO(a, b, (const int[]){__VA_ARGS__})
#endif

#include "presk_cpu.h"

/* Returns what the CPU's own instruction gives, if it has one. */
#define PSK_TRY(V, name, ...) \
  { V made; if (name(&made, (int)sizeof made, __VA_ARGS__)) return made; }

#define PSK_BINARY(name, V, T, whole) \
  PSK_INLINE V name##_##V(V a, V b) { PSK_EITHER(V, whole, name##_##T(LANE(a, i), LANE(b, i))) }
#define PSK_COMPARISON(name, V, M, T, whole) \
  PSK_INLINE M name##_##V(V a, V b) { PSK_EITHER(M, whole, -name##_##T(LANE(a, i), LANE(b, i))) }

/* V has N lanes of T, and M is its mask. Integers wrap in the type V_unsigned. */
#define PSK_COMMON(V, M, T, N)                                                                  \
  PSK_TYPE(V##_unsigned, T##_unsigned, N)                                                       \
  enum { V##_lanes = N };                                                                       \
  PSK_INLINE V splat_##V(T x) { PSK_EITHER(V, x - (V){0}, x) }                                  \
  PSK_INLINE V load_##V(const char *p) { V x; memcpy(&x, p, sizeof x); return x; }              \
  PSK_INLINE void store_##V(char *p, V x) { memcpy(p, &x, sizeof x); }                          \
  PSK_INLINE V strided_##V(const char *p, i64 step) { PSK_BY_LANES(V, load_##T(p + i * step)) } \
  PSK_INLINE V load_some_##V(const char *p, M m) {                                              \
    PSK_TRY(V, psk_load_some, (int)sizeof(T), p, &m)                                            \
    PSK_BY_LANES(V, LANE(m, i) ? load_##T(p + i * sizeof(T)) : 0)                               \
  }                                                                                             \
  PSK_INLINE void store_some_##V(char *p, V x, M m) {                                           \
    if (psk_store_some(p, (int)sizeof x, (int)sizeof(T), &x, &m)) return;                       \
    PSK_EACH(V, i) if (LANE(m, i)) store_##T(p + i * sizeof(T), LANE(x, i));                    \
  }                                                                                             \
  PSK_INLINE V select_##V(M m, V a, V b) {                                                      \
    PSK_TRY(V, psk_select, (int)sizeof(T), &m, &a, &b)                                          \
    PSK_EITHER(V, (m & (M)a) | (~m & (M)b), LANE(m, i) ? LANE(a, i) : LANE(b, i))               \
  }                                                                                             \
  PSK_BINARY(add, V, T, (V##_unsigned)a + (V##_unsigned)b)                                      \
  PSK_BINARY(sub, V, T, (V##_unsigned)a - (V##_unsigned)b)                                      \
  PSK_BINARY(mul, V, T, (V##_unsigned)a * (V##_unsigned)b)                                      \
  PSK_BINARY(div, V, T, (V##_unsigned)a / (V##_unsigned)b)                                      \
  PSK_COMPARISON(lt, V, M, T, a < b)                                                            \
  PSK_COMPARISON(le, V, M, T, a <= b)                                                           \
  PSK_COMPARISON(eq, V, M, T, a == b)

#define PSK_INTEGERS(T, N) PSK_INTEGERS_OF(T##x##N, T, N)
#define PSK_INTEGERS_OF(V, T, N)                                                  \
  PSK_TYPE(V, T, N)                                                               \
  PSK_COMMON(V, V, T, N)                                                          \
  PSK_BINARY(and, V, T, a & b)                                                    \
  PSK_BINARY(or, V, T, a | b)                                                     \
  PSK_BINARY(xor, V, T, a ^ b)                                                    \
  PSK_BINARY(shl, V, T, (V##_unsigned)a << (V##_unsigned)b)                       \
  PSK_BINARY(shr, V, T, (V##_unsigned)a >> (V##_unsigned)b)                       \
  PSK_BINARY(sar, V, T, a >> b)                                                   \
  PSK_INLINE V min_##V(V a, V b) { return select_##V(lt_##V(a, b), a, b); }       \
  PSK_INLINE V max_##V(V a, V b) {                                                \
    PSK_TRY(V, psk_max, (int)sizeof(T), &a, &b)                                   \
    return select_##V(lt_##V(a, b), b, a);                                        \
  }                                                                               \
  PSK_INLINE i64 signs_##V(V m) {                                                 \
    u64 bits = 0;                                                                 \
    PSK_EACH(V, i) bits |= (u64)(LANE(m, i) < 0) << i;                            \
    return (i64)bits;                                                             \
  }

#define PSK_FLOATS(T, I, N) PSK_FLOATS_OF(T##x##N, I##x##N, T, N)
#define PSK_FLOATS_OF(V, M, T, N)                                                               \
  PSK_TYPE(V, T, N)                                                                             \
  PSK_COMMON(V, M, T, N)                                                                        \
  PSK_INLINE V neg_##V(V a) { PSK_EITHER(V, -a, -LANE(a, i)) }                                  \
  PSK_INLINE V abs_##V(V a) { PSK_EITHER(V, (M)a & ~(M)splat_##V(-0.0), abs_##T(LANE(a, i))) }  \
  PSK_INLINE V sqrt_##V(V a) {                                                                  \
    PSK_TRY(V, psk_sqrt, (int)sizeof(T), &a)                                                    \
    PSK_BY_LANES(V, sqrt_##T(LANE(a, i)))                                                       \
  }                                                                                             \
  PSK_INLINE V fma_##V(V a, V b, V c) {                                                         \
    PSK_TRY(V, psk_fma, (int)sizeof(T), &a, &b, &c)                                             \
    PSK_BY_LANES(V, fma_##T(LANE(a, i), LANE(b, i), LANE(c, i)))                                \
  }

#define PSK_SHUFFLES(TO, FROM)                                                                \
  PSK_INLINE TO shuffle_##FROM##_##TO(FROM a, FROM b, const int *n) {                         \
    PSK_BY_LANES(TO, n[i] < FROM##_lanes ? LANE(a, n[i]) : LANE(b, n[i] - FROM##_lanes))      \
  }

#define PSK_IS_INTEGER(T) ((T)0.5 == 0)
#define PSK_CONVERSIONS(F, T, N) PSK_CONVERSIONS_OF(F##x##N, T##x##N, F, T)
#define PSK_CONVERSIONS_OF(FROM, TO, F, T)                                                     \
  PSK_INLINE TO convert_##FROM##_##TO(FROM a) {                                                \
    if (PSK_IS_INTEGER(F) && PSK_IS_INTEGER(T)) PSK_TRY(TO, psk_resize, FROM##_lanes, &a,      \
                                                        (int)sizeof(F), 1)                     \
    PSK_EITHER(TO, __builtin_convertvector(a, TO), (T)LANE(a, i))                              \
  }                                                                                            \
  PSK_INLINE TO widen_##FROM##_##TO(FROM a) {                                                  \
    PSK_TRY(TO, psk_resize, FROM##_lanes, &a, (int)sizeof(F), 0)                               \
    PSK_EITHER(TO, __builtin_convertvector((FROM##_unsigned)a, TO), (T)(F##_unsigned)LANE(a, i)) \
  }

#define PSK_HALVES(N)                                          \
  PSK_INLINE f32x##N from_half_f32x##N(i16x##N a) {            \
    PSK_TRY(f32x##N, psk_from_half, &a)                        \
    PSK_BY_LANES(f32x##N, from_half_f32(LANE(a, i)))           \
  }                                                            \
  PSK_INLINE i16x##N to_half_f32x##N(f32x##N a) {              \
    PSK_TRY(i16x##N, psk_to_half, &a)                          \
    PSK_BY_LANES(i16x##N, to_half_f32(LANE(a, i)))             \
  }

/* Each lane is the sum of the products of some neighbouring lanes. It always fits. */
#define PSK_PAIR(A, at) ((A)LANE(a, at) * LANE(b, at) + (i64)(A)LANE(a, at + 1) * LANE(b, at + 1))
#define PSK_DOT_PAIRS(form, FROM, TO, A, T)         \
  PSK_INLINE TO dot_##form##_##TO(FROM a, FROM b) { \
    PSK_TRY(TO, psk_dot_##form, &a, &b)             \
    PSK_BY_LANES(TO, (T)PSK_PAIR(A, 2 * i))         \
  }
#define PSK_DOT_BYTES(FROM, TO) PSK_DOT_PAIRS(bytes, FROM, TO, u8, i16)
#define PSK_DOT_SIGNED_BYTES(FROM, TO) PSK_DOT_PAIRS(signed_bytes, FROM, TO, i8, i16)
#define PSK_DOT_WORDS(FROM, TO) PSK_DOT_PAIRS(words, FROM, TO, i16, i32)
#define PSK_DOT_QUADS(FROM, TO)                                                              \
  PSK_INLINE TO dot_quads_##TO(FROM a, FROM b, TO c) {                                       \
    PSK_TRY(TO, psk_dot_quads, &a, &b, &c)                                                   \
    PSK_BY_LANES(TO, (i32)(LANE(c, i) + PSK_PAIR(u8, 4 * i) + PSK_PAIR(u8, 4 * i + 2)))      \
  }

#endif
