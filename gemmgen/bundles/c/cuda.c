/* The CUDA driver, from 12.5 on. Calls run in the current context. */

#include <cuda.h>

static int gg_load(const gg_kernel *kernel, gg_loaded *loaded);

/* How many clusters of four run at once on Hopper, if each block takes a multiprocessor. */
static int gg_count_clusters(gg_device *device) {
  enum { SHARED_BYTES = 232448 };
  static const gg_launch launch = {.function = "empty", .shared_bytes = SHARED_BYTES};
  static gg_kernel empty = {
      .image = ".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n",
      .launch_count = 1, .launches = &launch,
  };
  static _Thread_local int known_ordinal = -1, count;
  if (known_ordinal != device->ordinal) {
    const gg_loaded *loaded = 0;
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
    cluster.value.clusterDim.x = 4, cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1;
    CUlaunchConfig config = {
        .gridDimX = 4, .gridDimY = 1, .gridDimZ = 1, .blockDimX = 1, .blockDimY = 1, .blockDimZ = 1,
        .sharedMemBytes = SHARED_BYTES, .attrs = &cluster, .numAttrs = 1,
    };
    CUfunction function;
    int status = gg_load_once(&empty, device->ordinal, &loaded, gg_load, CUDA_ERROR_OUT_OF_MEMORY);
    if (!status) status = (int)cuKernelGetFunction(&function, loaded->functions[0]);
    if (!status) status = (int)cuOccupancyMaxActiveClusters(&count, function, &config);
    if (status) return status;
    known_ordinal = device->ordinal;
  }
  device->clusters_of_four = count;
  return 0;
}

static int gg_find_device(gg_device *found, int threads) {
  (void)threads;
  CUdevice device;
  int major = 0, minor = 0, processors = 0, shared_bytes = 0;
  CUresult status = cuCtxGetDevice(&device);
  if (status) return (int)status;
  status = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  if (!status)
    status = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  if (!status)
    status = cuDeviceGetAttribute(&processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  if (!status)
    status = cuDeviceGetAttribute(&shared_bytes,
                                  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
  *found = (gg_device){.processors = processors, .shared_bytes = shared_bytes, .ordinal = device,
                       .capability = 10 * major + minor};
  return !status && major == 9 ? gg_count_clusters(found) : (int)status;
}

static inline int gg_borrow(void **memory, size_t bytes, void *stream) {
  CUdeviceptr address = 0;
  CUresult status = cuMemAllocAsync(&address, bytes, stream);
  return *memory = (void *)(uintptr_t)address, (int)status;
}

static inline void gg_free_row(void *memory, void *stream) {
  cuMemFreeAsync((CUdeviceptr)(uintptr_t)memory, stream);
}

/* A library, unlike a module, serves every context. */
static int gg_load(const gg_kernel *kernel, gg_loaded *loaded) {
  CUlibrary library;
  CUresult status = cuLibraryLoadData(&library, kernel->image, 0, 0, 0, 0, 0, 0);
  for (int i = 0; !status && i < kernel->launch_count; i++) {
    CUkernel function = 0;
    status = cuLibraryGetKernel(&function, library, kernel->launches[i].function);
    if (!status)
      status = cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    (int)kernel->launches[i].shared_bytes, function, loaded->ordinal);
    loaded->functions[i] = function;
  }
  return (int)status;
}

static int gg_encode(const gg_map *map, const int64_t *v, CUtensorMap *encoded) {
  static const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  cuuint64_t extents[5], strides[4];
  memset(encoded, 0, sizeof *encoded);
  for (int i = 0; i < map->rank; i++) {
    extents[i] = (cuuint64_t)(map->extents[i] < 0 ? -map->extents[i] : v[map->extents[i]]);
    if (!extents[i]) return 0; /* Such a map is never used. */
    if (i) strides[i - 1] = (cuuint64_t)v[map->strides[i - 1]];
  }
  CUtensorMapDataType type = map->element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                             : map->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                       : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  if (map->rounds_to_tf32) type = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  CUtensorMapSwizzle swizzle = map->swizzle_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                               : map->swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                          : CU_TENSOR_MAP_SWIZZLE_128B;
  return (int)cuTensorMapEncodeTiled(
      encoded, type, (cuuint32_t)map->rank, (void *)(intptr_t)v[map->address], extents, strides,
      map->box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static int gg_run(gg_kernel *kernel, int64_t *v, const gg_device *device, void *stream) {
  enum { WORDS_IN_A_MAP = sizeof(CUtensorMap) / sizeof(int64_t) };
  _Alignas(128) int64_t block[GG_MOST_MAPS * WORDS_IN_A_MAP + GG_SLOTS];
  const gg_loaded *loaded = 0;
  int status = gg_load_once(kernel, device->ordinal, &loaded, gg_load, CUDA_ERROR_OUT_OF_MEMORY);
  for (int i = 0; !status && i < kernel->map_count; i++)
    status = gg_encode(kernel->maps + i, v, (CUtensorMap *)block + i);
  gg_pack(kernel, v, block + kernel->map_count * WORDS_IN_A_MAP);
  for (int i = 0; !status && i < kernel->launch_count; i++) {
    const gg_launch *launch = kernel->launches + i;
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config = {
        .gridDimX = (unsigned)v[launch->grid], .gridDimY = 1, .gridDimZ = 1,
        .blockDimX = launch->threads, .blockDimY = 1, .blockDimZ = 1,
        .sharedMemBytes = launch->shared_bytes, .hStream = stream,
        .attrs = &early, .numAttrs = launch->starts_early != 0,
    };
    status = (int)cuLaunchKernelEx(&config, loaded->functions[i], (void *[]){block}, 0);
  }
  return status;
}
