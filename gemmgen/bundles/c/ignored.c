/* BLAS's rules: A and B may be NULL where alpha is 0, and C where beta is. */

/* With a k of 0, a factor's table is all that is read of it. This has a kernel read a word of the
 * output's instead, and take one address and no strides for all problems. */
static inline void gg_replace_table(gg_operand *x, const gg_operand *out) {
  x->address = out->address, x->offset = 0, x->is_replaced = 1;
  x->stride_columns[0] = x->stride_columns[1] = 0;
}

/* A kernel reads C whatever beta is. */
static inline void gg_read_the_output(gg_operand *c, const gg_operand *out) {
  c->address = out->address, c->offset = out->offset;
  memcpy(c->strides, out->strides, sizeof c->strides);
  memcpy(c->stride_columns, out->stride_columns, sizeof c->stride_columns);
}

/* Where C does not lie as the output does, one row of borrowed memory stands for all of C's. The
 * call puts its address in the slot. A card's groups may have rows of any length, so keep theirs. */
static inline void gg_read_one_row(gg_operand *c, const gg_operand *out, int64_t *v, int slot,
                                   int is_a_call) {
  int64_t length = c->unit < 0 ? 1 : c->sizes[c->unit];
  if (c->is_grouped && c->unit >= 0) {
    const int64_t *lengths = c->size_columns[c->unit];
    if (GG_ON_A_CARD || !lengths) return;
    length = 0;
    for (int64_t p = 0; is_a_call && p < v[GG_count]; p++) length = gg_most(length, lengths[p]);
  }
  v[GG_row_slot] = slot;
  v[GG_row_bytes] = gg_times(length, c->element) + GG_WIDEST_ACCESS;
  memset(c->strides, 0, sizeof c->strides);
  if (c->is_table) gg_replace_table(c, out);
  else c->address = (const void *)GG_WIDEST_ACCESS;
}
