/* Kernels, and the routes among them. An int that describes a value is the number of its slot. */

typedef struct {
  int64_t processors, clusters_of_four, shared_bytes;
  int ordinal, capability;
  char architecture[64];
} gg_device;

typedef struct {
  const char *function;
  int grid;
  unsigned threads, shared_bytes;
  int starts_early;
} gg_launch;

/* A negative extent is a constant, negated. */
typedef struct {
  int element_bytes, rounds_to_tf32, swizzle_bytes, rank, address, extents[5], strides[4];
  uint32_t box[5];
} gg_map;

typedef struct gg_library gg_library;
typedef const gg_library *gg_query(uint32_t version, const void *environment);

/* A kernel's functions, as one device holds them. */
typedef struct gg_loaded {
  struct gg_loaded *next;
  int ordinal;
  void *functions[GG_MOST_LAUNCHES];
} gg_loaded;

typedef struct {
  int (*fit)(int64_t *v); /* tests the preconditions, and computes the grids and the workspace */
  const char *image;
  gg_query *query;
  int launch_count, field_count, map_count;
  const gg_launch *launches;
  const int *fields;
  const gg_map *maps;
  gg_loaded *loaded;
} gg_kernel;

/* For up to so many problems, m, n and k: the kernels to try, and then NULL. */
typedef struct {
  int64_t up_to[4];
  gg_kernel *const *kernels;
} gg_route;

/* With `fold`, it serves only the calls that this folds. */
typedef struct {
  int (*runs)(const gg_device *device);
  int (*fold)(int64_t *v);
  int route_count;
  const gg_route *routes;
} gg_choice;

static inline void gg_pack(const gg_kernel *kernel, const int64_t *v, int64_t *block) {
  for (int i = 0; i < kernel->field_count; i++) block[i] = v[kernel->fields[i]];
}

/* Has `load` fill in the functions the first time that a device asks for them. */
static inline int gg_load_once(gg_kernel *kernel, int ordinal, const gg_loaded **found,
                               int (*load)(const gg_kernel *, gg_loaded *), int out_of_memory) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  int status = 0;
  pthread_mutex_lock(&lock);
  gg_loaded *loaded = kernel->loaded;
  while (loaded && loaded->ordinal != ordinal) loaded = loaded->next;
  if (!loaded && (loaded = calloc(1, sizeof *loaded))) {
    loaded->next = kernel->loaded;
    loaded->ordinal = ordinal;
    status = load(kernel, loaded);
    if (status) free(loaded);
    else kernel->loaded = loaded;
  } else if (!loaded) {
    status = out_of_memory;
  }
  if (!status) *found = loaded;
  pthread_mutex_unlock(&lock);
  return status;
}
