/* NVIDIA's intrinsics, from the PTX ISA's sections on each instruction and its "Matrix Fragments".
 * Nothing here comes from the compiler's atoms, so that one mistake cannot hide in both. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "formats.h"
#include "shared_memory.h"

enum { WARP = 32, MOST_COPIES = 512 };

#define EACH_LANE for (int lane = 0; lane < WARP; lane++)

INTRINSIC(nvvm_read_ptx_sreg_tid_x) { out->word = thread_number; }
INTRINSIC(nvvm_read_ptx_sreg_ctaid_x) { out->word = block_number; }
INTRINSIC(nvvm_read_ptx_sreg_nctaid_x) { out->word = grid_size; }
COLLECTIVE(nvvm_bar_warp_sync) {}

COLLECTIVE(nvvm_shfl_sync_idx_i32) {
  EACH_LANE lanes[lane].out->word = lanes[lanes[lane].in[2].word % WARP].in[1].word;
}

COLLECTIVE(nvvm_vote_ballot_sync) {
  uint32_t votes = 0;
  EACH_LANE votes |= (lanes[lane].in[1].word & 1) << lane;
  EACH_LANE lanes[lane].out->word = votes;
}

/* The ISA promises only the same lane every time. This one runs neither first nor last. */
COLLECTIVE(nvvm_elect_sync) {
  enum { LEADER = 13 };
  if (lanes->in->word != UINT32_MAX) fail("the lane runner elects only among a whole warp");
  EACH_LANE lanes[lane].out[0].word = LEADER, lanes[lane].out[1].word = lane == LEADER;
}

/* To nearest, and ties away from zero. */
INTRINSIC(nvvm_f2tf32_rna) { out->word = in->word + (isfinite(in->single) ? 0x1000 : 0) & ~0x1FFF; }

INTRINSIC(nvvm_div_full) { out->single = in[0].single / in[1].single; }
INTRINSIC(nvvm_saturate_f) { out->single = in->single > 0 ? (in->single < 1 ? in->single : 1) : 0; }
static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }
INTRINSIC(nvvm_ex2_approx_ftz_f32) { out->single = flushed(exp2f(in->single)); }
INTRINSIC(nvvm_rcp_approx_ftz_f) { out->single = flushed(1 / flushed(in->single)); }

/* Rounded down. A double holds the product exactly, and the sum nearly so. */
INTRINSIC(nvvm_fma_f32) {
  if (in[3].word != 3) fail("fma has another rounding than down");
  double exact = (double)in[0].single * in[1].single + in[2].single;
  out->single = (float)exact > exact ? nextafterf(exact, -INFINITY) : exact;
}

INTRINSIC(nvvm_prmt) {
  uint64_t bytes = (uint64_t)in[1].word << 32 | in[0].word;
  out->word = 0;
  for (int i = 0; i < 4; i++) {
    uint32_t choice = in[2].word >> 4 * i, byte = bytes >> 8 * (choice & 7) & 255;
    out->word |= (choice & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
}

/* A copy spoils its destination at once, and arrives as late as it may. */
static struct {
  struct {
    char *place, bytes[16];
    int width, group, number;
  } copies[MOST_COPIES];
  int count, open_group, started;
} pending[MOST_THREADS];

void start_async_copy(int thread, char *place, const char *source, int width, uint32_t valid) {
  __auto_type own = pending + thread;
  if (((uintptr_t)place | (uintptr_t)source) % width) fail("a copy has a misaligned address");
  if (valid > width) fail("cp.async has a source larger than its copy");
  if (own->count == MOST_COPIES) fail("too many copies are in flight");
  __auto_type copy = own->copies + own->count++;
  copy->place = place, copy->width = width, copy->group = own->open_group;
  copy->number = own->started++;
  memcpy(memset(copy->bytes, 0, width), source, valid);
  memset(copy->place, 0xFF, width);
}

static void start_own_copy(const Slot *in, int width, uint32_t valid) {
  start_async_copy(thread_rank, in[0].address, in[1].address, width, valid);
}

#define COPY(cache, width)                                                                 \
  INTRINSIC(nvvm_cp_async_##cache##_shared_global_##width) { start_own_copy(in, width, width); } \
  INTRINSIC(nvvm_cp_async_##cache##_shared_global_##width##_s) { start_own_copy(in, width, in[2].word); }
COPY(ca, 4)
COPY(ca, 8)
COPY(cg, 16)

INTRINSIC(nvvm_cp_async_commit_group) { pending[thread_rank].open_group++; }

static void finish_copies(int thread, int groups, int started) {
  __auto_type own = pending + thread;
  int kept = 0;
  for (__auto_type copy = own->copies; copy < own->copies + own->count; copy++)
    if (copy->group < groups || copy->number < started) {
      memcpy(copy->place, copy->bytes, copy->width);
      note_arrived_copy((uintptr_t)copy->place);
    } else {
      own->copies[kept++] = *copy;
    }
  own->count = kept;
}

INTRINSIC(nvvm_cp_async_wait_group) {
  finish_copies(thread_rank, pending[thread_rank].open_group - (int)in->word, 0);
}

void finish_first_copies(int thread, int count) { finish_copies(thread, INT_MIN, count); }

INTRINSIC(nvvm_cp_async_mbarrier_arrive_noinc_shared) {
  arrive_after_copies(in->word, pending[thread_rank].started);
}

/* Copies that an earlier block left would land in this one's memory. */
ON(CLUSTER_START) {
  for (int thread = 0; thread < cluster_size * block_size; thread++) pending[thread].count = 0;
}

/* Lanes 8i to 8i + 7 give the rows of matrix i. Four lanes in a row receive one row of each. */
static void load_matrices(const Call *lanes, int is_transposed) {
  EACH_LANE if (lanes[lane].in->bits % 16) fail("ldmatrix has a misaligned row");
  EACH_LANE for (int matrix = 0; matrix < 4; matrix++) for (int i = 0; i < 2; i++) {
    int row = lane / 4, column = lane % 4 * 2 + i;
    const uint16_t *source = (uint16_t *)lanes[8 * matrix + (is_transposed ? column : row)].in->address;
    lanes[lane].out[matrix].halves[i] = source[is_transposed ? row : column];
  }
}
COLLECTIVE(nvvm_ldmatrix_sync_aligned_m8n8_x4_b16) { load_matrices(lanes, 0); }
COLLECTIVE(nvvm_ldmatrix_sync_aligned_m8n8_x4_trans_b16) { load_matrices(lanes, 1); }

/* The same layout, the other way. */
static void store_matrices(const Call *lanes, int is_transposed) {
  uint16_t *rows[WARP];
  EACH_LANE {
    uint32_t address = lanes[lane].in->word;
    if (address % UNIT) fail("stmatrix has a misaligned row");
    rows[lane] = (uint16_t *)shared_bytes_at(address, UNIT);
    note_ordinary_write(address);
  }
  EACH_LANE for (int matrix = 0; matrix < 4; matrix++) for (int i = 0; i < 2; i++) {
    int row = lane / 4, column = lane % 4 * 2 + i;
    rows[8 * matrix + (is_transposed ? column : row)][is_transposed ? row : column] =
        lanes[lane].in[1 + matrix].halves[i];
  }
}
COLLECTIVE(nvvm_stmatrix_sync_aligned_m8n8_x4_b16) { store_matrices(lanes, 0); }
COLLECTIVE(nvvm_stmatrix_sync_aligned_m8n8_x4_trans_b16) { store_matrices(lanes, 1); }

/* Element i of the fragment that starts at these registers. */
static double element(Type type, const Slot *registers, int i) {
  if (type == F64) return registers[i].real;
  if (type == TF32) return tf32_value(registers[i].word);
  return half_value(type, registers[i / 2].halves[i % 2]);
}

static void mma(const Call *lanes, Type type, int m, int k) {
  int in_a = m * k / WARP, in_b = k * 8 / WARP, in_c = m * 8 / WARP, packed = type <= BF16 ? 2 : 1;
  double a[16][16], b[16][8];
  EACH_LANE {
    int group = lane >> 2, member = lane % 4;
    const Slot *registers = lanes[lane].in;
    for (int i = 0; i < in_a; i++)
      if (packed == 2)
        a[i < 2 || (4 <= i && i < 6) ? group : group + 8][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] =
            element(type, registers, i);
      else
        a[i == 0 || i == 2 ? group : group + 8][i < 2 ? member : member + 4] = element(type, registers, i);
    for (int i = 0; i < in_b; i++)
      b[packed == 2 ? member * 2 + (i & 1) + (i < 2 ? 0 : 8) : member + 4 * i][group] =
          element(type, registers + in_a / packed, i);
  }
  EACH_LANE for (int i = 0; i < in_c; i++) {
    int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
    Slot c = lanes[lane].in[(in_a + in_b) / packed + i];
    double sum = type == F64 ? c.real : c.single;
    for (int step = 0; step < k; step++) sum += a[row][step] * b[step][column];
    lanes[lane].out[i] = type == F64 ? (Slot){.real = sum} : (Slot){.single = sum};
  }
}
COLLECTIVE(nvvm_mma_m16n8k16_row_col_f32_f32) { mma(lanes, F16, 16, 16); }
COLLECTIVE(nvvm_mma_m16n8k16_row_col_bf16) { mma(lanes, BF16, 16, 16); }
COLLECTIVE(nvvm_mma_m16n8k8_row_col_tf32) { mma(lanes, TF32, 16, 8); }
COLLECTIVE(nvvm_mma_m16n8k4_row_col_f64) { mma(lanes, F64, 16, 4); }
COLLECTIVE(nvvm_mma_m16n8k8_row_col_f64) { mma(lanes, F64, 16, 8); }
COLLECTIVE(nvvm_mma_m8n8k4_row_col_f64) { mma(lanes, F64, 8, 4); }

static void byte_mma(const Call *lanes, Type of_a, Type of_b) {
  double a[16][32], b[32][8];
  EACH_LANE {
    int group = lane >> 2, member = lane % 4;
    const Slot *in = lanes[lane].in;
    for (int i = 0; i < 16; i++)
      a[i < 4 || (8 <= i && i < 12) ? group : group + 8][member * 4 + (i & 3) + (i < 8 ? 0 : 16)] =
          byte_value(of_a, in[i / 4].word >> i % 4 * 8);
    for (int i = 0; i < 8; i++)
      b[member * 4 + (i & 3) + (i < 4 ? 0 : 16)][group] = byte_value(of_b, in[4 + i / 4].word >> i % 4 * 8);
  }
  EACH_LANE for (int i = 0; i < 4; i++) {
    int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
    Slot c = lanes[lane].in[6 + i];
    double sum = of_a == S8 ? (double)(int32_t)c.word : c.single;
    for (int step = 0; step < 32; step++) sum += a[row][step] * b[step][column];
    lanes[lane].out[i].word = of_a == S8 ? (int64_t)sum : truncated_sum(sum);
  }
}
COLLECTIVE(nvvm_mma_m16n8k32_row_col_s8) { byte_mma(lanes, S8, S8); }
COLLECTIVE(nvvm_mma_m16n8k32_row_col_f32_e4m3_e4m3_f32) { byte_mma(lanes, E4M3, E4M3); }
COLLECTIVE(nvvm_mma_m16n8k32_row_col_f32_e4m3_e5m2_f32) { byte_mma(lanes, E4M3, E5M2); }
COLLECTIVE(nvvm_mma_m16n8k32_row_col_f32_e5m2_e4m3_f32) { byte_mma(lanes, E5M2, E4M3); }
COLLECTIVE(nvvm_mma_m16n8k32_row_col_f32_e5m2_e5m2_f32) { byte_mma(lanes, E5M2, E5M2); }

/* By search: the nearest finite number, and of two the even one. */
static uint32_t to_fp8(Type type, float x) {
  if (isnan(x)) return 127;
  uint32_t code = 0;
  while (isfinite(byte_value(type, code + 1))) {
    double middle = (byte_value(type, code) + byte_value(type, code + 1)) / 2;
    if (fabs(x) < middle || (fabs(x) == middle && code % 2 == 0)) break;
    code++;
  }
  return code | (signbit(x) ? 128 : 0);
}
INTRINSIC(nvvm_ff_to_e4m3x2_rn) { out->word = to_fp8(E4M3, in[0].single) << 8 | to_fp8(E4M3, in[1].single); }
INTRINSIC(nvvm_ff_to_e5m2x2_rn) { out->word = to_fp8(E5M2, in[0].single) << 8 | to_fp8(E5M2, in[1].single); }

/* Every e4m3 number is zero, NaN or a normal float16. */
INTRINSIC(nvvm_e4m3x2_to_f16x2_rn) {
  for (int i = 0; i < 2; i++) {
    Slot x = {.single = byte_value(E4M3, in->halves[0] >> 8 * i)};
    uint32_t size = isnan(x.single) ? 0x7FFF : x.single ? (x.word >> 13 & 0x3FFFF) - (112 << 10) : 0;
    out->halves[i] = x.word >> 16 & 0x8000 | size;
  }
}
