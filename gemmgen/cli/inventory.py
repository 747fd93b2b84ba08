"""`gemmgen targets` and `gemmgen cache`."""

from typer import echo

from gemmgen import records, store
from gemmgen.arrays.array import CPU, Device
from gemmgen.calls.machines import name_of, runs
from gemmgen.model.errors import StorageError
from gemmgen.runtime.cards import present_cards
from gemmgen.targets.chip import HOST, CpuChip, CudaChip, RocmChip, chips, host_chip

_KINDS = {CpuChip: "CPU", CudaChip: "NVIDIA", RocmChip: "AMD"}


def targets() -> None:
    devices = [CPU, *(Device(*found) for found in present_cards())]
    echo(f"{'target':<17}{'kind':<8}runs here on\n{HOST:<17}{'CPU':<8}CPU, as {host_chip().name}")
    for kind, maker in _KINDS.items():
        for name, chip in ((x, y) for x, y in chips().items() if isinstance(y, kind)):
            here = dict.fromkeys(name_of(device) for device in devices if runs(chip, device))
            echo(f"{name:<17}{maker:<8}{', '.join(here)}".rstrip())


def show_cache() -> None:
    kernels = store.stored_kernels()
    megabytes = sum(path.stat().st_size for path in kernels) / 1e6
    echo(f"{store.folder()}\n{len(kernels)} kernels, {megabytes:.1f} MB")
    echo(f"{len(records.stored_records())} tuning records")


def clear_cache(with_tuning: bool) -> None:
    """Removes gemmgen's own files from the cache's folder, which may hold others."""
    kernels, tuned = store.stored_kernels(), records.stored_records()
    try:
        for path in kernels + tuned * with_tuning:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"{error.filename} cannot be removed: {error.strerror}") from error
    fate = "removed" if with_tuning else "kept"
    echo(f"Removed {len(kernels)} kernels, and {fate} {len(tuned)} tuning records")
