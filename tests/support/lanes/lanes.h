/* What the scheduler offers to the stand-ins for a vendor's intrinsics. */
#include <stdint.h>

/* One argument or result of an intrinsic. */
typedef union {
  uint64_t bits;
  uint32_t word;
  uint8_t bytes[32];
  uint16_t halves[16];
  int32_t integers[8];
  float single, singles[8];
  double real, reals[4];
  char *address;
} Slot;

typedef struct {
  const Slot *in;
  Slot *out;
} Call;

/* Runs once all lanes of a warp have arrived, with each lane's call. */
typedef void Collective(const Call *lanes);

enum { MOST_THREADS = 1024 };
extern int thread_number, block_number, warp_size;

void join_warp(Collective *collective, const Slot *in, Slot *out);
void join_block(void);
void fail(const char *reason);

#define INTRINSIC(name) void name(const Slot *in, Slot *out)
#define COLLECTIVE(name)                                \
  static void whole_##name(const Call *lanes);          \
  INTRINSIC(name) { join_warp(whole_##name, in, out); } \
  static void whole_##name(const Call *lanes)
