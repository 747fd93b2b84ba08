/* Loads the bundle that it is given, and prints how many threads the process has after each step.
 * It stands in for an OpenMP runtime, and reads the files of cgroups under $FAKE_ROOT. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bundle.h"

enum { SIDE = 300, CALLERS = 3 };
static float a[SIDE * SIDE], outputs[CALLERS][SIDE * SIDE];
static int (*multiply)(const product_args *, void *), is_in_a_region;

int omp_in_parallel(void) { return is_in_a_region; }

FILE *fopen(const char *path, const char *mode) {
  FILE *(*original)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  char moved[4096];
  snprintf(moved, sizeof moved, "%s%s", getenv("FAKE_ROOT"), path);
  return original(moved, mode);
}

static void call(float *d, int threads) {
  product_args args = {.size = sizeof args, .batch_count = 1, .m = SIDE, .n = SIDE, .k = SIDE,
      .a = a, .lda = SIDE, .b = a, .ldb = SIDE, .d = d, .ldd = SIDE, .alpha = 1, .threads = threads};
  for (int i = 0; i < SIDE * SIDE; i++) d[i] = 0;
  if (multiply(&args, 0)) exit(2);
  for (int i = 0; i < SIDE * SIDE; i++)
    if (d[i] != SIDE) exit(3);
}

static void *call_often(void *d) {
  for (int i = 0; i < 20; i++) call(d, 4), usleep(i % 2 * 500);
  return 0;
}

static int count_threads(long *sum_of_ids) {
  DIR *tasks = opendir("/proc/self/task");
  int count = *sum_of_ids = 0;
  for (struct dirent *x; (x = readdir(tasks));) count += x->d_name[0] != '.', *sum_of_ids += atol(x->d_name);
  closedir(tasks);
  return count;
}

/* A thread is listed for a moment after it is joined. */
static void report(const char *step, int at_most) {
  long ids;
  for (int i = 0; i < 1000 && count_threads(&ids) > at_most; i++) usleep(1000);
  printf("%s=%d ", step, count_threads(&ids));
  fflush(stdout);
}

int main(int count, char **words) {
  void *library = dlopen(words[count - 1], RTLD_NOW);
  multiply = dlsym(library, "product");
  for (int i = 0; i < SIDE * SIDE; i++) a[i] = 1;

  is_in_a_region = 1, call(outputs[0], 4), is_in_a_region = 0;
  report("region", 99);
  call(outputs[0], 0);
  report("default", 99);

  long before, after;
  call(outputs[0], 4), count_threads(&before);
  pthread_t callers[CALLERS];
  for (int i = 0; i < CALLERS; i++) pthread_create(callers + i, 0, call_often, outputs[i]);
  int status = 1;
  if (!fork()) call(outputs[0], 2), report("child", 99), exit(0);
  wait(&status);
  for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], 0);
  report("asked", 4), count_threads(&after);
  printf("same=%d ", before == after);

  dlclose(library);
  report("unloaded", 1);
  return status;
}
