
/* Link one of bundle_cuda.c, bundle_hip.c and bundle_cpu.c. Strides and offsets count elements,
 * or bytes where two elements share one.
 *
 * A plan's function picks a kernel and launches it on the stream, a CUstream or hipStream_t of the
 * current device, or NULL on the CPU. It returns 0, a gemmgen_status, or the driver's own error,
 * which is positive. name_workspace gives the bytes that the fastest kernel wants for the same
 * arguments, or 0 if they are wrong. Both may be called from many threads.
 *
 * As in BLAS, a and b may be NULL where alpha is 0, and c where beta is, as may their tables' entries.
 *
 * With a gemmgen_status, nothing was written. What tables, sizes, offsets, counts and indices hold is
 * checked on the CPU, and not on a card, where the host would have to wait for it.
 */

#include <stddef.h>
#include <stdint.h>

#ifndef GEMMGEN_STATUS
#define GEMMGEN_STATUS
enum gemmgen_status {
  GEMMGEN_WRONG_STRUCT = -1, /* args is NULL, or its size is not this header's */
  GEMMGEN_BAD_SIZE = -2,     /* a size is negative or above 2^31 - 1, with a gate n is odd, as
                                is a size along which elements share bytes, edited IR would leave
                                an operand, or a reduction or batch_invariant lacks its workspace */
  GEMMGEN_BAD_POINTER = -3,  /* one that is needed is NULL, or on a card is misaligned */
  GEMMGEN_BAD_STRIDE = -4,   /* an output overlaps itself */
  GEMMGEN_WRONG_CHIP = -5,   /* the plan has no kernel for this device */
  GEMMGEN_BAD_OFFSETS = -6,  /* offsets, which are the groups' ends, fall; they, a count or an index
                                pass the operand's end; or an output's index repeats */
  GEMMGEN_OVERLAP = -7,      /* an output overlaps another operand, or its table's next entry */
  GEMMGEN_BAD_ZERO_POINT = -8 /* one that is an integer is not from 0 to 255 */
};
#endif
