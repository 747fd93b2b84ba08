/* The barriers that count threads: a block's sixteen, and the cluster's one. */
#include <stdio.h>
#include <string.h>

#include "lanes.h"

enum { BARRIERS_IN_A_BLOCK = 16 };

typedef struct {
  uint32_t phase;
  int number, arrived, expected;
} Barrier;

static Barrier of_blocks[MOST_BLOCKS][BARRIERS_IN_A_BLOCK], of_cluster;
/* The phase in which each thread arrived, plus one; or 0 once it has waited. */
static uint32_t cluster_arrivals[MOST_THREADS];

ON(CLUSTER_START) {
  memset(of_blocks, 0, cluster_size * sizeof *of_blocks);
  memset(cluster_arrivals, 0, cluster_size * block_size * sizeof *cluster_arrivals);
  of_cluster = (Barrier){.expected = cluster_size * block_size};
}

static void end_phase_if_complete(Barrier *barrier) {
  if (barrier->arrived == barrier->expected) barrier->phase++, barrier->arrived = 0;
}

static bool has_ended(const Wait *wait) { return ((Barrier *)wait->object)->phase != wait->value; }

static void describe(const Wait *wait, char *text) {
  const Barrier *barrier = wait->object;
  text += barrier == &of_cluster ? sprintf(text, "the cluster's barrier")
                                 : sprintf(text, "barrier %d", barrier->number);
  sprintf(text, ", which has %d of %d threads", barrier->arrived, barrier->expected);
}

static void join(uint32_t number, int threads) {
  if (number >= BARRIERS_IN_A_BLOCK) fail("there is no barrier %u", number);
  if (threads % warp_size) fail("barrier %u counts %d threads, not whole warps", number, threads);
  Barrier *barrier = &of_blocks[block_rank][number];
  if (barrier->arrived && barrier->expected != threads)
    fail("barrier %u counts both %d and %d threads", number, barrier->expected, threads);
  Wait wait = {has_ended, describe, barrier, barrier->phase};
  barrier->number = number, barrier->expected = threads, barrier->arrived++;
  end_phase_if_complete(barrier);
  wait_for(wait);
}

void join_block(void) { join(0, block_size); }

INTRINSIC(nvvm_barrier_cta_sync_aligned_all) { join(in[0].word, block_size); }
INTRINSIC(nvvm_barrier_cta_sync_aligned_count) { join(in[0].word, in[1].word); }
INTRINSIC(nvvm_barrier_cta_sync_count) { join(in[0].word, in[1].word); }

INTRINSIC(nvvm_barrier_cluster_arrive_relaxed) {
  if (cluster_arrivals[thread_rank]) fail("a thread arrives twice at the cluster's barrier");
  cluster_arrivals[thread_rank] = of_cluster.phase + 1;
  of_cluster.arrived++;
  end_phase_if_complete(&of_cluster);
}

INTRINSIC(nvvm_barrier_cluster_wait) {
  uint32_t arrival = cluster_arrivals[thread_rank];
  if (!arrival) fail("a thread waits at the cluster's barrier before it arrives");
  cluster_arrivals[thread_rank] = 0;
  wait_for((Wait){has_ended, describe, &of_cluster, arrival - 1});
}

/* The cluster's barrier does not wait for threads that have exited. */
ON(THREAD_EXIT) {
  of_cluster.arrived -= cluster_arrivals[thread_rank] == of_cluster.phase + 1;
  of_cluster.expected--;
  end_phase_if_complete(&of_cluster);
}
