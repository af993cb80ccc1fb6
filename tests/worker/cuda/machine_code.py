"""Reads a compiled kernel's machine code, for faults that only a card would otherwise show."""

import re
import subprocess
import tempfile
from functools import cache
from typing import NamedTuple

import triton

_LINE = re.compile(r"(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(@\S+\s+)?(\S+?)(?:\s+(.*?))?\s*;")
_MOST_GROUPS = 8
_NO_RESULT = ("ST", "RED", "LDGSTS", "BAR", "BRA", "R2UR", "ISETP", "FSETP")


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    conditional: bool
    target: int | None
    """Where a branch goes."""


@cache
def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return parse(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def parse(listing):
    labels, lines = {}, []
    for label, *line in _LINE.findall(listing):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    code = []
    for guard, name, operands in lines:
        label = re.search(r"\.L_x_\d+", operands) if name.startswith("BRA") else None
        parts = [each.strip() for each in operands.split(",")]
        conditional = bool(guard) or (bool(label) and len(parts) > 1)
        code.append(Instruction(name, parts, conditional, label and labels[label[0]]))
    return code


def longest_loop(code):
    """The names of its instructions, without their modifiers."""
    loops = [code[each.target : at + 1] for at, each in enumerate(code) if each.target is not None]
    return [each.name.partition(".")[0] for each in max(loops, key=len)]


def wgmma_hazards(code):
    """The places that overwrite a register which an unfinished `wgmma` has as its left operand.

    Every path is followed, with the registers of each group of products that is still in flight.
    The last group is the one that hasn't been committed.
    """
    hazards, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(code):
            continue
        seen.add(state)
        name, operands, conditional, target = code[at]
        if name.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            if operands[-1] == "gsb0":
                groups = (*groups[-_MOST_GROUPS:], frozenset())
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif any(group & _written(code[at]) for group in groups):
            hazards.add(at)
        if target is not None:
            paths.append((target, groups))
        if conditional or (target is None and name != "EXIT"):
            paths.append((at + 1, groups))
    return sorted(hazards)


def _written(instruction):
    name, operands = instruction[:2]
    if name.startswith(_NO_RESULT):
        return frozenset()
    modifiers = set(name.split("."))
    count = 4 if modifiers & {"128", "4"} else 2 if modifiers & {"64", "2", "WIDE", "CS2R"} else 1
    # A predicate that it also sets comes first.
    return _registers(next((each for each in operands if not each.startswith("P")), ""), count)


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())
