"""Finds machine code that overwrites a register while a wgmma product still uses it.

The compiler can emit that without a word, and the shim runs the source, so nothing else shows it
short of wrong results on a card.
"""

import re
import subprocess
import tempfile
from importlib.metadata import files

LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)\s*(.*?)\s*;", re.MULTILINE)
# Ends the search of a loop that never waits.
MOST_GROUPS = 8


def disassemble(cubin):
    tool = next(it.locate() for it in files("nvidia-cuda-nvdisasm") if it.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, "-c", file.name], text=True, stderr=subprocess.PIPE)


def registers(first, count):
    return frozenset(range(int(first), int(first) + count))


def written(op, operands):
    # The target comes first, or after a predicate. A store's first operand is an address.
    target = re.match(r"(?:P\w+, )*R(\d+)", operands)
    if not target or re.match(r".*SETP|.CHK|R2|BRA|BAR|RET|WARPSYNC", op):
        return frozenset()
    return registers(target[1], 4 if ".128" in op else 2 if re.search(r"\.64|WIDE|CS2R", op) else 1)


def overwritten_operands(listing):
    """The offending instructions, on any path through a listing of one kernel."""
    lines = LINE.findall(listing)
    assert any(op.startswith("HGMMA") for _, _, op, _ in lines), "no wgmma in the listing"
    labels = {label: index for index, (label, *_) in enumerate(lines) if label}
    # A state is a line, the registers of each running group, and those of the group not yet closed.
    found, seen, states = set(), set(), [(0, (), frozenset())]
    while states:
        index, groups, newest = state = states.pop()
        if state in seen or index == len(lines):
            continue
        seen.add(state)
        _, condition, op, operands = lines[index]
        if op.startswith("HGMMA"):
            sums, weights = re.match(r"R(\d+), R(\d+)", operands).groups()
            newest |= registers(sums, int(op.split("x")[1]) // 2) | registers(weights, 4)
            if "gsb0" in operands:
                groups, newest = (newest, *groups)[:MOST_GROUPS], frozenset()
        elif op.startswith("WARPGROUP.DEPBAR"):
            groups = groups[: int(operands.split(",")[1], 16)]
        elif written(op, operands) & newest.union(*groups):
            found.add(f"{op} {operands}")
        following = [labels[it] for it in re.findall(r"\.L_x_\d+", operands) if op[:2] == "BR"]
        if condition or "," in operands or not op.startswith(("BR", "EXIT")):
            following.append(index + 1)
        states += [(it, groups, newest) for it in following]
    return sorted(found)
