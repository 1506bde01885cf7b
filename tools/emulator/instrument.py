"""Rewrites unoptimised LLVM IR so that the runtime sees what a kernel does.

Device, constant and threadgroup pointers are not host addresses: each access first asks the
runtime to check and translate its pointer. Calls that lead to a barrier or a simd function are
bracketed, so that the runtime knows by which path each thread got there. Divisions and
multiplications of 64 bits are counted.
"""

import hashlib
import re

from tools.msl.build import CompileError

# Clang's -ffake-address-space-map. Private memory has no number, and 4 is generic.
_CHECKED_SPACES = {"1", "2", "3"}
_SYNCHRONISING = {"emu_barrier", "emu_simdgroup_barrier", "emu_exchange", "emu_atomic"}
_DECLARATIONS = """
declare i64 @emu_load(i64, i64, i32, i32) nounwind
declare i64 @emu_load_struct(i64, i64, i32, i32) nounwind
declare i64 @emu_store(i64, i64, i32, i32) nounwind
declare void @emu_enter(i64, i32) nounwind
declare void @emu_leave(i64) nounwind
declare void @emu_trap(i32, i32) nounwind
declare void @emu_remainder(i32, i32) nounwind
"""
_COUNT_DECLARATION = "declare void @emu_count(i32) nounwind\n"
# Members of Counter in runtime/counters.h.
_WIDE_DIVISIONS, _WIDE_MULTIPLICATIONS = 3, 4

_FUNCTION = re.compile(r"^define [^@]*@([\w.$]+)\(.*?^}", re.M | re.S)
_CALLEE = re.compile(r"\bcall [^@\n]*@([\w.$]+)\(")
_POINTER = r"ptr addrspace\((?P<space>\d)\)[a-z ]*(?:align (?P<align>\d+) )?(?P<pointer>%[\w.]+)"
_ACCESS = re.compile(
    rf"(?P<head>  (?:%[\w.]+ = load (?:volatile )?(?P<loaded>.+?)"
    rf"|store (?:volatile )?(?P<stored><.+?>|ptr addrspace\(\d\)|\[.+?\]|\S+) .+?)), "
    rf"{_POINTER}, align (?P<alignment>\d+)"
)
_UNUSUAL_ACCESS = re.compile(r"  (?:%\S+ = load|store) .*, ptr addrspace\([13]\) ")
_TO_GENERIC = re.compile(r"  (%[\w.]+) = addrspacecast ptr addrspace\([13]\) ")
_DERIVED = re.compile(r"  (%[\w.]+) = (?:getelementptr|phi|select) ")
_REMAINDER = re.compile(r"  %[\w.]+ = srem (i\d+ [^,]+, [^,]+)")
_WIDENING = re.compile(r"  (%[\w.]+) = [sz]ext (?:nneg )?i(?:1|8|16|32) \S+ to i64")
_OPERANDS = r"(?P<left>[%\w.-]+), (?:i64 )?(?P<right>[%\w.-]+)"
_DIVISION = re.compile(rf"  \S+ = [su](?:div|rem) i64 {_OPERANDS}")
_PRODUCT = re.compile(rf"  \S+ = (?:mul (?:n[su]w )*|.*@llvm\.smul\.with\S*\()i64 {_OPERANDS}")
_TRAP = re.compile(r"@llvm\.ubsantrap\(i8 (\d+)\)")


def _synchronising_functions(ir):
    callees = {match[1]: set(_CALLEE.findall(match[0])) for match in _FUNCTION.finditer(ir)}
    found = set(_SYNCHRONISING)
    while more := {name for name, called in callees.items() if called & found} - found:
        found |= more
    return found


def _is_shift(operand):
    return not operand.startswith("%") and int(operand).bit_count() <= 1


class _FunctionRewriter:
    def __init__(self, source_lines, synchronising):
        self.source_lines = source_lines
        self.synchronising = synchronising
        self.output = []
        self.line = 0
        # Generic pointers to device or threadgroup memory, which clang makes to copy a struct.
        self.disguised = set()
        self.widened = set()

    def rewrite(self, function):
        self.name = function[1]
        for text in function[0].split("\n"):
            location = re.search(r"!dbg !(\d+)", text)
            self.line = self.source_lines.get(location[1], 0) if location else 0
            self.count_arithmetic(text)
            self.instruction(text)
        return "\n".join(self.output)

    def count_arithmetic(self, text):
        if widening := _WIDENING.match(text):
            self.widened.add(widening[1])
        elif (division := _DIVISION.match(text)) and not _is_shift(division["right"]):
            self.output.append(f"  call void @emu_count(i32 {_WIDE_DIVISIONS})")
        elif (product := _PRODUCT.match(text)) and self.is_wide(product.groups()):
            self.output.append(f"  call void @emu_count(i32 {_WIDE_MULTIPLICATIONS})")

    def is_wide(self, factors):
        """A GPU multiplies two 32-bit numbers to 64 bits in one instruction."""
        return not any(map(_is_shift, factors)) and not all(
            factor in self.widened if factor.startswith("%") else abs(int(factor)) < 2**32
            for factor in factors
        )

    def instruction(self, text):
        callee = _CALLEE.search(text)
        if access := _ACCESS.match(text):
            self.forbid_escape(access["head"])
            text = self.load_or_store(access) or text
        elif callee and callee[1].startswith(("llvm.memcpy", "llvm.memmove", "llvm.memset")):
            text = self.block_operation(text)
        elif _UNUSUAL_ACCESS.match(text):
            raise CompileError(f"line {self.line}: error: the emulator cannot check `{text}`")
        elif trap := _TRAP.search(text):
            text = f"  call void @emu_trap(i32 {trap[1]}, i32 {self.line})"
        elif remainder := _REMAINDER.match(text):
            self.check_signs(remainder[1])
        elif cast := _TO_GENERIC.match(text):
            self.disguised.add(cast[1])
        elif derived := _DERIVED.match(text):
            if self.uses_disguised(text):
                self.disguised.add(derived[1])
        else:
            self.forbid_escape(text)
            if callee and callee[1] in self.synchronising:
                text = self.bracket(text)
        self.output.append(text)

    def check_signs(self, operands):
        """Metal leaves `%` undefined where either operand is negative."""
        name, type_ = f"%emu{len(self.output)}", operands.split()[0]
        self.output += [
            f"  {name}.bits = or {operands}",
            f"  {name}.sign = icmp slt {type_} {name}.bits, 0",
            f"  {name} = zext i1 {name}.sign to i32",
            f"  call void @emu_remainder(i32 {name}, i32 {self.line})",
        ]

    def uses_disguised(self, text):
        return self.disguised and not self.disguised.isdisjoint(re.findall(r"%[\w.]+", text))

    def forbid_escape(self, text):
        if self.uses_disguised(text):
            raise CompileError(
                f"line {self.line}: error: device or threadgroup memory is used as `thread` "
                "memory, through a pointer, a reference or a method call"
            )

    def is_checked(self, operand):
        return operand["space"] in _CHECKED_SPACES or operand["pointer"] in self.disguised

    def translate(self, operand, hook, size, alignment):
        """Emits the call to `hook` and returns the host pointer as an operand."""
        name, type_ = f"%emu{len(self.output)}", f"ptr addrspace({operand['space']})"
        arguments = f"i64 {name}.in, i64 {size}, i32 {alignment}, i32 {self.line}"
        self.output += [
            f"  {name}.in = ptrtoint {type_} {operand['pointer']} to i64",
            f"  {name}.out = call i64 @{hook}({arguments})",
            f"  {name} = inttoptr i64 {name}.out to {type_}",
        ]
        return f"{type_} {name}"

    def load_or_store(self, access):
        if not self.is_checked(access):
            return None
        type_ = access["loaded"] or access["stored"]
        size = f"ptrtoint (ptr getelementptr ({type_}, ptr null, i32 1) to i64)"
        hook = "emu_load" if access["loaded"] else "emu_store"
        # The host's copy of a buffer may be less aligned than the GPU's would be.
        return (
            f"{access['head']}, {self.translate(access, hook, size, access['alignment'])}, align 1"
        )

    def block_operation(self, text):
        size = re.search(r"i64 (\S+), i1 ", text)[1]
        destination = text.index("(") + 1
        for operand in reversed(list(re.finditer(_POINTER, text))):
            if self.is_checked(operand):
                hook = "emu_store" if operand.start() == destination else "emu_load_struct"
                host = self.translate(operand, hook, size, operand["align"] or 1)
                text = text[: operand.start()] + host + text[operand.end() :]
        return text

    def bracket(self, call):
        site = hashlib.sha256(f"{self.name} {len(self.output)}".encode()).digest()
        key = int.from_bytes(site[:7])
        enter = f"  call void @emu_enter(i64 {key}, i32 {self.line})"
        return f"{enter}\n{call}\n  call void @emu_leave(i64 {key})"


def instrument(ir):
    source_lines = dict(re.findall(r"(?m)^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", ir))
    synchronising = _synchronising_functions(ir)
    ir = _FUNCTION.sub(lambda f: _FunctionRewriter(source_lines, synchronising).rewrite(f), ir)
    if not re.search(
        r"(?m)^declare .*@emu_count\(", ir
    ):  # The simd functions may have declared it.
        ir += _COUNT_DECLARATION
    # LLVM drops debug information that has no version; the hooks now hold the lines.
    return ir.replace('"Debug Info Version"', '"unused"') + _DECLARATIONS
