/* Arithmetic outside the kernels: rounding, the sampler's exponential, and packing weights. */
#include <math.h>
#include <string.h>

#include "presk_rt.h"

/* To nearest, ties to even. */
double psk_round(double x, const psk_format *format) {
  if (format->precision == 0 || isnan(x)) return x;
  if (isinf(x)) return copysign(format->infinity, x);
  int exponent;
  frexp(x, &exponent);
  const int trailing = format->precision - 1;
  const int place = exponent - 1 < format->emin ? format->emin - trailing * format->subnormals
                                                : exponent - 1 - trailing;
  const double near = ldexp(rint(ldexp(x, -place)), place);
  if (fabs(near) > format->largest) return copysign(format->overflow, x);
  return near == 0 && format->plus_zero ? 0 : near;
}

/* Replaces PSK_BLOCK values from -700 to 0 by their exponentials, in a loop that vectorises. */
void psk_exp_block(double *values) {
  for (int i = 0; i < PSK_BLOCK; i++) {
    const double rounder = 0x1.8p52 + 1023, shifted = values[i] * 0x1.71547652b82fep0 + rounder;
    const double n = shifted - rounder;
    const double r = values[i] - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33;
    const double r2 = r * r, r4 = r2 * r2;
    const double low = 1 + r + r2 * (1.0 / 2 + r * (1.0 / 6));
    const double middle = 1.0 / 24 + r * (1.0 / 120) + r2 * (1.0 / 720 + r * (1.0 / 5040));
    const double high =
        1.0 / 40320 + r * (1.0 / 362880) + r2 * (1.0 / 3628800 + r * (1.0 / 39916800));
    uint64_t bits;
    double power;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= 52;
    memcpy(&power, &bits, sizeof power);
    values[i] = (low + r4 * (middle + r4 * (high + r4 * (1.0 / 479001600)))) * power;
  }
}

/* Packing */

/* Where element n of a row-major tensor of `shape` lies in the leaf's layout. */
static int64_t place_of(const presk_leaf *leaf, const int64_t *shape, int64_t n) {
  if (!leaf->order) return n;
  int64_t index[PSK_MOST_AXES], place = 0;
  for (int axis = leaf->rank - 1; axis >= 0; n /= shape[axis--]) index[axis] = n % shape[axis];
  for (int k = 0; k < leaf->rank; k++) {
    const int axis = leaf->order[k], unit = leaf->panel && axis == leaf->blocked ? leaf->panel : 1;
    place = place * ((shape[axis] + unit - 1) / unit) + index[axis] / unit;
  }
  return leaf->panel ? place * leaf->panel + index[leaf->blocked] % leaf->panel : place;
}

/* Returns whether the storage holds x. */
static int put_real(psk_storage storage, double x, void *packed, int64_t place) {
  const float single = (float)x;
  uint32_t bits;
  memcpy(&bits, &single, sizeof bits);
  if (storage == PSK_F64) return ((double *)packed)[place] = x, 1;
  if (storage == PSK_F32) return ((float *)packed)[place] = single, 1;
  if (storage == PSK_BF16) {
    ((uint16_t *)packed)[place] = (uint16_t)(bits >> 16);
    return isnan(x) || (single == x && !(bits & 0xffff));
  }
  int exponent = -13;
  if (fabs(x) >= 0x1p-14 && fabs(x) <= 65504) frexp(x, &exponent);
  const double code = (exponent + 13) * 1024 + ldexp(fabs(x), 11 - exponent);
  const int size = isnan(x) ? 0x7e00 : code < 0x7c00 ? (int)code : 0x7c00;
  ((uint16_t *)packed)[place] = (uint16_t)((bits >> 16 & 0x8000) | (uint32_t)size);
  return !isfinite(x) || (size == code && size < 0x7c00);
}

const char *presk_leaf_pack(const presk_leaf *leaf, const double *values, void *packed) {
  if (leaf->storage > PSK_F16) return psk_say("`%s` does not hold floats", leaf->name);
  const psk_format *format = &leaf->format;
  const int is_bf16 = format->precision == 8 && format->emin == -126 && format->subnormals;
  memset(packed, 0, leaf->bytes);
  for (int64_t n = 0, count = psk_elements(leaf); n < count; n++) {
    const double x = psk_round(is_bf16 ? (float)values[n] : values[n], format);
    if (format->is_guarded && isinf(x) && isfinite(values[n])) {
      return psk_say("a finite value at `%s` overflows its format", leaf->name);
    }
    if (!put_real(leaf->storage, x, packed, place_of(leaf, leaf->shape, n))) {
      return psk_say("`%s` was exported for weights that fit 16 bits: export again", leaf->name);
    }
  }
  return NULL;
}

const char *presk_quantize(const presk_leaf *leaf, const double *values, void *q, float *s) {
  if (leaf->storage != PSK_CODES) return psk_say("`%s` does not hold integers", leaf->name);
  const double top = (1 << (leaf->bits - 1)) - 1;
  const int64_t length = leaf->shape[leaf->over];
  int64_t shape[PSK_MOST_AXES], inner = 1;
  for (int axis = 0; axis < leaf->rank; axis++) {
    shape[axis] = axis == leaf->over ? 1 : leaf->shape[axis];
    inner *= axis > leaf->over ? shape[axis] : 1;
  }
  memset(q, 0, leaf->bytes);
  memset(s, 0, leaf->scales_bytes);
  for (int64_t run = 0, runs = length ? psk_elements(leaf) / length : 0; run < runs; run++) {
    const int64_t first = run / inner * length * inner + run % inner, end = first + length * inner;
    double largest = 0;
    for (int64_t n = first; n < end; n += inner) {
      if (fabs(values[n]) > largest || isnan(values[n])) largest = fabs(values[n]);
    }
    double exact = largest / top;
    if (leaf->is_pow2 && isfinite(exact) && largest > 0) {
      int exponent;
      frexp(exact, &exponent);
      exact = ldexp(1, exponent - 1 < -149 ? -149 : exponent - 1);
      exact *= largest <= exact * top ? 1 : 2;
    }
    const float scale = s[place_of(leaf, shape, run)] = (float)exact;
    for (int64_t n = first; n < end && scale != 0; n += inner) {
      const double near = rint(values[n] / scale);
      const uint8_t code = (uint8_t)(int)(isnan(near) ? 0 : fmax(fmin(near, top), -top));
      const int64_t place = place_of(leaf, leaf->shape, n);
      if (leaf->bits == 8) ((uint8_t *)q)[place] = code;
      else ((uint8_t *)q)[place / 2] |= (uint8_t)((code & 15) << place % 2 * 4);
    }
  }
  return NULL;
}
