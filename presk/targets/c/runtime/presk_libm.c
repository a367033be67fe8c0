/* Arithmetic outside the kernels, which have their own elementary functions. */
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
    const double high = 1.0 / 40320 + r * (1.0 / 362880) + r2 * (1.0 / 3628800 + r * (1.0 / 39916800));
    uint64_t bits;
    double power;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= 52;
    memcpy(&power, &bits, sizeof power);
    values[i] = (low + r4 * (middle + r4 * (high + r4 * (1.0 / 479001600)))) * power;
  }
}
