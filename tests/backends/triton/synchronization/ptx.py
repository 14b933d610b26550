"""Checks in PTX what the checker assumes: that an arrival, which one thread makes, stands for its whole partition."""

import re

_WARP_LOCAL = re.compile(
    r"^\$L__BB|wgmma\.wait_group|mbarrier\.try_wait|fence\.proxy|\b(?:ld|st)(?:matrix\S*)?\.shared"
)
"""The start of a basic block, and the instructions whose effect other warps observe only after a `bar.sync`."""


def find_unsynchronized_arrivals(ptx: str) -> list[int]:
    """Return the line numbers of the arrivals in `ptx` that may precede another warp's earlier access or wait."""
    line_numbers, is_synchronized = [], False
    for line_number, line in enumerate(ptx.splitlines(), 1):
        if re.search(r"\bbar(?:rier)?(?:\.cta)?\.sync", line):
            is_synchronized = True
        elif _WARP_LOCAL.search(line):
            is_synchronized = False
        elif re.search(r"\smbarrier\.arrive", line) and not is_synchronized:
            line_numbers.append(line_number)
    return line_numbers
