"""Rewrites GPU LLVM IR for the host, with each of the vendor's intrinsics a call into C."""

import re

import numpy as np

from tests.support.lanes.accumulators import with_accumulators_in_memory
from tests.support.lanes.inline_ptx import with_calls_for_instructions

SHARED = "lanes_shared"
_GPU_ONLY = (
    r"(?m)^(target|attributes) .*$"
    r"| addrspace\(\d\)| #\d+"
    r"| (ptx|amdgpu)_kernel| by(val|ref)\(.*?\) align \d+| \"nvvm\.\w+\"|/\*.*?\*/"
    r'|^ *fence .*$| syncscope\("\w+"\)'
    r"|^.* asm sideeffect \"prefetch\..*$"
    # LLVM declares its own intrinsics as they are used, with attributes that it knows.
    r"|^declare .*@llvm\.(?!nvvm|amdgcn).*$"
)
# Empty assembly, which only keeps a value in a register.
_PIN = r'(tail )?call (\w+) asm sideeffect "", "=[svfr],0"\((.*?)\).*'
_HIGH_PRODUCT = (
    r"%([\w.]+) = .*call .*@llvm\.([su])mulh\.\w+\(((?:<\d+ x )?i(\d+)>?) (.*), \3 (.*)\).*"
)
_TYPE = r"<.*?>|\b(?:i\d+|float|double|ptr)\b"


def for_host(text):
    """Return the new IR, and the C functions that it calls."""
    text = re.sub(_GPU_ONLY, "", with_accumulators_in_memory(text))
    text = with_calls_for_instructions(re.sub(_PIN, r"bitcast \3 to \2", text))
    text = re.sub(r"@llvm\.(?=nvvm|amdgcn)", "@", text)
    text = re.sub(r"@(__dynamic_shared_memory__|shared)\b", f"@{SHARED}", text)
    text = re.sub(r"[+-](inf|qnan)\b|\bf0x[0-9A-F]+", _as_double, text)
    text = re.sub(
        r"(\b(half|float) |<\d+ x (half|float)>)(?:(?!half|float|double).)*", _exactly, text
    )
    text = re.sub(_HIGH_PRODUCT, _as_wide_product, text)
    called = set()

    def define(declaration):
        returned, name, parameters = declaration.groups()
        function = re.sub(r"\.p\d$", "", name).replace(".", "_")
        called.add(function)
        return _stand_in(name, function, _without_ranges(returned), _without_ranges(parameters))

    text = re.sub(r"(?m)^declare (.*) @((?:nvvm|amdgcn)\.[\w.]+)\((.*)\).*$", define, text)
    return text + "".join(f"declare void @{name}(ptr, ptr)\n" for name in sorted(called)), called


def cluster_sizes(text):
    """Return how many blocks are in a cluster, for each function."""
    sizes = dict(re.findall(r'(?m)^attributes (#\d+) .*"nvvm\.cluster_dim"="(\d+),1,1"', text))
    functions = re.findall(r"(?m)^define .*@(\w+)\(.* (#\d+)", text)
    return {name: int(sizes.get(attributes, 1)) for name, attributes in functions}


def _as_double(constant):
    """llvmlite's LLVM is older than these spellings."""
    if bits := constant[0].partition("f0x")[2]:
        (value,) = np.frombuffer(bytes.fromhex(bits), f">f{len(bits) // 2}")
    else:
        value = float(constant[0].replace("qnan", "nan"))
    return "0x" + np.array(value, ">f8").tobytes().hex()


def _as_wide_product(call):
    """llvmlite's LLVM has no intrinsic for the high half of a product."""
    name, sign, type_, bits, *factors = call.groups()
    wide, extend = type_.replace(f"i{bits}", f"i{2 * int(bits)}"), {"s": "sext", "u": "zext"}[sign]
    shift = f"splat (i{2 * int(bits)} {bits})" if "<" in type_ else bits
    return f"""%left{name} = {extend} {type_} {factors[0]} to {wide}
        %right{name} = {extend} {type_} {factors[1]} to {wide}
        %whole{name} = mul {wide} %left{name}, %right{name}
        %high{name} = lshr {wide} %whole{name}, {shift}
        %{name} = trunc {wide} %high{name} to {type_}"""


def _exactly(typed):
    """It also wants a decimal to be exact in its type."""
    narrow = np.float16 if "half" in typed.groups() else np.float32
    return re.sub(r"\d\.\d+e[+-]\d+", lambda x: f"{float(narrow(x[0])):.17e}", typed[0])


def _without_ranges(types):
    return re.sub(r"range\(.*?\)|noundef", "", types).strip()


def _stand_in(name, function, returned, parameters):
    """Arguments and results each take a 32-byte slot."""
    inputs, results = re.findall(_TYPE, parameters), re.findall(_TYPE, returned)
    body = ["%in = alloca [64 x i64], align 32", "%out = alloca [64 x i64], align 32"]
    for i, type_ in enumerate(inputs):
        body += [
            f"%in{i} = getelementptr [4 x i64], ptr %in, i32 {i}",
            f"store {type_} %p{i}, ptr %in{i}",
        ]
    body.append(f"call void @{function}(ptr %in, ptr %out)")
    result = "poison" if results else ""
    for i, type_ in enumerate(results):
        body += [
            f"%out{i} = getelementptr [4 x i64], ptr %out, i32 {i}",
            f"%r{i} = load {type_}, ptr %out{i}",
        ]
        if returned.startswith("{"):
            body.append(f"%all{i} = insertvalue {returned} {result}, {type_} %r{i}, {i}")
        result = f"%all{i}" if returned.startswith("{") else f"%r{i}"
    body.append(f"ret {returned} {result}")
    signature = ", ".join(f"{type_} %p{i}" for i, type_ in enumerate(inputs))
    return f"define {returned} @{name}({signature}) {{\n" + "\n".join(body) + "\n}"
