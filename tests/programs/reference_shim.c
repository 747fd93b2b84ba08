/* Goes before the reference BLAS, so that its test programs call a bundle: ?gemm_ as a strided
 * batch of one, and cblas_?gemm as one group. They expect the place of a wrong argument. */
#include <gemmgen_blas.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((weak)) void xerbla_(const char *routine, const int *place, size_t length);
__attribute__((weak)) void cblas_xerbla(int place, const char *routine, const char *format, ...);

static long calls;

__attribute__((destructor)) static void count_calls(void) {
  if (calls) fprintf(stderr, "%ld calls\n", calls);
}

static int transpose(char x) {
  return x == 'N' ? GEMMGEN_NO_TRANS : x == 'T' ? GEMMGEN_TRANS : x == 'C' ? GEMMGEN_CONJ_TRANS : 0;
}

static int is_transpose(int x) { return x >= GEMMGEN_NO_TRANS && x <= GEMMGEN_CONJ_TRANS; }
static int is_short(int ld, int rows) { return ld < 1 || ld < rows; }

/* Among ?gemm's arguments, the first of the kind that the status names. */
static int place_of(int status, int transa, int transb, int m, int n, int k, int lda, int ldb) {
  if (status == GEMMGEN_BAD_ENUM) return is_transpose(transa) ? 2 : 1;
  if (status == GEMMGEN_BAD_SIZE) return m < 0 ? 3 : n < 0 ? 4 : 5;
  if (status != GEMMGEN_BAD_STRIDE) abort();
  if (is_short(lda, transa == GEMMGEN_NO_TRANS ? m : k)) return 8;
  return is_short(ldb, transb == GEMMGEN_NO_TRANS ? k : n) ? 10 : 13;
}

/* The test programs take a row-major call's sizes and leading dimensions in column-major order. */
static int place_in_cblas(int status, int layout, int transa, int transb, int m, int n, int k, int lda,
                          int ldb) {
  if (layout != GEMMGEN_ROW_MAJOR && layout != GEMMGEN_COL_MAJOR) return 1;
  if (layout == GEMMGEN_COL_MAJOR || status == GEMMGEN_BAD_ENUM)
    return 1 + place_of(status, transa, transb, m, n, k, lda, ldb);
  return 1 + place_of(status, transb, transa, n, m, k, ldb, lda);
}

/* A real scalar is passed by value, but for Fortran. */
#define SHIM(x, NAME, type, scalar, read, address)                                                  \
  void x##gemm_(const char *ta, const char *tb, const int *m, const int *n, const int *k,           \
                const type *alpha, const type *a, const int *lda, const type *b, const int *ldb,    \
                const type *beta, type *c, const int *ldc) {                                        \
    const int transa = transpose(*ta), transb = transpose(*tb);                                     \
    const int status = gemmgen_##x##gemm_batch_strided(GEMMGEN_COL_MAJOR, transa, transb, *m, *n,   \
        *k, read alpha, a, *lda, 0, b, *ldb, 0, read beta, c, *ldc, 0, 1);                          \
    calls++;                                                                                        \
    if (status) xerbla_(NAME, &(int){place_of(status, transa, transb, *m, *n, *k, *lda, *ldb)}, 6); \
  }                                                                                                 \
  void cblas_##x##gemm(int layout, int transa, int transb, int m, int n, int k, scalar alpha,       \
                       const type *a, int lda, const type *b, int ldb, scalar beta, type *c,        \
                       int ldc) {                                                                   \
    const int status = gemmgen_##x##gemm_batch(layout, &transa, &transb, &m, &n, &k, address alpha, \
        &a, &lda, &b, &ldb, address beta, &c, &ldc, 1, &(int){1});                                  \
    calls++;                                                                                        \
    if (status)                                                                                     \
      cblas_xerbla(place_in_cblas(status, layout, transa, transb, m, n, k, lda, ldb),               \
                   "cblas_" #x "gemm", "");                                                         \
  }

SHIM(s, "SGEMM ", float, float, *, &)
SHIM(d, "DGEMM ", double, double, *, &)
SHIM(c, "CGEMM ", void, const void *, , )
SHIM(z, "ZGEMM ", void, const void *, , )
