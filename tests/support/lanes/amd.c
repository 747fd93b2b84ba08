/* AMD's intrinsics. docs/amd.md names the manual, or other source, that each one follows.
 * Nothing here comes from the compiler's atoms, so that one mistake cannot hide in both. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "lanes.h"

#define EACH_LANE for (int lane = 0; lane < warp_size; lane++)

/* The same instructions take the FNUZ formats on gfx942, and the OCP ones on later chips. */
int fp8_is_fnuz;

INTRINSIC(amdgcn_workitem_id_x) { out->word = thread_number; }
INTRINSIC(amdgcn_workgroup_id_x) { out->word = block_number; }
INTRINSIC(amdgcn_s_barrier) { join_block(); }
INTRINSIC(amdgcn_sched_barrier) {}
COLLECTIVE(amdgcn_wave_barrier) {}

COLLECTIVE(amdgcn_ds_bpermute) {
  EACH_LANE lanes[lane].out->word = lanes[lanes[lane].in[0].word / 4 % warp_size].in[1].word;
}

static void read_lane(const Call *lanes) {
  uint32_t source = lanes[0].in[1].word;
  EACH_LANE if (lanes[lane].in[1].word != source) return fail("readlane's lane is not uniform");
  EACH_LANE lanes[lane].out->bits = lanes[source % warp_size].in[0].bits;
}
COLLECTIVE(amdgcn_readlane_i32) { read_lane(lanes); }
COLLECTIVE(amdgcn_readlane_i64) { read_lane(lanes); }

COLLECTIVE(amdgcn_readfirstlane_i32) { EACH_LANE lanes[lane].out->word = lanes[0].in->word; }
COLLECTIVE(amdgcn_readfirstlane_i64) { EACH_LANE lanes[lane].out->bits = lanes[0].in->bits; }

static void ballot(const Call *lanes, int size) {
  if (size != warp_size) return fail("a ballot is not as wide as the wave");
  uint64_t votes = 0;
  EACH_LANE votes |= (uint64_t)(lanes[lane].in->bytes[0] & 1) << lane;
  EACH_LANE lanes[lane].out->bits = votes;
}
COLLECTIVE(amdgcn_ballot_i32) { ballot(lanes, 32); }
COLLECTIVE(amdgcn_ballot_i64) { ballot(lanes, 64); }

/* A descriptor's base has 48 bits. Its size is kept above those, in units of 64 KiB. */
enum { BASE_BITS = 48, SIZE_UNIT = 1 << 16 };
/* Fields of its last word. Bit 24 has no meaning on RDNA 3, and on RDNA 4 it compresses stores. */
enum { CDNA_FORMAT = 0xF << 15, RDNA_FORMAT = 0x3F << 12, BIT_24 = 1 << 24, RAW_BOUNDS = 3 << 28 };

/* With no format a buffer is unbound, and gives zeros. Other fields would add a lane's number to
 * its address, check bounds in another way, or make the buffer an image. */
static bool is_of_plain_bytes(uint32_t flags) {
  if (warp_size == 64) return flags & CDNA_FORMAT && !(flags & ~CDNA_FORMAT);
  return flags & RDNA_FORMAT && (flags & ~(RDNA_FORMAT | BIT_24)) == RAW_BOUNDS;
}

INTRINSIC(amdgcn_make_buffer_rsrc_p8_p1_i32) {
  if (!is_of_plain_bytes(in[3].word)) fail("a descriptor is not one of plain bytes");
  if (in[1].halves[0] || in[2].word % SIZE_UNIT)
    fail("a descriptor has a stride or a size that is not modelled");
  out->bits = in[0].bits % (1ull << BASE_BITS) | (uint64_t)in[2].word / SIZE_UNIT << BASE_BITS;
}

/* Both offsets are unsigned. Past its size a buffer gives zeros, but the scalar offset counts for
 * that on RDNA 3 and not on CDNA, so no kernel may depend on it. */
static const char *in_buffer(const Call *lanes, int lane, int own_slot) {
  const Slot *in = lanes[lane].in;
  uint64_t offset = (uint64_t)in[own_slot].word + in[own_slot + 1].word;
  if (in->bits != lanes->in->bits || in[own_slot + 1].word != lanes->in[own_slot + 1].word)
    fail("a buffer load's descriptor or scalar offset is not uniform");
  if (offset + 16 > (in->bits >> BASE_BITS) * SIZE_UNIT) fail("a load passes its buffer's end");
  /* The hardware may drop the two lowest bits, with no fault. */
  if ((in->bits + offset) % 4) fail("a buffer load is misaligned");
  return (const char *)(in->bits % (1ull << BASE_BITS) + offset);
}

COLLECTIVE(amdgcn_raw_ptr_buffer_load_v4i32) {
  EACH_LANE memcpy(lanes[lane].out, in_buffer(lanes, lane, 1), 16);
}

/* M0 holds one address in shared memory for the wave, and the lanes' places follow one another. */
static void load_to_shared(const Call *lanes, int lane, const char *source, int offset_slot) {
  const Slot *in = lanes[lane].in;
  if (in[1].bits != lanes->in[1].bits) fail("the place of a load to shared memory is not uniform");
  if (in[2].word != 16 || in[offset_slot].word) fail("this load to shared memory is not modelled");
  start_async_copy(thread_rank + lane, in[1].address + 16 * lane, source, 16, 16);
}
COLLECTIVE(amdgcn_global_load_async_lds) {
  EACH_LANE load_to_shared(lanes, lane, lanes[lane].in->address, 3);
}
COLLECTIVE(amdgcn_raw_ptr_buffer_load_async_lds) {
  EACH_LANE load_to_shared(lanes, lane, in_buffer(lanes, lane, 3), 5);
}

/* On gfx9, vmcnt is in bits 0 to 3, 14 and 15. */
INTRINSIC(amdgcn_s_waitcnt) {
  if (!(in->word & 0xC00F)) finish_first_copies(thread_rank, INT_MAX);
}

/* Every 16 lanes read 4 rows of 16 halves, four lanes to a row, and each gets a column. All lanes
 * must be active, as in any collective. */
COLLECTIVE(amdgcn_ds_read_tr16_b64_v4i16) {
  EACH_LANE if (lanes[lane].in->bits % 8) fail("a read that transposes is misaligned");
  EACH_LANE for (int row = 0; row < 4; row++) {
    const uint16_t *quad = (uint16_t *)lanes[lane / 16 * 16 + 4 * row + lane % 16 / 4].in->address;
    lanes[lane].out->halves[row] = quad[lane % 4];
  }
}

typedef enum { F16, BF16, F32, F64, I8, U8, FP8, BF8 } Type;

static double small_float(uint32_t bits, int exponent_bits, int fraction_bits, int bias) {
  int exponent = bits >> fraction_bits & (1 << exponent_bits) - 1;
  int fraction = bits & (1 << fraction_bits) - 1;
  double size = exponent ? ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits)
                         : ldexp(fraction, 1 - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

static double half(uint16_t bits) {
  if ((bits & 0x7C00) != 0x7C00) return small_float(bits, 5, 10, 15);
  return bits & 0x3FF ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

static double element(Type type, const Slot *operand, int i) {
  uint8_t byte = operand->bytes[i];
  switch (type) {
    case F16: return half(operand->halves[i]);
    case BF16: return (Slot){.word = (uint32_t)operand->halves[i] << 16}.single;
    case F32: return operand->single;
    case F64: return operand->real;
    case I8: return (int8_t)byte;
    case U8: return byte;
    case FP8:
      if (fp8_is_fnuz) return byte == 0x80 ? NAN : small_float(byte, 4, 3, 8);
      return (byte & 0x7F) == 0x7F ? NAN : small_float(byte, 4, 3, 7);
    default:
      if (fp8_is_fnuz) return byte == 0x80 ? NAN : small_float(byte, 5, 2, 16);
      return half(byte << 8);
  }
}

/* A lane, and an element of its operand. */
typedef struct {
  int lane, item;
} Place;

/* A[i][k] and B[k][i] lie alike. */
typedef Place Factor(int i, int k, int depth);
static Place cdna_factor(int i, int k, int depth) {
  return (Place){16 * (k / (depth / 4)) + i, k % (depth / 4)};
}
static Place rdna3_factor(int i, int k, int depth) { return (Place){i, k}; }
static Place rdna4_halves(int i, int k, int depth) {
  return (Place){16 * (k / 4 % 2) + i, 2 * (2 * (k / 8) + k / 2 % 2) + k % 2};
}
static Place rdna4_bytes(int i, int k, int depth) { return (Place){16 * (k / 8) + i, k % 8}; }

typedef Place Sum(int i, int j);
static Place cdna_sum(int i, int j) { return (Place){16 * (i / 4) + j, i % 4}; }
static Place cdna_double_sum(int i, int j) { return (Place){16 * (i % 4) + j, i / 4}; }
static Place rdna3_sum(int i, int j) { return (Place){16 * i % 32 + j, i / 2}; }
static Place rdna4_sum(int i, int j) { return (Place){16 * (i / 8) + j, i % 8}; }

/* `slots` are the arguments that hold A, B and C. */
static void multiply(const Call *lanes, const int slots[3], Type of_a, Type of_b, int depth,
                     Factor *factor, Sum *sum) {
  double a[16][64], b[16][64];
  for (int i = 0; i < 16; i++)
    for (int k = 0; k < depth; k++) {
      Place place = factor(i, k, depth);
      a[i][k] = element(of_a, lanes[place.lane].in + slots[0], place.item);
      b[i][k] = element(of_b, lanes[place.lane].in + slots[1], place.item);
    }
  if (factor == rdna3_factor)
    for (int i = 0; i < 16; i++)
      for (int side = 0; side < 2; side++)
        if (memcmp(lanes[i].in + slots[side], lanes[i + 16].in + slots[side], of_a < I8 ? 32 : 16))
          return fail("the halves of a wave hold different factors");
  int is_integer = of_a == I8 || of_a == U8;
  for (int i = 0; i < 16; i++)
    for (int j = 0; j < 16; j++) {
      Place place = sum(i, j);
      const Slot *c = lanes[place.lane].in + slots[2];
      Slot *d = lanes[place.lane].out;
      int item = place.item;
      double total = is_integer ? c->integers[item] : of_a == F64 ? c->reals[item] : c->singles[item];
      for (int k = 0; k < depth; k++) total += a[i][k] * b[j][k];
      if (is_integer) d->integers[item] = (int64_t)total;
      else if (of_a == F64) d->reals[item] = total;
      else d->singles[item] = total;
    }
}

static const int FIRST_THREE[] = {0, 1, 2}, AFTER_SIGNS[] = {1, 3, 4};

#define MFMA(name, of_a, of_b, depth)                                                  \
  COLLECTIVE(amdgcn_mfma_##name) {                                                     \
    if (warp_size != 64) return fail("MFMA needs a wave of 64");                       \
    if (lanes->in[3].word | lanes->in[4].word | lanes->in[5].word)                     \
      return fail("MFMA has a modifier");                                              \
    multiply(lanes, FIRST_THREE, of_a, of_b, depth, cdna_factor,                       \
             of_a == F64 ? cdna_double_sum : cdna_sum);                                \
  }
MFMA(f32_16x16x16f16, F16, F16, 16)
MFMA(f32_16x16x16bf16_1k, BF16, BF16, 16)
MFMA(f32_16x16x32_f16, F16, F16, 32)
MFMA(f32_16x16x32_bf16, BF16, BF16, 32)
MFMA(f32_16x16x4f32, F32, F32, 4)
MFMA(f64_16x16x4f64, F64, F64, 4)
MFMA(i32_16x16x16i8, I8, I8, 16)
MFMA(i32_16x16x32_i8, I8, I8, 32)
MFMA(i32_16x16x64_i8, I8, I8, 64)
MFMA(f32_16x16x32_fp8_fp8, FP8, FP8, 32)
MFMA(f32_16x16x32_fp8_bf8, FP8, BF8, 32)
MFMA(f32_16x16x32_bf8_fp8, BF8, FP8, 32)
MFMA(f32_16x16x32_bf8_bf8, BF8, BF8, 32)

#define WMMA(name, of_a, of_b, factor, sum)                          \
  COLLECTIVE(amdgcn_wmma_f32_16x16x16_##name) {                      \
    if (warp_size != 32) return fail("this WMMA needs a wave of 32"); \
    multiply(lanes, FIRST_THREE, of_a, of_b, 16, factor, sum);       \
  }
WMMA(f16_v8f32_v16f16, F16, F16, rdna3_factor, rdna3_sum)
WMMA(bf16_v8f32_v16i16, BF16, BF16, rdna3_factor, rdna3_sum)
WMMA(f16_v8f32_v8f16, F16, F16, rdna4_halves, rdna4_sum)
WMMA(bf16_v8f32_v8i16, BF16, BF16, rdna4_halves, rdna4_sum)
WMMA(fp8_fp8_v8f32_v2i32, FP8, FP8, rdna4_bytes, rdna4_sum)
WMMA(fp8_bf8_v8f32_v2i32, FP8, BF8, rdna4_bytes, rdna4_sum)
WMMA(bf8_fp8_v8f32_v2i32, BF8, FP8, rdna4_bytes, rdna4_sum)
WMMA(bf8_bf8_v8f32_v2i32, BF8, BF8, rdna4_bytes, rdna4_sum)

/* Each factor follows a flag that says whether it is signed. The last flag asks to saturate. */
static void multiply_bytes(const Call *lanes, Factor *factor, Sum *sum) {
  const Slot *in = lanes->in;
  if (in[5].bytes[0] & 1) return fail("WMMA would saturate");
  multiply(lanes, AFTER_SIGNS, in[0].bytes[0] & 1 ? I8 : U8, in[2].bytes[0] & 1 ? I8 : U8, 16, factor, sum);
}
COLLECTIVE(amdgcn_wmma_i32_16x16x16_iu8_v8i32_v4i32) { multiply_bytes(lanes, rdna3_factor, rdna3_sum); }
COLLECTIVE(amdgcn_wmma_i32_16x16x16_iu8_v8i32_v2i32) { multiply_bytes(lanes, rdna4_bytes, rdna4_sum); }

/* No intrinsic: a test puts it before each access to shared memory. It watches the first wave. */
enum { MOST_SITES = 4096 };
int64_t noted_addresses[MOST_SITES][64], noted_counts[MOST_SITES];
INTRINSIC(amdgcn_note) {
  if (block_number || thread_number >= warp_size) return;
  noted_addresses[in[0].word][thread_number] = in[1].bits;
  noted_counts[in[0].word]++;
}
