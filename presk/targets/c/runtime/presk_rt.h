/* What an exported model needs around it: memory, keys, and files. */
#ifndef PRESK_RT_H
#define PRESK_RT_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Memory. A call takes what it needs from the start of the arena, so its results last until the
   arena's next call. You may point `base` at memory of your own, aligned to 64 bytes. */

typedef struct presk_arena {
  char *base;
  size_t size;
  const char *error; /* why the last call failed */
  void *allocated;
} presk_arena;

/* Returns 0, or 1 if there is no memory. */
static inline int presk_arena_init(presk_arena *arena, size_t size) {
  arena->allocated = size + 128 < size ? NULL : calloc(size + 128, 1);
  arena->base = (char *)arena->allocated;
  if (arena->base) arena->base += -(uintptr_t)arena->base % 128;
  arena->size = arena->base ? size : 0;
  arena->error = arena->base ? NULL : "there is no memory for the arena";
  return !arena->base;
}

static inline void presk_arena_free(presk_arena *arena) {
  free(arena->allocated);
  arena->allocated = arena->base = NULL;
  arena->size = 0;
}

/* What an entry that can fail returns, with a message in the arena's `error`. */
enum { PRESK_OK, PRESK_OVERFLOW, PRESK_INVALID };

/* Keys. `presk run --seed S` gives formal n the key presk_key_split(presk_key_of(S), n), and
   `presk serve` gives token t, counted from 1, the key presk_key_child(presk_key_of(S), t). */

typedef struct presk_key {
  uint32_t words[8];
} presk_key;

presk_key presk_key_of(uint64_t seed);
presk_key presk_key_split(presk_key key, uint64_t part);
presk_key presk_key_child(presk_key key, uint64_t number);

/* Tensors. Those in an entry's structs are row-major. */

/* Integer weights: the codes, and a scale for each index of the axes that share none. */
typedef struct presk_q8 {
  const int8_t *q;
  const float *s;
} presk_q8;

/* Two codes in each byte, in two's complement: element 2n in the low half of byte n. */
typedef struct presk_q4 {
  const uint8_t *q;
  const float *s;
} presk_q4;

typedef enum {
  PSK_F64, PSK_F32, PSK_BF16, PSK_F16, PSK_CODES, PSK_IDX, PSK_MASK, PSK_KEY
} psk_storage;

typedef struct psk_format {
  int precision, emin, subnormals, plus_zero, is_guarded;
  double largest, overflow, infinity; /* the last two: what a larger and an infinite value become */
} psk_format;

typedef struct presk_leaf {
  const char *name;
  psk_storage storage;
  size_t place, scales_place; /* in the entry's struct, or among the packed weights */
  size_t bytes, scales_bytes;
  int rank;
  const int64_t *shape;
  int64_t bound;
  const int *order; /* the axes, outermost first; `blocked` is cut into panels */
  int blocked, panel;
  psk_format format;
  int bits, is_pow2, over;
} presk_leaf;

/* The leaves that one .psk.d file holds. */
typedef struct presk_file {
  const presk_leaf *leaves;
  int count;
  const char *header;
  size_t header_bytes;
} presk_file;

/* The file of packed weights that was exported with a model. */
typedef struct presk_packed {
  uint64_t bytes, checksum;
  const char *identity;
} presk_packed;

/* These return NULL, or a message that lasts until the next one. */

/* Rounds and lays out row-major `values` in `leaf->bytes` of memory. */
const char *presk_leaf_pack(const presk_leaf *leaf, const double *values, void *packed);
/* The same for integer weights, with `leaf->scales_bytes` for their scales. */
const char *presk_quantize(const presk_leaf *leaf, const double *values, void *q, float *s);

/* Reads a file's first sample into new memory, and points the fields of `in` at it. */
const char *presk_file_read(const char *path, const presk_file *file, void *in);
void presk_file_release(const presk_file *file, void *in);
const char *presk_file_write(const char *path, const presk_file *file, const void *out);

/* Maps packed weights, once they are known to be whole and this model's. */
const char *presk_packed_map(const char *path, const presk_packed *packed, const void **weights);
void presk_packed_unmap(const presk_packed *packed, const void *weights);

/* For the exported code itself. */

#if defined(__GNUC__)
__attribute__((format(printf, 1, 2)))
#endif
const char *psk_say(const char *format, ...);
const char *psk_read_packed(const char *path, const presk_file *file, char *weights);
void *psk_pages(size_t bytes, int is_dense);
void psk_free_pages(void *pages, size_t bytes);
const char *psk_beside(const char *program, const char *name, char *path, size_t room);
int psk_parse_natural(const char *text, uint64_t most, uint64_t *number);
double psk_seconds(void);
double psk_first_uniform(presk_key key);
double psk_round(double x, const psk_format *format);
void psk_exp_block(double *values);
#define PSK_BLOCK 256
#define PSK_MOST_AXES 32

static inline int64_t psk_elements(const presk_leaf *leaf) {
  int64_t count = 1;
  for (int axis = 0; axis < leaf->rank; axis++) count *= leaf->shape[axis];
  return count;
}

static inline int psk_fail(presk_arena *arena, int status, const char *message) {
  arena->error = message;
  return status;
}

static inline void psk_stop(const char *message) {
  fprintf(stderr, "%s\n", message);
  abort();
}

/* How many workers the arena has scratch memory for. */
static inline int psk_workers(const presk_arena *arena, size_t shared, size_t each) {
  if (!arena->base || arena->size < shared + each) return 0;
  return (arena->size - shared) / each > 1024 ? 1024 : (int)((arena->size - shared) / each);
}

static inline int psk_all_below(const int32_t *indices, int64_t count, int64_t bound) {
  for (int64_t n = 0; n < count; n++) {
    if (indices[n] < 0 || indices[n] >= bound) return 0;
  }
  return 1;
}

#define PSK_SMALL_ARENA "the arena is too small"
#define PSK_CONTRACTED \
  "this build joins multiplications and additions, which changes the results: " \
  "compile with -ffp-contract=off"

#ifdef __cplusplus
}
#endif
#endif
