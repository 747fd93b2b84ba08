"""Batched matrix multiplication, compiled for the problem and the chip."""

from importlib import import_module
from typing import TYPE_CHECKING

from gemmgen.model.forks import delaying_forks

if TYPE_CHECKING:
    from gemmgen import jax as jax
    from gemmgen import torch as torch
    from gemmgen import transformers as transformers
    from gemmgen.api import einsum, gemm, gemm_array, gemm_grouped, gemm_ragged, quantize, take
    from gemmgen.arrays.placeholder import Placeholder
    from gemmgen.arrays.pointers import Pointers
    from gemmgen.arrays.quantized import Quantized
    from gemmgen.bundles.building import build
    from gemmgen.bundles.loading import load
    from gemmgen.cache import cache_info
    from gemmgen.calls.configure import configure
    from gemmgen.model.errors import Error
    from gemmgen.model.formula import COLUMN, PROBLEM, ROW
    from gemmgen.plans.plan import Plan, plan

__version__ = "0.2.0"

__all__ = [
    "COLUMN",
    "PROBLEM",
    "ROW",
    "Error",
    "Placeholder",
    "Plan",
    "Pointers",
    "Quantized",
    "build",
    "cache_info",
    "configure",
    "einsum",
    "gemm",
    "gemm_array",
    "gemm_grouped",
    "gemm_ragged",
    "load",
    "plan",
    "quantize",
    "take",
]

# Names load on first use: the compiler's process and `gemmgen --help` need none of them.
_HOMES = {
    "COLUMN": "model.formula",
    "PROBLEM": "model.formula",
    "ROW": "model.formula",
    "Error": "model.errors",
    "Placeholder": "arrays.placeholder",
    "Plan": "plans.plan",
    "Pointers": "arrays.pointers",
    "Quantized": "arrays.quantized",
    "build": "bundles.building",
    "cache_info": "cache",
    "configure": "calls.configure",
    "einsum": "api",
    "gemm": "api",
    "gemm_array": "api",
    "gemm_grouped": "api",
    "gemm_ragged": "api",
    "load": "bundles.loading",
    "plan": "plans.plan",
    "quantize": "api",
    "take": "api",
}
_PACKAGES = "jax", "torch", "transformers"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES and name not in _HOMES:
            raise AttributeError(f"module 'gemmgen' has no attribute {name!r}")
        with delaying_forks():
            home = import_module(f"gemmgen.{_HOMES.get(name, name)}")
        return home if name in _PACKAGES else globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return __all__
