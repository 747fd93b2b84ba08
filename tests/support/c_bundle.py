"""Compiles a bundle's C, and makes a Python call's arguments into its struct."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gemmgen.arrays.array import Array
from gemmgen.arrays.table import Table
from gemmgen.model.spec import BATCH_AXES
from gemmgen.plans.planned import MODES, bind_in_order

STRICT = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-pthread"]
BAD_SIZE, BAD_POINTER, BAD_STRIDE, BAD_OFFSETS, OVERLAP = -2, -3, -4, -6, -7
WRONG_STRUCT, BAD_ZERO_POINT, BAD_ENUM = -1, -8, -20
_TYPES = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "double": ctypes.c_double}


def cc(*arguments):
    run = subprocess.run(["cc", *STRICT, *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def cuda_headers():
    folders = (Path(x) for x in (*sys.path, "/usr/local"))
    found = (x for folder in folders for x in folder.glob("nvidia/*/include/cuda.h"))
    return ["-isystem", next(found, Path("/usr/local/cuda/include/cuda.h")).parent]


def hip_headers():
    for root in (os.environ.get("HIP_PATH"), "/opt/rocm", "/usr"):
        if root and Path(root, "include/hip/hip_runtime_api.h").exists():
            return ["-isystem", f"{root}/include"] * (root != "/usr")
    pytest.skip("HIP's headers are not in $HIP_PATH/include")


def sources(folder, place):
    """What to give cc for the place's runtime."""
    if place.architecture == "cpu":
        objects = Path(folder).glob(f"{platform.machine()[:3]}*/*.o")
        return [f"-I{folder}", f"{folder}/bundle_cpu.c", *objects]
    if place.architecture.startswith("gfx"):
        return [
            f"-I{folder}",
            *hip_headers(),
            f"{folder}/bundle_hip.c",
            "-L/opt/rocm/lib",
            "-lamdhip64",
        ]
    return [f"-I{folder}", *cuda_headers(), f"{folder}/bundle_cuda.c", "-l:libcuda.so.1"]


def struct_of(folder, name):
    header = re.sub(r"/\*.*?\*/", "", Path(folder, "bundle.h").read_text(), flags=re.S)
    members = []
    for declaration in re.search(rf"struct {name}_args {{(.*?);\s*}}", header, re.S)[1].split(";"):
        kind = (
            ctypes.c_void_p
            if "*" in declaration
            else _TYPES.get(declaration.split()[0], ctypes.c_int)
        )
        for member, count in re.findall(r"(\w+)(?:\[(\d+)\])?\s*(?:,|$)", declaration):
            members.append((member, kind * int(count) if count else kind))
    return type(f"{name}_args", (ctypes.Structure,), {"_fields_": members})


class CBundle:
    def __init__(self, folder, place):
        self._folder, self._place = folder, place
        cc("-O0", "-shared", "-fPIC", *sources(folder, place), "-o", f"{folder}.so")
        self._library = ctypes.CDLL(f"{folder}.so")

    def call(self, name, function, *arrays, change=None, has_workspace=True, **options):
        """Returns the status. `change` has members to set afterwards."""
        self._kept = []
        members = self._members(bind_in_order(MODES[function], arrays, options, dry=False))
        struct = struct_of(self._folder, name)
        args = struct(size=ctypes.sizeof(struct))
        for member, value in {**members, **(change or {})}.items():
            if hasattr(struct, member):
                setattr(args, member, value)
        wanted = getattr(self._library, f"{name}_workspace")
        wanted.restype = ctypes.c_size_t
        self.workspace_bytes = args.workspace_bytes = wanted(ctypes.byref(args)) * has_workspace
        args.workspace = self._address(np.zeros(args.workspace_bytes + 8, np.int8)) + 8
        return getattr(self._library, name)(ctypes.byref(args), None)

    def _address(self, values):
        self._kept.append(self._place.put(np.ascontiguousarray(values)))
        return self._place.address(self._kept[-1])

    def _members(self, call):
        problem, members = call.problem, {"alignment": 16, "length_alignment": 16}
        spec, members["batch_count"] = problem.spec, problem.count
        members["product_count"] = problem.members
        members |= {"largest_m": problem.largest[0], "largest_n": problem.largest[1]}
        for operand in spec.operands:
            name, given = operand.name, call.operands[operand.name]
            if isinstance(given, Array):
                members[name], sizes = given.address, problem.shape(name)
                members[f"rows_{name}"] = problem.rows(name) if operand.taken else 0
                strides = {x: y // operand.dtype.size for x, y in problem.strides(name).items()}
            elif isinstance(given, Table):
                members[name] = self._address(given.addresses)
                stored = dict(zip(operand.axes, given.shape, strict=True))
                sizes = {x: y * operand.block_along(x) for x, y in stored.items()}
                if name == "b":
                    members["half_n"] = self._columns(stored, given.problems)["n"]
                steps = (x * given.unit // operand.dtype.size for x in given.strides)
                strides = dict(zip(operand.axes, steps, strict=True))
                known = {"alignment": given.layout.placement.base}
                if spec.mode == "grouped":
                    known = (
                        dict(zip(members, problem.alignment(name), strict=False))
                        if operand.unit_axis
                        else known
                    )
                    sizes, strides = (self._columns(x, given.problems) for x in (sizes, strides))
                members |= {x: min(members[x], y) for x, y in known.items()}
            else:
                members[name], members[f"{name}_imaginary"] = given.value.real, given.value.imag
                continue
            members |= {x: y for x, y in sizes.items() if x in "mnk" and name in ("a", "b")}
            if (name, spec.mode, spec.has_segments) == ("d", "grouped", True):
                members |= {"product_m": members["m"], "product_n": members["n"], **sizes}
            for axis in (x for x in strides if x in "mnk" and x != operand.unit_axis):
                members[f"ld{name}"] = members[f"stride_{name}_{axis}"] = strides[axis]
            for member, each in ((f"stride_{name}", strides), ("batch_count", sizes)):
                if batch := tuple(y for x, y in each.items() if x in BATCH_AXES):
                    members[member] = batch if batch[1:] else batch[0]
        return members

    def _columns(self, values, count):
        return {x: self._address(np.broadcast_to(np.int64(y), count)) for x, y in values.items()}
