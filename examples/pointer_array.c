/* hipBLASLt's general batched example, against a bundle: four problems in separate allocations,
 * and then the same inside larger ones. Matrices are column-major.
 *
 *   gemmgen build -r f32_r -m 128 -n 64 -k 96 --batch_mode 1 --batch_count 4 --beta 1 \
 *       --name batched --target cpu sm_80 -o kernels
 *   cc -Ikernels pointer_array.c kernels/bundle_cpu.c $(find kernels -name "*.o") -pthread
 *   cc -Ikernels -DON_CUDA pointer_array.c kernels/bundle_cuda.c -lcuda -pthread
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bundle.h"

enum { COUNT = 4, M = 128, N = 64, K = 96, GUARD = -77 };

static void check(int status, const char *what) {
  if (status) fprintf(stderr, "%s failed with %d\n", what, status), exit(1);
}

#ifdef ON_CUDA
#include <cuda.h>

static void start(void) {
  CUcontext context;
  check(cuInit(0), "cuInit");
  check(cuDevicePrimaryCtxRetain(&context, 0), "cuDevicePrimaryCtxRetain");
  check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
}

static void *put(const void *host, size_t bytes) {
  CUdeviceptr device;
  check(cuMemAlloc(&device, bytes + 1), "cuMemAlloc");
  if (host) check(cuMemcpyHtoD(device, host, bytes), "cuMemcpyHtoD");
  return (void *)device;
}

static void get(void *host, void *device, size_t bytes) {
  check(cuMemcpyDtoH(host, (CUdeviceptr)device, bytes), "cuMemcpyDtoH");
}
#else
static void start(void) {}

static void *put(const void *host, size_t bytes) {
  void *copy = malloc(bytes + 1);
  return host ? memcpy(copy, host, bytes) : copy;
}

static void get(void *host, void *device, size_t bytes) { memcpy(host, device, bytes); }
#endif

/* Each matrix is `offset` elements into its allocation, between guard values. */
typedef struct {
  float *host[COUNT];
  void *device[COUNT], *table;
  size_t bytes;
} batch;

static batch random_batch(int elements, int offset) {
  batch x = {.bytes = (elements + 2 * offset) * sizeof(float)};
  for (int p = 0; p < COUNT; p++) {
    x.host[p] = malloc(x.bytes);
    for (int i = 0; i < elements + 2 * offset; i++)
      x.host[p][i] = i < offset || i >= offset + elements ? GUARD : rand() % 7 - 3;
    x.device[p] = put(x.host[p], x.bytes);
  }
  x.table = put(x.device, sizeof x.device);
  return x;
}

static int wrong_elements(int offset) {
  batch a = random_batch(M * K, offset), b = random_batch(K * N, offset);
  batch c = random_batch(M * N, offset), d = random_batch(M * N, offset);
  batched_args args = {
      .size = sizeof args, .batch_count = COUNT, .m = M, .n = N, .k = K, .alpha = 1.5, .beta = -0.5,
      .a = a.table, .lda = M, .offset_a = offset,
      .b = b.table, .ldb = K, .offset_b = offset,
      .c = c.table, .ldc = M, .offset_c = offset,
      .d = d.table, .ldd = M, .offset_d = offset,
      .alignment = 16,
  };
  args.workspace_bytes = batched_workspace(&args);
  args.workspace = put(NULL, args.workspace_bytes);
  check(batched(&args, NULL), "batched");

  int wrong = 0;
  for (int p = 0; p < COUNT; p++) {
    get(d.host[p], d.device[p], d.bytes);
    for (int i = -offset; i < M * N + offset; i++) {
      float expected = GUARD;
      if (i >= 0 && i < M * N) {
        float sum = 0;
        for (int k = 0; k < K; k++)
          sum += a.host[p][offset + i % M + k * M] * b.host[p][offset + k + i / M * K];
        expected = 1.5f * sum - 0.5f * c.host[p][offset + i];
      }
      wrong += d.host[p][offset + i] != expected;
    }
  }
  return wrong;
}

int main(void) {
  start();
  int wrong = wrong_elements(0) + wrong_elements(64) + wrong_elements(5);
  printf("%d wrong elements\n", wrong);
  return wrong != 0;
}
