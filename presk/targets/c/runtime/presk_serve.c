#include "presk_serve.h"

#include <math.h>
#include <string.h>

enum { LONGEST_PIECE = 1024, GROUPS = 1024, LANES = 8 };

static double score(const presk_serve_out *out, int64_t n) {
  return out->score_bytes == 4 ? ((const float *)out->scores)[n] : ((const double *)out->scores)[n];
}

/* The largest score, or NaN unless all are finite. Integers that order as the floats do let the
   loop vectorise. */
static double largest_score(const presk_serve_out *out) {
  int64_t n = 0;
  double largest = -INFINITY;
  for (; out->score_bytes == 4 && n + PSK_BLOCK <= out->score_count; n += PSK_BLOCK) {
    int32_t bits[PSK_BLOCK], most = INT32_MIN, size = 0;
    memcpy(bits, (const float *)out->scores + n, sizeof bits);
    for (int k = 0; k < PSK_BLOCK; k++) {
      const int32_t magnitude = bits[k] & INT32_MAX, ordered = bits[k] < 0 ? -magnitude : magnitude;
      most = ordered > most ? ordered : most;
      size = magnitude > size ? magnitude : size;
    }
    if (size >= 0x7f800000) return NAN;
    const uint32_t code = most < 0 ? 0x80000000u | (uint32_t)-most : (uint32_t)most;
    float x;
    memcpy(&x, &code, sizeof x);
    largest = x > largest ? x : largest;
  }
  for (; n < out->score_count; n++) {
    if (!isfinite(score(out, n))) return NAN;
    largest = score(out, n) > largest ? score(out, n) : largest;
  }
  return largest;
}

/* The weights of a block of tokens, and their sum. */
static double weigh(const presk_serve_out *out, int64_t first, double largest, double scale,
                    double *weights) {
  const int64_t left = out->score_count - first, count = left < PSK_BLOCK ? left : PSK_BLOCK;
  if (count == PSK_BLOCK && out->score_bytes == 4) {
    for (int k = 0; k < PSK_BLOCK; k++) weights[k] = ((const float *)out->scores)[first + k];
  } else {
    for (int k = 0; k < PSK_BLOCK; k++) weights[k] = k < count ? score(out, first + k) : largest;
  }
  for (int k = 0; k < PSK_BLOCK; k++) {
    const double x = (weights[k] - largest) * scale;
    weights[k] = x > -700 ? x : -700;
  }
  psk_exp_block(weights);
  for (int64_t k = count; k < PSK_BLOCK; k++) weights[k] = 0;
  double lanes[LANES] = {0}, total = 0;
  for (int k = 0; k < PSK_BLOCK; k += LANES) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] += weights[k + lane];
  }
  for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
  return total;
}

/* The least token whose running share of the softmax exceeds the key's first draw. */
static int32_t draw(const presk_serve_out *out, double largest, double temperature, presk_key key) {
  const int64_t count = out->score_count, span = PSK_BLOCK * (count / (GROUPS * PSK_BLOCK) + 1);
  const double scale = fmin(1 / temperature, 0x1p1023);
  double weights[PSK_BLOCK], before[GROUPS], total = 0;
  for (int64_t first = 0; first < count; first += PSK_BLOCK) {
    if (first % span == 0) before[first / span] = total;
    total += weigh(out, first, largest, scale, weights);
  }
  const double target = psk_first_uniform(key) * total;
  int64_t group = (count - 1) / span, n;
  while (before[group] > target) group--;
  for (n = group * span, total = before[group]; n < count - 1; n++) {
    if (n % PSK_BLOCK == 0) weigh(out, n, largest, scale, weights);
    if ((total += weights[n % PSK_BLOCK]) > target) break;
  }
  return (int32_t)n;
}

static int extend(const presk_served *model, psk_step *step, presk_arena *arena,
                  const presk_serve_in *in, presk_serve_out *out) {
  static const int32_t slots[LONGEST_PIECE] = {0};
  int32_t positions[LONGEST_PIECE];
  const int64_t piece = model->piece < LONGEST_PIECE ? model->piece : LONGEST_PIECE;
  int status = PRESK_OK;
  for (int64_t first = in->seen; first < in->length && status == PRESK_OK; first += piece) {
    const int64_t end = in->length - first < piece ? in->length : first + piece;
    const int64_t past = (end + model->past_step - 1) / model->past_step * model->past_step;
    const int32_t last = (int32_t)(end - first - 1);
    for (int64_t n = first; n < end; n++) positions[n - first] = (int32_t)n;
    const psk_rows rows = {in,
                           in->tokens + first,
                           positions,
                           slots,
                           &last,
                           end - first,
                           end == in->length,
                           past < model->longest_past ? past : model->longest_past};
    status = step(arena, &rows, out);
  }
  return status;
}

int psk_next_token(const presk_served *model, int is_greedy, presk_arena *arena,
                   const presk_serve_in *given, presk_serve_out *out) {
  presk_serve_in in = *given;
  is_greedy = is_greedy || in.temperature == 0;
  if (is_greedy) in.temperature = 1;
  const int has_slid = in.length > model->longest;
  const int is_whole = has_slid || !model->cached[is_greedy];
  const int64_t first = has_slid ? in.length - model->longest : is_whole ? 0 : in.seen;
  const char *problem = NULL;
  if (!model->is_exact()) problem = PSK_CONTRACTED;
  else if (!(in.temperature > 0) || isinf(in.temperature))
    problem = "the temperature must be a finite number, 0 or more";
  else if (in.length < model->shortest) problem = "the context is too short";
  else if (has_slid && !model->slides) problem = "the context is full";
  else if (in.seen < 0 || in.seen >= in.length) problem = "there is no new token";
  else if (!psk_all_below(in.tokens + first, in.length - first, model->vocab))
    problem = "a token is out of range";
  if (problem) return psk_fail(arena, PRESK_INVALID, problem);

  const psk_rows all = {
      .in = &in, .ids = in.tokens + first, .count = in.length - first, .picked = 1};
  const int status = is_whole ? model->whole[is_greedy](arena, &all, out)
                              : extend(model, model->cached[is_greedy], arena, &in, out);
  if (status != PRESK_OK) return status;
  const double largest = largest_score(out);
  if (isnan(largest)) return psk_fail(arena, PRESK_INVALID, "the scores hold inf or nan");
  if (model->has_own_sampler) return PRESK_OK;
  if (is_greedy) {
    for (out->token = (int32_t)out->score_count - 1; score(out, out->token) != largest;)
      out->token--;
  } else {
    out->token = draw(out, largest, in.temperature, in.key);
  }
  return PRESK_OK;
}
