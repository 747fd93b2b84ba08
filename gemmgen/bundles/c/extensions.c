/* The tests for a CPU's extensions that not every compiler has. */

#if defined(__x86_64__)
#include <cpuid.h>

/* In a virtual machine cpuid takes microseconds, so each answer is kept: 1 for no, 2 for yes. */
__attribute__((unused)) static int gg_has_avx_vnni(void) {
  static atomic_int answer;
  unsigned a, b, c, d;
  if (!answer) answer = 1 + (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1);
  return answer == 2;
}

/* Linux must grant AMX's registers, or their use faults. It refuses where there are none. */
__attribute__((unused)) static int gg_may_use_tiles(void) {
  static atomic_int answer;
  const long request_permission = 0x1023, tile_data = 18;
  if (!answer) answer = 1 + !syscall(SYS_arch_prctl, request_permission, tile_data);
  return answer == 2;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

__attribute__((unused)) static int gg_has_capability(unsigned long word, int bit) {
  return getauxval(word) >> bit & 1;
}
#endif
