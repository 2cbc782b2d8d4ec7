"""How near a kernel comes to a GPU's peaks. Times are in microseconds; docs/schedules.md says how these were found."""

import numpy as np

WGMMA, MMA, DMMA, SCALAR = range(4)  # the arrays have a number for each core

# One step's products
SLOWDOWN = np.array([1.02, 1.22, 0.96, 0.968])  # the scale, with the whole GPU under load
IDLE_SPEEDUP = np.array([0.376, 0.232, 0.0376, 0.0603])  # it is that much less when the other SMs are idle
SMALL = np.array([9.33, 8.25, 5, 16.5])  # for the fragments that a small tile loads
OWN_LOADS = np.array([1, 1, 1.09, 1.15])  # in the multistage loop, where the threads that multiply also load
ALONE = np.array([1, 1.64, 1.52, 1.01])  # in that loop, if an SM has no second block to hide its barriers
INLINE, INLINE_ELEMENT, UNPACK_ELEMENT = 0.01, 4.5e-6, 2.2e-5  # a share of a step; for each instruction, and each code
PAUSES = 1.5  # in ping-pong, if a team stops between its products, for no other multiplies meanwhile
ACROSS = 1.05  # the scalar core's loop is scheduled worse if only its left operand runs along K
SPILLS = 2

# One step's loads, which are counted in lines of 128 bytes
TMA_LINE, ASYNC_LINE = 6.24e-4, 1.36e-3  # through one SM's port
L2_SLOWDOWN = 0.592
MISALIGNED_TMA, MISALIGNED_L2, BARELY_ALIGNED_L2 = 1.24, 1.32, 1.68  # rows that straddle lines, and sectors too
MULTICAST = 0.616  # of the cost of loading a tile alone
OVERHANG = 0.925  # further, for the share of the tiles that lies outside the operand
CROWDING = 0.67  # with over half of the SMs in use, this share of the rest might as well be
LATENCY = 0.629
SHALLOW = 1.06  # short steps whose wgmmas run on hold a second stage, so with under four, a slow load stops them
STEP_FLOOR = 0.0638
GATHER_STEP, GATHER_ELEMENT = 0.6, 1e-4
STREAMING = 1.02  # workers leave the shared tiles at different times, and so drift apart
UNEVEN = 1.1  # neighbours with different K ranges drift apart, and no longer share their loads

# A tile's epilogue
EPILOGUE_START, EPILOGUE, TRANSPOSED, OWN_STORES = 0.0554, 2.37e-5, 1.62, 1.56  # once; for each element; two factors
NARROW, PREDICATED = 1.16, 1.16  # if patches are under 128 bytes wide; if rows are not whole vectors
WIDE = 1.6  # further, for each byte of an element past two, since all the SMs then wait for L2
INSTRUCTION, OPERAND, FOLD, FOLD_DOWN = 6e-6, 6e-5, 4e-5, 1.5e-4  # further, for each of these that an element has
HALF_TEAM, TAKING_TURNS = 2.68, 0.95  # in ping-pong, half as many warps store it; and large tiles run on unbroken
MERGE, MERGE_PART, MERGE_STORE, MERGE_LOAD = 1.59, 0.0261, 4.1e-5, 7.2e-6  # once; for each part; for each byte

# The whole launch
TMA_LAUNCH, ASYNC_LAUNCH, CLUSTER_LAUNCH, FILL_LINE = 1.58, 1.25, 0.0559, 1.59e-3
MEMORY_LAUNCH, MEMORY_SLOWDOWN = 1.51, 1.15
PACK_LAUNCH = 6  # a second launch costs the host more than the GPU
UNUSED = 0.25  # what packing's unwritten parts count for: their blocks still start, and they still take up memory
