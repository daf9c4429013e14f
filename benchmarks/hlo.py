"""What a compiled program asks of a GPU, read from the text that XLA prints for it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from coherl.bench.steps import CompiledStep

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
# These only name or arrange buffers, or end something whose start is counted.
_NO_KERNEL = {
    "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency", "after-all",
    "async-done", "copy-done",
}  # fmt: skip
_HOST_TRANSFERS = {"infeed", "outfeed", "send", "recv"}
_IN_PLACE = {"scatter", "dynamic-update-slice"}


class Kernel(NamedTuple):
    name: str
    output: str  # its shape, as XLA prints it
    launches: int  # in one call of the program
    written_bytes: int  # by one launch
    # The host must read a value from the device before it can queue more work.
    is_wait: bool = False


def kernels(text: str) -> list[Kernel]:
    """All that a scheduled program launches or waits for, in order."""
    computations = {match[2]: match[3] for match in _COMPUTATION.finditer(text)}
    (entry,) = (match[2] for match in _COMPUTATION.finditer(text) if match[1])
    return list(_within(entry, computations, launches=1))


def _within(computation: str, computations: dict[str, str], launches: int) -> Iterator[Kernel]:
    for name, output, operation, rest in _INSTRUCTION.findall(computations[computation]):
        called = dict(re.findall(r"\b(body|calls|to_apply)=%([^\s,]+)", rest))
        if operation == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            if not trips:
                yield Kernel(name, "", launches, 0, is_wait=True)
            yield from _within(
                called["body"], computations, launches * int(trips[1] if trips else 1)
            )
        elif operation == "call":
            yield from _within(called["to_apply"], computations, launches)
        elif (
            operation == "conditional"
            or operation in _HOST_TRANSFERS
            or re.search(r'target="\w*callback', rest)
        ):
            yield Kernel(name, "", launches, 0, is_wait=True)
        elif operation not in _NO_KERNEL:
            sizes = sizes_bytes(output)
            if operation == "custom-call" and len(sizes) > 1:
                sizes.pop()  # cuBLAS's and cuDNN's workspace
            written = None
            if operation == "fusion":
                written = _written_in_place(computations[called["calls"]])
            yield Kernel(name, output, launches, sum(sizes) if written is None else written)


def _written_in_place(fusion: str) -> int | None:
    """A fusion that updates part of an array gives the whole array as its output, but writes only that part."""
    instructions = _INSTRUCTION.findall(fusion)
    outputs = {name: output for name, output, _, _ in instructions}
    _, _, operation, rest = next(each for each in reversed(instructions) if each[2] != "bitcast")
    if operation not in _IN_PLACE:
        return None
    operands = re.findall(r"%([^\s,)]+)", rest)
    return sum(sizes_bytes(outputs[operands[2 if operation == "scatter" else 1]]))


def sizes_bytes(shape: str) -> list[int]:
    """Bytes of each array.

    >>> sizes_bytes("(bf16[32,64]{1,0}, pred[3]{0}, s32[])")
    [4096, 3, 4]
    """
    sizes = []
    for dtype, dimensions in _ARRAY.findall(shape):
        bits = 8 if dtype == "pred" else int(re.sub(r"\D", "", dtype))
        sizes.append(bits * math.prod(int(size) for size in dimensions.split(",") if size) // 8)
    return sizes


def copies_of_the_replay(step: CompiledStep, kernels: list[Kernel]) -> list[str]:
    """The kernels that write out an array with a value for each row of the replay, even its smallest column."""
    return [
        kernel.name
        for kernel in kernels
        if step.replay_rows
        and kernel.written_bytes >= step.replay_rows
        and any(size % step.replay_rows == 0 for size in sizes_bytes(kernel.output) if size)
    ]
