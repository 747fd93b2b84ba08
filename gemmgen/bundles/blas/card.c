/* The calls of cuBLAS. */

/* hipBLAS has CBLAS's values. */
static int gg_transpose(int given) {
#ifdef __HIP_PLATFORM_AMD__
  if (given >= GEMMGEN_NO_TRANS) return given - GEMMGEN_NO_TRANS;
#endif
  return given;
}

static int gg_gemmStridedBatched(const gg_letter *letter, void *stream, int transa, int transb, int m,
                                 int n, int k, const void *alpha, const void *a, int lda,
                                 long long stridea, const void *b, int ldb, long long strideb,
                                 const void *beta, void *c, int ldc, long long stridec, int count) {
  gg_product product = {gg_transpose(transa), gg_transpose(transb), {
      .batch_count = count, .m = m, .n = n, .k = k, .a = a, .b = b, .d = c, .lda = lda, .ldb = ldb,
      .ldd = ldc, .stride_a = stridea, .stride_b = strideb, .stride_d = stridec}};
  return gg_multiply(letter, GG_STRIDED, &product, alpha, beta, stream);
}

static int gg_gemmBatched(const gg_letter *letter, void *stream, int transa, int transb, int m, int n,
                          int k, const void *alpha, const void *a, int lda, const void *b, int ldb,
                          const void *beta, const void *c, int ldc, int count) {
  gg_product product = {gg_transpose(transa), gg_transpose(transb), {
      .batch_count = count, .m = m, .n = n, .k = k, .a = a, .b = b, .d = c, .lda = lda, .ldb = ldb,
      .ldd = ldc}};
  return gg_multiply(letter, GG_ARRAY, &product, alpha, beta, stream);
}
