"""What sharing a call costs, beside an OpenMP region: `python -m benchmarks.cpu_threads`.

Every thread's share takes the same time. What a call takes beyond that is its start and its join.
"""

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial

from gemmgen.runtime.cpu_helpers import Pool
from gemmgen.runtime.cpu_threads import thread_count

_SOURCE = """
#include <time.h>
long nanoseconds;
static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}
void share(void) { for (const long end = now() + nanoseconds; now() < end;) {} }
void region(int threads) {
#pragma omp parallel num_threads(threads)
  share();
}
"""
# The seconds of a share and of the pause before each call, and the number of calls.
_CASES = {"awake": (10e-6, 0.0, 5000), "asleep": (1e-3, 0.04, 15)}


def _median_seconds(call: Callable[[], object], pause: float, count: int) -> float:
    times = []
    time.sleep(0.1)
    for _ in range(count):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = "cc", "-O2", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-", "-o", "shares.so"
        subprocess.run(command, input=_SOURCE, text=True, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/shares.so")
    pool, entry = Pool(), ctypes.cast(library.share, ctypes.c_void_p).value or 0
    print(f"{'threads':8}{'helpers':8}{'gemmgen':>10}{'OpenMP':>10}  microseconds")
    for threads in sorted({1, min(2, thread_count()), thread_count()}):
        pool.grow(threads - 1)
        job = pool.job(entry, threads, threads - 1, [bytes(256)])
        for name, (share, pause, count) in _CASES.items() if threads > 1 else [*_CASES.items()][:1]:
            ctypes.c_long.in_dll(library, "nanoseconds").value = round(share * 1e9)
            calls = partial(pool.run, job), partial(library.region, threads)
            costs = ((_median_seconds(x, pause, count) - share) * 1e6 for x in calls)
            print(f"{threads:<8}{name:8}{''.join(f'{x:10.1f}' for x in costs)}")


if __name__ == "__main__":
    main()
