/* The program. What precedes this line names the entry's parts. */

#include <string.h>

#define USAGE "usage: model [-r REPEATS] [-s SEED] [WEIGHTS] [INPUTS.psk.d] OUT.psk.d"

static model_in in;

static const char *load_weights(const char *path) {
#if defined(PACKED)
  return presk_packed_map(path, &PACKED, &in.weights);
#else
  return presk_file_read(path, &WEIGHTS, &in);
#endif
}

/* A lone file may be either. */
static int holds_weights(const char *path) {
  char head[16] = {0};
  FILE *stream = fopen(path, "rb");
  const int is_read = stream && fread(head, 1, sizeof head, stream) == sizeof head;
  if (stream) fclose(stream);
  return is_read && (!memcmp(head, "PSKW", 4) || !memcmp(head + 10, "params", 6));
}

static const char *compute(uint64_t repeats, const char *path) {
  presk_arena arena;
  model_out out;
  if (presk_arena_init(&arena, ARENA)) return arena.error;
  double least = 0;
  int status = PRESK_OK;
  for (uint64_t n = 0; n < repeats && status == PRESK_OK; n++) {
    const double start = psk_seconds();
    status = run(&arena, &in, &out);
    const double took = psk_seconds() - start;
    least = n == 0 || took < least ? took : least;
  }
  if (repeats > 1 && status == PRESK_OK) {
    fprintf(stderr, "model: the fastest of %llu runs took %.6f s\n", (unsigned long long)repeats,
            least);
  }
  const char *problem = status == PRESK_OK ? presk_file_write(path, &RESULTS, &out) : arena.error;
  presk_arena_free(&arena);
  return problem;
}

static int complain(const char *message, int status) {
  fprintf(stderr, "model: %s\n", message);
  return status;
}

int main(int argc, char **argv) {
  uint64_t repeats = 1, seed = SEED;
  const char *paths[3], *weights = NULL, *inputs = NULL, *problem = NULL;
  int count = 0;
  for (int n = 1; n < argc; n++) {
    const int is_seed = !strcmp(argv[n], "-s");
    if (!strcmp(argv[n], "-h") || !strcmp(argv[n], "--help")) return puts(USAGE) < 0;
    if (is_seed || !strcmp(argv[n], "-r")) {
      if (++n == argc || !psk_parse_natural(argv[n], UINT64_MAX, is_seed ? &seed : &repeats) ||
          repeats == 0) {
        return complain(is_seed ? "-s takes a natural number" : "-r takes a count from 1", 2);
      }
    } else if (argv[n][0] == '-' || count > HAS_WEIGHTS + (INPUTS.count > 0)) {
      return complain(psk_say("`%s` is not expected\n" USAGE, argv[n]), 2);
    } else {
      paths[count++] = argv[n];
    }
  }
  if (count == 0) return complain(USAGE, 2);
  if (count == 3) weights = paths[0], inputs = paths[1];
  else if (count == 2 && HAS_WEIGHTS && (!INPUTS.count || holds_weights(paths[0])))
    weights = paths[0];
  else if (count == 2) inputs = paths[0];
  if (!is_exact()) return complain(PSK_CONTRACTED, 1);

  char path[4096];
  set_numbers_and_keys(&in, presk_key_of(seed));
  if (HAS_WEIGHTS) {
    problem = load_weights(weights ? weights : psk_beside(argv[0], OWN_WEIGHTS, path, sizeof path));
  }
  if (!problem && INPUTS.count) {
    if (!inputs) inputs = psk_beside(argv[0], "conformance/inputs.psk.d", path, sizeof path);
    problem = presk_file_read(inputs, &INPUTS, &in);
  }
  if (!problem) problem = compute(repeats, paths[count - 1]);
  return problem ? complain(problem, 1) : 0;
}
