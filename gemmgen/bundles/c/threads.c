/* Helper threads, which last from one call to the next, and how many a call may use. */

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define GG_MOST_THREADS 256
#define GG_LEAST_STACK_OF_A_THREAD (1 << 20)
/* Waking a sleeper takes tens of microseconds, so calls in a loop should find the helpers awake. */
#define GG_NANOSECONDS_AWAKE 200000
#define GG_MORE_NANOSECONDS_IN_A_CALL 2000000
#define GG_PAUSES_BETWEEN_YIELDS 128
enum { GG_FUTEX_WAIT = 128, GG_FUTEX_WAKE = 129 };

/* These are null unless the program has an OpenMP runtime. */
__attribute__((weak)) int omp_in_parallel(void);
__attribute__((weak)) int omp_get_num_places(void);
__attribute__((weak)) int omp_get_place_num_procs(int place);
__attribute__((weak)) void omp_get_place_proc_ids(int place, int *cores);

typedef void gg_work(void *argument, int turn);

/* A helper polls a cache line of its own. It is offered the turn with its own number in every
 * call, so a call that repeats finds its operands in the same caches. */
enum { GG_IDLE, GG_OFFERED, GG_ASLEEP, GG_STOPPED };
typedef struct {
  _Alignas(128) atomic_int state;
  pthread_t thread;
} gg_helper;

/* One caller at a time has the pool, and turn 0. The helpers are numbered from 1 to `size`. */
static struct {
  _Alignas(128) atomic_int unfinished;
  atomic_int is_awaited;
  _Alignas(128) atomic_int is_taken;
  int size;
  gg_work *work;
  void *argument;
  gg_helper helpers[GG_MOST_THREADS];
} gg_pool;

static _Thread_local int gg_known_cores;

/* With OMP_PROC_BIND, the main thread is bound to one of OpenMP's places. Helpers get them all. */
static int gg_find_cores(cpu_set_t *cores) {
  if (sched_getaffinity(0, sizeof *cores, cores)) return 0;
  const int has_places = omp_get_num_places && omp_get_place_num_procs && omp_get_place_proc_ids;
  for (int place = has_places ? omp_get_num_places() : 0; place--;) {
    const int count = omp_get_place_num_procs(place);
    int *numbers = calloc(count, sizeof *numbers);
    if (numbers) omp_get_place_proc_ids(place, numbers);
    for (int i = 0; numbers && i < count; i++) CPU_SET(numbers[i], cores);
    free(numbers);
  }
  return CPU_COUNT(cores);
}

/* Reads up to two numbers. "max" is none. */
static int gg_read_numbers(const char *folder, const char *name, long *first, long *second) {
  char *path;
  if (asprintf(&path, "%s/%s", folder, name) < 0) return 0;
  FILE *file = fopen(path, "re");
  const int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
  if (file) fclose(file);
  free(path);
  return count;
}

/* A group's quota in cores. Version 2 of cgroups has one file, and version 1 two. */
static int64_t gg_quota_in(const char *folder) {
  long quota = 0, period = 0, unused;
  if (gg_read_numbers(folder, "cpu.max", &quota, &period) < 2) {
    gg_read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused);
    gg_read_numbers(folder, "cpu.cfs_period_us", &period, &unused);
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : GG_MOST_THREADS;
}

/* The least of the process's groups and of all above them. Lines are NUMBER:CONTROLLERS:PATH. */
static int64_t gg_quota(void) {
  static const char root[] = "/sys/fs/cgroup";
  int64_t least = GG_MOST_THREADS;
  FILE *groups = fopen("/proc/self/cgroup", "re");
  char *line = 0, *folder;
  size_t room = 0;
  while (groups && getline(&line, &room, groups) > 0) {
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
    if (!path || (*controllers && !strstr(controllers, "cpu"))) continue;
    if (asprintf(&folder, "%s/%s%s", root, controllers, path) < 0) continue;
    for (; strlen(folder) >= strlen(root); *strrchr(folder, '/') = 0)
      least = gg_least(least, gg_quota_in(folder));
    free(folder);
  }
  free(line);
  if (groups) fclose(groups);
  return least;
}

/* OpenMP's is a list, whose first entry is for the outermost region. */
static int gg_setting(const char *name) {
  const char *text = getenv(name);
  return text ? (int)gg_least(gg_most(strtol(text, 0, 10), 0), GG_MOST_THREADS) : 0;
}

/* The cores of an OpenMP region are busy already. Asking for the cores takes system calls. */
static int gg_thread_count(int asked) {
  if (omp_in_parallel && omp_in_parallel()) return 1;
  if (asked < 1) asked = gg_setting("GEMMGEN_NUM_THREADS");
  if (asked < 1) asked = gg_setting("OMP_NUM_THREADS");
  if (asked < 1 && !gg_known_cores) {
    cpu_set_t cores;
    gg_known_cores = (int)gg_most(gg_least(gg_find_cores(&cores), gg_quota()), 1);
  }
  return asked < 1 ? gg_known_cores : (int)gg_least(asked, GG_MOST_THREADS);
}

/* A default stack may be small, as musl's is. The program's signals go to its own threads. */
static int gg_start_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
  pthread_attr_t attributes;
  sigset_t blocked, before;
  cpu_set_t cores;
  size_t bytes = 0;
  int status = pthread_attr_init(&attributes);
  if (status) return status;
  pthread_attr_getstacksize(&attributes, &bytes);
  if (bytes < GG_LEAST_STACK_OF_A_THREAD)
    pthread_attr_setstacksize(&attributes, GG_LEAST_STACK_OF_A_THREAD);
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGPROF);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  status = pthread_create(thread, &attributes, function, argument);
  pthread_sigmask(SIG_SETMASK, &before, 0);
  if (!status && gg_find_cores(&cores)) pthread_setaffinity_np(*thread, sizeof cores, &cores);
  pthread_attr_destroy(&attributes);
  return status;
}

static void gg_futex(atomic_int *word, int operation, int value) {
  syscall(SYS_futex, word, operation, value, (void *)0, (void *)0, 0);
}

static int64_t gg_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* One step of a wait that has taken so many. It yields now and then, since the thread that is
 * waited for may need this core. Returns 0 once it is time to sleep. */
static inline int gg_spin(unsigned steps, int64_t *deadline) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");
#endif
  if (steps % GG_PAUSES_BETWEEN_YIELDS) return 1;
  if (steps == GG_PAUSES_BETWEEN_YIELDS) *deadline = gg_nanoseconds() + GG_NANOSECONDS_AWAKE;
  sched_yield();
  return gg_nanoseconds() < *deadline;
}

static int gg_may_stay_awake(int64_t deadline) {
  return atomic_load(&gg_pool.is_taken) &&
         gg_nanoseconds() < deadline + GG_MORE_NANOSECONDS_IN_A_CALL;
}

static int gg_change_state(gg_helper *helper, int before, int after) {
  return atomic_load(&helper->state) == before &&
         atomic_compare_exchange_strong(&helper->state, &before, after);
}

static void gg_tell(gg_helper *helper, int state) {
  if (atomic_exchange(&helper->state, state) == GG_ASLEEP) gg_futex(&helper->state, GG_FUTEX_WAKE, 1);
}

/* The work cannot change while a turn at it is unfinished. */
static int gg_take_turn(gg_helper *helper) {
  if (!gg_change_state(helper, GG_OFFERED, GG_IDLE)) return 0;
  gg_pool.work(gg_pool.argument, (int)(helper - gg_pool.helpers));
  if (atomic_fetch_sub(&gg_pool.unfinished, 1) == 1 && atomic_load(&gg_pool.is_awaited))
    gg_futex(&gg_pool.unfinished, GG_FUTEX_WAKE, 1);
  return 1;
}

static void *gg_help(void *helper) {
  gg_helper *own = helper;
  int64_t deadline = 0;
  for (unsigned steps = 1; atomic_load(&own->state) != GG_STOPPED; steps++) {
    if (!gg_take_turn(own)) {
      if (gg_spin(steps, &deadline)) continue;
      /* One that woke too late for its turn would otherwise be asleep again for the next call's. */
      if (gg_may_stay_awake(deadline)) continue;
      gg_change_state(own, GG_IDLE, GG_ASLEEP);
      gg_futex(&own->state, GG_FUTEX_WAIT, GG_ASLEEP);
    }
    steps = 0;
  }
  return 0;
}

static void gg_await_helpers(void) {
  int64_t deadline = 0;
  /* A helper's last tile may well take less time than the caller's wake-up would. */
  for (unsigned steps = 1; gg_spin(steps, &deadline) || gg_may_stay_awake(deadline); steps++)
    if (!atomic_load(&gg_pool.unfinished)) return;
  atomic_store(&gg_pool.is_awaited, 1);
  for (int left; (left = atomic_load(&gg_pool.unfinished));)
    gg_futex(&gg_pool.unfinished, GG_FUTEX_WAIT, left);
  atomic_store(&gg_pool.is_awaited, 0);
}

/* Calls `work` for each of so many turns, on as many threads if it can. No turn may wait for
 * another, so the caller takes any that no helper has, and all if another caller has the helpers. */
static void gg_share_work(gg_work *work, void *argument, int turns) {
  if (turns < 2 || atomic_exchange(&gg_pool.is_taken, 1)) {
    for (int turn = 0; turn < turns; turn++) work(argument, turn);
    return;
  }
  while (gg_pool.size + 1 < gg_least(turns, GG_MOST_THREADS)) {
    gg_helper *next = gg_pool.helpers + gg_pool.size + 1;
    if (gg_start_thread(&next->thread, gg_help, next)) break;
    gg_pool.size++;
  }
  const int offered = (int)gg_least(turns - 1, gg_pool.size);
  gg_pool.work = work, gg_pool.argument = argument;
  atomic_store(&gg_pool.unfinished, offered);
  for (int turn = 1; turn <= offered; turn++) gg_tell(gg_pool.helpers + turn, GG_OFFERED);
  work(argument, 0);
  for (int turn = turns - 1; turn > offered; turn--) work(argument, turn);
  for (int turn = offered; turn && atomic_load(&gg_pool.unfinished); turn--)
    gg_take_turn(gg_pool.helpers + turn);
  gg_await_helpers();
  atomic_store(&gg_pool.is_taken, 0);
}

/* A forked child has none of the helpers, and may be given other cores. */
static void gg_forget_threads(void) {
  memset(&gg_pool, 0, sizeof gg_pool);
  gg_known_cores = 0;
}

__attribute__((constructor)) static void gg_watch_forks(void) {
  pthread_atfork(0, 0, gg_forget_threads);
}

/* Helpers must not outlive their code. One thread may exit while another is in a call, which then
 * keeps them. The pool stays taken, so that a later exit handler's call runs alone. */
__attribute__((destructor)) static void gg_stop_helpers(void) {
  if (atomic_exchange(&gg_pool.is_taken, 1)) return;
  for (int i = 1; i <= gg_pool.size; i++) gg_tell(gg_pool.helpers + i, GG_STOPPED);
  for (int i = 1; i <= gg_pool.size; i++) pthread_join(gg_pool.helpers[i].thread, 0);
}
