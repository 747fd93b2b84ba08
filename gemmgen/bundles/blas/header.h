
/* Batched products for C, C++ and Fortran: C = alpha op(A) op(B) + beta C.
 *
 * gemmgen_?gemm_batch_strided and gemmgen_?gemm_batch run on the CPU, and take the arguments of
 * oneMKL's cblas_ functions of those names. gemmgen?gemmStridedBatched and gemmgen?gemmBatched take
 * those of cuBLAS's, with a CUDA or HIP stream of the current device for the handle. Scalars lie on
 * the host. All may be called from many threads.
 *
 * Each returns 0; or a gemmgen_status or GEMMGEN_BAD_ENUM, and has then written nothing; or the
 * system's or the driver's own error, which is positive. A leading dimension that is too small is
 * GEMMGEN_BAD_STRIDE. A and B may be NULL where alpha or k is 0, and C may hold anything where beta is.
 */

enum { GEMMGEN_BAD_ENUM = -20 }; /* a layout or a transpose is none of those below */
