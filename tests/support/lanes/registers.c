/* setmaxnreg: a block's warps trade registers through a pool, and one that wants more waits. */
#include <stdio.h>

#include "lanes.h"

enum { WARP = 32, REGISTERS_IN_A_MULTIPROCESSOR = 65536, GRAIN = 8 };

/* For each thread of a warp. */
static int pools[MOST_BLOCKS], held[MOST_THREADS / WARP];

/* The most that the assembler can give to a block that has a multiprocessor to itself. */
ON(CLUSTER_START) {
  for (int rank = 0; rank < cluster_size; rank++) pools[rank] = 0;
  for (int warp = 0; warp < cluster_size * block_size / WARP; warp++)
    held[warp] = REGISTERS_IN_A_MULTIPROCESSOR / block_size / GRAIN * GRAIN;
}

static bool has_enough(const Wait *wait) { return *(int *)wait->object >= (int)wait->value; }

static void describe(const Wait *wait, char *text) {
  sprintf(text, "%u more registers a thread, but the pool has %d", wait->value, *(int *)wait->object);
}

static void meet(const Call *lanes) {}

static void trade(const Slot *in, Slot *out, int sign) {
  int *own = held + thread_rank / WARP, *pool = pools + block_rank, more = in->word - *own;
  if (thread_number % WARP == 0) {
    if (in->word % GRAIN || more * sign < 0) fail("setmaxnreg cannot go from %d to %u", *own, in->word);
    while (*pool < more) wait_for((Wait){has_enough, describe, pool, more});
    *pool -= more, *own += more;
  }
  join_warp(meet, in, out);
}

INTRINSIC(nvvm_setmaxnreg_inc_sync_aligned_u32) { trade(in, out, 1); }
INTRINSIC(nvvm_setmaxnreg_dec_sync_aligned_u32) { trade(in, out, -1); }
