"""How near a kernel comes to a GPU's peaks. Times are in microseconds; docs/schedules.md says how these were found."""

import numpy as np

WGMMA, MMA, DMMA, SCALAR = range(4)  # the arrays have a number for each core

# One step's products
SLOWDOWN = np.array([1.02, 0.946, 0.893, 0.98])  # the scale
IDLE_SPEEDUP = np.array([0.4, 0.25, 0.1, 0.1])  # over several waves, at the power limit, idle SMs speed up the rest
POWER = 0.12  # and loads slow them, by this share of L2's time
DRIFT = 1.06  # clusters of over two blocks also wait for each other more
SMALL = np.array([17.1, 14, 5, 16.5])  # for the fragments that a small tile loads
OWN_LOADS = np.array([1, 1, 1.25, 1.06])  # in the multistage loop, where the threads that multiply also load
ALONE = np.array([1, 1.8, 1.3, 1.03])  # in that loop, if an SM has no second block to hide its barriers
LONE_GROUP = np.array([1, 1, 1.25, 1.5])  # in either loop, if only four of an SM's warps multiply
INLINE, INLINE_ELEMENT, UNPACK_ELEMENT = 0.01, 4.5e-6, 1.8e-5  # a share of a step; for each instruction, and each code
PAUSES = 1.5  # in ping-pong, if a team stops between its products, for no other multiplies meanwhile
PIECES = 1.07  # a stage that is summed apart waits for each strip of its rows
ACROSS = 1.05  # the scalar core's loop is scheduled worse if only its left operand runs along K
FINE = 1.02  # columns in steps of 16 gain less than their tiles' sizes suggest
SPILLS = 2

# One step's loads, which are counted in lines of 128 bytes
TMA_LINE, ASYNC_LINE = 1.42e-4, 1.18e-3  # to ask for one
L2_SLOWDOWN = 0.591
MISALIGNED_TMA, MISALIGNED_L2 = 2.16, 1.28  # rows that straddle lines
BARELY_ALIGNED_TMA, BARELY_ALIGNED_L2 = 8.19, 1.9  # and sectors too
RECEIVED = 0.156  # of `TMA_LINE`, for a line that another block asked for
BRIEF = 1.03  # memory's time, if tiles' rows are short
CROWDING = 0.588  # with over half of the SMs in use, this share of the rest might as well be
LATENCY = 0.88
LONE_WARPS = 16  # blocks of one warp that share an SM, and so hide each other's latency
SHALLOW = 1.04  # short steps whose wgmmas run on hold a second stage, so with under four, a slow load stops them
STEP_FLOOR = 0.0381
TILE_FLOOR = 0.57  # the producer's one thread takes this long to find a tile
GATHER_STEP, GATHER_ELEMENT = 0.6, 1e-4
STRIDED_GATHER = 0.4  # of those, if it only copies a strided array
REREAD = 0.25  # of a group's weights' time in memory, for a second tile of that group
SKIPPED = 0.6  # of the time that a warpgroup with no rows would have taken
STREAMING = 1.02  # workers leave the shared tiles at different times, and so drift apart
UNEVEN = 1.1  # neighbours with different K ranges drift apart, and no longer share their loads

# A tile's epilogue
EPILOGUE_START, EPILOGUE, TRANSPOSED, OWN_STORES = 0.05, 2.36e-5, 1.68, 2.74  # once; for each element; two factors
NARROW, PREDICATED = 1.17, 1.16  # if patches are under 128 bytes wide; if rows are not whole vectors
STRADDLING, TRANSPOSED_STRADDLING = 1.81, 2.01  # if rows start in the middle of sectors
HALF_SECTORS = 2.16  # memory's time for such a result, if it is transposed too
CUT_RUNS = 1.25  # or if its runs are short, and do not divide the tile
WIDE = 1.6  # further, for each byte of an element past two, since all the SMs then wait for L2
INSTRUCTION, OPERAND, FOLD, FOLD_DOWN = 6e-6, 6e-5, 4e-5, 1.5e-4  # further, for each of these that an element has
HALF_TEAM, TAKING_TURNS = 2.22, 0.96  # in ping-pong, half as many warps store it; and large tiles run on unbroken
MERGE, MERGE_PART, MERGE_STORE, MERGE_LOAD = 1.48, 0.036, 4.47e-5, 9.51e-6  # once; for each part; for each byte

# The whole launch
TMA_LAUNCH, ASYNC_LAUNCH, CLUSTER_LAUNCH, FILL_LINE = 0.995, 0.611, 0.02, 1.81e-3
MEMORY_LAUNCH, MEMORY_SLOWDOWN = 1.69, 1.08
PACK_LAUNCH = 6  # a second launch costs the host more than the GPU
UNUSED = 0.25  # what packing's unwritten parts count for: their blocks still start, and they still take up memory

# The grouped kernel, whose blocks share an SM
GROUP_SMALL = np.array([0, 27, 5, 18])  # as `SMALL`
GROUP_LOAD, GROUP_GATHER = 1e-5, 3.5e-5  # for a byte that is copied; further, for an element that is gathered
GROUP_STORE, GROUP_ODD = 9.4e-6, 2.76  # for a byte of the tile and again of the result; if rows are not whole vectors
GROUP_LATENCY, GROUP_GATHER_LATENCY = 0.088, 0.228  # of a step
GROUP_TILE, GROUP_BLOCK = 0.14, 0.02  # to find a tile and run its loop; to start a block
GROUP_TAIL = 0.5  # the share of a block of several tiles that is left when the others have ended
GROUP_LOOP = 1.03  # for the registers that a loop over tiles takes
