"""When int8's products need sums of 64 bits, which only `wide` configurations have."""

from gemmgen.model import facts
from gemmgen.model.config import Config
from gemmgen.model.spec import Spec

LONGEST_NARROW_SUM = 2**31 // 128**2 - 1


def are_narrowed(spec: Spec, config: Config) -> bool:
    """Whether the kernel sums in 32 bits what the IR sums in 64."""
    return spec.has_exact_sums and not config.wide


def longest_sum(spec: Spec) -> str:
    """The name of the fact that bounds every problem's k."""
    if spec.split == "k":
        return facts.size(spec["a"], "k")
    return facts.largest("k") if spec.mode == "grouped" or spec.has_segments else "k"
