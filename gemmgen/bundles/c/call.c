/* A call: pick a kernel, and run it. */

/* Tensor maps need this alignment, so a workspace has as much to spare. */
#define GG_WORKSPACE_ALIGNMENT 128

static int gg_pick(const gg_choice *choice, int64_t *v, int threads, gg_device *device,
                   gg_kernel **picked) {
  int status = gg_find_device(device, threads);
  if (status) return status;
  const int64_t most = GG_ON_A_CARD ? v[GG_processors] : GG_NO_LIMIT;
  v[GG_processors] = gg_least(device->processors, most);
  v[GG_clusters_of_four] = gg_least(device->clusters_of_four, most / 4);
  v[GG_shared_bytes] = device->shared_bytes;
  while (choice->runs && !(choice->runs(device) && (!choice->fold || choice->fold(v)))) choice++;
  if (!choice->runs) return GEMMGEN_WRONG_CHIP;
  const int64_t sizes[4] = {v[GG_count], v[GG_m], v[GG_n], v[GG_k]};
  const gg_route *route = choice->routes, *last = route + choice->route_count - 1;
  for (;; route++) {
    int is_within = 1;
    for (int i = 0; i < 4; i++) is_within &= gg_least(sizes[i], last->up_to[i]) <= route->up_to[i];
    if (is_within) break;
  }
  for (gg_kernel *const *kernel = route->kernels; *kernel; kernel++)
    if ((*kernel)->fit(v)) return *picked = *kernel, 0;
  return GEMMGEN_BAD_SIZE; /* the last fits all but what edited IR would read outside of */
}

static void gg_offer_workspace(int64_t *v, void *memory, size_t bytes, int64_t limit) {
  size_t usable = memory && bytes > GG_WORKSPACE_ALIGNMENT ? bytes - GG_WORKSPACE_ALIGNMENT : 0;
  v[GG_memory] = ((intptr_t)memory + GG_WORKSPACE_ALIGNMENT - 1) & -GG_WORKSPACE_ALIGNMENT;
  v[GG_limit] = usable < (size_t)limit ? (int64_t)usable : limit;
}

static int gg_call(const gg_choice *choices, int64_t *v, int threads, void *stream) {
  gg_device device;
  gg_kernel *kernel = 0;
  void *row = 0;
  int status = v[GG_row_bytes] ? gg_borrow(&row, (size_t)v[GG_row_bytes], stream) : 0;
  if (status) return status;
  if (row) v[v[GG_row_slot]] = (intptr_t)row;
  status = gg_pick(choices, v, threads, &device, &kernel);
  if (!status) status = gg_run(kernel, v, &device, stream);
  if (row) gg_free_row(row, stream);
  return status;
}

static inline size_t gg_wanted_workspace(const gg_choice *choices, int64_t *v, int threads, int64_t limit) {
  gg_device device;
  gg_kernel *kernel = 0;
  v[GG_limit] = limit;
  if (gg_pick(choices, v, threads, &device, &kernel) || !v[GG_workspace_bytes]) return 0;
  return (size_t)v[GG_workspace_bytes] + GG_WORKSPACE_ALIGNMENT;
}
