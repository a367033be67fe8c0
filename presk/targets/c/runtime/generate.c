/* The program. What precedes this line names the model. */

#include <math.h>
#include <string.h>

#include "presk_team.h"
#include "presk_tokenizer.h"

#define USAGE                                                                              \
  "usage: generate (--prompt \"1 2 3\" | --text TEXT) [options]\n"                         \
  "  --chat           make the text a message in the model's chat template\n"              \
  "  --tokens N       how many to generate (default: 16; for text, up to the end token)\n" \
  "  --temperature X  0 is greedy\n"                                                       \
  "  --top-k K        sample among the K likeliest tokens\n"                               \
  "  --top-p P        sample among the likeliest that sum to P\n"                          \
  "  --seed S         fixes every random draw\n"                                           \
  "  --stop TEXT      end before this text; repeats\n"                                     \
  "  --no-stop        ignore the end token\n"                                              \
  "  --json           print one JSON document at the end\n"                                \
  "  --threads N      how many to use\n"                                                   \
  "  --weights FILE   in place of weights.bin beside the program\n"                        \
  "  --scores FILE    save the last token's scores, as raw floats"

enum { USUAL_TOKENS = 16 };

static struct {
  const char *prompt, *text, *tokens, *temperature, *seed, *threads, *weights, *scores;
  const char *top_k, *top_p, *stop, **stops;
  int json, no_stop, chat, stop_count;
} flags;

static const void *tokenizer;
static int32_t *context;
static int64_t prompt_length, length;

static _Noreturn void fail(int status, const char *message) {
  fflush(stdout);
  fprintf(stderr, "generate: %s\n", message);
  exit(status);
}

static void require(const char *problem, int status) {
  if (problem) fail(status, problem);
}

static void *checked(void *memory) {
  if (!memory) fail(1, "out of memory");
  return memory;
}

/* Flags */

static void add_stop(const char *stop) {
  if (!*stop) fail(2, "a stop text cannot be empty");
  int32_t code;
  for (const char *at = stop; *at;) {
    const int size = psk_character(at, strlen(at), &code);
    if (size <= 0) fail(2, "a stop text is not valid UTF-8");
    at += size;
  }
  flags.stops = checked(realloc(flags.stops, sizeof stop * (size_t)(flags.stop_count + 1)));
  flags.stops[flags.stop_count++] = stop;
}

static void parse_flags(int argc, char **argv) {
  const struct {
    const char *name, **value;
  } known[] = {{"--prompt", &flags.prompt},   {"--ids", &flags.prompt},
               {"--text", &flags.text},       {"--tokens", &flags.tokens},
               {"--seed", &flags.seed},       {"--temperature", &flags.temperature},
               {"--threads", &flags.threads}, {"--weights", &flags.weights},
               {"--scores", &flags.scores},   {"--top-k", &flags.top_k},
               {"--top-p", &flags.top_p},     {"--stop", &flags.stop},
               {NULL, NULL}};
  for (int n = 1; n < argc; n++) {
    const char *flag = argv[n];
    const size_t end = strcspn(flag, "=");
    int k = 0;
    while (known[k].name && (strlen(known[k].name) != end || strncmp(known[k].name, flag, end)))
      k++;
    if (!strcmp(flag, "-h") || !strcmp(flag, "--help")) exit(puts(USAGE) < 0);
    else if (!strcmp(flag, "--json")) flags.json = 1;
    else if (!strcmp(flag, "--chat")) flags.chat = 1;
    else if (!strcmp(flag, "--no-stop")) flags.no_stop = 1;
    else if (!known[k].name)
      fail(2, psk_say("`%.40s` is not expected; --help lists the flags", flag));
    else if (!flag[end] && ++n == argc) fail(2, psk_say("%s needs a value", flag));
    else *known[k].value = flag[end] ? flag + end + 1 : argv[n];
    if (known[k].value == &flags.stop) add_stop(flags.stop);
  }
  if (!flags.prompt == !flags.text) fail(2, "give either --prompt, with token ids, or --text");
  if (flags.chat && !flags.text) fail(2, "--chat needs a --text");
  if (flags.chat && !MODEL.chat[0]) fail(2, "--chat cannot be used: no chat template was exported");
}

static uint64_t natural(const char *name, const char *text, uint64_t least, uint64_t most) {
  uint64_t number;
  if (psk_parse_natural(text, most, &number) && number >= least) return number;
  fail(2, psk_say("%s takes a number from %llu to %llu; got `%.40s`", name,
                  (unsigned long long)least, (unsigned long long)most, text));
}

static double temperature(void) {
  if (!flags.temperature) return MODEL.temperature;
  char *end;
  const double x = strtod(flags.temperature, &end);
  if (*end || end == flags.temperature) fail(2, "--temperature takes a number");
  if (!(x >= 0) || isinf(x)) fail(1, "the temperature must be a finite number, 0 or more");
  if (!MODEL.takes_temperature && x != 0 && x != 1) {
    fputs("generate: --temperature is not used: the program has no `f64` formal for it\n", stderr);
  }
  return x;
}

/* Top-k and top-p */

typedef struct candidate {
  double score, weight;
  int32_t token;
} candidate;

static int64_t top_k = INT32_MAX;
static double top_p = 1;
static candidate *candidates;

/* Returns whether the tokens are drawn here. */
static int read_filters(int is_greedy) {
  if (flags.top_k) top_k = (int64_t)natural("--top-k", flags.top_k, 1, INT64_MAX);
  char *end;
  if (flags.top_p && (top_p = strtod(flags.top_p, &end), *end || !(top_p > 0 && top_p <= 1)))
    fail(2, "--top-p takes a number above 0 and at most 1");
  if (is_greedy || !(flags.top_k || flags.top_p)) return 0;
  if (!MODEL.takes_filters) {
    fail(2, psk_say("%s needs a generation function that ends with `sample`",
                    flags.top_k ? "--top-k" : "--top-p"));
  }
  candidates = checked(malloc(sizeof *candidates * (size_t)MODEL.vocab));
  return 1;
}

/* Of equal scores the last wins, as in `argmax`. */
static int is_likelier(const candidate *a, const candidate *b) {
  return a->score != b->score ? a->score > b->score : a->token > b->token;
}

static void sift_down(candidate *heap, int64_t count, int64_t place) {
  const candidate moved = heap[place];
  for (int64_t child; (child = 2 * place + 1) < count; place = child) {
    child += child + 1 < count && is_likelier(heap + child + 1, heap + child);
    if (!is_likelier(heap + child, &moved)) break;
    heap[place] = heap[child];
  }
  heap[place] = moved;
}

/* Moves the likeliest to the end, until there are `most` or they weigh `enough`. Returns the
   first of them. */
static candidate *likeliest(candidate *heap, int64_t count, int64_t most, double enough) {
  for (int64_t place = count / 2; place--;) sift_down(heap, count, place);
  for (double total = 0; count && most-- && total < enough;) {
    const candidate best = heap[0];
    heap[0] = heap[--count];
    sift_down(heap, count, 0);
    heap[count] = best, total += best.weight;
  }
  return heap + count;
}

static int by_token(const void *a, const void *b) {
  return ((const candidate *)a)->token - ((const candidate *)b)->token;
}

static int32_t draw_filtered(const presk_serve_in *in, const presk_serve_out *out) {
  const int64_t count = out->score_count < MODEL.vocab ? out->score_count : MODEL.vocab;
  /* A program's scores are divided by the temperature already. */
  const double scale = MODEL.has_own_sampler ? 1 : fmin(1 / in->temperature, 0x1p1023);
  candidate *kept = candidates, *const end = candidates + count, *each;
  double largest = -INFINITY, total = 0;
  for (int64_t n = 0, at = out->score_count - count; n < count; n++, at++) {
    const double score = out->score_bytes == 4 ? ((const float *)out->scores)[at]
                                               : ((const double *)out->scores)[at];
    kept[n] = (candidate){score, 0, (int32_t)n};
    largest = score > largest ? score : largest;
  }
  if (top_k < count) kept = likeliest(kept, count, top_k, INFINITY);
  for (each = kept; each < end; each++)
    total += each->weight = exp((each->score - largest) * scale);
  if (top_p < 1) kept = likeliest(kept, end - kept, count, top_p * total);
  qsort(kept, (size_t)(end - kept), sizeof *kept, by_token);
  for (each = kept, total = 0; each < end; each++) total += each->weight;
  const double target = psk_first_uniform(in->key) * total;
  for (each = kept, total = 0; each < end - 1 && (total += each->weight) <= target;) each++;
  return each->token;
}

/* The prompt */

static _Noreturn void fail_range(unsigned long long token, int64_t place) {
  fail(1, psk_say("the token %llu at position %lld is out of range: ids are 0 to %lld", token,
                  (long long)place, (long long)MODEL.vocab - 1));
}

static void parse_ids(const char *at) {
  static const char between[] = " ,[]\t\r\n";
  context = checked(malloc(sizeof *context * (strlen(at) + 1)));
  for (size_t size; size = strcspn(at += strspn(at, between), between), *at; at += size) {
    if (strspn(at, "0123456789") != size) {
      fail(2,
           psk_say("--prompt takes token ids such as \"1 2 3\", and --text takes text; got `%.*s`",
                   size < 40 ? (int)size : 40, at));
    }
    const unsigned long long token = strtoull(at, NULL, 10);
    if (token >= (unsigned long long)MODEL.vocab) fail_range(token, length);
    context[length++] = (int32_t)token;
  }
}

static void parse_text(const char *message) {
  const char *before = flags.chat ? MODEL.chat[0] : "", *after = flags.chat ? MODEL.chat[1] : "";
  const size_t bytes = strlen(before) + strlen(message) + strlen(after);
  char *text = checked(malloc(bytes + 1));
  snprintf(text, bytes + 1, "%s%s%s", before, message, after);
  const char *problem = presk_text_encode(tokenizer, text, bytes, flags.chat, &context, &length);
  free(text);
  require(problem, 1);
}

/* Returns how many tokens to generate. The last of them is never fed. */
static int64_t read_prompt(void) {
  if (flags.prompt) parse_ids(flags.prompt);
  else if (*flags.text) parse_text(flags.text);
  prompt_length = length;
  if (length == 0) fail(1, "the prompt is empty");
  for (int64_t n = 0; n < length; n++) {
    if (context[n] >= MODEL.vocab) fail_range((unsigned long long)context[n], n);
  }
  if (length < MODEL.shortest || (length > MODEL.longest && !MODEL.slides)) {
    const int is_short = length < MODEL.shortest;
    fail(1, psk_say("the prompt has %lld tokens, but the %s %lld", (long long)length,
                    is_short ? "model reads at least" : "context holds",
                    (long long)(is_short ? MODEL.shortest : MODEL.longest)));
  }
  const int64_t room = MODEL.longest - length + 1, filling = room > 1 ? room - 1 : 1;
  if (!flags.tokens) {
    if (MODEL.slides)
      return flags.text && MODEL.end_token_count && !flags.no_stop ? INT32_MAX : USUAL_TOKENS;
    return flags.text || filling < USUAL_TOKENS ? filling : USUAL_TOKENS;
  }
  const int64_t count = (int64_t)natural("--tokens", flags.tokens, 0, INT32_MAX);
  if (count > room && !MODEL.slides) {
    fail(1,
         psk_say(
             "a prompt of %lld tokens and %lld more pass the context of %lld; ask for at most %lld",
             (long long)length, (long long)count, (long long)MODEL.longest, (long long)room));
  }
  return count;
}

static int is_end(int32_t token) {
  for (int n = 0; n < MODEL.end_token_count && flags.text && !flags.no_stop; n++) {
    if (MODEL.end_tokens[n] == token) return 1;
  }
  return 0;
}

/* Output */

#define REPLACEMENT "\357\277\275"

/* The answer's text. Bytes before `whole` are valid characters, and those before `shown` can be
   part of no stop text. */
static struct {
  char *bytes;
  size_t size, room, whole, shown;
  int has_stopped;
} answer;

static void reserve(size_t more) {
  if (answer.size + more >= answer.room)
    answer.bytes = checked(realloc(answer.bytes, answer.room = 2 * (answer.size + more) + 64));
}

/* Replaces what is no UTF-8. The start of a character waits for its end, unless none can come. */
static void mend_answer(int is_last) {
  int32_t code;
  while (answer.whole < answer.size) {
    reserve(3);
    char *at = answer.bytes + answer.whole;
    const size_t left = answer.size - answer.whole;
    const int size = psk_character(at, left, &code);
    if (!size && !is_last) return;
    if (size <= 0) {
      const size_t bad = size ? (size_t)-size : left;
      memmove(at + 3, at + bad, left - bad);
      memcpy(at, REPLACEMENT, 3);
      answer.size = answer.size + 3 - bad;
    }
    answer.whole += size > 0 ? (size_t)size : 3;
  }
}

/* The first place of a stop text, or with `partly` of the start of one at the text's end. */
static size_t find_stop(int partly) {
  for (size_t at = answer.shown; at < answer.size; at++) {
    for (int n = 0; n < flags.stop_count; n++) {
      const size_t size = strlen(flags.stops[n]), left = answer.size - at;
      if ((size <= left || partly) &&
          !memcmp(answer.bytes + at, flags.stops[n], size < left ? size : left))
        return at;
    }
  }
  return answer.size;
}

static void show_answer(int is_last) {
  if (answer.has_stopped) return;
  mend_answer(is_last);
  /* As in `presk serve`, a text that ends in a replacement waits for the next token. */
  const int waits = answer.size >= 3 && !memcmp(answer.bytes + answer.size - 3, REPLACEMENT, 3);
  if (!is_last && (answer.whole < answer.size || waits)) return;
  size_t end = find_stop(0);
  if (end < answer.size) answer.has_stopped = 1, answer.size = end;
  else if (!is_last) end = find_stop(1);
  if (flags.text && !flags.json && end > answer.shown)
    fwrite(answer.bytes + answer.shown, 1, end - answer.shown, stdout);
  answer.shown = end;
}

static void add_to_answer(int32_t token) {
  size_t count;
  const char *bytes = presk_token_bytes(tokenizer, token, &count);
  reserve(count);
  if (count) memcpy(answer.bytes + answer.size, bytes, count);
  answer.size += count;
  show_answer(0);
}

static void print_string(const char *text, size_t bytes) {
  putchar('"');
  for (size_t at = 0; at < bytes;) {
    int32_t code;
    const int size = psk_character(text + at, bytes - at, &code);
    if (size <= 0) fputs(REPLACEMENT, stdout);
    else if (code < 32) printf("\\u%04x", (unsigned)code);
    else if (code == '"' || code == '\\') printf("\\%c", (char)code);
    else fwrite(text + at, 1, (size_t)size, stdout);
    at = size ? at + (size_t)abs(size) : bytes;
  }
  putchar('"');
}

static void print_ids(const char *key, int64_t first, int64_t end) {
  printf("  \"%s\": [", key);
  for (int64_t n = first; n < end; n++)
    printf("%s\n    %ld", n > first ? "," : "", (long)context[n]);
  printf("%s],\n", end > first ? "\n  " : "");
}

static void print_json(int is_greedy, double prefill, double decode) {
  const int is_cached = MODEL.cached[0] && !(MODEL.slides && prompt_length >= MODEL.longest);
  printf("{\n  \"cached\": %s,\n", is_cached ? "true" : "false");
  if (MODEL.certificate) printf("  \"certificate\": %s,\n", MODEL.certificate);
  printf("  \"compilations\": 0,\n  \"compile_s\": 0.0,\n  \"compiled_kernels\": 0,\n");
  printf("  \"compute_s\": %.9f,\n  \"decode_s\": %.9f,\n", prefill + decode, decode);
  print_ids("generated", prompt_length, length);
  printf("  \"greedy\": %s,\n  \"model\": ", is_greedy ? "true" : "false");
  print_string(MODEL.name, strlen(MODEL.name));
  printf(",\n  \"prefill_s\": %.9f,\n", prefill);
  print_ids("prompt", 0, prompt_length);
  printf("  \"text\": ");
  if (tokenizer) print_string(answer.bytes, answer.size);
  else printf("null");
  printf(",\n  \"vocab\": %lld,\n  \"weights\": ", (long long)MODEL.vocab);
  print_string(flags.weights, strlen(flags.weights));
  if (MODEL.slides) printf(",\n  \"window\": %lld\n}\n", (long long)MODEL.longest);
  else printf(",\n  \"window\": null\n}\n");
}

static void print_summary(int is_greedy, double prefill, double decode) {
  const int64_t count = length - prompt_length;
  putchar('\n');
  fflush(stdout);
  fprintf(stderr, "generate: prompt of %lld tokens, %lld generated, %s; computed in %.3f s",
          (long long)prompt_length, (long long)count, is_greedy ? "greedy" : "sampled",
          prefill + decode);
  if (count > 1 && decode > 0) fprintf(stderr, " (%.0f tokens/s)", (double)(count - 1) / decode);
  fputc('\n', stderr);
}

static void save_scores(const presk_serve_out *out) {
  FILE *stream = fopen(flags.scores, "wb");
  const size_t count = (size_t)out->score_count;
  if (!stream || (count && fwrite(out->scores, (size_t)out->score_bytes, count, stream) != count) ||
      fclose(stream)) {
    fail(2, psk_say("cannot write %s", flags.scores));
  }
}

/* The run */

static const void *load_weights(void) {
  const char *suffix = strstr(flags.weights, ".psk.d");
  const void *weights;
  if (!suffix || suffix[6]) {
    require(presk_packed_map(flags.weights, &MODEL.weights, &weights), 2);
    return weights;
  }
  if (!MODEL.checkpoint.count)
    fail(2, "only presk can pack this model's weights: export it with them");
  char *packed = checked(psk_pages((size_t)MODEL.weights.bytes, 1));
  require(psk_read_packed(flags.weights, &MODEL.checkpoint, packed), 2);
  return packed;
}

int main(int argc, char **argv) {
  static char path[4096];
  parse_flags(argc, argv);
  if (!MODEL.is_exact()) fail(1, PSK_CONTRACTED);
  if ((flags.text || flags.stop) && MODEL.no_tokenizer)
    fail(2, psk_say("%s cannot be used: %s", flags.text ? "--text" : "--stop", MODEL.no_tokenizer));
  int workers = MODEL.workers;
  if (flags.threads) {
    workers = (int)natural("--threads", flags.threads, 1, 1024);
#if defined(_OPENMP)
    omp_set_num_threads(workers);
#endif
  }
  if ((flags.text || flags.stop || flags.json) && !MODEL.no_tokenizer) {
    psk_beside(argv[0], "tokenizer.bin", path, sizeof path);
    require(presk_packed_map(path, &MODEL.tokenizer, &tokenizer), 2);
  }
  const presk_key root =
      presk_key_of(flags.seed ? natural("--seed", flags.seed, 0, UINT64_MAX) : SEED);
  presk_serve_in in = {.temperature = temperature()};
  presk_serve_out out = {0};
  const int is_filtered = read_filters(in.temperature == 0);
  /* Then the step need not draw, but a program's greedy scores are not those that it samples. */
  const int skips_draw = is_filtered && !MODEL.has_own_sampler;
  const int64_t count = read_prompt();
  if (!flags.weights) flags.weights = psk_beside(argv[0], "weights.bin", path, sizeof path);
  in.weights = load_weights();
  in.cache = checked(psk_pages(MODEL.cache_bytes, 0));
  presk_arena arena = {.size = MODEL.shared_bytes +
                               MODEL.worker_bytes * (size_t)psk_team_size(workers)};
  arena.base = checked(psk_pages(arena.size, 1));

  double seconds[2] = {0, 0};
  for (int64_t n = 1, room = length; n <= count; n++) {
    if (length == room) context = checked(realloc(context, sizeof *context * (size_t)(room *= 2)));
    in.tokens = context, in.seen = in.length, in.length = length;
    in.key = presk_key_child(root, (uint64_t)n);
    const double start = psk_seconds();
    if (psk_next_token(&MODEL, skips_draw, &arena, &in, &out) != PRESK_OK) {
      if (n > 1 && !flags.json) putchar('\n');
      fail(1, psk_say("after %lld tokens: %s", (long long)length, arena.error));
    }
    if (is_filtered) out.token = draw_filtered(&in, &out);
    seconds[n > 1] += psk_seconds() - start;
    context[length++] = out.token;
    if (tokenizer && !is_end(out.token)) add_to_answer(out.token);
    if (!flags.json && !flags.text) printf("%s%ld", n > 1 ? " " : "", (long)out.token);
    if (fflush(stdout) || is_end(out.token) || answer.has_stopped) break;
  }
  show_answer(1);
  if (flags.scores) save_scores(&out);
  (flags.json ? print_json : print_summary)(in.temperature == 0, seconds[0], seconds[1]);
  const int64_t seen = in.length < MODEL.longest ? in.length : MODEL.longest;
  if (MODEL.certified && seen > MODEL.certified) {
    fprintf(stderr, "generate: warning: the certificate covers contexts of %lld tokens, not %lld\n",
            (long long)MODEL.certified, (long long)seen);
  }
  if (fflush(stdout) || ferror(stdout)) fail(2, "cannot write the output");
  return 0;
}
