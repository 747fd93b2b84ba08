/* What the scheduler offers to the stand-ins for a vendor's intrinsics. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* One argument or result of an intrinsic. Bytes past its type's are unset. */
typedef union {
  uint64_t bits;
  uint32_t word;
  uint8_t bytes[32];
  uint16_t halves[16];
  int32_t integers[8];
  float single, singles[8];
  double real, reals[4];
  char *address;
} Slot;

typedef struct {
  const Slot *in;
  Slot *out;
} Call;

/* Runs once all lanes of a warp have arrived, with each lane's call. */
typedef void Collective(const Call *lanes);

enum { LONGEST_DESCRIPTION = 160 };

/* What a lane waits for. `describe` names it in the report of a deadlock. */
typedef struct Wait {
  bool (*is_over)(const struct Wait *);
  void (*describe)(const struct Wait *, char text[LONGEST_DESCRIPTION]);
  void *object;
  uint32_t value;
} Wait;

/* In one cluster. A launch with no clusters has clusters of one block. */
enum { MOST_BLOCKS = 8, MOST_THREADS = 2048 };

extern int grid_size, cluster_size, block_size, warp_size;
/* The running thread, or in a collective its warp's first. A rank counts within the cluster. */
extern int block_number, block_rank, thread_number, thread_rank;
/* Those that have not exited, by the block's rank. */
extern int live_threads[MOST_BLOCKS];

void join_warp(Collective *collective, const Slot *in, Slot *out);
void wait_for(Wait wait);
/* Lets every other warp go as far as it can first. */
void linger(void);
/* Ends the launch. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* From barriers.c. */
void join_block(void);
/* From bulk_loads.c. Returns whether any copy was awaited. */
bool deliver_an_awaited_copy(void);
/* The running thread arrives at an mbarrier once the first `count` of its cp.asyncs have ended. */
void arrive_after_copies(uint32_t barrier, int count);
/* From nvidia.c. */
void start_async_copy(int thread, char *place, const char *source, int width, uint32_t valid);
void finish_first_copies(int thread, int count);

#define INTRINSIC(name) void name(const Slot *in, Slot *out)
#define COLLECTIVE(name)                                \
  static void whole_##name(const Call *lanes);          \
  INTRINSIC(name) { join_warp(whole_##name, in, out); } \
  static void whole_##name(const Call *lanes)

/* `ON(event) { ... }` runs at each such event. */
typedef enum { CLUSTER_START, THREAD_EXIT, BLOCK_EXIT, EVENTS } Event;
void subscribe(Event event, void (*handler)(void));
#define ON(event)                                                                        \
  static void on_##event(void);                                                          \
  __attribute__((constructor)) static void add_##event(void) { subscribe(event, on_##event); } \
  static void on_##event(void)
