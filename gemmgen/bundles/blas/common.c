/* The BLAS: its rules, and the way from a call to a plan. */

/* The members that any plan's reader takes. One for groups has a value for each problem. */
#define GG_GEMM(each)                                                     \
  struct {                                                                \
    size_t size;                                                          \
    int64_t batch_count, typical_m, typical_n, typical_k;                 \
    each m, n, k, lda, ldb, ldc, ldd;                                     \
    const void *a, *b, *c, *d;                                            \
    int64_t stride_a, stride_b, stride_c, stride_d;                       \
    int64_t offset_a, offset_b, offset_c, offset_d;                       \
    int64_t alignment, length_alignment;                                  \
    double alpha, alpha_imaginary, beta, beta_imaginary;                  \
  }
typedef const int64_t *gg_each;
typedef GG_GEMM(int64_t) gg_gemm;
typedef GG_GEMM(gg_each) gg_grouped_gemm;

typedef struct {
  union {
    int (*read)(const gg_gemm *, int64_t *v, int is_a_call);
    int (*read_groups)(const gg_grouped_gemm *, int64_t *v, int is_a_call);
  };
  const gg_choice *choices;
} gg_plan;

enum { GG_N, GG_T, GG_C, GG_TRANSPOSES };
enum { GG_STRIDED, GG_ARRAY, GG_GROUPED, GG_MODES };

/* One letter's plans, by mode, A's transpose, B's, and whether they lack C. Some are missing. */
typedef struct {
  int real_bytes, parts;
  gg_plan plans[GG_MODES][GG_TRANSPOSES][GG_TRANSPOSES][2];
} gg_letter;

typedef struct {
  int trans_a, trans_b;
  gg_gemm args;
} gg_product;

static inline double gg_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = (double)(exponent ? (int64_t)(1024 + fraction) << (exponent - 1) : fraction) * 0x1p-24;
  if (exponent == 31) size = fraction ? __builtin_nan("") : __builtin_inf();
  return bits >> 15 ? -size : size;
}

/* A part of the scalar that has this number in an array of them. */
static inline double gg_part(const gg_letter *letter, const void *scalars, int64_t number, int part) {
  if (part >= letter->parts) return 0;
  union { uint16_t half; float single; double whole; } x;
  const char *place = (const char *)scalars + (number * letter->parts + part) * letter->real_bytes;
  if (letter->real_bytes == 2) return memcpy(&x, place, 2), gg_half(x.half);
  if (letter->real_bytes == 4) return memcpy(&x, place, 4), x.single;
  return memcpy(&x, place, 8), x.whole;
}

/* Completes a column-major product, and checks it in the reference BLAS's order. */
static inline int gg_check_product(const gg_letter *letter, gg_product *product, const void *alphas,
                                   const void *betas, int64_t number) {
  gg_gemm *x = &product->args;
  if ((unsigned)product->trans_a > GG_C || (unsigned)product->trans_b > GG_C) return GEMMGEN_BAD_ENUM;
  if (x->m < 0 || x->n < 0 || x->k < 0 || x->batch_count < 0) return GEMMGEN_BAD_SIZE;
  if (x->lda < gg_most(product->trans_a ? x->k : x->m, 1) ||
      x->ldb < gg_most(product->trans_b ? x->n : x->k, 1) || x->ldd < gg_most(x->m, 1))
    return GEMMGEN_BAD_STRIDE;
  if (!x->m || !x->n || !x->batch_count) return GG_NOTHING_TO_DO;
  if (!alphas || !betas) return GEMMGEN_BAD_POINTER;
  x->alpha = gg_part(letter, alphas, number, 0), x->alpha_imaginary = gg_part(letter, alphas, number, 1);
  x->beta = gg_part(letter, betas, number, 0), x->beta_imaginary = gg_part(letter, betas, number, 1);
  if (!x->alpha && !x->alpha_imaginary) x->k = 0;
  if (!x->k && x->beta == 1 && !x->beta_imaginary) return GG_NOTHING_TO_DO;
  /* So that A and B may be NULL, whichever of alpha and k was 0. */
  if (!x->k) x->alpha = x->alpha_imaginary = 0;
  if (letter->parts == 1) product->trans_a = !!product->trans_a, product->trans_b = !!product->trans_b;
  x->size = sizeof *x, x->c = x->d, x->ldc = x->ldd, x->stride_c = x->stride_d;
  return 0;
}

/* A page's first use costs more than a small product does, so one workspace lasts between calls.
 * Its size is in its first word. No kernel for a card takes any. */
static size_t *gg_kept_workspace;

static size_t *gg_exchange_workspace(size_t *memory) {
  return __atomic_exchange_n(&gg_kept_workspace, memory, __ATOMIC_ACQ_REL);
}

__attribute__((destructor)) static void gg_free_workspace(void) { free(gg_exchange_workspace(0)); }

/* No kernel wakes a thread for so few products, and reading the settings would take as long. */
#define GG_SLIGHT_WORK 4096

/* GEMMGEN_BAD_SIZE means that the plan has only other exact shapes. */
static int gg_run_plan(const gg_plan *plan, int64_t *v, void *stream) {
  gg_device device;
  gg_kernel *kernel = 0;
  v[GG_limit] = GG_ON_A_CARD ? 0 : GG_NO_LIMIT;
  const int64_t work = gg_times(gg_times(v[GG_count], v[GG_k] + 1), v[GG_m] * v[GG_n]);
  int status = gg_pick(plan->choices, v, work <= GG_SLIGHT_WORK, &device, &kernel);
  if (status || !v[GG_workspace_bytes]) return status ? status : gg_run(kernel, v, &device, stream);
  const size_t bytes = (size_t)v[GG_workspace_bytes] + GG_WORKSPACE_ALIGNMENT;
  size_t *memory = gg_exchange_workspace(0);
  if (!memory || *memory < bytes) {
    free(memory);
    if ((memory = malloc(sizeof *memory + bytes))) *memory = bytes;
  }
  gg_offer_workspace(v, memory ? memory + 1 : 0, bytes, GG_NO_LIMIT);
  status = gg_call(plan->choices, v, (int)device.processors, stream);
  free(gg_exchange_workspace(memory));
  return status;
}

/* The bytes from a batch's first element past its last, or more. */
static inline uint64_t gg_reach(const gg_letter *letter, int64_t count, int64_t stride, int64_t pitch,
                                int64_t columns) {
  const int64_t elements = gg_times(count - 1, stride) + pitch * columns;
  return (uint64_t)gg_times(elements, letter->real_bytes * letter->parts);
}

/* Most calls are plainly right, and the exact test takes longer than a small product. */
static inline int gg_may_overlap(const gg_letter *letter, const gg_product *product) {
  const gg_gemm *x = &product->args;
  const int64_t count = x->batch_count;
  if (x->stride_a < 0 || x->stride_b < 0 || (count > 1 && x->stride_d < x->ldd * x->n)) return 1;
  const uint64_t a = (uintptr_t)x->a, b = (uintptr_t)x->b, d = (uintptr_t)x->d;
  const uint64_t reach = gg_reach(letter, count, x->stride_d, x->ldd, x->n);
  return a - d < reach || d - a < gg_reach(letter, count, x->stride_a, x->lda, product->trans_a ? x->m : x->k) ||
         b - d < reach || d - b < gg_reach(letter, count, x->stride_b, x->ldb, product->trans_b ? x->k : x->n);
}

/* Comparing every problem's operands in a table would take longer than to multiply small ones. */
static int gg_try_plan(const gg_letter *letter, int mode, const gg_product *x, int lacks_c, void *stream) {
  const gg_plan *plan = &letter->plans[mode][x->trans_a][x->trans_b][lacks_c];
  if (!plan->read) return GEMMGEN_BAD_SIZE;
  int64_t v[GG_SLOTS] = {0};
  const int status = plan->read(&x->args, v, mode == GG_STRIDED && gg_may_overlap(letter, x));
  return status ? status : gg_run_plan(plan, v, stream);
}

/* Where all problems share A, and their columns lie in one row, they are one product. A processor
 * keeps a small A in its cache anyway. */
static inline void gg_join_columns(gg_product *product) {
  gg_gemm *x = &product->args;
  const int64_t columns = x->n * x->batch_count;
  if (!x->stride_a && product->trans_b == GG_N && x->stride_b == x->ldb * x->n &&
      x->stride_d == x->ldd * x->n && gg_is_size(columns) && (GG_ON_A_CARD || x->m * x->k > 64 * 64))
    x->n = columns, x->batch_count = 1;
}

static inline int gg_multiply(const gg_letter *letter, int mode, gg_product *product,
                              const void *alpha, const void *beta, void *stream) {
  int status = gg_check_product(letter, product, alpha, beta, 0);
  if (status) return status == GG_NOTHING_TO_DO ? 0 : status;
  if (GG_ON_A_CARD && !product->args.beta && !product->args.beta_imaginary) {
    if ((status = gg_try_plan(letter, mode, product, 1, stream)) != GEMMGEN_BAD_SIZE) return status;
    /* The other kernels read C. This way it comes from the cache. */
    product->args.stride_c = 0;
  }
  if (mode == GG_STRIDED) gg_join_columns(product);
  return gg_try_plan(letter, mode, product, 0, stream);
}
