/* One step of generation: from a context to its next token. */
#ifndef PRESK_SERVE_H
#define PRESK_SERVE_H

#include "presk_rt.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct presk_serve_in {
  const void *weights;   /* from presk_packed_map */
  void *cache;           /* one for each sequence: zeros at first, aligned to 64 bytes */
  const int32_t *tokens; /* the whole context */
  int64_t length;
  int64_t seen; /* the length in the last call with this cache, or 0 to start a sequence */
  double temperature;
  presk_key key;
} presk_serve_in;

typedef struct presk_serve_out {
  int32_t token;
  const void *scores; /* what the token was chosen by, in the arena: floats, or doubles */
  int64_t score_count;
  int score_bytes;
} presk_serve_out;

/* What one run of a compiled function takes. */
typedef struct psk_rows {
  const presk_serve_in *in;
  const int32_t *ids, *positions, *slots, *picks;
  int64_t count, picked, past;
} psk_rows;
typedef int psk_step(presk_arena *arena, const psk_rows *rows, presk_serve_out *out);

typedef struct presk_served {
  int64_t vocab, shortest, longest; /* `longest` is the window, if it `slides` */
  int slides;
  int64_t piece, past_step, longest_past;
  int has_own_sampler, takes_temperature, takes_filters;
  double temperature;
  psk_step *cached[2], *whole[2]; /* to sample, and greedy */
  size_t cache_bytes, shared_bytes, worker_bytes;
  int workers; /* at most */
  presk_packed weights;
  presk_file checkpoint; /* has no leaves if only presk can pack them */
  presk_packed tokenizer;
  const char *no_tokenizer; /* the reason, if there is none */
  const char *chat[2];      /* what stands before and after a message, or NULL */
  const int32_t *end_tokens;
  int end_token_count;
  const char *name, *certificate; /* the second is JSON, or NULL */
  int64_t certified;              /* the longest context that it was measured on */
  int (*is_exact)(void);
} presk_served;

int psk_next_token(const presk_served *model, int is_greedy, presk_arena *arena,
                   const presk_serve_in *in, presk_serve_out *out);

#ifdef __cplusplus
}
#endif
#endif
