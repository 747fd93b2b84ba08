"""An upgrade of a manifest's contents from each earlier format."""

from typing import Any

from gemmgen.formats import Upgrade


def _from_format_1(contents: Any) -> None:
    """Bounds k for int8 kernels, which all summed in 32 bits and did not say so.

    The bound is on the average k, so that no call is lost whose sums were all short enough.
    """
    for selection in (x for plan in contents["plans"].values() for x in plan["selections"]):
        spec = selection["routing"]["spec"]
        types = {x["name"]: x["dtype"] for x in spec["operands"]}
        if types["a"] == "int8" and (types["d"] != "int32" or spec["epilogue"]):
            for kernel in selection["kernels"]:
                kernel["interface"]["preconditions"].append(["<=", [["fact", ["k"]], 131071]])


def _from_format_2(contents: Any) -> None:
    """Gathers a sketch's settings, which were partly its own fields and partly an array."""
    for sketch in (plan["sketch"] for plan in contents["plans"].values()):
        activation, gate, epilogue, extras, (conj_a, conj_b), compute = sketch.pop("arithmetic")
        own = ("returns_tuple", "batch_axis", "config", "max_workspace")
        sketch["settings"] = {name: sketch.pop(name) for name in own} | {
            "activation": activation,
            "gate": gate,
            "epilogue": epilogue,
            "extras": extras,
            "conj_a": conj_a,
            "conj_b": conj_b,
            "compute": compute,
        }


def _from_format_3(contents: Any) -> None:
    """Format 4 only adds fields, whose defaults say what format 3 meant."""


def _from_format_4(contents: Any) -> None:
    """Format 5 adds blocks to operands, and none had any."""


def _from_format_5(contents: Any) -> None:
    """Format 6 adds segments and summed axes, and no call had any."""


UPGRADES: list[Upgrade] = [
    _from_format_1,
    _from_format_2,
    _from_format_3,
    _from_format_4,
    _from_format_5,
]
