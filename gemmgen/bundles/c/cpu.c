/* The CPU. Each kernel is an object file that IREE wrote, called here once for each worker. */

#include <sched.h>

#define GG_MOST_THREADS 256
#define GG_LIBRARY_VERSION 6
#define GG_STACK_NEEDED (128 << 10)
#define GG_LEAST_STACK_OF_A_THREAD (1 << 20)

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

typedef struct {
  const gg_kernel *kernel;
  int64_t *v;
} gg_job;

static _Alignas(16) const int64_t gg_zeros[16];

static int gg_find_device(gg_device *found, int threads) {
  const char *setting = getenv("GEMMGEN_NUM_THREADS");
  cpu_set_t cores;
  if (threads < 1 && setting) threads = atoi(setting);
  if (threads < 1 && !sched_getaffinity(0, sizeof cores, &cores)) threads = CPU_COUNT(&cores);
  *found = (gg_device){.processors = gg_least(gg_most(threads, 1), GG_MOST_THREADS)};
  return 0;
}

/* A default stack may be small, as musl's is. */
static int gg_start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
  pthread_attr_t attributes;
  size_t bytes = 0;
  int status = pthread_attr_init(&attributes);
  if (status) return status;
  pthread_attr_getstacksize(&attributes, &bytes);
  if (bytes < GG_LEAST_STACK_OF_A_THREAD)
    pthread_attr_setstacksize(&attributes, GG_LEAST_STACK_OF_A_THREAD);
  status = pthread_create(thread, &attributes, function, argument);
  pthread_attr_destroy(&attributes);
  return status;
}

/* Asking for the main thread's stack reads a file, so each thread asks once. A coroutine's own
 * stack lies elsewhere, and its size is unknown. */
static int gg_is_short_of_stack(void) {
  static _Thread_local void *end;
  static _Thread_local int has_asked;
  pthread_attr_t attributes;
  size_t bytes;
  if (!has_asked && !pthread_getattr_np(pthread_self(), &attributes)) {
    pthread_attr_getstack(&attributes, &end, &bytes);
    pthread_attr_destroy(&attributes);
  }
  has_asked = 1;
  return (uintptr_t)__builtin_frame_address(0) - (uintptr_t)end < GG_STACK_NEEDED;
}

static void *gg_work(void *worker) {
  const gg_worker *own = worker;
  own->entry(gg_zeros, own->dispatch, gg_zeros);
  return 0;
}

/* Not inlined, so that a caller with little stack does not hold its frame. */
__attribute__((noinline)) static void *gg_launch_all(void *job) {
  const gg_kernel *kernel = ((gg_job *)job)->kernel;
  int64_t *v = ((gg_job *)job)->v;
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
      own->has_thread = i && !gg_start_thread(&own->thread, gg_work, own);
    }
    /* No worker waits for another, so the caller can stand in for any that got no thread. */
    for (int i = 0; i < count; i++)
      if (!workers[i].has_thread) gg_work(workers + i);
    for (int i = 0; i < count; i++)
      if (workers[i].has_thread) pthread_join(workers[i].thread, 0);
  }
  return 0;
}

static int gg_run(gg_kernel *kernel, int64_t *v, const gg_device *device, void *stream) {
  (void)device, (void)stream;
  gg_job job = {kernel, v};
  if (!gg_is_short_of_stack()) return gg_launch_all(&job), 0;
  pthread_t thread;
  int status = gg_start_thread(&thread, gg_launch_all, &job);
  return status ? status : pthread_join(thread, 0);
}
