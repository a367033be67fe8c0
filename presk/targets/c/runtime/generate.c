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
  "  --seed S         fixes every random draw\n"                                           \
  "  --no-stop        ignore the end token\n"                                              \
  "  --json           print one JSON document at the end\n"                                \
  "  --threads N      how many to use\n"                                                   \
  "  --weights FILE   in place of weights.bin beside the program\n"                        \
  "  --scores FILE    save the last token's scores, as raw floats"

enum { USUAL_TOKENS = 16 };

static struct {
  const char *prompt, *text, *tokens, *temperature, *seed, *threads, *weights, *scores;
  int json, no_stop, chat;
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

static void parse_flags(int argc, char **argv) {
  const struct {
    const char *name, **value;
  } known[] = {{"--prompt", &flags.prompt},   {"--ids", &flags.prompt},
               {"--text", &flags.text},       {"--tokens", &flags.tokens},
               {"--seed", &flags.seed},       {"--temperature", &flags.temperature},
               {"--threads", &flags.threads}, {"--weights", &flags.weights},
               {"--scores", &flags.scores},   {NULL, NULL}};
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

static char unfinished[4];
static size_t unfinished_bytes;

/* Prints whole characters, and keeps the start of one until its end comes. */
static void print_bytes(const char *bytes, size_t count) {
  while (count--) {
    unfinished[unfinished_bytes++] = *bytes++;
    int32_t code;
    for (int size;
         unfinished_bytes && (size = psk_character(unfinished, unfinished_bytes, &code));) {
      if (size < 0) fputs("\357\277\275", stdout);
      else if (flags.json && code < 32) printf("\\u%04x", (unsigned)code);
      else if (flags.json && (code == '"' || code == '\\')) printf("\\%c", (char)code);
      else fwrite(unfinished, 1, (size_t)size, stdout);
      unfinished_bytes -= (size_t)abs(size);
      memmove(unfinished, unfinished + abs(size), unfinished_bytes);
    }
  }
}

static void finish_text(void) {
  if (unfinished_bytes) fputs("\357\277\275", stdout);
  unfinished_bytes = 0;
}

static void print_token(int32_t token) {
  size_t count;
  const char *bytes = presk_token_bytes(tokenizer, token, &count);
  if (!is_end(token)) print_bytes(bytes, count);
}

static void print_string(const char *text) {
  putchar('"');
  print_bytes(text, strlen(text));
  finish_text();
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
  print_string(MODEL.name);
  printf(",\n  \"prefill_s\": %.9f,\n", prefill);
  print_ids("prompt", 0, prompt_length);
  printf("  \"text\": %s", tokenizer ? "\"" : "null");
  for (int64_t n = prompt_length; n < length && tokenizer; n++) print_token(context[n]);
  finish_text();
  printf("%s,\n  \"vocab\": %lld,\n  \"weights\": ", tokenizer ? "\"" : "", (long long)MODEL.vocab);
  print_string(flags.weights);
  if (MODEL.slides) printf(",\n  \"window\": %lld\n}\n", (long long)MODEL.longest);
  else printf(",\n  \"window\": null\n}\n");
}

static void print_summary(int is_greedy, double prefill, double decode) {
  const int64_t count = length - prompt_length;
  finish_text();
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
  if (flags.text && MODEL.no_tokenizer)
    fail(2, psk_say("--text cannot be used: %s", MODEL.no_tokenizer));
  int workers = MODEL.workers;
  if (flags.threads) {
    workers = (int)natural("--threads", flags.threads, 1, 1024);
#if defined(_OPENMP)
    omp_set_num_threads(workers);
#endif
  }
  if ((flags.text || flags.json) && !MODEL.no_tokenizer) {
    psk_beside(argv[0], "tokenizer.bin", path, sizeof path);
    require(presk_packed_map(path, &MODEL.tokenizer, &tokenizer), 2);
  }
  const presk_key root =
      presk_key_of(flags.seed ? natural("--seed", flags.seed, 0, UINT64_MAX) : SEED);
  presk_serve_in in = {.temperature = temperature()};
  presk_serve_out out = {0};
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
    if (psk_next_token(&MODEL, 0, &arena, &in, &out) != PRESK_OK) {
      if (n > 1 && !flags.json) putchar('\n');
      fail(1, psk_say("after %lld tokens: %s", (long long)length, arena.error));
    }
    seconds[n > 1] += psk_seconds() - start;
    context[length++] = out.token;
    if (!flags.json && flags.text) print_token(out.token);
    if (!flags.json && !flags.text) printf("%s%ld", n > 1 ? " " : "", (long)out.token);
    if (fflush(stdout) || is_end(out.token)) break;
  }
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
