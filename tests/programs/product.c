/* Reads m, n, k, an element's size, two pitches and two factors. Writes the bundle's `product`. */

#include <stdio.h>
#include <stdlib.h>

#include "bundle.h"

static void *taken(size_t bytes) {
  void *memory = malloc(bytes);
  if (fread(memory, 1, bytes, stdin) != bytes) exit(2);
  return memory;
}

int main(void) {
  const int64_t *head = taken(6 * 8), m = head[0], n = head[1], k = head[2], size = head[3];
  product_args args = {.size = sizeof args, .batch_count = 1, .m = m, .n = n, .k = k, .alpha = 1};
  args.a = taken(m * k * size), args.lda = head[4];
  args.b = taken(k * n * size), args.ldb = head[5];
  args.d = malloc(m * n * 4), args.ldd = n;
  args.workspace = malloc(args.workspace_bytes = product_workspace(&args));
  const int status = product(&args, NULL);
  fwrite(args.d, 4, m * n, stdout);
  return status;
}
