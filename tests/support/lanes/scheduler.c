/* Each lane is a coroutine. A lane runs alone until it needs its warp, and a warp until it needs
 * its block, so a missing barrier of either kind shows as a wrong result. */
#undef _FORTIFY_SOURCE /* It forbids a jump to another stack. */
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include "lanes.h"

enum { STACK_BYTES = 64 * 1024 };
typedef enum { READY, AT_COLLECTIVE, AT_BARRIER, DONE } State;

static struct {
  jmp_buf resume;
  State state;
  Collective *collective;
} lanes[MOST_THREADS];
static Call calls[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf scheduler;
static void (*kernel)(void *);
static void *arguments;
static const char *failure;
int thread_number, block_number, warp_size;

static void stop(State state) {
  lanes[thread_number].state = state;
  if (!_setjmp(lanes[thread_number].resume)) _longjmp(scheduler, 1);
}

void join_warp(Collective *collective, const Slot *in, Slot *out) {
  lanes[thread_number].collective = collective;
  calls[thread_number] = (Call){in, out};
  stop(AT_COLLECTIVE);
}

void join_block(void) { stop(AT_BARRIER); }

void fail(const char *reason) { failure = failure ? failure : reason; }

static void live(void) {
  for (;;) {
    stop(DONE);
    kernel(arguments);
  }
}

static void create(int thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
  makecontext(&context, live, 0);
  thread_number = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(int thread) {
  thread_number = thread;
  if (!_setjmp(scheduler)) _longjmp(lanes[thread].resume, 1);
}

static State run_warp(int first, int size, int backward) {
  while (lanes[first].state != DONE && !failure) {
    for (int i = 0; i < size; i++) resume(first + (backward ? size - 1 - i : i));
    State state = lanes[first].state;
    for (int i = first; i < first + size; i++)
      if (lanes[i].state != state ||
          (state == AT_COLLECTIVE && lanes[i].collective != lanes[first].collective))
        fail("the lanes of a warp diverged");
    if (state != AT_COLLECTIVE || failure) return state;
    lanes[first].collective(calls + first);
  }
  return DONE;
}

/* Odd blocks run their lanes and warps backward. Gives the reason for a failure, or null. */
const char *launch(void (*entry)(void *), void *block, int blocks, int threads, int warp,
                   char *shared, int shared_bytes) {
  kernel = entry, arguments = block, warp_size = warp, failure = 0;
  for (int thread = 0; thread < threads; thread++) create(thread);
  for (block_number = 0; block_number < blocks && !failure; block_number++) {
    int backward = block_number % 2, waiting;
    memset(shared, 0xFF, shared_bytes); /* NaN in every type. */
    for (int thread = 0; thread < threads; thread++) lanes[thread].state = READY;
    do {
      waiting = 0;
      for (int i = 0; i < threads; i += warp_size)
        waiting += run_warp(backward ? threads - warp_size - i : i, warp_size, backward) != DONE;
      if (waiting && waiting != threads / warp_size) fail("a warp left while others wait for it");
    } while (waiting && !failure);
  }
  return failure;
}

/* LLVM calls this to round to bfloat16, and takes the result from a float register's low bits. */
float round_to_bfloat16(float value) {
  Slot slot = {.single = value};
  slot.word = value != value ? 0x7FC0 : (slot.word + 0x7FFF + (slot.word >> 16 & 1)) >> 16;
  return slot.single;
}
