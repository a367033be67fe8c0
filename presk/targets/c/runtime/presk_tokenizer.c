#include "presk_tokenizer.h"

#include <string.h>

/* The second page of the file has each table's place and length, in words of 32 bits. */
enum { SETTINGS, STARTS, BYTES, OF_BYTE, MERGES, CLASSES, ADDED, ADDED_LATE, WORDS, BEFORE, AFTER };
enum { RANKS = AFTER + 1, DECOMPOSITIONS, COMPOSITIONS }; /* empty without NFC */
enum { DIGITS, ADDS_SPACE, PATTERN, NUMBER_RUN };
enum { NO_DIGITS, DIGIT_RUNS, EACH_DIGIT };
enum { NO_PATTERN, GPT2_PATTERN, LINE_PATTERN };
enum { OTHER, LETTER, NUMBER, SPACE, END };

typedef struct table {
  const int32_t *words;
  int32_t length;
} table;

static table table_of(const void *tokenizer, int number) {
  const int32_t *words = (const int32_t *)tokenizer + 1024;
  return (table){words + words[2 * number], words[2 * number + 1]};
}

const char *presk_token_bytes(const void *tokenizer, int32_t token, size_t *bytes) {
  const table starts = table_of(tokenizer, STARTS);
  *bytes = 0;
  if (token < 0 || token >= starts.length - 1) return "";
  *bytes = (size_t)(starts.words[token + 1] - starts.words[token]);
  return (const char *)table_of(tokenizer, BYTES).words + starts.words[token];
}

int psk_character(const char *text, size_t bytes, int32_t *code) {
  const unsigned char *at = (const unsigned char *)text, lead = at[0];
  const int length = lead < 0x80   ? 1
                     : lead < 0xc2 ? 0
                     : lead < 0xe0 ? 2
                     : lead < 0xf0 ? 3
                     : lead < 0xf5 ? 4
                                   : 0;
  if (!length) return -1;
  *code = length == 1 ? lead : lead & 0xff >> (length + 1);
  for (int n = 1; n < length; n++) {
    const int low = n == 1 && lead == 0xe0 ? 0xa0 : n == 1 && lead == 0xf0 ? 0x90 : 0x80;
    const int high = n == 1 && lead == 0xed ? 0x9f : n == 1 && lead == 0xf4 ? 0x8f : 0xbf;
    if ((size_t)n == bytes) return 0;
    if (at[n] < low || at[n] > high) return -n;
    *code = *code << 6 | (at[n] & 0x3f);
  }
  return length;
}

/* The last row that does not come after the key, of one word or two; or else the first row. */
static const int32_t *row_near(table rows, int width, int32_t first, int32_t second) {
  int32_t low = 0, high = rows.length / width;
  while (high - low > 1) {
    const int32_t middle = (low + high) / 2, *row = rows.words + width * middle;
    *(row[0] < first || (row[0] == first && row[1] <= second) ? &low : &high) = middle;
  }
  return rows.words + width * low;
}

static const int32_t *row_of_pair(table rows, int width, int32_t first, int32_t second) {
  const int32_t *row = row_near(rows, width, first, second);
  return rows.length && row[0] == first && row[1] == second ? row : NULL;
}

/* NFC. A character is one number, so that marks sort by rank and then by place. */

enum { CODE_BITS = 21, RANK_SHIFT = 53, MOST_PARTS = 4 };

static int by_value(const void *a, const void *b) {
  return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static int32_t code_of(int64_t character) { return (int32_t)(character & ((1 << CODE_BITS) - 1)); }

/* RANKS is runs: a first code, a rank. DECOMPOSITIONS is a code and its parts, padded with 0. */
static int64_t decompose(const void *tokenizer, const char *at, const char *end, int64_t *parts) {
  const table ranks = table_of(tokenizer, RANKS), rows = table_of(tokenizer, DECOMPOSITIONS);
  int64_t count = 0;
  for (int32_t code = 0; at < end;) {
    at += psk_character(at, (size_t)(end - at), &code);
    const int32_t *row = row_near(rows, 1 + MOST_PARTS, code, INT32_MAX);
    for (int n = 1; n == 1 || (row[0] == code && n <= MOST_PARTS && row[n]); n++, count++) {
      const int32_t part = row[0] == code ? row[n] : code;
      const int64_t rank = row_near(ranks, 2, part, INT32_MAX)[1];
      parts[count] = rank << RANK_SHIFT | count << CODE_BITS | part;
    }
  }
  for (int64_t first = 0, last; first < count; first = last + 1) {
    for (last = first; last < count && parts[last] >> RANK_SHIFT;) last++;
    qsort(parts + first, (size_t)(last - first), sizeof *parts, by_value);
  }
  return count;
}

/* COMPOSITIONS is a starter, a later character, and the two as one. A character between them of
   that one's rank keeps them apart. */
static int64_t compose(const void *tokenizer, int64_t *parts, int64_t count) {
  const table rows = table_of(tokenizer, COMPOSITIONS);
  int64_t kept = 0;
  for (int64_t n = 0, starter = -1; n < count; n++) {
    const int64_t rank = parts[n] >> RANK_SHIFT;
    const int32_t *row = NULL;
    if (starter >= 0 && (starter == kept - 1 || parts[kept - 1] >> RANK_SHIFT < rank))
      row = row_of_pair(rows, 3, code_of(parts[starter]), code_of(parts[n]));
    if (row) parts[starter] = row[2];
    else starter = rank ? starter : kept, parts[kept++] = parts[n];
  }
  return kept;
}

static char *put_character(char *at, int32_t code) {
  int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  *at++ = (char)(following ? 0xff80 >> following | code >> 6 * following : code);
  while (following--) *at++ = (char)(0x80 | (code >> 6 * following & 0x3f));
  return at;
}

/* A symbol of a word is in a list; a pair that could merge is in a heap, by rank and then place. */
typedef struct symbol {
  int32_t token, before, after;
} symbol;

typedef struct encoder {
  const void *tokenizer;
  const int32_t *settings;
  int32_t *tokens;
  int64_t count;
  char *spaced, *normalized;
  symbol *symbols;
  int64_t *heap;
  size_t pending;
} encoder;

/* The class of the character at `at`, and where it ends. CLASSES is runs: a first code, a class. */
static int class_at(const encoder *e, const char *at, const char *end, const char **next) {
  int32_t code = 0;
  *next = at;
  if (at >= end) return END;
  *next += psk_character(at, (size_t)(end - at), &code);
  return row_near(table_of(e->tokenizer, CLASSES), 2, code, INT32_MAX)[1];
}

static const char *skip(const encoder *e, const char *at, const char *end, int class,
                        int64_t most) {
  const char *next;
  while (most-- && class_at(e, at, end, &next) == class) at = next;
  return at;
}

/* MERGES is sorted rows: a left token, a right one, their rank, and what they become. */
static const int32_t *merge_at(const encoder *e, int32_t place) {
  if (place < 0 || e->symbols[place].token < 0 || e->symbols[place].after < 0) return NULL;
  const int32_t left = e->symbols[place].token, right = e->symbols[e->symbols[place].after].token;
  return row_of_pair(table_of(e->tokenizer, MERGES), 4, left, right);
}

static void offer(encoder *e, int32_t place) {
  const int32_t *merge = merge_at(e, place);
  if (!merge) return;
  const int64_t entry = (int64_t)merge[2] << 32 | place;
  size_t at = e->pending++;
  for (; at && e->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
    e->heap[at] = e->heap[(at - 1) / 2];
  e->heap[at] = entry;
}

static int64_t take_least(encoder *e) {
  const int64_t least = e->heap[0], last = e->heap[--e->pending];
  size_t at = 0;
  for (size_t child = 1; child < e->pending; at = child, child = 2 * at + 1) {
    child += child + 1 < e->pending && e->heap[child + 1] < e->heap[child];
    if (last <= e->heap[child]) break;
    e->heap[at] = e->heap[child];
  }
  e->heap[at] = last;
  return least;
}

/* WORDS is the tokens in the order of their bytes, if a word that is one needs no merging. */
static int32_t whole_word(const encoder *e, const char *word, size_t length) {
  const table words = table_of(e->tokenizer, WORDS);
  for (int32_t low = 0, high = words.length; low < high;) {
    size_t bytes;
    const int32_t middle = (low + high) / 2;
    const char *text = presk_token_bytes(e->tokenizer, words.words[middle], &bytes);
    const int order = memcmp(text, word, bytes < length ? bytes : length);
    if (order == 0 && bytes == length) return words.words[middle];
    if (order < 0 || (order == 0 && bytes < length)) low = middle + 1;
    else high = middle;
  }
  return -1;
}

static void encode_word(encoder *e, const char *at, const char *end) {
  if ((e->tokens[e->count] = whole_word(e, at, (size_t)(end - at))) >= 0) {
    e->count++;
    return;
  }
  int32_t count = 0;
  for (; at < end; at++) {
    const int32_t token = table_of(e->tokenizer, OF_BYTE).words[(unsigned char)*at];
    if (token >= 0) e->symbols[count] = (symbol){token, count - 1, count + 1}, count++;
  }
  if (!count) return;
  e->symbols[count - 1].after = -1;
  for (int32_t place = 0; place < count; place++) offer(e, place);
  while (e->pending) {
    const int64_t entry = take_least(e);
    const int32_t place = (int32_t)(entry & INT32_MAX), *merge = merge_at(e, place);
    if (!merge || merge[2] != entry >> 32) continue;
    symbol *left = &e->symbols[place], *right = &e->symbols[left->after];
    left->token = merge[3], left->after = right->after, right->token = -1;
    if (left->after >= 0) e->symbols[left->after].before = place;
    offer(e, left->before);
    offer(e, place);
  }
  for (int32_t n = 0; n >= 0; n = e->symbols[n].after) e->tokens[e->count++] = e->symbols[n].token;
}

static const char *contraction_end(const char *at, const char *end, int ignores_case) {
  static const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d"};
  for (int n = 0; n < 7 && *at == '\''; n++) {
    const char *letter = endings[n], *next = at + 1;
    while (*letter && next < end && (*next == *letter || (ignores_case && *next == *letter - 32))) {
      letter++, next++;
    }
    if (!*letter) return next;
  }
  /* The long s folds to s. */
  return ignores_case && end - at > 2 && !memcmp(at, "'\305\277", 3) ? at + 3 : NULL;
}

static int is_line_end(char c) { return c == '\r' || c == '\n'; }

/* Where the pattern's match from `at` ends. The pattern is GPT-2's, or that of Llama 3 and Qwen. */
static const char *word_end(const encoder *e, const char *at, const char *end) {
  const int by_lines = e->settings[PATTERN] == LINE_PATTERN;
  const char *second, *third, *next;
  if (e->settings[PATTERN] == NO_PATTERN) return end;
  if ((next = contraction_end(at, end, by_lines))) return next;
  const int first = class_at(e, at, end, &second), then = class_at(e, second, end, &third);
  if (by_lines) {
    if (first == NUMBER) return skip(e, at, end, NUMBER, e->settings[NUMBER_RUN]);
    if (first == LETTER || (then == LETTER && !is_line_end(*at)))
      return skip(e, second, end, LETTER, -1);
    if (first == OTHER || (*at == ' ' && then == OTHER)) {
      for (next = skip(e, second, end, OTHER, -1); next < end && is_line_end(*next);) next++;
      return next;
    }
    for (next = skip(e, at, end, SPACE, -1); next > at; next--) {
      if (is_line_end(next[-1])) return next;
    }
  } else if (first != SPACE || (*at == ' ' && then != SPACE && then != END)) {
    return skip(e, second, end, first == SPACE ? then : first, -1);
  }
  /* Blanks leave their last one to the word that follows. */
  if ((next = skip(e, at, end, SPACE, -1)) == end || next == second) return next;
  do next--;
  while ((*next & 0xc0) == 0x80);
  return next;
}

static void encode_piece(encoder *e, const char *at, const char *end) {
  if (e->settings[ADDS_SPACE] && *at != ' ') {
    memcpy(e->spaced + 1, at, (size_t)(end - at));
    end = e->spaced + 1 + (end - at), at = e->spaced, e->spaced[0] = ' ';
  }
  for (const char *next; at < end; at = next) encode_word(e, at, next = word_end(e, at, end));
}

static void encode_plain(encoder *e, const char *at, const char *end) {
  const int digits = e->settings[DIGITS];
  for (const char *stop = at, *next; at < end; at = stop) {
    if (digits == NO_DIGITS) stop = end;
    else stop = skip(e, at, end, NUMBER, digits == EACH_DIGIT ? 1 : -1);
    if (stop == at) {
      while (stop < end && class_at(e, stop, end, &next) != NUMBER) stop = next;
    }
    encode_piece(e, at, stop);
  }
}

/* Added tokens, such as `<|im_start|>`, are found first: the leftmost, and of those the longest. */
static void encode_around(encoder *e, table added, const char *start, const char *end,
                          void (*encode)(encoder *, const char *, const char *)) {
  for (const char *at = start; at < end;) {
    size_t longest = 0, bytes;
    int32_t found = -1;
    for (int32_t n = 0; n < added.length; n++) {
      const char *text = presk_token_bytes(e->tokenizer, added.words[n], &bytes);
      if (bytes > longest && bytes <= (size_t)(end - at) && *text == *at &&
          !memcmp(text, at, bytes)) {
        longest = bytes, found = added.words[n];
      }
    }
    if (longest) {
      encode(e, start, at);
      e->tokens[e->count++] = found;
      start = at + longest;
    }
    at += longest ? longest : 1;
  }
  encode(e, start, end);
}

/* ADDED_LATE are those that are looked for in the normalised text. The heap is idle until then. */
static void encode_normalized(encoder *e, const char *at, const char *end) {
  if (table_of(e->tokenizer, RANKS).length) {
    const int64_t count = compose(e->tokenizer, e->heap, decompose(e->tokenizer, at, end, e->heap));
    char *next = e->normalized;
    for (int64_t n = 0; n < count; n++) next = put_character(next, code_of(e->heap[n]));
    at = e->normalized, end = next;
  }
  encode_around(e, table_of(e->tokenizer, ADDED_LATE), at, end, encode_plain);
}

const char *presk_text_encode(const void *tokenizer, const char *text, size_t bytes, int is_marked,
                              int32_t **tokens, int64_t *count) {
  encoder e = {.tokenizer = tokenizer, .settings = table_of(tokenizer, SETTINGS).words};
  const table before = table_of(tokenizer, BEFORE), after = table_of(tokenizer, AFTER);
  if (bytes > 1 << 26) return "the text is over the limit of 64 MiB";
  for (int32_t at = 0, size, code; (size_t)at < bytes; at += size) {
    if ((size = psk_character(text + at, bytes - (size_t)at, &code)) < 1)
      return "the text is not valid UTF-8";
  }
  /* NFC makes a text at most three times as long. */
  const size_t room = bytes * (table_of(tokenizer, RANKS).length ? 3 : 1) + 1;
  e.tokens = malloc(sizeof(int32_t) * (2 * room + (size_t)(before.length + after.length)));
  e.spaced = malloc(room), e.normalized = malloc(room);
  e.symbols = malloc(sizeof(symbol) * room);
  e.heap = malloc(sizeof(int64_t) * 3 * room);
  const int has_memory = e.tokens && e.spaced && e.normalized && e.symbols && e.heap;
  if (has_memory) {
    for (int32_t n = 0; n < before.length && !is_marked; n++) e.tokens[e.count++] = before.words[n];
    encode_around(&e, table_of(tokenizer, ADDED), text, text + bytes, encode_normalized);
    for (int32_t n = 0; n < after.length && !is_marked; n++) e.tokens[e.count++] = after.words[n];
  }
  free(e.spaced), free(e.normalized), free(e.symbols), free(e.heap);
  *tokens = e.tokens, *count = e.count;
  return has_memory ? NULL : "out of memory";
}
