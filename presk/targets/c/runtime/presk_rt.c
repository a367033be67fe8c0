#define _DEFAULT_SOURCE
#define _DARWIN_C_SOURCE
#include "presk_rt.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#if defined(__unix__) || defined(__APPLE__)
#define HAS_POSIX 1
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#else
#define HAS_POSIX 0
#endif

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, LONGEST_TYPE = 1 << 20 };
enum { PACKED_VERSION = 1, IDENTITY_BYTES = 32 };

const char *psk_say(const char *format, ...) {
  static _Thread_local char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return message;
}

/* The system */

double psk_seconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int psk_parse_natural(const char *text, uint64_t most, uint64_t *number) {
  char *end;
  errno = 0;
  *number = strtoull(text, &end, 10);
  return *text >= '0' && *text <= '9' && !*end && !errno && *number <= most;
}

/* The path of a file in the program's own folder. */
const char *psk_beside(const char *program, const char *name, char *path, size_t room) {
#if defined(__linux__)
  char own[PAGE] = {0};
  if (!strchr(program, '/') && readlink("/proc/self/exe", own, sizeof own - 1) > 0) program = own;
#endif
  const char *slash = strrchr(program, '/');
  const int length = slash ? (int)(slash + 1 - program) : 0;
  return snprintf(path, room, "%.*s%s", length, program, name) < (int)room ? path : name;
}

static void prefer_huge_pages(void *pages, size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes >= HUGE_PAGE) madvise(pages, bytes, MADV_HUGEPAGE);
#else
  (void)pages, (void)bytes;
#endif
}

/* Zeros, which cost memory only once they are written. */
void *psk_pages(size_t bytes, int is_dense) {
#if HAS_POSIX
#if !defined(MAP_NORESERVE)
#define MAP_NORESERVE 0
#endif
  const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
  void *pages = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) return NULL;
#if defined(MADV_NOHUGEPAGE)
  if (!is_dense) madvise(pages, bytes, MADV_NOHUGEPAGE);
#endif
#else
  void *pages = calloc(bytes + 1, 1);
#endif
  if (is_dense) prefer_huge_pages(pages, bytes);
  return pages;
}

void psk_free_pages(void *pages, size_t bytes) {
#if HAS_POSIX
  if (pages) munmap(pages, bytes + 1);
#else
  (void)bytes;
  free(pages);
#endif
}

static const char *open_file(const char *path, FILE **stream, uint64_t *size) {
#if HAS_POSIX
  struct stat facts;
  if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode)) {
    return psk_say("cannot open %s: it is not a regular file", path);
  }
#endif
  if (!(*stream = fopen(path, "rb"))) return psk_say("cannot open %s: %s", path, strerror(errno));
  const long end = fseek(*stream, 0, SEEK_END) ? 0 : ftell(*stream);
  *size = end < 0 ? 0 : (uint64_t)end;
  rewind(*stream);
  return NULL;
}

/* Keys: ChaCha20 */

static void stream_block(presk_key key, uint64_t counter, uint32_t *block) {
  uint32_t start[16] = {0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
  memcpy(start + 4, key.words, sizeof key.words);
  start[12] = (uint32_t)counter, start[13] = (uint32_t)(counter >> 32);
  memcpy(block, start, sizeof start);
  for (int round = 0; round < 20; round++) {
    for (int column = 0, slant = round % 2; column < 4; column++) {
      uint32_t *row[4];
      for (int n = 0; n < 4; n++) row[n] = block + 4 * n + (column + slant * n) % 4;
      for (int n = 0; n < 4; n++) {
        static const int turns[] = {16, 12, 8, 7};
        uint32_t *total = row[n % 2 ? 2 : 0], *mixed = row[n % 2 ? 1 : 3];
        *total += *row[n % 2 ? 3 : 1];
        *mixed ^= *total;
        *mixed = *mixed << turns[n] | *mixed >> (32 - turns[n]);
      }
    }
  }
  for (int n = 0; n < 16; n++) block[n] += start[n];
}

presk_key presk_key_split(presk_key key, uint64_t part) {
  uint32_t block[16];
  stream_block(key, part / 2, block);
  memcpy(key.words, block + part % 2 * 8, sizeof key.words);
  return key;
}

presk_key presk_key_of(uint64_t seed) {
  presk_key key;
  for (int n = 0; n < 8; n++) {
    seed = seed * 6364136223846793005u + 11634580027462260723u;
    const uint32_t word = (uint32_t)((seed >> 18 ^ seed) >> 27), turn = (uint32_t)(seed >> 59);
    key.words[n] = word >> turn | word << (32 - turn) % 32;
  }
  return presk_key_split(key, 0);
}

presk_key presk_key_child(presk_key key, uint64_t number) {
  key.words[0] ^= (uint32_t)number, key.words[1] ^= (uint32_t)(number >> 32);
  return presk_key_split(key, 0);
}

double psk_first_uniform(presk_key key) {
  key = presk_key_split(key, 0);
  return (double)(((uint64_t)key.words[1] << 32 | key.words[0]) >> 11) * 0x1p-53;
}

/* .psk.d files */

typedef struct encoding {
  int bytes, precision, emin, flags, bits;
} encoding;

typedef struct reader {
  const char *path;
  FILE *stream;
  uint64_t left;
  int is_cut;
  char *type;
  encoding *encodings;
  double *values;
} reader;

static uint64_t take(reader *file, int bytes) {
  uint64_t number = 0;
  if (file->left < (uint64_t)bytes || fread(&number, (size_t)bytes, 1, file->stream) != 1) {
    return file->is_cut = 1, 0;
  }
  file->left -= (uint64_t)bytes;
  return number;
}

static int take_encoding(reader *file, int number, encoding *e) {
  static const encoding numbered[] = {
      {8, 53, -1022, 1, 64}, {4, 24, -126, 1, 32}, {2, 8, -126, 1, 16}};
  if (number < 3) return *e = numbered[number], 1;
  e->precision = (int)take(file, 1);
  e->emin = (int16_t)take(file, 2);
  const int emax = (int16_t)take(file, 2);
  e->flags = (int)take(file, 1);
  const int fields = emax - e->emin + 2 + ((e->flags & 6) == 0);
  for (e->bits = e->precision; 1 << (e->bits - e->precision) < fields;) e->bits++;
  e->bytes = (e->bits + 7) / 8;
  return number == 3 && e->precision >= 2 && e->precision <= 53 && e->emin >= -1022 &&
         e->emin <= emax && emax <= 1023 && 1 << (e->bits - e->precision) == fields &&
         (e->flags & 6) != 6 && e->flags < 64;
}

static double decoded(uint64_t code, const encoding *e) {
  const int trailing = e->precision - 1, specials = e->flags >> 1 & 3;
  const uint64_t top = (UINT64_C(1) << (e->bits - 1)) - 1, hidden = UINT64_C(1) << trailing;
  const uint64_t field = (code & top) >> trailing, fraction = code & (hidden - 1);
  double size = field ? ldexp((double)(fraction + hidden), (int)field - 1 + e->emin - trailing)
                      : ldexp((double)fraction, e->emin - trailing) * (e->flags & 1);
  if (specials == 0 && field == top >> trailing) size = fraction ? NAN : INFINITY;
  if (specials == 1 && (code & top) == top) size = NAN;
  return code >> (e->bits - 1) & 1 ? -size : size;
}

static int index_bytes(uint64_t bound) {
  return bound <= 1 << 8 ? 1 : bound <= 1 << 16 ? 2 : bound <= UINT64_C(1) << 32 ? 4 : 8;
}

/* The naturals of a list such as `[seq: 4, 8]`, if one comes next. Returns their count. */
static int parse_lengths(const char **text, uint64_t *lengths) {
  int count = 0;
  const char *at = *text + strspn(*text, " \t\r\n");
  if (*at != '[') return 0;
  for (; *at && *at != ']'; at += *at && *at != ']') {
    at += strspn(at, "[ \t\r\n");
    if (*at >= '0' && *at <= '9' && count <= PSK_MOST_AXES)
      lengths[count++] = strtoull(at, NULL, 10);
    at += strcspn(at, ":,]");
  }
  *text = at + (*at == ']');
  return count;
}

/* Whether the type's next tensor is the leaf. Of indices, it sets the width. */
static int parse_leaf(const char **text, const presk_leaf *leaf, encoding *e) {
  static const char *const heads[] = {"\342\204\235", "Real", "idx", "bool"};
  uint64_t lengths[PSK_MOST_AXES + 1] = {2};
  int head = leaf->storage == PSK_IDX ? 2 : leaf->storage == PSK_MASK ? 3 : 0;
  *text += strspn(*text, "(), \t\r\n");
  head += head == 0 && **text == 'R';
  if (strncmp(*text, heads[head], strlen(heads[head]))) return 0;
  *text += strlen(heads[head]);
  if (head == 2 && parse_lengths(text, lengths) != 1) return 0;
  if (head >= 2) e->bytes = index_bytes(lengths[0]);
  if (parse_lengths(text, lengths) != leaf->rank) return 0;
  for (int axis = 0; axis < leaf->rank; axis++) {
    if (lengths[axis] != (uint64_t)leaf->shape[axis]) return 0;
  }
  return 1;
}

/* Among packed weights, a leaf that is needed in two layouts is listed twice in a row. */
static int repeats(const presk_file *file, int n) {
  return n > 0 && !strcmp(file->leaves[n].name, file->leaves[n - 1].name);
}

static const char *read_header(reader *in, const presk_file *file) {
  const char *path = in->path;
  if (take(in, 4) != 0x444b5350 && !in->is_cut) return psk_say("%s is not a .psk.d file", path);
  const uint64_t version = take(in, 2), length = take(in, 4);
  if (in->is_cut || length > in->left)
    return psk_say("%s is cut short: it ends in its header", path);
  if (version < 1 || version > 3 || length > LONGEST_TYPE) {
    return psk_say("%s has a header that is not one of versions 1 to 3", path);
  }
  in->type = calloc((size_t)length + 1, 1);
  in->encodings = calloc((size_t)file->count + 1, sizeof(encoding));
  if (!in->type || !in->encodings) return "out of memory";
  for (uint64_t n = 0; n < length; n++) in->type[n] = (char)take(in, 1);
  const uint64_t samples = take(in, 8), listed = version > 1 ? take(in, 4) : 0;
  uint64_t wanted = 0, size = 0;
  for (int n = 0; n < file->count; n++) wanted += !repeats(file, n);
  if (!in->is_cut && version > 1 && listed != wanted) {
    return psk_say("%s holds %llu tensors, and the model takes %llu there", path,
                   (unsigned long long)listed, (unsigned long long)wanted);
  }
  const char *type = in->type + strspn(in->type, " \t\r\n");
  const int is_tree = !strncmp(type, "params", 6);
  for (int n = 0; n < file->count && !in->is_cut; n++) {
    const presk_leaf *leaf = &file->leaves[n];
    if (repeats(file, n)) continue;
    if (!take_encoding(in, version > 1 ? (int)take(in, 1) : 0, &in->encodings[n]) && !in->is_cut) {
      return psk_say("%s describes a bad number format", path);
    }
    if (is_tree ? leaf->storage > PSK_CODES : !parse_leaf(&type, leaf, &in->encodings[n])) {
      return psk_say("%s has no tensor of the type of `%s` in its place", path, leaf->name);
    }
    size += (uint64_t)psk_elements(leaf) * (uint64_t)in->encodings[n].bytes;
  }
  if (in->is_cut) return psk_say("%s is cut short: it ends in its header", path);
  if (!is_tree && type[strspn(type, "(), \t\r\n")]) {
    return psk_say("%s holds more tensors than the model takes there", path);
  }
  if (!samples) return psk_say("%s holds no sample", path);
  if (size > in->left / samples || (is_tree && size * samples != in->left)) {
    return psk_say("%s is %s: it has %llu bytes of data, and a sample takes %llu", path,
                   size > in->left / samples ? "cut short, or another model's" : "another model's",
                   (unsigned long long)in->left, (unsigned long long)size);
  }
  return NULL;
}

static char *allocate(void *in, size_t place, size_t bytes) {
  char *memory = calloc(bytes + !bytes, 1);
  memcpy((char *)in + place, &memory, sizeof memory);
  return memory;
}

static const char *read_leaves(reader *in, const presk_file *file, void *target, int is_packed) {
  const char *problem = read_header(in, file);
  for (int n = 0; n < file->count && !problem; n++) {
    const presk_leaf *leaf = &file->leaves[n];
    const int64_t count = psk_elements(leaf);
    if (!repeats(file, n)) {
      free(in->values);
      if (!(in->values = calloc((size_t)count + 1, sizeof(double)))) return "out of memory";
      for (int64_t k = 0; k < count; k++) {
        const uint64_t code = take(in, in->encodings[n].bytes);
        in->values[k] = leaf->storage > PSK_CODES ? (double)code : decoded(code, &in->encodings[n]);
      }
      if (in->is_cut) return psk_say("cannot read %s", in->path);
    }
    /* Kernels may read a vector past the last of the packed weights. */
    const size_t slack = leaf->order || leaf->format.precision || leaf->bits ? 256 : 0;
    char *data = is_packed ? (char *)target + leaf->place
                           : allocate(target, leaf->place, leaf->bytes + slack);
    if (!data) return "out of memory";
    if (leaf->storage == PSK_CODES) {
      void *scales = is_packed ? (char *)target + leaf->scales_place
                               : allocate(target, leaf->scales_place, leaf->scales_bytes + slack);
      problem = scales ? presk_quantize(leaf, in->values, data, scales) : "out of memory";
    } else if (leaf->storage < PSK_CODES) {
      problem = presk_leaf_pack(leaf, in->values, data);
    }
    for (int64_t k = 0; leaf->storage > PSK_CODES && k < count; k++) {
      if (in->values[k] >= (double)leaf->bound) {
        return psk_say("%s: `%s` holds the index %.0f, which is out of range for %lld", in->path,
                       leaf->name, in->values[k], (long long)leaf->bound);
      }
      if (leaf->storage == PSK_MASK) data[k] = (char)in->values[k];
      else ((int32_t *)(void *)data)[k] = (int32_t)in->values[k];
    }
  }
  return problem;
}

static const char *read_file(const char *path, const presk_file *file, void *target,
                             int is_packed) {
  reader in = {.path = path};
  const char *problem = open_file(path, &in.stream, &in.left);
  if (problem) return problem;
  problem = read_leaves(&in, file, target, is_packed);
  fclose(in.stream);
  free(in.type), free(in.encodings), free(in.values);
  return problem;
}

static void clear_fields(const presk_file *file, void *in, int frees) {
  for (int n = 0; n < file->count; n++) {
    const presk_leaf *leaf = &file->leaves[n];
    for (int part = 0; part <= (leaf->storage == PSK_CODES); part++) {
      char *field = (char *)in + (part ? leaf->scales_place : leaf->place);
      void *memory = NULL, *const none = NULL;
      if (frees) memcpy(&memory, field, sizeof memory);
      free(memory);
      memcpy(field, &none, sizeof none);
    }
  }
}

const char *presk_file_read(const char *path, const presk_file *file, void *in) {
  clear_fields(file, in, 0);
  const char *problem = read_file(path, file, in, 0);
  if (problem) presk_file_release(file, in);
  return problem;
}

void presk_file_release(const presk_file *file, void *in) { clear_fields(file, in, 1); }

const char *psk_read_packed(const char *path, const presk_file *file, char *weights) {
  return read_file(path, file, weights, 1);
}

/* CPUs differ in the bits of a NaN, so every NaN is written alike. */
static void write_leaf(FILE *stream, const presk_leaf *leaf, const void *data) {
  for (int64_t n = 0, count = psk_elements(leaf); n < count; n++) {
    uint64_t code = 0;
    int bytes = leaf->storage == PSK_F64 ? 8 : leaf->storage == PSK_F32 ? 4 : 1;
    if (leaf->storage == PSK_IDX) {
      code = (uint64_t)((const int32_t *)data)[n], bytes = index_bytes((uint64_t)leaf->bound);
    } else {
      memcpy(&code, (const char *)data + n * bytes, (size_t)bytes);
    }
    if (leaf->storage == PSK_F64 && isnan(((const double *)data)[n])) code = UINT64_C(0x7ff8) << 48;
    if (leaf->storage == PSK_F32 && isnan(((const float *)data)[n])) code = 0x7fc00000;
    if (leaf->storage == PSK_MASK) code = code != 0;
    fwrite(&code, (size_t)bytes, 1, stream);
  }
}

const char *presk_file_write(const char *path, const presk_file *file, const void *out) {
  char temporary[PAGE];
  int in_place = snprintf(temporary, sizeof temporary, "%s.part", path) >= PAGE || !HAS_POSIX;
#if HAS_POSIX
  struct stat facts;
  in_place |= lstat(path, &facts) == 0 && !S_ISREG(facts.st_mode);
#endif
  FILE *stream = fopen(in_place ? path : temporary, "wb");
  if (!stream) return psk_say("cannot write %s: %s", path, strerror(errno));
  fwrite(file->header, 1, file->header_bytes, stream);
  for (int n = 0; n < file->count; n++) {
    const void *data;
    memcpy(&data, (const char *)out + file->leaves[n].place, sizeof data);
    write_leaf(stream, &file->leaves[n], data);
  }
  const int has_failed = ferror(stream);
  if (!fclose(stream) && !has_failed && (in_place || !rename(temporary, path))) return NULL;
  const char *problem = psk_say("cannot write %s: %s", path, strerror(errno));
  if (!in_place) remove(temporary);
  return problem;
}

/* Packed weights: `PSKW`, a version in 4 bytes, an identity, and from the second page the data. */

static uint64_t checksum(const char *file, uint64_t bytes) {
  uint64_t total = 0;
#if defined(_OPENMP)
#pragma omp parallel for reduction(+ : total) if (bytes > HUGE_PAGE)
#endif
  for (int64_t page = 1; page < (int64_t)(bytes / PAGE); page++) {
    const uint64_t *words = (const uint64_t *)(const void *)(file + page * PAGE);
    uint64_t sum = 0;
    for (int n = 0; n < PAGE / 8; n++) sum += words[n];
    total += sum * (2 * (uint64_t)page + 1);
  }
  return total;
}

static const char *check_packed(reader *in, const presk_packed *packed) {
  const uint64_t size = in->left;
  char identity[IDENTITY_BYTES];
  if (take(in, 4) != 0x574b5350 && !in->is_cut) {
    return psk_say("%s is not a file that presk export has packed", in->path);
  }
  if (take(in, 4) != PACKED_VERSION && !in->is_cut) {
    return psk_say("%s was packed by another version of presk", in->path);
  }
  for (int n = 0; n < IDENTITY_BYTES; n++) identity[n] = (char)take(in, 1);
  if (!in->is_cut && memcmp(identity, packed->identity, IDENTITY_BYTES)) {
    return psk_say("%s is another model's, or was packed for another export of it", in->path);
  }
  if (size == packed->bytes) return NULL;
  return psk_say("%s is %s: it has %llu bytes, not %llu", in->path,
                 size < packed->bytes ? "cut short" : "too long", (unsigned long long)size,
                 (unsigned long long)packed->bytes);
}

const char *presk_packed_map(const char *path, const presk_packed *packed, const void **weights) {
  reader in = {.path = path};
  const size_t bytes = (size_t)packed->bytes;
  const char *problem = open_file(path, &in.stream, &in.left);
  *weights = NULL;
  if (problem) return problem;
  if (!(problem = check_packed(&in, packed))) {
#if HAS_POSIX
    void *data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fileno(in.stream), 0);
    if (data == MAP_FAILED) data = NULL;
    else prefer_huge_pages(data, bytes);
#else
    void *data = malloc(bytes);
    rewind(in.stream);
    if (data && fread(data, 1, bytes, in.stream) != bytes) memset(data, 0, bytes);
#endif
    if (!data) problem = psk_say("cannot map %s: %s", path, strerror(errno));
    else if (checksum(data, bytes) != packed->checksum) problem = psk_say("%s is damaged", path);
    if (problem) presk_packed_unmap(packed, data);
    else *weights = data;
  }
  fclose(in.stream);
  return problem;
}

void presk_packed_unmap(const presk_packed *packed, const void *weights) {
#if HAS_POSIX
  if (weights) munmap((void *)weights, (size_t)packed->bytes);
#else
  (void)packed;
  free((void *)weights);
#endif
}
