#include "presk_tokenizer.h"

#include <string.h>

/* The second page of the file has each table's place and length, in words of 32 bits. */
enum { SETTINGS, STARTS, BYTES, OF_BYTE, MERGES, CLASSES, ADDED, WORDS, BEFORE, AFTER };
enum { DIGITS, ADDS_SPACE, PATTERN, NUMBER_RUN };
enum { NO_DIGITS, DIGIT_RUNS, EACH_DIGIT };
enum { NO_PATTERN, GPT2_PATTERN, LINE_PATTERN };
enum { OTHER, LETTER, NUMBER, SPACE, END, MAY_CHANGE = 8 };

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

/* A symbol of a word is in a list; a pair that could merge is in a heap, by rank and then place. */
typedef struct symbol {
  int32_t token, before, after;
} symbol;

typedef struct encoder {
  const void *tokenizer;
  const int32_t *settings;
  int32_t *tokens;
  int64_t count;
  char *spaced;
  symbol *symbols;
  int64_t *heap;
  size_t pending;
} encoder;

/* The class of the character at `at`, and where it ends. CLASSES is runs: a first code, a class. */
static int class_at(const encoder *e, const char *at, const char *end, const char **next) {
  const table runs = table_of(e->tokenizer, CLASSES);
  int32_t code = 0, low = 0, high = runs.length / 2;
  *next = at;
  if (at >= end) return END;
  *next += psk_character(at, (size_t)(end - at), &code);
  while (high - low > 1) {
    const int32_t middle = (low + high) / 2;
    *(runs.words[2 * middle] <= code ? &low : &high) = middle;
  }
  return runs.words[2 * low + 1];
}

static const char *skip(const encoder *e, const char *at, const char *end, int class,
                        int64_t most) {
  const char *next;
  while (most-- && class_at(e, at, end, &next) == class) at = next;
  return at;
}

/* MERGES is sorted rows: a left token, a right one, their rank, and what they become. */
static const int32_t *merge_at(const encoder *e, int32_t place) {
  const table merges = table_of(e->tokenizer, MERGES);
  if (place < 0 || e->symbols[place].token < 0 || e->symbols[place].after < 0) return NULL;
  const int32_t left = e->symbols[place].token, right = e->symbols[e->symbols[place].after].token;
  for (int32_t low = 0, high = merges.length / 4; low < high;) {
    const int32_t middle = (low + high) / 2, *row = merges.words + 4 * middle;
    if (row[0] == left && row[1] == right) return row;
    if (row[0] < left || (row[0] == left && row[1] < right)) low = middle + 1;
    else high = middle;
  }
  return NULL;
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
static void encode_text(encoder *e, const char *start, const char *end) {
  const table added = table_of(e->tokenizer, ADDED);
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
      encode_plain(e, start, at);
      e->tokens[e->count++] = found;
      start = at + longest;
    }
    at += longest ? longest : 1;
  }
  encode_plain(e, start, end);
}

const char *presk_text_encode(const void *tokenizer, const char *text, size_t bytes, int is_marked,
                              int32_t **tokens, int64_t *count) {
  encoder e = {.tokenizer = tokenizer, .settings = table_of(tokenizer, SETTINGS).words};
  const table before = table_of(tokenizer, BEFORE), after = table_of(tokenizer, AFTER);
  if (bytes > 1 << 26) return "the text is over the limit of 64 MiB";
  for (const char *at = text, *next; at < text + bytes; at = next) {
    int32_t code;
    if (psk_character(at, (size_t)(text + bytes - at), &code) < 1)
      return "the text is not valid UTF-8";
    if (class_at(&e, at, text + bytes, &next) == MAY_CHANGE) {
      return psk_say(
          "the tokenizer may normalise U+%04X, which this program cannot: give token ids",
          (unsigned)code);
    }
  }
  e.tokens = malloc(sizeof(int32_t) * (2 * bytes + 1 + (size_t)(before.length + after.length)));
  e.spaced = malloc(bytes + 1);
  e.symbols = malloc(sizeof(symbol) * (bytes + 1));
  e.heap = malloc(sizeof(int64_t) * 3 * (bytes + 1));
  const int has_memory = e.tokens && e.spaced && e.symbols && e.heap;
  if (has_memory) {
    for (int32_t n = 0; n < before.length && !is_marked; n++) e.tokens[e.count++] = before.words[n];
    encode_text(&e, text, text + bytes);
    for (int32_t n = 0; n < after.length && !is_marked; n++) e.tokens[e.count++] = after.words[n];
  }
  free(e.spaced), free(e.symbols), free(e.heap);
  *tokens = e.tokens, *count = e.count;
  return has_memory ? NULL : "out of memory";
}
