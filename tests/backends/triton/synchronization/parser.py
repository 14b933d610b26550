"""Parses the text of a kernel's TTGIR, in which each operation and each region delimiter has its own line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_VALUE = r"%[\w.$-]+(?:#\d+)?"
_OPERATION = re.compile(r'(?:(?P<results>%[^=]*) = )?"?(?P<name>[\w.]+)"?(?P<text>.*)')
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


@dataclass
class Region:
    arguments: list[str]
    num_warps: int | None = None  # of the module, and of a partition of `ttg.warp_specialize`
    operations: list["Operation"] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # all that follows the name
    line_number: int
    regions: list[Region] = field(default_factory=list)

    def __str__(self) -> str:
        return f"`{' '.join([self.name, *self.operands[:2]])}` (line {self.line_number})"

    def find_integer(self, pattern: str) -> int:
        """Return the first group of `pattern` in the operation's text."""
        return int(re.search(pattern, self.text)[1])


def parse_kernel(ttgir: str) -> Region:
    """Return the body of the only function in `ttgir`, with the module's number of warps."""
    stack = [Region([])]
    for line_number, raw_line in enumerate(ttgir.splitlines(), 1):
        line = raw_line.strip()
        if not line or line.startswith(("#", "//")):
            continue
        line = _LOCATION.sub("", line)
        arguments = re.findall(_VALUE, line)
        if line.startswith("^"):
            stack[-1].arguments = arguments
            continue
        if line.startswith("}"):
            stack.pop()
        elif not re.match(r"default \{|partition\d+\(", line):
            operation, arguments = _parse_operation(line, line_number)
            stack[-1].operations.append(operation)
        if line.endswith("{"):
            num_warps = re.search(r'(?:num_warps\(|"ttg.num-warps" = )(\d+)', line)
            region = Region(arguments, int(num_warps[1]) if num_warps else None)
            stack[-1].operations[-1].regions.append(region)
            stack.append(region)
    (module,) = stack[0].operations[0].regions
    (function,) = module.operations
    return Region(function.regions[0].arguments, module.num_warps, function.regions[0].operations)


def walk_operations(region: Region) -> Iterator[Operation]:
    """Yield the operations of `region` and of all regions in it."""
    for operation in region.operations:
        yield operation
        for child in operation.regions:
            yield from walk_operations(child)


def _parse_operation(line: str, line_number: int) -> tuple[Operation, list[str]]:
    """Return the operation on `line`, and the arguments that it declares for its first region."""
    match = _OPERATION.fullmatch(line)
    results = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", match["results"] or ""):
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    text = re.sub(r'"[^"]*"', '""', match["text"])  # inline assembly may contain `%`
    arguments = re.findall(_VALUE if match["name"] == "tt.func" else rf"({_VALUE}) = ", text)
    operands = [value for value in re.findall(_VALUE, text) if value not in arguments]
    return Operation(match["name"], results, operands, text, line_number), arguments
