/* Operands, as the facts and fields that kernels take. `v` holds a call's, one in each slot. */

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define GG_NOTHING_TO_DO (-100)
#define GG_WIDEST_ACCESS 16
#define GG_MOST_AXES 10
#define GG_WHOLE INT32_MAX

typedef struct {
  const void *address;
  int element, rank, unit; /* its bytes, its dimensions, and the one with stride 1, or -1 */
  int is_table, is_output, is_halved, is_cut, is_grouped;
  int is_ignored;        /* by BLAS's rules, for an alpha or a beta of 0 */
  int is_replaced;       /* its table has no entries, and one address for all problems */
  int may_be_the_output; /* each element is read only for the output's with the same indices */
  int halved_columns;    /* a bit for each of the size_columns that holds twice the size */
  int taken;             /* 1 + the dimension from which an index takes so many `picks`, or 0 */
  int reduced;           /* 1 + the dimension that a table of reductions lacks, or 0 */
  int blocks[GG_MOST_AXES]; /* how many positions share a stored element; 0 is as 1 */
  int64_t picks, offset, alignment, length_alignment;
  int64_t sizes[GG_MOST_AXES], strides[GG_MOST_AXES];
  const int64_t *members; /* with segments, how many matrices a factor has */
  const int64_t *size_columns[2], *stride_columns[2];
} gg_operand;

/* An operand's slots start with these. */
enum { GG_BASE, GG_START, GG_END, GG_FIELDS };

static inline int64_t gg_least(int64_t x, int64_t y) { return x < y ? x : y; }
static inline int64_t gg_most(int64_t x, int64_t y) { return x > y ? x : y; }
static inline int gg_is_size(int64_t size) { return size >= 0 && size <= INT32_MAX; }

static inline int64_t gg_times(int64_t x, int64_t y) {
  int64_t product;
  return __builtin_mul_overflow(x, y, &product) ? GG_NO_LIMIT : gg_least(product, GG_NO_LIMIT);
}

static inline int64_t gg_bits(double number) {
  int64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

/* The greatest power of two, up to the widest access, that divides both. */
static inline int64_t gg_alignment(int64_t x, int64_t y) {
  int64_t bits = x | y | GG_WIDEST_ACCESS;
  return bits & -bits;
}

static inline int gg_is_empty(const gg_operand *x) {
  for (int i = 0; i < x->rank; i++)
    if (!x->sizes[i]) return 1;
  return x->taken && !x->picks;
}

/* The stored elements for so many positions along a dimension. */
static inline int64_t gg_stored(const gg_operand *x, int i, int64_t size) {
  return x->blocks[i] > 1 ? (size + x->blocks[i] - 1) / x->blocks[i] : size;
}

static inline int64_t gg_length(const gg_operand *x, int i) { return gg_stored(x, i, x->sizes[i]); }

/* A stride in bytes, or 0 if no element uses it. */
static inline int64_t gg_step(const gg_operand *x, int i) {
  return gg_length(x, i) == 1 || gg_is_empty(x) ? 0 : x->strides[i] * x->element;
}

/* Finds where the rows start and end, given the alignment of the first. */
static inline int gg_align_rows(int64_t *v, const gg_operand *x, int64_t start) {
  int64_t length = x->unit < 0 ? x->element : gg_length(x, x->unit) * x->element;
  int is_forward = x->unit >= 0;
  for (int i = 0; i < x->rank; i++) {
    if (i == x->unit) continue;
    int64_t step = gg_step(x, i);
    if (x->is_output && gg_length(x, i) > 1 && llabs(step) < length) return GEMMGEN_BAD_STRIDE;
    is_forward &= step >= 0;
    start = gg_alignment(start, step);
  }
  if (x->is_halved) start = gg_alignment(start, length / 2);
  if (x->is_cut) start = gg_alignment(start, x->element);
  v[GG_START] = is_forward ? start : 1;
  v[GG_END] = gg_alignment(v[GG_START], length);
  return 0;
}

static inline int gg_array(int64_t *v, const gg_operand *x) {
  int64_t address = (int64_t)(intptr_t)x->address, *field = v + GG_FIELDS;
  int is_empty = gg_is_empty(x);
  if (!is_empty && (!address || (GG_ON_A_CARD && address % x->element))) return GEMMGEN_BAD_POINTER;
  v[GG_BASE] = gg_alignment(address, 0);
  *field++ = address;
  for (int i = 0; i < x->rank; i++) {
    *field++ = i + 1 == x->taken ? x->picks : x->sizes[i];
    *field++ = gg_step(x, i);
  }
  if (x->taken) {
    *field = x->sizes[x->taken - 1];
    if (!gg_is_size(*field) || (x->picks && !*field)) return GEMMGEN_BAD_SIZE;
  }
  return gg_align_rows(v, x, is_empty ? GG_WIDEST_ACCESS : v[GG_BASE]);
}

/* A value for each problem, or one for all. A kernel reads the entries even then. */
static inline int64_t *gg_column(int64_t *field, const void *entries, int64_t constant,
                                 const gg_operand *x) {
  field[0] = constant;
  field[1] = (int64_t)(intptr_t)(entries ? entries : x->address);
  field[2] = field[3] = entries ? 8 : 0;
  return field + 4;
}

static inline int gg_table(int64_t *v, const gg_operand *x) {
  int64_t promised = gg_alignment(gg_most(x->alignment, x->element), 0), *field = v + GG_FIELDS;
  if (!x->address) return GEMMGEN_BAD_POINTER;
  v[GG_BASE] = gg_alignment(promised, x->offset * x->element);
  if (x->is_grouped) {
    int64_t length = gg_alignment(gg_most(x->length_alignment, x->element), 0);
    v[GG_START] = x->unit < 0 || x->is_cut ? 1 : gg_alignment(v[GG_BASE], x->is_halved ? length : 0);
    v[GG_END] = gg_alignment(v[GG_START], length);
  } else if (gg_align_rows(v, x, v[GG_BASE])) {
    return GEMMGEN_BAD_STRIDE;
  }
  *field++ = x->element;
  field = gg_column(field, x->is_replaced ? 0 : x->address, 0, x);
  field = gg_column(field, 0, x->offset, x);
  for (int i = 0; i < x->rank; i++) {
    int64_t stride = i == x->unit ? 1 : x->strides[i];
    int has_a_stride = i != x->unit && x->blocks[i] != GG_WHOLE;
    int is_missing = !x->size_columns[i] || (has_a_stride && !x->stride_columns[i]);
    if (x->is_grouped && is_missing && i + 1 != x->reduced && !x->is_replaced)
      return GEMMGEN_BAD_POINTER;
    *field++ = x->stride_columns[i] ? -v[GG_START] : stride * x->element;
    /* A group's size is too large for its blocks, as for a gated output, but the least counts. */
    field = gg_column(field, x->size_columns[i], gg_length(x, i), x);
    field = gg_column(field, x->stride_columns[i], stride, x);
  }
  return 0;
}
