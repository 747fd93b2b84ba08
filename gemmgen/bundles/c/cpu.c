/* The CPU. Each kernel is an object file that IREE wrote, called here once for each worker. */

#include <errno.h>

#define GG_LIBRARY_VERSION 6
#define GG_STACK_NEEDED (128 << 10)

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
  gg_dispatch dispatch;
  gg_entry *entry;
} gg_worker;

typedef struct {
  const gg_kernel *kernel;
  int64_t *v;
} gg_job;

static _Alignas(16) const int64_t gg_zeros[16];

static int gg_find_device(gg_device *found, int threads) {
  *found = (gg_device){.processors = gg_thread_count(threads)};
  return 0;
}

static inline int gg_borrow(void **memory, size_t bytes, void *stream) {
  (void)stream;
  return (*memory = malloc(bytes)) ? 0 : ENOMEM;
}

static inline void gg_free_row(void *memory, void *stream) { (void)stream, free(memory); }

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

/* A workgroup's second coordinate is the worker's number, counted from 1. */
static void gg_enter(void *worker, int turn) {
  const gg_worker *own = worker;
  _Alignas(16) const uint32_t workgroup[16] = {0, (uint32_t)turn + 1};
  own->entry(gg_zeros, &own->dispatch, workgroup);
}

/* Not inlined, so that a caller with little stack does not hold its frame. */
__attribute__((noinline)) static void *gg_launch_all(void *job) {
  const gg_kernel *kernel = ((gg_job *)job)->kernel;
  int64_t *v = ((gg_job *)job)->v;
  int64_t block[GG_SLOTS], *const address = block;
  gg_worker worker = {{.constants = &address}, kernel->query(GG_LIBRARY_VERSION, gg_zeros)->entries[0]};
  for (int launch = 0; launch < kernel->launch_count; launch++) {
    v[GG_launch_number] = launch;
    gg_pack(kernel, v, block);
    gg_share_work(gg_enter, &worker, (int)v[GG_workers]);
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
