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
