/* A program for cuBLAS's two batch calls. With -DWITH_CUBLAS it calls those, and prints the same. */
#include <cuda_runtime_api.h>
#include <stdio.h>

#ifdef WITH_CUBLAS
#include <cublas_v2.h>
#else
#include <gemmgen_blas.h>
#define cublasHandle_t cudaStream_t
#define cublasCreate cudaStreamCreate
#define cublasDgemmStridedBatched gemmgenDgemmStridedBatched
#define cublasDgemmBatched gemmgenDgemmBatched
#define CUBLAS_OP_N GEMMGEN_OP_N
#define CUBLAS_OP_T GEMMGEN_OP_T
#endif

enum { COUNT = 100, LD = 24, ROOM = LD * LD };
static double host[3][COUNT][ROOM];

/* All values are small integers, so every library's sums are exact. */
static void report(const char *call, int status, const double *c) {
  double sum = 0;
  cudaMemcpy(host[2], c, sizeof host[2], cudaMemcpyDeviceToHost);
  for (int p = 0; p < COUNT; p++)
    for (int i = 0; i < ROOM; i++) sum += host[2][p][i] * (1 + (p + i) % 97);
  printf("%s: status %d, %.0f\n", call, status, sum);
}

int main(void) {
  cublasHandle_t handle;
  double *a, **tables, *addresses[3][COUNT];
  if (cublasCreate(&handle) || cudaMalloc((void **)&a, sizeof host) ||
      cudaMalloc((void **)&tables, sizeof addresses))
    return 1;
  double *b = a + COUNT * ROOM, *c = b + COUNT * ROOM;
  for (int p = 0; p < COUNT; p++) {
    for (int i = 0; i < ROOM; i++)
      host[0][p][i] = (p + 3 * i) % 7 - 2, host[1][p][i] = (5 * p + i) % 11 - 4, host[2][p][i] = i % 3;
    addresses[0][p] = a + (COUNT - 1 - p) * ROOM, addresses[1][p] = b + p / 2 * ROOM;
    addresses[2][p] = c + p * ROOM;
  }
  cudaMemcpy(a, host, sizeof host, cudaMemcpyHostToDevice);
  cudaMemcpy(tables, addresses, sizeof addresses, cudaMemcpyHostToDevice);

  const double two = 2, minus_one = -1, zero = 0;
  int status = cublasDgemmStridedBatched(handle, CUBLAS_OP_N, CUBLAS_OP_T, 13, 5, 9, &two, a, LD, ROOM,
                                         b, LD, ROOM, &minus_one, c, LD, ROOM, COUNT);
  report("strided", status, c);
  status = cublasDgemmBatched(handle, CUBLAS_OP_T, CUBLAS_OP_N, 23, 23, 8, &two,
                              (const double *const *)tables, LD, (const double *const *)tables + COUNT,
                              LD, &zero, tables + 2 * COUNT, LD, COUNT);
  report("pointers", status, c);
  return 0;
}
