/* A launch that may start beside the one before it. Launches run one after the other here, so what
 * the earlier one wrote in the workspace is hidden until a thread runs griddepcontrol.wait. */
#include <stddef.h>

#include "lanes.h"

static struct {
  char *workspace;
  const char *before, *after;
  size_t size;
} hidden;

/* `before` and `after` are copies of the workspace from each side of the earlier launch. */
void hide_writes(char *workspace, const char *before, const char *after, size_t size) {
  hidden = (__typeof__(hidden)){workspace, before, after, size};
  for (size_t i = 0; i < size; i++) workspace[i] = before[i];
}

void reveal_writes(void) {
  for (size_t i = 0; i < hidden.size; i++)
    if (hidden.before[i] != hidden.after[i]) hidden.workspace[i] = hidden.after[i];
  hidden.size = 0;
}

INTRINSIC(nvvm_griddepcontrol_wait) { reveal_writes(); }
INTRINSIC(nvvm_griddepcontrol_launch_dependents) {}
