/* Each lane is a coroutine. A lane runs alone until it needs its warp, a warp until it waits, and a
 * block until all its warps wait, so a missing barrier of any kind shows. Asynchronous work ends
 * only when the whole cluster waits. Clusters run one after the other. */
#undef _FORTIFY_SOURCE /* It forbids a jump to another stack. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <ucontext.h>

#include "lanes.h"

/* With a power of two, the tops of all stacks would share a few sets of the cache. */
enum { STACK_BYTES = 64 * 1024 + 320, MOST_HANDLERS = 16 };
typedef enum { UNBORN, READY, AT_COLLECTIVE, WAITING, LINGERING, DONE } State;
typedef void Kernel(void *arguments);

static struct {
  State state;
  Collective *collective;
  Wait wait;
} lanes[MOST_THREADS];
static jmp_buf resumptions[MOST_THREADS], scheduler, failure;
static Call calls[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES], report[8192];
static void (*handlers[EVENTS][MOST_HANDLERS])(void);
static Kernel **kernels;
static void *arguments;
static int first_block;
/* Odd clusters run their blocks, warps and lanes backward. */
static bool is_backward;

int grid_size, cluster_size, block_size, warp_size;
int block_number, block_rank, thread_number, thread_rank, live_threads[MOST_BLOCKS];

void subscribe(Event event, void (*handler)(void)) {
  int count = 0;
  while (handlers[event][count]) count++;
  handlers[event][count] = handler;
}

static void announce(Event event) {
  for (int i = 0; handlers[event][i]; i++) handlers[event][i]();
}

void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = sprintf(report, "block %d, warp %d: ", block_number, thread_number / warp_size);
  vsnprintf(report + length, sizeof report - length, format, values);
  va_end(values);
  _longjmp(failure, 1);
}

static void stop(State state) {
  lanes[thread_rank].state = state;
  if (!_setjmp(resumptions[thread_rank])) _longjmp(scheduler, 1);
}

void join_warp(Collective *collective, const Slot *in, Slot *out) {
  lanes[thread_rank].collective = collective;
  calls[thread_rank] = (Call){in, out};
  stop(AT_COLLECTIVE);
}

void wait_for(Wait wait) {
  lanes[thread_rank].wait = wait;
  stop(WAITING);
}

void linger(void) { stop(LINGERING); }

static void live(void) {
  for (;;) {
    stop(DONE);
    kernels[block_rank](arguments);
    announce(THREAD_EXIT);
    if (!--live_threads[block_rank]) announce(BLOCK_EXIT);
  }
}

static void create(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
  makecontext(&context, live, 0);
  thread_rank = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

/* Of the running block. */
static void become(int thread) {
  thread_rank = thread, thread_number = thread - block_rank * block_size;
}

static void resume(int thread) {
  become(thread);
  if (!_setjmp(scheduler)) _longjmp(resumptions[thread], 1);
}

static int in_turn(int i, int count) { return is_backward ? count - 1 - i : i; }

/* Returns whether any lane could run. */
static bool run_warp(int first) {
  bool can_run = false;
  for (int i = first; i < first + warp_size; i++) {
    if (lanes[i].state == WAITING && lanes[i].wait.is_over(&lanes[i].wait)) lanes[i].state = READY;
    can_run |= lanes[i].state == READY;
  }
  while (can_run) {
    for (int i = 0; i < warp_size; i++) {
      int thread = first + in_turn(i, warp_size);
      if (lanes[thread].state == READY) resume(thread);
    }
    int joined = 0, done = 0;
    for (int i = first; i < first + warp_size; i++) {
      if (lanes[i].state == WAITING || lanes[i].state == LINGERING) return true;
      joined += lanes[i].state == AT_COLLECTIVE && lanes[i].collective == lanes[first].collective;
      done += lanes[i].state == DONE;
    }
    if (done == warp_size) return true;
    become(first);
    if (joined < warp_size) fail("the lanes of a warp diverged");
    lanes[first].collective(calls + first);
    for (int i = first; i < first + warp_size; i++) lanes[i].state = READY;
  }
  return false;
}

/* Returns whether any warp could run. */
static bool run_block(int rank) {
  block_rank = rank, block_number = first_block + rank;
  for (int round = 0, warps = block_size / warp_size;; round++) {
    bool has_run = false;
    for (int i = 0; i < warps; i++)
      has_run |= run_warp(rank * block_size + in_turn(i, warps) * warp_size);
    if (!has_run) return round > 0;
  }
}

/* Always the first that lingers, so that warps drift as far apart as they may. */
static bool wake_a_lingering_warp(void) {
  for (int i = 0, threads = cluster_size * block_size; i < threads; i++) {
    int thread = in_turn(i, threads), first = thread - thread % warp_size;
    if (lanes[thread].state != LINGERING) continue;
    for (int lane = first; lane < first + warp_size; lane++)
      if (lanes[lane].state == LINGERING) lanes[lane].state = READY;
    return true;
  }
  return false;
}

static _Noreturn void report_deadlock(void) {
  int length = sprintf(report, "deadlock");
  for (int i = 0; i < cluster_size * block_size; i++) {
    if (lanes[i].state != WAITING || length > (int)sizeof report - 2 * LONGEST_DESCRIPTION) continue;
    char text[LONGEST_DESCRIPTION];
    lanes[i].wait.describe(&lanes[i].wait, text);
    length += sprintf(report + length, "\nblock %d, warp %d waits for %s",
                      first_block + i / block_size, i % block_size / warp_size, text);
    i += warp_size - 1 - i % warp_size;
  }
  _longjmp(failure, 1);
}

static void run_cluster(void) {
  for (int thread = 0; thread < cluster_size * block_size; thread++) {
    /* A failed launch leaves its lanes in the middle of a kernel. */
    if (lanes[thread].state != DONE) create(thread);
    lanes[thread].state = READY;
  }
  for (int rank = 0; rank < cluster_size; rank++) live_threads[rank] = block_size;
  announce(CLUSTER_START);
  for (;;) {
    bool has_run = false, is_live = false;
    for (int i = 0; i < cluster_size; i++) has_run |= run_block(in_turn(i, cluster_size));
    for (int rank = 0; rank < cluster_size; rank++) is_live |= live_threads[rank] > 0;
    if (!is_live) return;
    if (has_run && cluster_size > 1) continue;
    /* Even clusters have the slower loads, and odd ones the slower wgmmas and stores. */
    if (is_backward && deliver_an_awaited_copy()) continue;
    if (!wake_a_lingering_warp() && !deliver_an_awaited_copy()) report_deadlock();
  }
}

/* `entries` has the kernel for each block of a cluster. Returns why it failed, or null. */
const char *launch(Kernel **entries, void *block, int blocks, int cluster, int threads, int warp) {
  kernels = entries, arguments = block;
  grid_size = blocks, cluster_size = cluster, block_size = threads, warp_size = warp;
  if (blocks % cluster) return "the grid is not of whole clusters";
  if (cluster > MOST_BLOCKS || cluster * threads > MOST_THREADS) return "the cluster is too large";
  if (_setjmp(failure)) return report;
  for (first_block = 0; first_block < blocks; first_block += cluster) {
    is_backward = first_block / cluster % 2;
    run_cluster();
  }
  return 0;
}

/* LLVM calls this to round to bfloat16, and takes the result from a float register's low bits. */
float round_to_bfloat16(float value) {
  Slot slot = {.single = value};
  slot.word = value != value ? 0x7FC0 : (slot.word + 0x7FFF + (slot.word >> 16 & 1)) >> 16;
  return slot.single;
}
