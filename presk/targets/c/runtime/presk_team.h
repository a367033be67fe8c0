/* The threads of one call. Thread 0 runs the host function, and the others wait for its launches.
   Tasks write disjoint memory, so no bit depends on which thread takes which. */
#ifndef PSK_TEAM_H
#define PSK_TEAM_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define PSK_LOCAL static inline __attribute__((unused))
#define PSK_LOCAL_DATA static __attribute__((unused))
#else
#define PSK_LOCAL static inline
#define PSK_LOCAL_DATA static
#endif

typedef union psk_word {
  int64_t n;
  char *p;
} psk_word;
#define PSK_N(number) {.n = (number)}
#define PSK_P(pointer) {.p = (char *)(pointer)}

typedef struct psk_team psk_team;
typedef void psk_kernel(const psk_word *arguments, int64_t task, int64_t worker);
typedef void psk_host(psk_team *team, const psk_word *table);
struct psk_team {
  void (*launch)(psk_team *team, psk_kernel *kernel, const psk_word *arguments, int64_t tasks);
};
#define PSK_LAUNCH(team, kernel, tasks, ...) \
  (team)->launch(team, kernel, (const psk_word[]){__VA_ARGS__}, tasks)

PSK_LOCAL void psk_launch_alone(psk_team *team, psk_kernel *kernel, const psk_word *arguments,
                                int64_t tasks) {
  (void)team;
  for (int64_t task = 0; task < tasks; task++) kernel(arguments, task, 0);
}

#if defined(_OPENMP)
#include <omp.h>
#include <stdatomic.h>
#if defined(__unix__) || defined(__APPLE__)
#include <sched.h>
#define PSK_YIELD() sched_yield()
#else
#define PSK_YIELD() ((void)0)
#endif

#define PSK_LARGEST_TEAM 256

/* A worker takes tasks from the front of its share, then from the back of the others'. So
   thread 0 finishes a launch alone if it must. */
typedef struct psk_pool {
  psk_team team;
  int workers;
  atomic_int finished;
  _Alignas(128) psk_kernel *kernel;
  const psk_word *arguments;
  _Alignas(128) atomic_llong open;
  struct {
    _Alignas(128) atomic_ullong range; /* first | end << 32 */
  } shares[PSK_LARGEST_TEAM];
} psk_pool;

PSK_LOCAL void psk_pause(unsigned spins) {
#if defined(__GNUC__) && defined(__x86_64__)
  __builtin_ia32_pause();
#endif
  if (spins % 1024 == 1023) PSK_YIELD();
}

PSK_LOCAL void psk_drain(psk_pool *pool, int worker) {
  long long done = 0;
  for (int n = 0; n < pool->workers; n++) {
    atomic_ullong *share = &pool->shares[(worker + n) % pool->workers].range;
    unsigned long long seen;
    while (seen = atomic_load(share), (seen & 0xffffffff) < seen >> 32) {
      if (!atomic_compare_exchange_weak(share, &seen, n ? seen - (1ull << 32) : seen + 1)) continue;
      /* The launch cannot end while this task is open, so these are still its own. */
      pool->kernel(pool->arguments, (int64_t)(n ? (seen >> 32) - 1 : seen & 0xffffffff), worker);
      done++;
    }
  }
  if (done) atomic_fetch_sub(&pool->open, done);
}

PSK_LOCAL void psk_launch_shared(psk_team *team, psk_kernel *kernel, const psk_word *arguments,
                                 int64_t tasks) {
  psk_pool *pool = (psk_pool *)(void *)team;
  if (tasks < 2 || tasks > INT32_MAX) {
    psk_launch_alone(team, kernel, arguments, tasks);
    return;
  }
  const int64_t sharing = tasks < pool->workers ? tasks : pool->workers;
  pool->kernel = kernel;
  pool->arguments = arguments;
  atomic_store_explicit(&pool->open, tasks, memory_order_release);
  for (int64_t worker = sharing - 1, end = tasks; worker >= 0; worker--) {
    const int64_t first = (worker * tasks + sharing - 1) / sharing;
    atomic_store_explicit(&pool->shares[worker].range, (uint64_t)(first | end << 32),
                          memory_order_release);
    end = first;
  }
  psk_drain(pool, 0);
  for (unsigned spins = 0; atomic_load(&pool->open); spins++) psk_pause(spins);
}

PSK_LOCAL void psk_work(psk_pool *pool, int worker) {
  for (unsigned spins = 0; !atomic_load(&pool->finished); spins++) {
    const unsigned long long seen = atomic_load(&pool->shares[worker].range);
    if ((seen & 0xffffffff) < seen >> 32) psk_drain(pool, worker);
    else psk_pause(spins);
  }
}
#endif

/* How many threads a call with scratch memory for `workers` will use. */
PSK_LOCAL int psk_team_size(int workers) {
#if defined(_OPENMP)
  if (workers > PSK_LARGEST_TEAM) workers = PSK_LARGEST_TEAM;
  return workers < omp_get_max_threads() ? workers : omp_get_max_threads();
#else
  (void)workers;
  return 1;
#endif
}

PSK_LOCAL void psk_call(psk_host *host, const psk_word *table, int workers) {
  if ((workers = psk_team_size(workers)) < 2) {
    psk_team alone = {psk_launch_alone};
    host(&alone, table);
    return;
  }
#if defined(_OPENMP)
  psk_pool pool;
  pool.team.launch = psk_launch_shared;
  pool.workers = workers;
  atomic_init(&pool.finished, 0);
  atomic_init(&pool.open, 0);
  for (int n = 0; n < workers; n++) atomic_init(&pool.shares[n].range, 0);
#pragma omp parallel num_threads(workers)
  if (omp_get_thread_num() == 0) {
    host(&pool.team, table);
    atomic_store(&pool.finished, 1);
  } else {
    psk_work(&pool, omp_get_thread_num());
  }
#endif
}

#endif
