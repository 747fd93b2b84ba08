/* The calls of oneMKL. */

/* So many problems of a grouped launch have tables that stay in L2. */
#define GG_MOST_IN_A_LAUNCH 4096
/* Small problems take other kernels than large ones, so they are launched apart. */
#define GG_LARGEST_SMALL_SIDE 64
/* With fewer problems, a launch of a group's own costs more than an exact shape saves. */
#define GG_LEAST_FOR_A_LAUNCH 32

#define GG_SWAP(x, y) do { __typeof__(x) other = x; x = y, y = other; } while (0)

/* Row-major C is the transpose of column-major C, and so the product of the factors in turn. */
static inline int gg_make_column_major(int layout, gg_product *product) {
  gg_gemm *x = &product->args;
  if (layout != GEMMGEN_ROW_MAJOR) return layout == GEMMGEN_COL_MAJOR ? 0 : GEMMGEN_BAD_ENUM;
  GG_SWAP(product->trans_a, product->trans_b);
  GG_SWAP(x->m, x->n);
  GG_SWAP(x->a, x->b);
  GG_SWAP(x->lda, x->ldb);
  GG_SWAP(x->stride_a, x->stride_b);
  return 0;
}

static inline int gg_transpose(int given) { return (int)((unsigned)given - GEMMGEN_NO_TRANS); }

static int gg_gemm_batch_strided(const gg_letter *letter, int layout, int transa, int transb, int m,
                                 int n, int k, const void *alpha, const void *a, int lda, int stridea,
                                 const void *b, int ldb, int strideb, const void *beta, void *c,
                                 int ldc, int stridec, int count) {
  gg_product product = {gg_transpose(transa), gg_transpose(transb), {
      .batch_count = count, .m = m, .n = n, .k = k, .a = a, .b = b, .d = c, .lda = lda, .ldb = ldb,
      .ldd = ldc, .stride_a = stridea, .stride_b = strideb, .stride_d = stridec}};
  const int status = gg_make_column_major(layout, &product);
  return status ? status : gg_multiply(letter, GG_STRIDED, &product, alpha, beta, 0);
}

typedef const void *const *gg_addresses;

/* What is kept of a group once it is checked. Those of one `kind` can share a launch. */
typedef struct {
  int kind, count, m, n, k, lda, ldb, ldc;
  gg_addresses a, b, c;
  double scalars[4];
} gg_group;

enum { GG_KINDS = 2 * GG_TRANSPOSES * GG_TRANSPOSES, GG_DONE = GG_KINDS, GG_COLUMNS = 9 };

static inline gg_group gg_group_of(const gg_product *product) {
  const gg_gemm *x = &product->args;
  const int is_large = gg_most(gg_most(x->m, x->n), x->k) > GG_LARGEST_SMALL_SIDE;
  return (gg_group){(product->trans_a * GG_TRANSPOSES + product->trans_b) * 2 + is_large,
                    (int)x->batch_count, (int)x->m, (int)x->n, (int)x->k, (int)x->lda, (int)x->ldb,
                    (int)x->ldd, x->a, x->b, x->d,
                    {x->alpha, x->alpha_imaginary, x->beta, x->beta_imaginary}};
}

static inline const gg_plan *gg_plan_of(const gg_letter *letter, int mode, int kind) {
  return letter->plans[mode][kind / 2 / GG_TRANSPOSES][kind / 2 % GG_TRANSPOSES];
}

static inline int gg_has_a_null(gg_addresses addresses, int count) {
  int found = !addresses;
  for (int i = 0; addresses && i < count; i++) found |= !addresses[i];
  return found;
}

/* A launch of groups, as it is filled. Its `columns` each have `room` for so many problems. */
typedef struct {
  int64_t *columns, room, count, sums[3], largest[3];
  const gg_group *first;
} gg_launch_of_groups;

static int gg_launch_groups(const gg_letter *letter, gg_launch_of_groups *launch) {
  const int64_t *at = launch->columns, room = launch->room, count = launch->count;
  const gg_group *first = launch->first;
  /* A large problem among smaller ones must get large tiles, and all the threads. */
  int64_t typical[3], v[GG_SLOTS] = {0};
  for (int i = 0; i < 3; i++)
    typical[i] = gg_most(first->kind % 2 ? launch->largest[i] : launch->sums[i] / count, 1);
  const gg_grouped_gemm args = {
      .size = sizeof args, .batch_count = count,
      .typical_m = typical[0], .typical_n = typical[1], .typical_k = typical[2],
      .m = at, .n = at + room, .k = at + 2 * room,
      .lda = at + 3 * room, .ldb = at + 4 * room, .ldc = at + 5 * room, .ldd = at + 5 * room,
      .a = at + 6 * room, .b = at + 7 * room, .c = at + 8 * room, .d = at + 8 * room,
      .alpha = first->scalars[0], .alpha_imaginary = first->scalars[1],
      .beta = first->scalars[2], .beta_imaginary = first->scalars[3]};
  const gg_plan *plan = gg_plan_of(letter, GG_GROUPED, first->kind);
  *launch = (gg_launch_of_groups){.columns = launch->columns, .room = room};
  const int status = plan->read_groups(&args, v, 0);
  return status ? status : gg_run_plan(plan, v, 0);
}

/* Adds as many of a group's problems as fit, from the `first` on, and returns how many. */
static inline int64_t gg_add_problems(gg_launch_of_groups *launch, const gg_group *x, int64_t first) {
  const int64_t count = gg_least(x->count - first, launch->room - launch->count);
  const int64_t values[] = {x->m, x->n, x->k, x->lda, x->ldb, x->ldc};
  const gg_addresses addresses[] = {x->k ? x->a : x->c, x->k ? x->b : x->c, x->c};
  int64_t *column = launch->columns + launch->count;
  for (int i = 0; i < 6; i++, column += launch->room)
    for (int64_t p = 0; p < count; p++) column[p] = values[i];
  for (int i = 0; i < 3; i++, column += launch->room) {
    for (int64_t p = 0; p < count; p++) column[p] = (intptr_t)addresses[i][first + p];
    launch->sums[i] += values[i] * count, launch->largest[i] = gg_most(launch->largest[i], values[i]);
  }
  if (!launch->count) launch->first = x;
  launch->count += count;
  return count;
}

/* Groups of one kind share a launch for as long as their scalars are the same. */
static int gg_run_kind(const gg_letter *letter, const gg_group *groups, int count, int kind,
                       gg_launch_of_groups *launch) {
  int status = 0;
  for (const gg_group *x = groups; x < groups + count; x++)
    for (int64_t added = 0; x->kind == kind && added < x->count;) {
      if (launch->count == launch->room ||
          (launch->count && memcmp(x->scalars, launch->first->scalars, sizeof x->scalars)))
        if ((status = gg_launch_groups(letter, launch))) return status;
      added += gg_add_problems(launch, x, added);
    }
  return launch->count ? gg_launch_groups(letter, launch) : 0;
}

static int gg_try_exact_shape(const gg_letter *letter, const gg_group *x) {
  const gg_product product = {x->kind / 2 / GG_TRANSPOSES, x->kind / 2 % GG_TRANSPOSES, {
      .size = sizeof(gg_gemm), .batch_count = x->count, .m = x->m, .n = x->n, .k = x->k,
      .a = x->a, .b = x->b, .c = x->c, .d = x->c,
      .lda = x->lda, .ldb = x->ldb, .ldc = x->ldc, .ldd = x->ldc,
      .alpha = x->scalars[0], .alpha_imaginary = x->scalars[1],
      .beta = x->scalars[2], .beta_imaginary = x->scalars[3]}};
  return gg_try_plan(letter, GG_ARRAY, &product, 0, 0);
}

static int gg_run_groups(const gg_letter *letter, gg_group *groups, int count, gg_launch_of_groups *launch) {
  unsigned kinds = 0;
  for (gg_group *x = groups; x < groups + count; x++) {
    if (x->k && (x->count >= GG_LEAST_FOR_A_LAUNCH || count == 1)) {
      const int status = gg_try_exact_shape(letter, x);
      if (status && status != GEMMGEN_BAD_SIZE) return status;
      if (!status) x->kind = GG_DONE;
    }
    kinds |= 1u << x->kind;
  }
  int status = 0;
  for (int kind = 0; !status && kind < GG_KINDS; kind++)
    if (kinds >> kind & 1) status = gg_run_kind(letter, groups, count, kind, launch);
  return status;
}

/* Every group is checked before any is run. */
static int gg_gemm_batch(const gg_letter *letter, int layout, const int *transa, const int *transb,
                         const int *m, const int *n, const int *k, const void *alpha, const void *a,
                         const int *lda, const void *b, const int *ldb, const void *beta,
                         const void *c, const int *ldc, int group_count, const int *group_size) {
  if (layout != GEMMGEN_ROW_MAJOR && layout != GEMMGEN_COL_MAJOR) return GEMMGEN_BAD_ENUM;
  if (group_count <= 0) return group_count ? GEMMGEN_BAD_SIZE : 0;
  if (!transa || !transb || !m || !n || !k || !lda || !ldb || !ldc || !group_size) return GEMMGEN_BAD_POINTER;
  gg_group *groups = malloc((size_t)group_count * sizeof *groups);
  int status = groups ? 0 : ENOMEM, count = 0;
  int64_t first = 0;
  gg_product product = {0};
  gg_gemm *x = &product.args;
  for (int g = 0; !status && g < group_count; first += group_size[g++]) {
    product.trans_a = gg_transpose(transa[g]), product.trans_b = gg_transpose(transb[g]);
    x->batch_count = group_size[g], x->m = m[g], x->n = n[g], x->k = k[g];
    x->lda = lda[g], x->ldb = ldb[g], x->ldd = ldc[g];
    x->a = a ? (gg_addresses)a + first : 0, x->b = b ? (gg_addresses)b + first : 0;
    x->d = c ? (gg_addresses)c + first : 0;
    gg_make_column_major(layout, &product);
    if (!(status = gg_check_product(letter, &product, alpha, beta, g))) {
      const int size = group_size[g];
      if (gg_has_a_null(x->d, size) || (x->k && (gg_has_a_null(x->a, size) || gg_has_a_null(x->b, size))))
        status = GEMMGEN_BAD_POINTER;
      groups[count++] = gg_group_of(&product);
    }
    if (status == GG_NOTHING_TO_DO) status = 0;
  }
  /* The spare line keeps the columns out of one cache set. */
  gg_launch_of_groups launch = {.room = gg_least(first, GG_MOST_IN_A_LAUNCH) + 8};
  if (!status && count) {
    launch.columns = malloc(GG_COLUMNS * (size_t)launch.room * sizeof *launch.columns);
    status = launch.columns ? gg_run_groups(letter, groups, count, &launch) : ENOMEM;
  }
  free(launch.columns);
  free(groups);
  return status;
}
