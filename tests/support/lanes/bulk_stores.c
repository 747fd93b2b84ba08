/* Asynchronous copies out of shared memory, with or without a tensor map. Each thread commits its
 * own in groups. A store reads its source only when that thread waits for its group, and every
 * other warp has gone as far as it can. */
#include <string.h>

#include "shared_memory.h"
#include "tensor_map.h"

enum { MOST_STORES = 4096 };

/* One with a `destination` has no tensor, and of its box only the place in shared memory. */
typedef struct {
  Box box;
  char *destination;
  int thread;
  int64_t group;
} Store;

static Store stores[MOST_STORES];
static int store_count;
static int64_t open_groups[MOST_THREADS];

ON(CLUSTER_START) { store_count = 0; }

ON(BLOCK_EXIT) {
  for (int i = 0; i < store_count; i++)
    if (stores[i].thread / block_size == block_rank)
      fail("the block exits while a store is still reading its shared memory");
}

static void start_store(Box box, char *destination) {
  if (rank_at(box.address) != block_rank) fail("a store's source is in another block");
  if (store_count == MOST_STORES) fail("too many stores are in flight");
  start_reading("a store", box.address, box.bytes);
  stores[store_count++] = (Store){box, destination, thread_rank, open_groups[thread_rank]};
}

static void store_tensor(const Slot *in, int axes) {
  Box box = box_of(in[1].address, axes, in + 2, in[0].word);
  for (int i = 0; i < axes; i++)
    if (box.corner[i] < 0) fail("a store's box starts before its tensor");
  start_store(box, 0);
}

#define STORE(axes) INTRINSIC(nvvm_cp_async_bulk_tensor_s2g_tile_##axes##d) { store_tensor(in, axes); }
STORE(1)
STORE(2)
STORE(3)
STORE(4)
STORE(5)

INTRINSIC(nvvm_cp_async_bulk_shared_cta_to_global) {
  if ((in[0].word | in[1].word | in[2].word) % UNIT) fail("a bulk copy is not of aligned 16-byte units");
  start_store((Box){.address = in[1].word, .bytes = in[2].word}, in[0].address);
}

INTRINSIC(nvvm_cp_async_bulk_commit_group) { open_groups[thread_rank]++; }

static bool is_due(const Store *store, int spared_groups) {
  return store->thread == thread_rank && store->group < open_groups[thread_rank] - spared_groups;
}

static void finish(const Store *store) {
  const Box *box = &store->box;
  if (!store->destination) store_box(box);
  else memcpy(store->destination, shared_bytes_at(box->address, box->bytes), box->bytes);
  end_reading(box->address, box->bytes);
}

INTRINSIC(nvvm_cp_async_bulk_wait_group_read) {
  int kept = 0;
  while (kept < store_count && !is_due(stores + kept, in->word)) kept++;
  if (kept == store_count) return;
  linger();
  kept = 0;
  for (Store *store = stores; store < stores + store_count; store++)
    if (is_due(store, in->word)) finish(store);
    else stores[kept++] = *store;
  store_count = kept;
}
