/* A program for oneMKL's two batch calls. With -DWITH_MKL it calls those, and prints the same. */
#include <stdio.h>

#ifdef WITH_MKL
#include <mkl.h>
#else
#include <gemmgen_blas.h>
#define cblas_dgemm_batch_strided gemmgen_dgemm_batch_strided
#define cblas_dgemm_batch gemmgen_dgemm_batch
#define CBLAS_TRANSPOSE int
#define CblasRowMajor GEMMGEN_ROW_MAJOR
#define CblasColMajor GEMMGEN_COL_MAJOR
#define CblasNoTrans GEMMGEN_NO_TRANS
#define CblasTrans GEMMGEN_TRANS
#endif

enum { COUNT = 100, LD = 24, ROOM = LD * LD };
static double a[COUNT][ROOM], b[COUNT][ROOM], c[COUNT][ROOM];

/* All values are small integers, so every library's sums are exact. */
static void report(const char *call) {
  double sum = 0;
  for (int p = 0; p < COUNT; p++)
    for (int i = 0; i < ROOM; i++) sum += c[p][i] * (1 + (p + i) % 97);
  printf("%s: %.0f\n", call, sum);
}

int main(void) {
  const double *as[COUNT], *bs[COUNT];
  double *cs[COUNT];
  for (int p = 0; p < COUNT; p++) {
    for (int i = 0; i < ROOM; i++)
      a[p][i] = (p + 3 * i) % 7 - 2, b[p][i] = (5 * p + i) % 11 - 4, c[p][i] = i % 3;
    as[p] = a[COUNT - 1 - p], bs[p] = b[p / 2], cs[p] = c[p];
  }

  cblas_dgemm_batch_strided(CblasColMajor, CblasNoTrans, CblasTrans, 13, 5, 9, 2.0, a[0], LD, ROOM,
                            b[0], LD, ROOM, -1.0, c[0], LD, ROOM, COUNT);
  report("strided");

  const CBLAS_TRANSPOSE transa[] = {CblasNoTrans, CblasTrans}, transb[] = {CblasNoTrans, CblasNoTrans};
  const int m[] = {23, 5}, n[] = {23, 13}, k[] = {23, 8}, ld[] = {LD, LD}, sizes[] = {60, 40};
  const double alpha[] = {1, 3}, beta[] = {1, 0};
  cblas_dgemm_batch(CblasRowMajor, transa, transb, m, n, k, alpha, as, ld, bs, ld, beta, cs, ld, 2, sizes);
  report("groups");
  return 0;
}
