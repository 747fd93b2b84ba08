"""Rewrites a kernel's inline PTX as calls, as if LLVM had an intrinsic for each instruction."""

import re

REGISTERS = "%accumulators"
"""A thread's array of the words that wgmma reads and writes."""

_ASSEMBLY = r'asm (?:sideeffect )?"([^"]*)", "([^"]*)"'
_SINGLE_INSTRUCTIONS = {
    r"mapa\.shared::cluster\.u32 \$0, \$1, \$2;": "i32 @llvm.nvvm.mapa.u32(i32, i32)",
    r"createpolicy\.fractional\.L2::\w+\.b64 \$0, 1\.0;": "i64 @llvm.nvvm.createpolicy()",
    r"st\.async\.weak\.shared::cluster\.mbarrier::complete_tx::bytes\.b64 \[\$0\], \$1, \[\$2\];": (
        "void @llvm.nvvm.st.async.b64(i32, i64, i32)"
    ),
}
_WGMMA = "@llvm.nvvm.wgmma.mma.async"
_WGMMA_ROWS = "@llvm.nvvm.wgmma.rows.in.registers"
_WGMMA_TYPES = ["ptr"] * 2 + ["i32"] * 4 + ["i64"] * 2 + ["i32"] * 5
# As `formats.h` numbers them.
_FORMATS = {"f16": 0, "bf16": 1, "tf32": 2, "s8": 4, "e4m3": 5, "e5m2": 6}


def with_calls_for_instructions(text):
    """Return the module with no inline PTX. Blocks of wgmmas must have been `translated`."""
    declarations = {f"void {_WGMMA}({', '.join(_WGMMA_TYPES)})"} if _WGMMA in text else set()
    if _WGMMA_ROWS in text:
        declarations.add(f"void {_WGMMA_ROWS}(i32, i32, i32, i32)")

    def callee(assembly):
        for pattern, declaration in _SINGLE_INSTRUCTIONS.items():
            if re.fullmatch(pattern, assembly[1]):
                declarations.add(declaration)
                return re.search(r"@[\w.]+", declaration)[0]
        raise NotImplementedError(f"the lane runner has no {assembly[1]}")

    text = re.sub(_ASSEMBLY, callee, text)
    return text + "".join(f"\ndeclare {x}\n" for x in sorted(declarations))


class Wgmmas:
    """One line of LLVM IR whose PTX is wgmmas, and the arithmetic that makes their descriptors.

    Its result is called `name`. `accumulators` are the values, all of one `type`, that are tied to
    the members of that.
    """

    @staticmethod
    def are_in(text):
        return "wgmma.mma_async" in text

    def __init__(self, line):
        self.name, self.type = re.match(r" *(\S+) = (?:tail )?call \{ (\w+)", line).groups()
        self._ptx, constraints, arguments = re.search(_ASSEMBLY + r"\((.*)\)", line).groups()
        inputs = [x for x in constraints.split(",") if x[0] not in "=~"]
        values = [x.split(" ", 1)[1] for x in arguments.split(", ")]
        tied = {int(x): value for x, value in zip(inputs, values, strict=True) if x.isdigit()}
        self.accumulators = [tied[i] for i in range(constraints.count("="))]
        self._values = {f"${i}": value for i, value in enumerate(values, len(tied))}

    def translated(self, numbers):
        """Return instructions, and the constants that they name. `numbers` are the accumulators'
        places in REGISTERS."""
        code, constants = [], []
        statements = self._ptx.replace(r"\0A\09", " ").strip("{} ").split(";")
        for i, statement in enumerate(x.strip() for x in statements if x.strip()):
            opcode, _, rest = statement.partition(" ")
            operands, name = re.findall(r"[$\w\-]+", rest), f"ptx.{self.name[1:]}.{i}"
            if opcode.startswith("wgmma.mma_async"):
                listed = [numbers[int(x)] for x in re.findall(r"\d+", rest.partition("}")[0])]
                words = ", ".join(f"i32 {x}" for x in listed)
                constants.append(f"@{name} = private constant [{len(listed)} x i32] [{words}]")
                operands = operands[len(listed) :]
                if rest.count("{") == 2:
                    # A is in four registers. A call before the wgmma hands those over.
                    rows = ", ".join(f"i32 {self._value(x)}" for x in operands[:4])
                    code.append(f"call void {_WGMMA_ROWS}({rows})")
                    operands[:4] = ["0"]
                    # Registers have no operand for a transpose.
                    operands[5:5] = ["0"] * ("16" in opcode.rpartition(".")[2])
                code.append(self._wgmma(opcode, f"@{name}", len(listed), operands))
            elif opcode != ".reg":
                code += self._arithmetic(opcode, f"%{name}", *map(self._value, operands[1:]))
                self._values[operands[0]] = f"%{name}"
        return code, constants

    def _value(self, operand):
        return self._values.get(operand) or str(int(operand, 0))

    def _arithmetic(self, opcode, name, *sources):
        match opcode, sources:
            case "add.u32", (left, right):
                return [f"{name} = add i32 {left}, {right}"]
            case "mov.b64", (low, high):
                return [
                    f"{name}.low = zext i32 {low} to i64",
                    f"{name}.high = zext i32 {high} to i64",
                    f"{name}.raised = shl i64 {name}.high, 32",
                    f"{name} = or i64 {name}.low, {name}.raised",
                ]
        raise NotImplementedError(f"the lane runner has no {opcode} among wgmmas")

    def _wgmma(self, opcode, numbers, registers, operands):
        """Integers have no operands for signs, and only 16-bit types have any for transposes."""
        types = "|".join(_FORMATS)
        form = rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.([fs]32)\.({types})\.({types})"
        if not (parts := re.fullmatch(form, opcode)):
            raise NotImplementedError(f"the lane runner has no {opcode}")
        columns, depth, sums, a, b = parts.groups()
        expected = 3 if a == "s8" else 7 if "16" in a else 5
        if (registers, len(operands), sums == "s32") != (int(columns) // 2, expected, a == "s8"):
            raise ValueError(f"{opcode} has the wrong operands")
        given = [*map(self._value, operands), *[1, 1, 0, 0][len(operands) - 3 :]]
        arguments = [REGISTERS, numbers, columns, depth, _FORMATS[a], _FORMATS[b], *given]
        typed = (f"{type_} {x}" for type_, x in zip(_WGMMA_TYPES, arguments, strict=True))
        return f"call void {_WGMMA}({', '.join(typed)})"
