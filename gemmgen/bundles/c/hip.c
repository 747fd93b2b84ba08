/* The HIP runtime. Calls run on the current device. */

#ifndef __HIP_PLATFORM_AMD__
#define __HIP_PLATFORM_AMD__
#endif
#include <hip/hip_runtime_api.h>

/* Asking for a device's properties takes longer than a launch, so a thread keeps its last. */
static int gg_find_device(gg_device *found, int threads) {
  (void)threads;
  static _Thread_local gg_device last;
  int ordinal = 0;
  hipError_t status = hipGetDevice(&ordinal);
  if (!status && (!last.processors || last.ordinal != ordinal)) {
    hipDeviceProp_t properties;
    if ((status = hipGetDeviceProperties(&properties, ordinal))) return (int)status;
    last = (gg_device){.processors = properties.multiProcessorCount, .ordinal = ordinal};
    size_t length = strcspn(properties.gcnArchName, ":"); /* as in gfx942:sramecc+:xnack- */
    if (length < sizeof last.architecture) memcpy(last.architecture, properties.gcnArchName, length);
  }
  *found = last;
  return (int)status;
}

static inline int gg_borrow(void **memory, size_t bytes, void *stream) {
  return (int)hipMallocAsync(memory, bytes, stream);
}

static inline void gg_free_row(void *memory, void *stream) { (void)hipFreeAsync(memory, stream); }

static int gg_load(const gg_kernel *kernel, gg_loaded *loaded) {
  hipModule_t module;
  hipError_t status = hipModuleLoadData(&module, kernel->image);
  for (int i = 0; !status && i < kernel->launch_count; i++) {
    hipFunction_t function = 0;
    status = hipModuleGetFunction(&function, module, kernel->launches[i].function);
    loaded->functions[i] = function;
  }
  return (int)status;
}

static int gg_run(gg_kernel *kernel, int64_t *v, const gg_device *device, void *stream) {
  int64_t block[GG_SLOTS];
  const gg_loaded *loaded = 0;
  int status = gg_load_once(kernel, device->ordinal, &loaded, gg_load, hipErrorOutOfMemory);
  gg_pack(kernel, v, block);
  for (int i = 0; !status && i < kernel->launch_count; i++) {
    const gg_launch *launch = kernel->launches + i;
    status = (int)hipModuleLaunchKernel(loaded->functions[i], (unsigned)v[launch->grid], 1, 1,
                                        launch->threads, 1, 1, launch->shared_bytes, stream,
                                        (void *[]){block}, 0);
  }
  return status;
}
