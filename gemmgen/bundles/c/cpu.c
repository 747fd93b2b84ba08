/* The CPU. Each kernel is an object file that IREE wrote, called here once for each worker. */

#include <sched.h>

#define GG_MOST_THREADS 256
#define GG_LIBRARY_VERSION 6

/* The parts that a kernel reads of IREE's structures for a dispatch and a library. */
typedef struct {
  _Alignas(16) uint32_t unread[6];
  const void *constants, *unread_bindings[2];
} gg_dispatch;

typedef int gg_entry(const void *environment, const gg_dispatch *, const void *workgroup);

struct gg_library {
  const void *unread[4];
  gg_entry *const *entries;
};

typedef struct {
  const gg_dispatch *dispatch;
  gg_entry *entry;
  pthread_t thread;
  int has_thread;
} gg_worker;

static _Alignas(16) const int64_t gg_zeros[16];

static int gg_find_device(gg_device *found, int threads) {
  const char *setting = getenv("GEMMGEN_NUM_THREADS");
  cpu_set_t cores;
  if (threads < 1 && setting) threads = atoi(setting);
  if (threads < 1 && !sched_getaffinity(0, sizeof cores, &cores)) threads = CPU_COUNT(&cores);
  *found = (gg_device){.processors = gg_least(gg_most(threads, 1), GG_MOST_THREADS)};
  return 0;
}

static void *gg_work(void *worker) {
  const gg_worker *own = worker;
  own->entry(gg_zeros, own->dispatch, gg_zeros);
  return 0;
}

static int gg_run(gg_kernel *kernel, int64_t *v, const gg_device *device, void *stream) {
  (void)device, (void)stream;
  int64_t block[GG_SLOTS], *const address = block;
  const gg_dispatch dispatch = {.constants = &address};
  gg_entry *entry = kernel->query(GG_LIBRARY_VERSION, gg_zeros)->entries[0];
  gg_worker workers[GG_MOST_THREADS];
  const int count = (int)v[GG_workers];
  for (int launch = 0; launch < kernel->launch_count; launch++) {
    v[GG_launch_number] = launch;
    gg_pack(kernel, v, block);
    for (int i = 0; i < count; i++) {
      gg_worker *own = workers + i;
      *own = (gg_worker){.dispatch = &dispatch, .entry = entry};
      own->has_thread = i && !pthread_create(&own->thread, 0, gg_work, own);
    }
    /* No worker waits for another, so the caller can stand in for any that got no thread. */
    for (int i = 0; i < count; i++)
      if (!workers[i].has_thread) gg_work(workers + i);
    for (int i = 0; i < count; i++)
      if (workers[i].has_thread) pthread_join(workers[i].thread, 0);
  }
  return 0;
}
