"""Every instruction's NumPy meaning, held against what it should do and, on a GPU, against the hardware.

Each exercise is a small kernel, its arrays, and what its last array must hold afterwards.
"""

import ast
import itertools
import pathlib

import numpy as np
import pytest

from flexgemm import lang
from flexgemm.backends.cuda import compiler, printer
from flexgemm.backends.emulator import EMULATOR
from flexgemm.backends.emulator.program import lay_out
from flexgemm.lang import Tile, TileLayout, arange, dtypes, ir, isa, when
from flexgemm.lang.arguments import Table
from flexgemm.lang.isa import barriers, bits, convert, copies, dpx, matrix, memory, threads, wgmma
from flexgemm.lang.isa.approximate import approximate_divide, flushing_exp2, flushing_reciprocal

from .support import bf16, describe, e4m3, e5m2, exact, run, small

RNG = np.random.default_rng(0)
EXERCISES = {}


def exercise(kernel, blocks, inputs, expected, *label):
    arrays = (*inputs, np.zeros_like(expected))
    EXERCISES["-".join(map(str, (kernel.__name__, *label)))] = kernel, blocks, arrays, expected


def words(*shape):
    return RNG.integers(0, 2**32, shape, dtype="u4")


def identities(out):
    lang.configure(threads=64)
    lang.start_early()
    threads.admit_later_kernels()
    t, block = lang.thread_index(), lang.block_index()
    wide = lang.shuffle(t.astype("i8") << 33, lang.lane_index() ^ 5) >> 33
    values = [
        t,
        lang.block_count(),
        lang.warp_index(),
        wide,
        threads.ballot(t % 3 == 0),
        threads.ballot(threads.elect()),
    ]
    for row, value in enumerate(values):
        out[block, row, t] = value


_t = np.arange(64)
_ballots = ((_t % 3 == 0).reshape(2, 32) << np.arange(32)).sum(1).repeat(32)
exercise(identities, 3, [], np.array([[_t, _t * 0 + 3, _t // 32, _t ^ 5, _ballots, _t * 0 + 1]] * 3))


def conversions(dtype):
    def round_trip(x, out):
        at = lang.thread_index(), arange(4)
        out[at] = x[at].astype(dtype)

    x = np.float32(RNG.standard_normal((32, 4)) * 10.0 ** RNG.integers(-4, 4, (32, 4)))
    exercise(round_trip, 1, [x], dtypes.cast(x, dtype).astype("f4"), dtype)


def approximations():
    def approximate(x, out):
        t = lang.thread_index()
        rounded = [
            flushing_exp2(x[t]),
            flushing_reciprocal(x[t] + 99),
            approximate_divide(x[t], 3.0),
            x[t].astype("f8") / 7,
        ]
        for row, value in enumerate(rounded):
            out[row, t] = value

    x = np.arange(-16, 16, dtype="f4") * 0.75
    exercise(approximate, 1, [x], np.float16([np.exp2(x), 1 / (x + 99), x / 3, x / 7]))


def pair_arithmetic(dtype):
    def packed_pairs(x, out):
        t = lang.thread_index()
        out[0, t] = convert.fma_pairs(dtype)(x[0, t], x[1, t], x[2, t])
        out[1, t] = convert.and_or(x[0, t], x[1, t], x[2, t])

    halves = RNG.standard_normal((3, 64)).astype(dtype)
    x, (a, b, c) = halves.view("u4"), halves.astype("f8")
    exercise(packed_pairs, 1, [x], np.stack([(a * b + c).astype(dtype).view("u4"), x[0] & x[1] | x[2]]), dtype)


def tf32_rounding():
    def round_to_tf32(x, x_map, out):
        t, tile, full = lang.thread_index(), new_tile("f4", (8, 32), 1), lang.allocate(8, 8)
        with when(t == 0):
            barriers.mbarrier_init(full, 1)
            barriers.mbarrier_publish()
            barriers.mbarrier_expect(full, 1024)
            copies.tma_load(2)(True, tile.address, full, x_map, 0, 0)
        lang.sync_block()
        barriers.mbarrier_wait(full, 0)
        out[0, t] = tile[0, t]
        out[1, t] = convert.round_tf32(x[0, t]).view("f4")

    def tensor_map(pointer):
        return lang.TensorMap(pointer, 4, (32, 8), (128,), (32, 8), 128, tf32=True)

    steps = np.arange(30) / 4  # in units of the last place, so every fourth is a tie
    x, even, away = (
        np.float32([*(1 + y * 2**-10), np.inf, np.nan]) for y in (steps, np.rint(steps), (steps + 0.5) // 1)
    )
    exercise(round_to_tf32, 1, [np.tile(x, (8, 1)), tensor_map], np.stack([even, away]))


def dynamic_programming():
    def minima(x, out):
        t = lang.thread_index()
        for row, instruction in enumerate((dpx.minimum_of_three, dpx.min_plus_halves)):
            out[row, t] = instruction(x[0, t], x[1, t], x[2, t])

    x = words(3, 32).view("i4")
    halves = x.view("u2")
    exercise(minima, 1, [x], np.stack([x.min(0), np.minimum(halves[0] + halves[1], halves[2]).view("i4")]))


@lang.instruction("bar.sync $name, $count;", {"name": dtypes.i32, "count": dtypes.i32}, scope=32, blocks=True)
def sync_group(threads, name, count):
    """No stock kernel has a named barrier, but a plugin's may."""
    return threads.meet(int(name[0]), int(count[0]))


def plain_accesses(size):
    def loads_and_stores(x, out):
        lang.configure(threads=128)
        t, shared = lang.thread_index(), lang.allocate(128 * size)
        data = memory.load("global", x.address((t, 0)), x.dtype, size, t % 4 != 1)
        memory.store("shared", shared + t * size, data)
        sync_group(1 + t // 64, 64)
        data = memory.load("shared", shared + (t ^ 33) * size, x.dtype, size)
        memory.store("global", out.address((t, 0)), data, t % 8 != 0)

    x, t = RNG.integers(1, 256, (128, size), dtype="u1"), np.arange(128)
    exercise(loads_and_stores, 1, [x], (x * (t % 4 != 1)[:, None])[t ^ 33] * (t % 8 != 0)[:, None], size)


def atomics(space):
    def atomic_updates(x, out):
        lang.configure(threads=64)
        t = lang.thread_index()
        cells = lang.allocate(32) + 4 * arange(8) if space == "shared" else out.address((arange(8),))
        with when(t == 0):
            memory.store(space, cells, lang.as_value(np.int32([0, 99, 0, -1, 0, 0, 0, 0])[:, None], "i4"))
        lang.sync_block()
        for cell, operation in zip(cells, ("add", "min", "max", "and", "or"), strict=False):
            memory.atomic(operation, space, dtypes.i32)(cell, x[t])
        memory.atomic("exch", space, dtypes.i32)(cells[5], 5)
        won = memory.atomic("cas", space, dtypes.i32)(cells[6], 0, 6) == 0
        memory.atomic("add", space, dtypes.i32, ordered=True)(cells[7], won)
        if space == "global":
            memory.publish(cells[5], 5)
        lang.sync_block()
        with when(t == 0):
            out[arange(8)] = memory.load(space, cells, dtypes.i32)[:, 0]

    x = np.int32(RNG.integers(-50, 50, 64)) | 4
    folds = [x.sum(), x.min(), x.max(), np.bitwise_and.reduce(x), np.bitwise_or.reduce(x)]
    exercise(atomic_updates, 1, [x], np.int32([*folds, 5, 6, 1]), space)


def bits_and_warp_reductions():
    def bit_sets(x, out):
        t = lang.thread_index()
        results = [bits.count_bits(x[t]), bits.highest_bit(x[t]), bits.one_bit(3 * t - 9), bits.bits_below(x[t], 3 * t)]
        results += [threads.warp_reduction(name)(x[t]) for name in ("add", "min", "max", "or")]
        for row, value in enumerate(results):
            out[row, t] = value.view("i4")

    x = (words(32).astype("u8") >> np.arange(1, 33, dtype="u8")).tolist()
    expected = [
        [word.bit_count() for word in x],
        [word.bit_length() - 1 for word in x],
        [2**place if 0 <= place < 32 else 0 for place in range(-9, 87, 3)],
        [word % 2 ** (3 * t % 32) for t, word in enumerate(x)],
        *([ufunc.reduce(x)] * 32 for ufunc in (np.add, np.minimum, np.maximum, np.bitwise_or)),
    ]
    exercise(bit_sets, 1, [np.uint32(x)], np.array(expected).astype("i4"))


def parameters():
    def table_words(x, table, out):
        t = lang.thread_index()
        for row, word in enumerate((dtypes.u32, dtypes.u64)):
            out[row, t] = memory.load_parameter(word)(table + x[t])

    data, offsets = words(64), 8 * RNG.permutation(32).astype("u8")
    table = Table(data.view("u1"), np.empty(0, int), [], [])
    expected = np.array([data[offsets // 4], data.view("u8")[offsets // 8]])
    exercise(table_words, 1, [offsets, lambda pointer: table], expected)


def async_copies(size):
    def cp_async(x, out):
        t, shared = lang.thread_index(), lang.allocate(32 * size)
        copies.async_copy(size)(shared + t * size, x.address((t, 0)), t % (size + 1))
        copies.async_copies.commit()
        copies.async_copies.commit()
        copies.async_copies.wait(1)
        lang.sync_warp()
        out.write((t, 0), memory.load("shared", shared + t * size, x.dtype, size))

    x = RNG.integers(1, 256, (32, size), dtype="u1")
    exercise(cp_async, 1, [x], x * (np.arange(size) < np.arange(32)[:, None] % (size + 1)), size)


def whole_async_copies():
    def cp_async_whole(x, out):
        t, shared = lang.thread_index(), lang.allocate(512)
        memory.store("shared", shared + t * 16, lang.variable(7, "u1", shape=(16,)))
        copies.async_copy(16, True)(shared + t * 16, x.address((t, 0)), t % 2 == 0)
        copies.async_copies.commit()
        copies.async_copies.wait()
        out.write((t, 0), memory.load("shared", shared + t * 16, x.dtype, 16))

    x, t = RNG.integers(1, 256, (32, 16), dtype="u1"), np.arange(32)[:, None]
    exercise(cp_async_whole, 1, [x], x * (t % 2 == 0))


def narrow_boxes(width, columns):
    """Their rows lie a whole swizzle apart, and only their own bytes are counted."""
    x = RNG.integers(1, 999, (16, 64), dtype="u2")

    def tma_loads_narrow(x, x_map, out):
        t, tile, full = lang.thread_index(), new_tile("u2", (16, width // 2), 1), lang.allocate(8, 8)
        with when(t == 0):
            barriers.mbarrier_init(full, 1)
        barriers.mbarrier_publish()
        lang.sync_block()
        with when(t == 0):
            barriers.mbarrier_expect(full, 16 * columns * 2)
            copies.tma_load(2)(arange(2) == 0, tile.address, full, x_map, 0, 0)
        barriers.mbarrier_wait(full, 0)
        out[t, arange(columns)] = tile[t % 16, arange(columns)]

    inputs = [x, lambda pointer: lang.TensorMap(pointer, 2, (64, 16), (128,), (columns, 16), width)]
    exercise(tma_loads_narrow, 1, inputs, x[:, :columns], width, columns)


def fill(tile, x, count):
    """Every element of a tile, written with ordinary stores by `count` threads."""
    rows, columns = tile.layout.shape
    for flat in lang.loop(lang.thread_index(), rows * columns, count):
        tile[flat // columns, flat % columns] = x[flat // columns, flat % columns]
    copies.fence_proxy()
    lang.sync_block()


def new_tile(dtype, shape, inner):
    layout = TileLayout(np.dtype(dtype), shape, inner)
    return Tile(layout, lang.allocate(layout.bytes))


def tma(width, rank):
    """A box that hangs over two edges. Reading it back through `Tile` also checks the swizzle."""
    n = width // 2
    x = RNG.integers(1, 999, (2, 20, n + 8), dtype="u2")

    def tensor_map(pointer):
        return lang.TensorMap(
            pointer, 2, (n + 8, 20, 2)[:rank], (2 * n + 16, 40 * n + 320)[: rank - 1], (n, 16, 1)[:rank], width
        )

    def tma_loads(x, x_map, out):
        lang.configure(threads=32, cluster=2)
        t, block, tile = lang.thread_index(), lang.block_index(), new_tile("u2", (32, n), 1)
        full, done = lang.allocate(8, 8), lang.allocate(8, 8)
        with when(t == 0):
            copies.tma_prefetch(x_map)
            copies.leave_undefined(tile.address, 32 * width // 1024 * 1024)
            copies.tma_warm(rank)(True, x_map, *(0, 0, 1)[:rank])
            barriers.mbarrier_init(full, 1)
            barriers.mbarrier_init(done, 2)
        barriers.mbarrier_publish()
        threads.sync_cluster()
        with when(t == 0):
            barriers.mbarrier_expect(full, 32 * width)
            copies.tma_load(rank)(True, tile.address, full, x_map, *(0, 0, 1)[:rank])
            with when(block == 1):
                copies.tma_load(rank, True)(True, tile.address + 16 * width, full, x_map, *(16, 8, 0)[:rank], 3)
        barriers.mbarrier_wait(full, 0)
        out[block, t, arange(n)] = tile[t, arange(n)]
        with when(t == 0):
            barriers.mbarrier_arrive(done)
            barriers.mbarrier_arrive_at(done, 1 - block)
        barriers.mbarrier_wait(done, 0)

    overhang = np.pad(x[0], ((0, 16), (0, n + 16)))[8:24, 16 : 16 + n]
    exercise(tma_loads, 2, [x, tensor_map], np.array([np.vstack([x[rank - 2, :16, :n], overhang])] * 2), width, rank)

    def tma_stores(values, out, out_map):
        tile = new_tile("u2", (16, n), 1)
        fill(tile, values, 32)
        with when(threads.elect()):
            copies.tma_store(rank)(tile.address, out_map, *(8 + 8 * (n > 8), 8, 1)[:rank])
            copies.tma_stores.commit()
            copies.tma_stores.wait()

    values, expected, first = x[0, :16, :n], np.zeros_like(x), 8 + 8 * (n > 8)
    expected[rank - 2, 8:, first:] = values[:12, : n + 8 - first]
    EXERCISES[f"tma_stores-{width}-{rank}"] = tma_stores, 1, (values, np.zeros_like(x), tensor_map), expected


def matrix_moves(inner, count):
    def ldmatrix(x, out):
        tile, lane = new_tile("u2", (16, 16), inner), lang.lane_index()
        fill(tile, x, 32)
        halves = matrix.load_matrices(count, not inner)(tile.matrix_rows(0, 0)).view("u2").reshape(count, 2)
        m = arange(count)[:, None]
        out[m % 2 * 8 + lane // 4, m // 2 * 8 + lane % 4 * 2 + arange(2)] = halves

    def stmatrix(x, out):
        tile, lane, m = new_tile("u2", (16, 16), inner), lang.lane_index(), arange(4)[:, None]
        halves = x[m % 2 * 8 + lane // 4, m // 2 * 8 + lane % 4 * 2 + arange(2)]
        matrix.store_matrices(not inner)(tile.matrix_rows(0, 0), halves.view("u4")[:, 0])
        lang.sync_warp()
        out[lane % 16, arange(16)] = tile[lane % 16, arange(16)]

    x = RNG.integers(1, 999, (16, 16), dtype="u2")
    loaded = np.kron((np.arange(4) < count).reshape(2, 2).T, np.ones((8, 8), "u2"))
    exercise(ldmatrix, 1, [x], x * loaded, inner, count)
    exercise(stmatrix, 1, [x], x, inner)


def warp_product(dtype):
    def mma(a, b, c, out):
        row, pair = lang.lane_index() // 4, lang.lane_index() % 4 * 2 + arange(2)
        m, h = arange(4)[:, None], arange(2)[:, None]
        d = lang.variable(c[row + 8 * h, pair].reshape(4))
        matrix.mma(dtype, dtype)(
            d, a[row + m % 2 * 8, pair + m // 2 * 8].view("u4")[:, 0], b[row, pair + 8 * h].view("u4")[:, 0]
        )
        out[row + 8 * h, pair] = d.reshape(2, 2)

    a, b, c = small(RNG, (16, 16), dtype), small(RNG, (8, 16), dtype), small(RNG, (16, 8), "f4")
    exercise(mma, 1, [a, b, c], np.float32(exact(a, b.T) + c), dtype)


def narrow_products(a_type, b_type):
    """Types other than the 16-bit ones, by both instructions. The bits of a float32 past tf32's are dropped."""

    def narrow_mma(a, b, out):
        lang.configure(threads=128)
        tiles = new_tile(a_type, (64, k), 1), new_tile(b_type, (16, k), 1)
        for tile, x in zip(tiles, (a, b), strict=True):
            fill(tile, x, 128)
        rows, lane, r = lang.warp_index() * 16, lang.lane_index(), arange(8)
        left, right = (
            matrix.load_matrices(4, False)(t.matrix_rows(at, 0, down=at is rows))
            for t, at in zip(tiles, (rows, 0), strict=True)
        )
        sums = [lang.variable(0, out.dtype, shape=(8,)) for _ in range(2)]
        matrix.mma(a_type, b_type)(sums[0].reshape(2, 4), left, right.reshape(2, 2))
        wgmma.wgmma_fence()
        wgmma.wgmma(a_type, b_type, 16, True, True)(
            sums[1], *(wgmma.descriptor(t.address, 32, 16) for t in tiles), False
        )
        wgmma.products.commit()
        wgmma.products.wait()
        for which, d in enumerate(sums):
            out[which, rows + lane // 4 + r // 2 % 2 * 8, r // 4 * 8 + lane % 4 * 2 + r % 2] = wgmma.collect(d.dtype)(d)

    k = 32 // a_type.itemsize
    a, b = small(RNG, (64, k), a_type), small(RNG, (16, k), b_type)
    expected = np.stack([exact(a, b.T)] * 2).astype(matrix.sum_type(a_type))
    exercise(narrow_mma, 1, [a * (1 + 2**-11) if a_type == "f4" else a, b], expected, a_type, b_type)


def double_product(hopper):
    def double_mma(a, b, out):
        lane, r = lang.lane_index(), arange(4)
        row, column = lane // 4, lane % 4
        d = lang.variable(7.0, "f8", shape=(4,))
        matrix.double_mma(hopper)(d, a[row + r % 2 * 8, column + r // 2 * 4], b[row, column + r[:2] * 4])
        out[row + r // 2 * 8, column * 2 + r % 2] = d

    a, b = small(RNG, (16, 8), "f8") * (1 + 2**-40), small(RNG, (8, 8), "f8")
    exercise(double_mma, 1, [a, b], a @ b.T + 7, hopper)


def warpgroup_product(dtype, n, k, a_inner, b_inner, sign=1, in_registers=False):
    def warpgroup_mma(a, b, out):
        lang.configure(threads=384)
        tiles = new_tile(dtype, (64, k), a_inner), new_tile(dtype, (n, k), b_inner)
        for tile, x in zip(tiles, (a, b), strict=True):
            fill(tile, x, 384)
        with when(lang.warp_index() >= 4):
            threads.set_registers("dec", 40)()
        with lang.otherwise():
            threads.set_registers("inc", 232)()
            d = lang.variable(7.0, shape=(n // 2,))
            rows, steps = lang.warp_index() * 16, arange(0, k, 16)
            held = matrix.load_matrices(4, not a_inner)(tiles[0].matrix_rows(rows, steps)) if in_registers else None
            wgmma.wgmma_fence()
            for step in range(0, k, 16):
                descriptors = [
                    wgmma.descriptor(
                        t.address, t.layout.width, t.layout.panel_bytes, t.layout.offset(0, step, swizzled=False)
                    )
                    for t in tiles
                ]
                multiply = wgmma.wgmma(dtype, dtype, n, None if in_registers else bool(a_inner), bool(b_inner), sign)
                multiply(d, held[step // 16] if in_registers else descriptors[0], descriptors[1], step > 0)
            wgmma.products.commit()
            wgmma.products.wait()
            d = wgmma.collect(d.dtype)(d)
            lane, r = lang.lane_index(), arange(n // 2)
            out[lang.thread_index() // 32 * 16 + lane // 4 + r // 2 % 2 * 8, r // 4 * 8 + lane % 4 * 2 + r % 2] = d

    a, b = small(RNG, (64, k), dtype), small(RNG, (n, k), dtype)
    exercise(
        warpgroup_mma, 1, [a, b], np.float32(sign * exact(a, b.T)), dtype, n, k, a_inner, b_inner, sign, in_registers
    )


for dtype in (np.dtype("f2"), bf16, e4m3, e5m2):
    conversions(dtype)
approximations()
parameters()
bits_and_warp_reductions()
dynamic_programming()
tf32_rounding()
for size in (1, 2, 4, 8, 16):
    plain_accesses(size)
for space in ("global", "shared"):
    atomics(space)
for size in (4, 8, 16):
    async_copies(size)
for options in itertools.product((16, 32, 64, 128), (2, 3)):
    tma(*options)
for options in itertools.product((0, 1), (1, 2, 4)):
    matrix_moves(*options)
for dtype in (np.dtype("f2"), bf16):
    warp_product(dtype)
    pair_arithmetic(dtype)
for pair in [(e4m3, e5m2), ("i1", "u1"), ("u1", "i1"), ("f4", "f4")]:
    narrow_products(*map(np.dtype, pair))
whole_async_copies()
for width, columns in [(128, 8), (128, 40), (64, 24), (32, 8)]:
    narrow_boxes(width, columns)
for hopper in (False, True):
    double_product(hopper)
for (dtype, n, k), *inners in itertools.product(
    [(bf16, 16, 16), (np.dtype("f2"), 96, 32), (bf16, 128, 128)], (0, 1), (0, 1)
):
    warpgroup_product(dtype, n, k, *inners)
for inner, options in itertools.product((0, 1), [(-1, False), (1, True), (-1, True)]):
    warpgroup_product(bf16, 64, 64, inner, inner, *options)


@pytest.mark.parametrize("name", EXERCISES)
def test_meaning_is_right_and_ptx_assembles(name):
    kernel, blocks, arrays, expected = EXERCISES[name]
    np.testing.assert_array_equal(run(kernel, blocks, *arrays, device=EMULATOR)[-1], expected)
    assert compiler.cubin(printer.source(describe(kernel, blocks, *arrays).kernel), "sm_90a").registers > 0


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", EXERCISES)
def test_hardware_agrees_with_meaning(name):
    kernel, blocks, arrays, _ = EXERCISES[name]
    np.testing.assert_array_equal(run(kernel, blocks, *arrays)[-1], run(kernel, blocks, *arrays, device=EMULATOR)[-1])


def test_every_instruction_has_an_exercise():
    defined = {
        (str(path), node.decorator_list[0].lineno)
        for path in pathlib.Path(isa.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and ast.unparse(node).startswith("@instruction(")
    }
    steps = [
        step for kernel, _, arrays, _ in EXERCISES.values() for step in lay_out(describe(kernel, 1, *arrays).kernel)
    ]
    codes = [step.instruction.meaning.__code__ for step in steps if isinstance(step, ir.Issue)]
    assert len(defined) > 30
    assert defined <= {(code.co_filename, code.co_firstlineno) for code in codes}


def test_a_plugin_can_add_an_instruction():
    @lang.instruction("popc.b32 $count, $bits;", {"count": lang.out(dtypes.u32), "bits": dtypes.u32}, pure=True)
    def popcount(threads, bits):
        return np.bitwise_count(bits)

    def kernel(x):
        x[lang.thread_index()] = popcount(x[lang.thread_index()])

    x = words(32)
    assert "popc.b32" in compiler.ptx(printer.source(describe(kernel, 1, x).kernel), "sm_80")
    assert run(kernel, 1, x)[0].tolist() == [int(word).bit_count() for word in x]
