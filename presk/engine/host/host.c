/* Decodes on the engine: host DIR N TOKEN... [-- TOKEN...]...
 *
 * Prints one JSON object. Exits 1 on a fault, and 2, before it touches the card, if it refuses.
 */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "build.h"
#include "device.h"

#define LANES 16
#define MAX_HEAD_WIDTH 256
#define MOST_TEXT 65536
#define CHUNK_LINES 16384
#define SPACES " \t\v\f"

typedef unsigned long long wide;

enum table { JOBS, ROWS, SLOTS, TENSORS, VECTORS, BLOCKS, STORE };
enum op { LOAD = 1, MATVEC, MAP, REDUCE, APPEND, ATTEND };

struct slot {
  uint32_t first, beats;
};

struct program {
  struct device_config config;
  struct slot residual, logits;
  uint32_t job_words, tokens, hidden, vocab, regions, region, sequences, ctx;
  uint32_t channels, store_beats, greedy, contexts, hard;
  const char *streaming;
};

struct sequence {
  uint32_t *tokens;
  size_t prompt, length;
};

static void refuse(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("host: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  exit(2);
}

static void *allocate(wide count, size_t size) {
  void *memory = count < SIZE_MAX / size ? calloc((size_t)count + 1, size) : NULL;
  if (!memory) refuse("out of memory");
  return memory;
}

static uint32_t get_word(const unsigned char *bytes, size_t index) {
  const unsigned char *b = bytes + 4 * index;
  return b[0] | (uint32_t)b[1] << 8 | (uint32_t)b[2] << 16 | (uint32_t)b[3] << 24;
}

static void put_word(unsigned char *bytes, size_t index, uint32_t word) {
  for (int i = 0; i < 4; i++) bytes[4 * index + i] = (unsigned char)(word >> 8 * i);
}

static int parse_number(const char *word, uint32_t *number) {
  size_t digits = strspn(word, "0123456789");
  wide value = strtoull(word, NULL, 10);
  *number = (uint32_t)value;
  return digits > 0 && digits <= 10 && !word[digits] && value <= UINT32_MAX;
}

/* Files */

struct file {
  FILE *stream;
  char *path;
};

static struct file open_file(const char *folder, const char *pattern, unsigned number) {
  struct file file;
  char name[32];
  snprintf(name, sizeof name, pattern, number);
  file.path = allocate(strlen(folder) + sizeof name, 1);
  sprintf(file.path, "%s/%s", folder, name);
  file.stream = fopen(file.path, "rb");
  if (!file.stream) refuse("cannot read %s: %s", file.path, strerror(errno));
  return file;
}

static void close_file(struct file file) {
  fclose(file.stream);
  free(file.path);
}

static struct file open_sized(const char *folder, const char *pattern, unsigned number, wide size) {
  struct file file = open_file(folder, pattern, number);
  long found = fseek(file.stream, 0, SEEK_END) ? -1 : ftell(file.stream);
  if (found < 0) refuse("cannot read %s: %s", file.path, strerror(errno));
  if ((wide)found != size)
    refuse("%s has %ld bytes, and the program needs %llu", file.path, found, size);
  return file;
}

static void read_at(struct file file, wide offset, void *data, size_t size) {
  if (fseek(file.stream, (long)offset, SEEK_SET) || fread(data, 1, size, file.stream) != size)
    refuse("cannot read %s", file.path);
}

/* engine.txt */

enum { REQUIRED_KEYS = 17, KEYS = 21 };

struct key {
  const char *name;
  uint32_t *first, *second;
};

static void read_values(struct program *p, const struct key *key, const char *path, int line) {
  static char *words[MOST_TEXT / 2 + 1];
  const char *name = key->name;
  int is_channels = !strcmp(name, "channels");
  unsigned count = 0, wanted = key->second ? 2 : 1;
  while ((words[count] = strtok(NULL, SPACES))) count++;
  if (is_channels && count) wanted = p->channels = count;
  if (count != wanted)
    refuse("%s:%d: `%s` takes %u value%s, not %u", path, line, name, wanted, wanted > 1 ? "s" : "",
           count);
  if (!strcmp(name, "streaming")) {
    p->streaming = words[0];
    return;
  }
  if (!strcmp(name, "fp")) {
    if (strcmp(words[0], "hard"))
      refuse("%s:%d: `fp` can only be `hard`, not `%.40s`", path, line, words[0]);
    p->hard = 1;
    return;
  }
  for (unsigned i = 0; i < count; i++) {
    uint32_t number;
    if (!parse_number(words[i], &number))
      refuse("%s:%d: `%s` takes whole numbers below 2^32, not `%.40s`", path, line, name, words[i]);
    if (!is_channels)
      *(i ? key->second : key->first) = number;
    else if (i < DEVICE_MOST_CHANNELS)
      key->first[i] = number;
  }
  if (key->first == &p->greedy && p->greedy != 1)
    refuse("%s:%d: `greedy` can only be 1, not %llu", path, line, (wide)p->greedy);
  if (key->first == &p->contexts && p->contexts < 2)
    refuse("%s:%d: `contexts` is at least 2 when it is given, not %llu", path, line,
           (wide)p->contexts);
}

static void require_slot(const struct program *p, const char *path, const char *name,
                         struct slot slot) {
  wide end = slot.first + (wide)(p->sequences / p->contexts) * slot.beats;
  if (end > p->store_beats)
    refuse("%s: the %s slot ends at beat %llu, and `store` is %llu", path, name, end,
           (wide)p->store_beats);
}

static void require_consistent(const struct program *p, const char *path) {
  const char *zero = !p->config.ring_rows ? "ring_rows"
                     : !p->tokens         ? "tokens"
                     : !p->hidden         ? "hidden"
                     : !p->vocab          ? "vocab"
                     : !p->sequences      ? "sequences"
                     : !p->ctx            ? "ctx"
                                          : NULL;
  wide residual = (wide)LANES * p->residual.beats, logits = (wide)LANES * p->logits.beats;
  if (zero) refuse("%s: `%s` is 0", path, zero);
  if (p->hidden > residual)
    refuse("%s: `hidden` is %llu, and the residual slot holds %llu", path, (wide)p->hidden,
           residual);
  if (!logits) refuse("%s: the logits slot is empty", path);
  if (!p->greedy && p->vocab > logits)
    refuse("%s: `vocab` is %llu, and the logits slot holds %llu", path, (wide)p->vocab, logits);
  if (p->sequences % p->contexts)
    refuse("%s: %llu contexts do not divide %llu sequences", path, (wide)p->contexts,
           (wide)p->sequences);
  if (p->config.granule_log2 > 16)
    refuse("%s: `granule_log2` is %llu, and at most 16", path, (wide)p->config.granule_log2);
  require_slot(p, path, "residual", p->residual);
  require_slot(p, path, "logits", p->logits);
}

static void read_program(struct program *p, const char *folder) {
  static char text[MOST_TEXT + 2];
  const struct key keys[KEYS] = {
      {"knobs", &p->config.knobs, NULL},
      {"space", &p->config.space, NULL},
      {"base", &p->config.base, NULL},
      {"granule_log2", &p->config.granule_log2, NULL},
      {"job_words", &p->job_words, NULL},
      {"residual", &p->residual.first, &p->residual.beats},
      {"logits", &p->logits.first, &p->logits.beats},
      {"tokens", &p->tokens, NULL},
      {"hidden", &p->hidden, NULL},
      {"vocab", &p->vocab, NULL},
      {"ring_rows", &p->config.ring_rows, NULL},
      {"regions", &p->regions, NULL},
      {"region", &p->region, NULL},
      {"sequences", &p->sequences, NULL},
      {"ctx", &p->ctx, NULL},
      {"channels", p->config.channel_lines, NULL},
      {"store", &p->store_beats, NULL},
      {"streaming", NULL, NULL},
      {"greedy", &p->greedy, NULL},
      {"contexts", &p->contexts, NULL},
      {"fp", NULL, NULL},
  };
  char seen[KEYS] = {0}, *next = text;
  struct file file = open_file(folder, "engine.txt", 0);
  size_t size = fread(text, 1, MOST_TEXT + 1, file.stream);
  if (ferror(file.stream)) refuse("cannot read %s: %s", file.path, strerror(errno));
  if (size > MOST_TEXT) refuse("%s has more than %d bytes", file.path, MOST_TEXT);
  if (strlen(text) != size) refuse("%s is not UTF-8 text: it has a NUL byte", file.path);
  if (!strncmp(text, "\xef\xbb\xbf", 3)) next += 3;

  p->streaming = "";
  p->contexts = 1;
  for (int line = 1; *next; line++) {
    char *start = next, *end = start + strcspn(start, "\r\n"), *name;
    int k = 0;
    next = end + (*end != 0) + (end[0] == '\r' && end[1] == '\n');
    *end = 0;
    if (!(name = strtok(start, SPACES))) continue;
    while (k < KEYS && strcmp(name, keys[k].name)) k++;
    if (k == KEYS) refuse("%s:%d: unknown key `%.40s`", file.path, line, name);
    if (seen[k]++) refuse("%s:%d: `%s` is given twice", file.path, line, name);
    read_values(p, &keys[k], file.path, line);
  }
  for (int k = 0; k < REQUIRED_KEYS; k++)
    if (!seen[k]) refuse("%s: `%s` is missing", file.path, keys[k].name);
  require_consistent(p, file.path);
  close_file(file);
}

/* What the build can run */

static void require(int holds, const char *what, wide need, wide capacity) {
  if (!holds) refuse("the program needs %llu %s, and the build has %llu", need, what, capacity);
}

static void require_room(const char *what, wide need, wide capacity) {
  require(need <= capacity, what, need, capacity);
}

static void require_streaming(const struct program *p) {
  if (!*p->streaming)
    refuse("the weights are packed for no streaming unit, and the build has `%s`", BUILD_STREAMING);
  if (strcmp(p->streaming, BUILD_STREAMING))
    refuse("the weights are packed for `%s`, and the build has `%s`", p->streaming,
           BUILD_STREAMING);
  require(p->channels == BUILD_CHANNELS, "channels", p->channels, BUILD_CHANNELS);
  if (p->config.knobs != 12 && p->config.knobs != 8)
    refuse("the program needs knobs %llu, and the build has 12 and 8", (wide)p->config.knobs);
}

static void require_build(const struct program *p) {
  uint32_t lines = 0;
  for (int c = 0; c < BUILD_CHANNELS; c++)
    if (p->config.channel_lines[c] > lines) lines = p->config.channel_lines[c];
  require(p->contexts == BUILD_CONTEXTS, "contexts", p->contexts, BUILD_CONTEXTS);
  if (p->hard != BUILD_HARD)
    refuse("the program needs the %s multiplier, and the build has the %s one",
           p->hard ? "hard" : "soft", BUILD_HARD ? "hard" : "soft");
  require_room("rows a context", p->sequences / p->contexts, BUILD_ROWS);
  require_room("store beats", p->store_beats, BUILD_STORE_BEATS);
  require_room("ring rows", p->config.ring_rows, BUILD_MAX_RING_ROWS);
  require_room("lines a channel", lines, BUILD_CHANNEL_LINES);
  require_room("entries of table 0", p->job_words, BUILD_TABLE_ENTRIES);
}

/* Tables */

struct tables {
  unsigned char *data[STORE];
  wide entries[STORE];
};

static void read_table(struct tables *tables, const char *folder, enum table table) {
  wide entries = tables->entries[table];
  struct file file = open_sized(folder, "table%u.bin", table, entries * DEVICE_LINE);
  char what[32];
  sprintf(what, "entries of table %d", (int)table);
  require_room(what, entries, BUILD_TABLE_ENTRIES);
  tables->data[table] = allocate(entries, DEVICE_LINE);
  read_at(file, 0, tables->data[table], (size_t)entries * DEVICE_LINE);
  close_file(file);
}

static void names_entry(struct tables *tables, enum table table, uint32_t entry) {
  if (entry >= tables->entries[table]) tables->entries[table] = (wide)entry + 1;
}

/* A table ends with the last entry that a job names, so a cut one is always noticed. */
static void read_tables(struct tables *tables, const char *folder, uint32_t job_words) {
  enum { OP, FN, DST, A, B, N, ENTRY, IMM, PERIOD };
  enum { COPY = 0, DOT = 1, SQRT = 7, EXP = 8, SWAP = 9 };
  tables->entries[JOBS] = job_words;
  read_table(tables, folder, JOBS);
  for (size_t word = 0; word < job_words; word++) {
    const unsigned char *job = tables->data[JOBS] + word * DEVICE_LINE;
    uint32_t op = get_word(job, OP), fn = get_word(job, FN), entry = get_word(job, ENTRY);
    int is_unary = fn == COPY || fn == SQRT || fn == EXP || fn == SWAP;
    int pairs = op == MAP && !is_unary && get_word(job, PERIOD);
    if (op != APPEND) names_entry(tables, SLOTS, get_word(job, DST) >> 16);
    if (op != LOAD) names_entry(tables, SLOTS, get_word(job, A) >> 16);
    if (pairs || op == APPEND || (op == REDUCE && fn == DOT))
      names_entry(tables, SLOTS, get_word(job, B) >> 16);
    if (op == LOAD) names_entry(tables, VECTORS, entry);
    if (op == MATVEC) names_entry(tables, TENSORS, entry);
    if (op == APPEND || op == ATTEND) names_entry(tables, BLOCKS, entry);
  }
  for (int table = SLOTS; table < STORE; table++) read_table(tables, folder, (enum table)table);
}

/* No fault would show that sequences share a cache, or that a region's line wrapped around. */
static void require_regions(const struct program *p, const struct tables *tables) {
  enum { OFFSET, HEADS, WIDTH, FORMAT };
  enum { F16 = 1 };
  wide last = p->regions + (wide)(p->sequences - 1) * p->region;
  if (last > UINT32_MAX)
    refuse("the last region starts at line %llu, and lines are below 2^32", last);
  for (wide number = 0; number < tables->entries[BLOCKS]; number++) {
    const unsigned char *block = tables->data[BLOCKS] + number * DEVICE_LINE;
    wide width = get_word(block, WIDTH), bytes = width * (get_word(block, FORMAT) == F16 ? 2 : 4);
    wide rows = 2 * (wide)get_word(block, HEADS) * p->config.ring_rows;
    wide end = get_word(block, OFFSET) + rows * ((bytes + DEVICE_LINE - 1) / DEVICE_LINE);
    if (width <= MAX_HEAD_WIDTH && end > p->region)
      refuse("block %llu ends at line %llu, and `region` is %llu", number, end, (wide)p->region);
  }
}

static void load_card(const struct program *p, struct tables *tables, struct file *images) {
  unsigned char *chunk;
  if (device_configure(&p->config)) refuse("cannot open the card");
  for (uint32_t table = JOBS; table < STORE; table++) {
    device_write_table(table, 0, 0, (uint32_t)tables->entries[table], tables->data[table]);
    free(tables->data[table]);
  }
  chunk = allocate(CHUNK_LINES, DEVICE_LINE);
  for (uint32_t channel = 0; channel < BUILD_CHANNELS; channel++) {
    uint32_t lines = p->config.channel_lines[channel];
    for (uint32_t line = 0; line < lines; line += CHUNK_LINES) {
      uint32_t count = lines - line < CHUNK_LINES ? lines - line : CHUNK_LINES;
      read_at(images[channel], (wide)line * DEVICE_LINE, chunk, (size_t)count * DEVICE_LINE);
      device_write_memory(channel, line, count, chunk);
    }
    close_file(images[channel]);
  }
  free(chunk);
}

/* Decoding */

struct run {
  struct program program;
  struct file embedding;
  struct sequence *sequences;
  size_t count;
  uint32_t wanted; /* The tokens to generate after each prompt. */
  wide checks_failed;
};

static void require_token(const struct program *p, uint32_t token) {
  if (token >= p->tokens)
    refuse("the token %llu is not among the program's %llu", (wide)token, (wide)p->tokens);
}

/* Orders floats as the engine does: subnormals are zeros, and a NaN is below everything. */
static uint32_t rank(uint32_t bits) {
  uint32_t magnitude = bits & 0x7fffffff, sign = 0x80000000;
  if (magnitude > 0x7f800000) return 0;
  return magnitude < 0x00800000 ? sign : bits & sign ? ~bits : bits | sign;
}

static void take_token(struct run *run, struct sequence *sequence, const unsigned char *logits) {
  const struct program *p = &run->program;
  uint32_t best = p->greedy ? get_word(logits, 0) : 0;
  for (uint32_t i = 1; !p->greedy && i < p->vocab; i++)
    if (rank(get_word(logits, i)) > rank(get_word(logits, best))) best = i;
  run->checks_failed += (get_word(logits, p->greedy ? 1 : best) & 0x7f800000) == 0x7f800000;
  sequence->tokens[sequence->length++] = best;
}

/* One position of a context's sequences. One that is done repeats its last token. */
static void step(struct run *run, uint32_t context, uint32_t position,
                 struct device_outcome *outcome) {
  const struct program *p = &run->program;
  uint32_t rows = 0, beats = p->residual.beats;
  unsigned char *buffer = allocate((wide)beats + p->logits.beats, DEVICE_LINE);
  for (size_t s = context; s < run->count; s += p->contexts, rows++) {
    const struct sequence *each = &run->sequences[s];
    uint32_t token = each->tokens[position < each->length ? position : each->length - 1];
    unsigned char row[DEVICE_LINE] = {0};
    require_token(p, token);
    put_word(row, 0, p->regions + (uint32_t)s * p->region);
    put_word(row, 1, position);
    put_word(row, 2, position % p->config.ring_rows);
    device_write_table(ROWS, context, rows, 1, row);
    read_at(run->embedding, (wide)token * p->hidden * 4, buffer, (size_t)p->hidden * 4);
    device_write_table(STORE, context, p->residual.first + rows * beats, beats, buffer);
  }
  device_run(context, 0, p->job_words, rows, outcome);
  for (uint32_t row = 0; row < rows && !outcome->fault; row++) {
    struct sequence *each = &run->sequences[context + (size_t)row * p->contexts];
    if (each->length != (size_t)position + 1 || each->length == each->prompt + run->wanted) continue;
    device_read_store(context, p->logits.first + row * p->logits.beats, p->logits.beats, buffer);
    take_token(run, each, buffer);
  }
  free(buffer);
}

static void print_sequence(const struct sequence *sequence) {
  printf("\"tokens\": [");
  for (size_t i = 0; i < sequence->length; i++)
    printf("%s%llu", i ? ", " : "", (wide)sequence->tokens[i]);
  printf("], \"prompt\": %llu", (wide)sequence->prompt);
}

static void print_run(const struct run *run, const wide *cycles, size_t steps, int faults) {
  printf("{");
  print_sequence(&run->sequences[0]);
  printf(", \"cycles\": [");
  for (size_t i = 0; i < steps; i++) printf("%s%llu", i ? ", " : "", cycles[i]);
  printf("], \"faults\": %d, \"checks_failed\": %llu", faults, run->checks_failed);
  for (size_t s = 0; s < run->count && run->count > 1; s++) {
    fputs(s ? ", {" : ", \"sequences\": [{", stdout);
    print_sequence(&run->sequences[s]);
    fputs(s + 1 < run->count ? "}" : "}]", stdout);
  }
  printf("}\n");
}

static int generate(struct run *run, size_t positions) {
  static const char *const causes[] = {"", "an unknown code or size", "an address out of range",
                                       "a value to quantize is not finite"};
  struct device_outcome outcome = {0, DEVICE_NO_FAULT, 0};
  wide *cycles = allocate(positions, sizeof *cycles);
  size_t steps = 0;
  while (steps < positions && !outcome.fault) {
    for (uint32_t c = 0; c < run->program.contexts && c < run->count && !outcome.fault; c++) {
      step(run, c, (uint32_t)steps, &outcome);
      cycles[steps] += outcome.cycles;
    }
    steps += !outcome.fault;
  }
  print_run(run, cycles, steps, outcome.fault != 0);
  free(cycles);
  if (outcome.fault)
    fprintf(stderr, "host: fault at job word %llu: %s\n", (wide)outcome.word,
            causes[outcome.fault & 3]);
  if (fflush(stdout)) refuse("cannot write the result: %s", strerror(errno));
  return outcome.fault != 0;
}

/* Returns the length of the longest prompt. */
static size_t read_prompts(struct run *run, int count, char **words) {
  size_t longest = 0;
  run->sequences = allocate((wide)count, sizeof *run->sequences);
  for (int first = 0, end = 0; first <= count; first = ++end) {
    struct sequence *sequence = &run->sequences[run->count++];
    while (end < count && strcmp(words[end], "--")) end++;
    if (end == first) refuse("a prompt needs at least one token");
    sequence->prompt = sequence->length = (size_t)(end - first);
    sequence->tokens = allocate(sequence->prompt, sizeof *sequence->tokens);
    for (int i = first; i < end; i++)
      if (!parse_number(words[i], &sequence->tokens[i - first]))
        refuse("a token is a whole number below 2^32, not `%.40s`", words[i]);
    if (sequence->prompt > longest) longest = sequence->prompt;
  }
  return longest;
}

int main(int argc, char **argv) {
  static struct run run;
  static struct tables tables;
  static struct file images[BUILD_CHANNELS];
  const struct program *p = &run.program;
  size_t longest;
  if (argc < 4) refuse("usage: host DIR N TOKEN... [-- TOKEN...]...");
  if (!parse_number(argv[2], &run.wanted))
    refuse("N is a whole number below 2^32, not `%.40s`", argv[2]);
  longest = read_prompts(&run, argc - 3, argv + 3);

  read_program(&run.program, argv[1]);
  require_streaming(p);
  if ((wide)longest + run.wanted > p->ctx)
    refuse("a prompt of %llu and %llu more tokens need %llu positions, and the program has %llu",
           (wide)longest, (wide)run.wanted, (wide)longest + run.wanted, (wide)p->ctx);
  if (run.count > p->sequences)
    refuse("%llu prompts need %llu sequences, and the program has %llu", (wide)run.count,
           (wide)run.count, (wide)p->sequences);
  require_build(p);
  run.embedding = open_sized(argv[1], "embed.bin", 0, (wide)p->tokens * p->hidden * 4);
  read_tables(&tables, argv[1], p->job_words);
  for (unsigned c = 0; c < BUILD_CHANNELS; c++) {
    wide size = (wide)p->config.channel_lines[c] * DEVICE_LINE;
    images[c] = open_sized(argv[1], "channel%u.bin", c, size);
  }
  require_regions(p, &tables);
  for (size_t s = 0; s < run.count; s++) {
    struct sequence *sequence = &run.sequences[s];
    uint32_t *room = allocate((wide)sequence->prompt + run.wanted, sizeof *room);
    for (size_t i = 0; i < sequence->prompt; i++) require_token(p, room[i] = sequence->tokens[i]);
    free(sequence->tokens);
    sequence->tokens = room;
  }

  load_card(p, &tables, images);
  return generate(&run, longest + run.wanted - 1);
}
