/* wgmma, from the PTX ISA's "Asynchronous Warpgroup Level Matrix Multiply-Accumulate".
 *
 * Each warp computes its own 16 of the 64 rows. It reads the operands and writes the accumulators
 * only when it waits for their group, and every other warp has gone as far as it can. */
#include <string.h>

#include "formats.h"
#include "shared_memory.h"

enum { WARP = 32, WARPS_IN_GROUP = 4, ROWS = 16, MOST_COLUMNS = 256, DEPTH_BYTES = 32 };
enum { MOST_IN_FLIGHT = 128 };

/* The arguments, as `inline_ptx.py` gives them. The accumulators are some of the thread's
 * REGISTERS, and NUMBERS lists which. */
enum { REGISTERS, NUMBERS, COLUMNS, DEPTH, TYPE_A, TYPE_B, DESCRIPTOR_A, DESCRIPTOR_B };
enum { SCALE_D = DESCRIPTOR_B + 1, SCALE_A, SCALE_B, TRANSPOSE_A, TRANSPOSE_B };

/* `count` rows of A or columns of B, from the `first`. */
typedef struct {
  Type type;
  uint32_t start, leading_offset, stride_offset, span;
  bool is_k_major;
  int first, count;
} Operand;

typedef struct {
  bool are_given;
  uint32_t words[WARP][4];
} RowsInRegisters;

typedef struct {
  Operand a, b;
  RowsInRegisters rows;
  const int32_t *numbers;
  bool accumulates;
  int sign, group;
} Product;

typedef struct {
  Product products[MOST_IN_FLIGHT];
  uint32_t *registers[WARP];
  RowsInRegisters next_rows;
  int count, open_group;
  bool is_fenced;
  /* A hash of all the wgmmas that it has started. */
  uint64_t history;
} Warp;

static Warp warps[MOST_THREADS / WARP];

static Warp *own_warp(void) { return warps + thread_rank / WARP; }

ON(CLUSTER_START) {
  for (Warp *warp = warps; warp < warps + cluster_size * block_size / WARP; warp++)
    warp->count = warp->open_group = warp->history = warp->is_fenced = 0;
}

ON(BLOCK_EXIT) {
  const Warp *own = warps + block_rank * block_size / WARP;
  for (int i = 0; i < block_size / WARP; i++) {
    if (own[i].count) fail("the block exits with a wgmma of warp %d in flight", i);
    if (own[i].history != own[i - i % WARPS_IN_GROUP].history)
      fail("the warps of warpgroup %d ran different wgmmas", i / WARPS_IN_GROUP);
  }
}

static int element_size(Type type) { return type == TF32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }

static Operand operand(uint64_t descriptor, Type type, bool is_transposed, int first, int count) {
  static const uint32_t SPANS[] = {UNIT, 128, 64, 32};
  if (descriptor >> 49 & 7) fail("the lane runner has no base offset in a matrix descriptor");
  if (descriptor & 0x3FF1C000C000C000) fail("a matrix descriptor has reserved bits set");
  if (is_transposed && element_size(type) != 2) fail("wgmma transposes only 16-bit types");
  return (Operand){type,
                   .start = in_own_block((descriptor & 0x3FFF) << 4),
                   .leading_offset = (descriptor >> 16 & 0x3FFF) << 4,
                   .stride_offset = (descriptor >> 32 & 0x3FFF) << 4,
                   .span = SPANS[descriptor >> 62],
                   .is_k_major = !is_transposed,
                   .first = first,
                   .count = count};
}

/* The ISA's canonical layouts. A unit holds adjacent elements along the major axis: this is unit
 * `major` along that, at element `minor` of the other. */
static uint32_t unit_address(const Operand *x, uint32_t major, uint32_t minor) {
  uint32_t offset = minor % 8 * x->span, in_span = x->span / UNIT;
  if (x->is_k_major)
    offset += minor / 8 * x->stride_offset + major * (in_span > 1 ? UNIT : x->leading_offset);
  else if (in_span > 1)
    offset += minor / 8 * x->stride_offset + major / in_span * x->leading_offset + major % in_span * UNIT;
  else
    offset += minor / 8 * x->leading_offset + major * x->stride_offset;
  return swizzled(x->start + offset, x->span);
}

/* A unit's address, and the row or column and the k of its first element. */
typedef void Visit(const Operand *x, uint32_t address, int line, int k, void *context);

static inline void visit_each_unit(const Operand *x, Visit *visit, void *context) {
  int in_unit = UNIT / element_size(x->type), depth = DEPTH_BYTES / element_size(x->type);
  if (x->is_k_major)
    for (int line = 0; line < x->count; line++)
      for (int unit = 0; unit < DEPTH_BYTES / UNIT; unit++)
        visit(x, unit_address(x, unit, x->first + line), line, unit * in_unit, context);
  else
    for (int line = 0; line < x->count; line += in_unit)
      for (int k = 0; k < depth; k++)
        visit(x, unit_address(x, (x->first + line) / in_unit, k), line, k, context);
}

static void hold_unit(const Operand *x, uint32_t address, int line, int k, void *context) {
  start_reading("a wgmma", address, UNIT);
}

/* By k, and then by row or column. */
typedef float Values[DEPTH_BYTES][MOST_COLUMNS + 8];
static float value_tables[TYPES][1 << 16];

__attribute__((constructor)) static void fill_value_tables(void) {
  for (int bits = 0; bits < 1 << 16; bits++)
    for (Type type = F16; type <= BF16; type++) value_tables[type][bits] = half_value(type, bits);
  for (int bits = 0; bits < 1 << 8; bits++)
    for (Type type = S8; type <= E5M2; type++) value_tables[type][bits] = byte_value(type, bits);
}

static void read_unit(const Operand *x, uint32_t address, int line, int k, void *values) {
  const void *unit = shared_bytes_at(address, UNIT);
  const float *table = value_tables[x->type];
  float *first = &(*(Values *)values)[k][line];
  int step = x->is_k_major ? sizeof(Values) / DEPTH_BYTES / sizeof(float) : 1;
  if (x->type == TF32)
    for (int i = 0; i < UNIT / 4; i++) first[i * step] = tf32_value(((const uint32_t *)unit)[i]);
  else if (element_size(x->type) == 2)
    for (int i = 0; i < UNIT / 2; i++) first[i * step] = table[((const uint16_t *)unit)[i]];
  else
    for (int i = 0; i < UNIT; i++) first[i * step] = table[((const uint8_t *)unit)[i]];
  end_reading(address, UNIT);
}

/* A lane has the row of its four lanes and the row 8 below, at its own word of k and then 4 words
 * further. A word of halves has the earlier k in its low bits. */
static void read_registers(const RowsInRegisters *rows, Type type, Values values) {
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      int place = lane % 4 + i / 2 * 4, row = lane / 4 + i % 2 * 8;
      uint32_t word = rows->words[lane][i];
      if (type == TF32) values[place][row] = tf32_value(word);
      else
        for (int half = 0; half < 2; half++)
          values[2 * place + half][row] = value_tables[type][word >> 16 * half & 0xFFFF];
    }
}

/* One instruction's sum of int8 products is exact in a float. */
static inline uint32_t accumulated(const Product *product, uint32_t before, float sum) {
  if (!product->accumulates) before = 0;
  if (product->a.type == S8) return before + (int32_t)sum;
  Slot total = {.single = (Slot){.word = before}.single + product->sign * sum};
  return element_size(product->a.type) == 1 ? truncated_sum(total.single) : total.word;
}

/* Of each 8 columns a lane has four accumulators: two adjacent columns, chosen by its place among
 * four lanes, in the row of those four and in the row 8 below. */
static void multiply(const Warp *warp, const Product *product) {
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  static Values a, b;
  if (product->rows.are_given) read_registers(&product->rows, product->a.type, a);
  else visit_each_unit(&product->a, read_unit, a);
  visit_each_unit(&product->b, read_unit, b);
  int depth = DEPTH_BYTES / element_size(product->a.type);
  for (int left = 0; left < product->b.count; left += 8)
    for (int row = 0; row < ROWS / 2; row++) {
      Four upper_left = {0}, upper_right = {0}, lower_left = {0}, lower_right = {0};
      for (int k = 0; k < depth; k++) {
        const Four *columns = (const Four *)&b[k][left];
        upper_left += a[k][row] * columns[0], upper_right += a[k][row] * columns[1];
        lower_left += a[k][row + 8] * columns[0], lower_right += a[k][row + 8] * columns[1];
      }
      union {
        Four vectors[4];
        float at[2][8];
      } sums = {{upper_left, upper_right, lower_left, lower_right}};
      for (int member = 0; member < 4; member++)
        for (int i = 0; i < 4; i++) {
          uint32_t *own = warp->registers[4 * row + member] + product->numbers[left / 2 + i];
          *own = accumulated(product, *own, sums.at[i / 2][2 * member + i % 2]);
        }
    }
}

static void check_shape(Type a, Type b, int columns, int depth) {
  bool are_fp8 = (a == E4M3 || a == E5M2) && (b == E4M3 || b == E5M2);
  int grain = a == S8 && columns > 32 ? 16 : 8;
  if ((a != b && !are_fp8) || depth * element_size(a) != DEPTH_BYTES || columns % grain ||
      columns > MOST_COLUMNS)
    fail("there is no wgmma m64n%dk%d of these types", columns, depth);
}

COLLECTIVE(nvvm_wgmma_rows_in_registers) {
  RowsInRegisters *rows = &own_warp()->next_rows;
  rows->are_given = true;
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) rows->words[lane][i] = lanes[lane].in[i].word;
}

COLLECTIVE(nvvm_wgmma_mma_async) {
  const Slot *in = lanes->in;
  Warp *warp = own_warp();
  if (block_size % (WARPS_IN_GROUP * WARP)) fail("wgmma needs whole warpgroups");
  if (!warp->is_fenced) fail("no wgmma.fence stands between a wgmma and its registers' last use");
  if (warp->count == MOST_IN_FLIGHT) fail("too many wgmmas are in flight");
  check_shape(in[TYPE_A].word, in[TYPE_B].word, in[COLUMNS].word, in[DEPTH].word);
  for (int lane = 0; lane < WARP; lane++) {
    const Slot *own = lanes[lane].in;
    if (own[NUMBERS].bits != in[NUMBERS].bits || own[DESCRIPTOR_A].bits != in[DESCRIPTOR_A].bits ||
        own[DESCRIPTOR_B].bits != in[DESCRIPTOR_B].bits)
      fail("the lanes of a warp run different wgmmas");
    warp->registers[lane] = (uint32_t *)own[REGISTERS].address;
  }
  int top = thread_number / WARP % WARPS_IN_GROUP * ROWS;
  Product *product = warp->products + warp->count++;
  *product = (Product){
      operand(in[DESCRIPTOR_A].bits, in[TYPE_A].word, in[TRANSPOSE_A].word, top, ROWS),
      operand(in[DESCRIPTOR_B].bits, in[TYPE_B].word, in[TRANSPOSE_B].word, 0, in[COLUMNS].word),
      .rows = warp->next_rows,
      .numbers = (const int32_t *)in[NUMBERS].address,
      .accumulates = in[SCALE_D].word,
      .sign = in[SCALE_A].integers[0] * in[SCALE_B].integers[0],
      .group = warp->open_group};
  warp->next_rows.are_given = false;
  if (!product->rows.are_given) visit_each_unit(&product->a, hold_unit, 0);
  else if (element_size(product->a.type) == 1) fail("the lane runner takes no bytes from registers");
  visit_each_unit(&product->b, hold_unit, 0);
  for (int i = DESCRIPTOR_A; i <= DESCRIPTOR_B; i++) warp->history = 31 * warp->history + in[i].bits;
}

COLLECTIVE(nvvm_wgmma_fence_sync_aligned) { own_warp()->is_fenced = true; }
COLLECTIVE(nvvm_wgmma_commit_group_sync_aligned) { own_warp()->open_group++; }

static int products_due(const Warp *warp, int spared_groups) {
  int due = 0;
  while (due < warp->count && warp->products[due].group < warp->open_group - spared_groups) due++;
  return due;
}

static void finish_groups(const Call *lanes) {
  Warp *warp = own_warp();
  int due = products_due(warp, lanes->in->word);
  for (int i = 0; i < due; i++) multiply(warp, warp->products + i);
  memmove(warp->products, warp->products + due, (warp->count -= due) * sizeof(Product));
  /* With nothing in flight, other instructions are free to use the accumulators. */
  if (!warp->count) warp->is_fenced = false;
}

INTRINSIC(nvvm_wgmma_wait_group_sync_aligned) {
  if (products_due(own_warp(), in->word)) linger();
  join_warp(finish_groups, in, out);
}
