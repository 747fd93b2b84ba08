/* Mistakes that the host can see, found before anything is written. A card's tables and offsets
 * cannot be read without waiting, so there only the arrays' addresses and strides are checked. */

/* The bytes at start + the sum of each step times a count up to its `last`. Steps are positive,
 * so `start`, which counts from the operand's address, may be negative. Arithmetic wraps. */
typedef struct {
  int rank;
  uint64_t start, bytes, steps[2 * GG_MOST_AXES + 2], lasts[2 * GG_MOST_AXES + 2];
} gg_region;

static inline int64_t gg_size_in(const gg_operand *x, int i, int64_t p) {
  if (i + 1 == x->reduced) return 1;
  if (!x->is_grouped) return gg_length(x, i);
  return gg_stored(x, i, x->size_columns[i][p] / (1 + (x->halved_columns >> i & 1)));
}

static inline int64_t gg_stride_in(const gg_operand *x, int i, int64_t p) {
  return !x->is_grouped ? x->strides[i] : x->stride_columns[i] ? x->stride_columns[i][p] : 1;
}

static inline int gg_is_empty_in(const gg_operand *x, int64_t p) {
  for (int i = 0; i < x->rank; i++)
    if (!gg_size_in(x, i, p)) return 1;
  return x->taken && !x->picks;
}

static inline uint64_t gg_address_in(const gg_operand *x, int64_t p) {
  if (!x->is_table) return (uintptr_t)x->address;
  return (uintptr_t)((const void *const *)x->address)[p] + (uint64_t)x->offset * x->element;
}

/* The axes stay in order, the largest step first. */
static inline void gg_add_axis(gg_region *region, uint64_t step, uint64_t last) {
  if (!step || !last) return;
  int i = region->rank++;
  for (; i && region->steps[i - 1] < step; i--)
    region->steps[i] = region->steps[i - 1], region->lasts[i] = region->lasts[i - 1];
  region->steps[i] = step, region->lasts[i] = last;
  region->bytes += step * last;
}

/* Finds the bytes of an operand in a problem that is not empty. */
static inline void gg_find_region(gg_region *region, const gg_operand *x, int64_t p) {
  region->rank = 0, region->start = 0, region->bytes = 1;
  for (int i = 0; i < x->rank; i++) {
    int64_t stride = gg_stride_in(x, i, p);
    uint64_t step = (uint64_t)stride * x->element, last = gg_size_in(x, i, p) - 1;
    if (stride < 0) region->start += step * last;
    gg_add_axis(region, stride < 0 ? -step : step, last);
  }
  gg_add_axis(region, 1, x->element - 1);
}

/* Whether the region holds a byte. Taking the largest steps first can miss one where axes do not
 * nest, but never invents one. Deciding exactly is NP-hard. */
static inline int gg_holds(const gg_region *region, uint64_t byte) {
  for (int i = 0; i < region->rank; i++) {
    uint64_t count = byte / region->steps[i];
    byte -= region->steps[i] * (count < region->lasts[i] ? count : region->lasts[i]);
  }
  return !byte;
}

/* A region is symmetric. So x and y share a byte if some steps of both, from x's first byte,
 * reach y's last. `distance` is that far. */
static inline int gg_share(const gg_region *x, const gg_region *y, uint64_t distance) {
  gg_region both = *x;
  for (int i = 0; i < y->rank; i++) gg_add_axis(&both, y->steps[i], y->lasts[i]);
  return gg_holds(&both, distance);
}

static inline int gg_overlaps_itself(const gg_operand *x, int64_t p) {
  for (int i = 0; i < x->rank; i++)
    if (gg_size_in(x, i, p) > 1 && !gg_stride_in(x, i, p)) return 1;
  gg_region whole;
  gg_find_region(&whole, x, p);
  /* Two elements that meet first differ along some axis, and the smaller steps make up for it. */
  uint64_t rest = whole.bytes - 1;
  for (int i = 0; i < whole.rank; i++) {
    rest -= whole.steps[i] * whole.lasts[i];
    if (whole.steps[i] > rest) continue;
    gg_region twice = {.bytes = 1};
    gg_add_axis(&twice, whole.steps[i], whole.lasts[i] - 1);
    for (int j = i + 1; j < whole.rank; j++) gg_add_axis(&twice, whole.steps[j], 2 * whole.lasts[j]);
    if (gg_holds(&twice, rest - whole.steps[i])) return 1;
  }
  return 0;
}

/* Whether each element is where the other's of the same indices is, given one address. */
static inline int gg_is_laid_out_like(const gg_operand *x, const gg_operand *y, int64_t p) {
  int is_alike = x->element == y->element;
  for (int i = 0; is_alike && i < x->rank; i++)
    is_alike = gg_size_in(x, i, p) == gg_size_in(y, i, p) &&
               (gg_size_in(x, i, p) == 1 || gg_stride_in(x, i, p) == gg_stride_in(y, i, p));
  return is_alike;
}

/* Whether the output of any problem overlaps the other operand of the one `ahead` of it. */
static inline int gg_overlaps(const gg_operand *out, const gg_operand *other, int64_t count,
                              int ahead, int may_be_the_same) {
  gg_region x, y;
  for (int64_t p = 0; p + ahead < count; p++) {
    if (!p || out->is_grouped) {
      if (gg_is_empty_in(out, p) || gg_is_empty_in(other, p + ahead)) {
        if (out->is_grouped) continue;
        return 0;
      }
      gg_find_region(&x, out, p);
      gg_find_region(&y, other, p + ahead);
    }
    uint64_t apart = gg_address_in(other, p + ahead) - gg_address_in(out, p);
    uint64_t distance = apart + y.start + y.bytes - 1 - x.start;
    const uint64_t reach = x.bytes + y.bytes - 1;
    if (distance >= reach) {
      if (out->is_table && other->is_table && !out->is_grouped) {
        /* There may be millions, of one shape, so those that lie as far apart take a short loop. */
        void *const *outs = out->address, *const *others = (void *const *)other->address + ahead;
        const uint64_t shift = distance - ((uintptr_t)others[p] - (uintptr_t)outs[p]);
        const int64_t last = count - ahead - 1;
        while (p < last && (uintptr_t)others[p + 1] - (uintptr_t)outs[p + 1] + shift >= reach) p++;
      }
      continue;
    }
    if (may_be_the_same && !apart && gg_is_laid_out_like(out, other, p)) continue;
    if (gg_share(&x, &y, distance)) return 1;
  }
  return 0;
}

/* `out` is the first output. An empty problem's addresses are not followed. */
static inline int gg_check_entries(const gg_operand *x, const gg_operand *out, int64_t count) {
  const void *const *entries = x->address;
  for (int64_t p = 0; p < (x->members ? *x->members : count); p++)
    if (!entries[p] && !gg_is_empty_in(x, p) && (x->members || !gg_is_empty_in(out, p)))
      return GEMMGEN_BAD_POINTER;
  return 0;
}

static inline int gg_check_output(const gg_operand *operands, int number, int64_t count) {
  const gg_operand *out = operands + number;
  const int is_first = !operands[number - 1].is_output;
  for (int64_t p = 0; p < (out->is_grouped ? count : 1); p++)
    if (!(GG_ON_A_CARD && out->is_grouped) && !gg_is_empty_in(out, p) && gg_overlaps_itself(out, p))
      return GEMMGEN_BAD_STRIDE;
  if (GG_ON_A_CARD && out->is_table) return 0;
  /* Comparing every two entries would take a sort, which costs more than small products do. */
  if (out->is_table && gg_overlaps(out, out, count, 1, 0)) return GEMMGEN_OVERLAP;
  for (const gg_operand *x = operands; x < out; x++) {
    /* Only the tables' sizes are known in a grouped call. */
    if (x->is_ignored || x->is_grouped != out->is_grouped || (GG_ON_A_CARD && x->is_table)) continue;
    int64_t pairs = out->is_table || x->is_table ? count : 1;
    if (x->members) pairs = gg_least(pairs, *x->members);
    if (gg_overlaps(out, x, pairs, 0, is_first && x->may_be_the_output)) return GEMMGEN_OVERLAP;
  }
  return 0;
}

/* All that is written comes last, the first output first. */
static inline int gg_check_operands(const gg_operand *operands, int number, int64_t count) {
  int status = 0, first = 0;
  while (!operands[first].is_output) first++;
  for (int i = 0; !GG_ON_A_CARD && !status && i < number; i++)
    if (operands[i].is_table && !operands[i].is_replaced)
      status = gg_check_entries(operands + i, operands + first, count);
  for (int i = first; !status && i < number; i++) status = gg_check_output(operands, i, count);
  return status;
}

/* Checks a grouped call's sizes. Each must be a multiple of `width`. */
static inline int gg_check_sizes(const int64_t *sizes, int64_t count, int width, int64_t most) {
  if (count && !sizes) return GEMMGEN_BAD_POINTER;
  for (int64_t p = 0; !GG_ON_A_CARD && p < count; p++)
    if (sizes[p] < 0 || sizes[p] > most || sizes[p] & (width - 1)) return GEMMGEN_BAD_SIZE;
  return 0;
}

static inline int gg_check_halves(const int64_t *halves, const int64_t *sizes, int64_t count) {
  for (int64_t p = 0; !GG_ON_A_CARD && halves && p < count; p++)
    if (halves[p] != sizes[p] / 2) return GEMMGEN_BAD_SIZE;
  return 0;
}

static inline int64_t gg_integer(const void *entries, int element, int64_t place) {
  return element == 4 ? ((const int32_t *)entries)[place] : ((const int64_t *)entries)[place];
}

/* Checks offsets, which `must_rise`, or counts. */
static inline int gg_check_cuts(const void *ends, int element, int64_t count, int64_t total,
                                int must_rise) {
  for (int64_t p = 0, start = 0; !GG_ON_A_CARD && p < count; p++) {
    int64_t end = gg_integer(ends, element, p);
    if (end < start || end > total) return GEMMGEN_BAD_OFFSETS;
    start = must_rise ? end : 0;
  }
  return 0;
}

/* Each product of a grouped call has its segment's size. */
static inline int gg_check_members(const void *ends, int element, int64_t count,
                                   const int64_t *sizes, const int64_t *of_products) {
  for (int64_t p = 0, member = 0; !GG_ON_A_CARD && p < count; p++)
    for (; member < gg_integer(ends, element, p); member++)
      if (of_products[member] != sizes[p]) return GEMMGEN_BAD_SIZE;
  return 0;
}

/* Each entry picks a row of x, or with -1 none. An output's pick none twice. */
static inline int gg_check_index(const gg_operand *index, const gg_operand *x) {
  if (GG_ON_A_CARD || gg_is_empty(index)) return 0;
  int64_t rows = x->sizes[x->taken - 1], count = 1;
  for (int i = 0; i < index->rank; i++) count *= index->strides[i] ? index->sizes[i] : 1;
  unsigned char *seen = x->is_output ? calloc(rows / 8 + 1, 1) : 0;
  int status = x->is_output && count < x->picks ? GEMMGEN_BAD_STRIDE : 0;
  for (int64_t number = 0; number < count && !status; number++) {
    int64_t place = 0, rest = number;
    for (int i = 0; i < index->rank; i++)
      if (index->strides[i]) place += rest % index->sizes[i] * index->strides[i], rest /= index->sizes[i];
    int64_t row = gg_integer(index->address, index->element, place);
    if (row < -1 || row >= rows || (seen && row >= 0 && seen[row / 8] >> row % 8 & 1))
      status = GEMMGEN_BAD_OFFSETS;
    else if (seen && row >= 0)
      seen[row / 8] |= 1 << row % 8;
  }
  free(seen);
  return status;
}
