"""The kernel language: Python that runs while tracing, and leaves a kernel behind.

```
def double(x):
    lang.configure(threads=128)
    i = lang.block_index() * 128 + lang.thread_index()
    x[i] = 2 * x[i]
```
"""

from .arguments import Long, Size, Slot, TensorMap
from .builder import TraceError
from .control import comment, loop, loop_while, otherwise, when
from .digits import digits
from .instruction import Threads, in_place, instruction, out, vector
from .isa.threads import block_count, block_index, lane_index, shuffle, sync_block, sync_warp, thread_index, warp_index
from .kernel import Launch, configure, launch, overlapped, start_early
from .pairs import as_complex, as_dual
from .pointer import Pointer
from .shared import Padded, Swizzled, Tile, TileLayout, allocate, ceil_div, round_up
from .tensor import Tensor
from .value import Value, arange, as_value, empty, fma, stack, variable

__all__ = [
    "Launch",
    "Long",
    "Padded",
    "Pointer",
    "Size",
    "Slot",
    "Swizzled",
    "Tensor",
    "TensorMap",
    "Threads",
    "Tile",
    "TileLayout",
    "TraceError",
    "Value",
    "allocate",
    "arange",
    "as_complex",
    "as_dual",
    "as_value",
    "block_count",
    "block_index",
    "ceil_div",
    "comment",
    "configure",
    "digits",
    "empty",
    "fma",
    "in_place",
    "instruction",
    "lane_index",
    "launch",
    "loop",
    "loop_while",
    "otherwise",
    "out",
    "overlapped",
    "round_up",
    "shuffle",
    "stack",
    "start_early",
    "sync_block",
    "sync_warp",
    "thread_index",
    "variable",
    "vector",
    "warp_index",
    "when",
]
