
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
