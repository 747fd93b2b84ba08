/* A libamdhip64 with two cards that run nothing. It reports each call that matters, as JSON. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The test fills these in. */
char properties[2048];
int properties_bytes, block_bytes, cards = 2;
static int current;

int hipGetDeviceCount(int *count) { return (*count = cards) ? 0 : 100; }
int hipGetDevice(int *device) { return *device = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipGetDevicePropertiesR0600(void *to, int device) { return memcpy(to, properties, properties_bytes), 0; }

int hipModuleLoadData(intptr_t *module, const char *image) {
  *module = 100 + current;
  return memcmp(image, "\177ELF", 4) ? 200 : 0;
}

int hipModuleGetFunction(char **function, intptr_t module, const char *name) {
  *function = strdup(name);
  return module == 100 + current ? 0 : 400;
}

int hipModuleLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned width,
                          unsigned height, unsigned depth, unsigned shared, intptr_t stream,
                          int64_t **parameters, void **extra) {
  printf("{\"function\": \"%s\", \"device\": %d, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u],"
         " \"shared\": %u, \"stream\": %ld, \"words\": [",
         function, current, x, y, z, width, height, depth, shared, (long)stream);
  for (int i = 0; i < block_bytes / 8; i++) printf("%s%ld", i ? ", " : "", (long)parameters[0][i]);
  puts("]}");
  fflush(stdout);
  return extra ? 1 : 0;
}

int hipMallocAsync(void **place, size_t size, intptr_t stream) { return *place = malloc(size), 0; }
int hipFreeAsync(void *place, intptr_t stream) { return free(place), 0; }
int hipMemcpyHtoD(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
int hipMemcpyDtoH(void *to, const void *from, size_t size) { return memcpy(to, from, size), 0; }
int hipStreamSynchronize(intptr_t stream) { return 0; }
int hipDeviceSynchronize(void) { return 0; }

static intptr_t captured;
int hipStreamCreateWithFlags(intptr_t *stream, unsigned flags) { return *stream = 55, 0; }
int hipStreamBeginCapture(intptr_t stream, int mode) { return captured = stream, mode == 2 ? 0 : 1; }
int hipStreamIsCapturing(intptr_t stream, int *status) { return *status = captured && stream == captured, 0; }
int hipStreamEndCapture(intptr_t stream, intptr_t *graph) { return captured = 0, *graph = 66, 0; }
int hipGraphInstantiateWithFlags(intptr_t *run, intptr_t graph, uint64_t flags) { return *run = graph + 1, 0; }
int hipGraphLaunch(intptr_t run, intptr_t stream) { return run == 67 && stream == 55 ? 0 : 1; }

/* An event passes once the test clears `busy`. A query is legal only in the relaxed mode. */
int busy;
static int capture_mode;
int hipThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; return capture_mode = *mode, *mode = old, 0; }
int hipEventCreateWithFlags(intptr_t *event, unsigned flags) { return *event = 88, 0; }
int hipEventRecord(intptr_t event, intptr_t stream) { return event == 88 ? 0 : 400; }
int hipEventQuery(intptr_t event) { return capture_mode != 2 ? 900 : busy ? 600 : 0; }
int hipEventDestroy(intptr_t event) { return 0; }
int hipGetLastError(void) { return 0; }
