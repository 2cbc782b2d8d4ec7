"""What planning knows of a GPU: its limits, and its rates."""

from typing import Any

import attrs

L2_SPEEDUP = 2.2  # over memory, on an H100. No data sheet gives it
MAX_CLUSTER = 8
HOPPER_MMA = 0.65  # the share of the tensor cores' rate that `mma.sync` reaches on sm_90


def _rate(rates: Any, field: Any, value: Any) -> None:
    if not (isinstance(value, int | float) and 1e-9 < value < 1e9):
        raise ValueError(f"the rate {field.name} must be a number between 1e-9 and 1e9, not {value!r:.60}")


@attrs.frozen(cache_hash=True)
class Rates:
    """The peaks of a whole GPU. Those of arithmetic are in TFLOP/s, and those of memory in TB/s."""

    wgmma: float = attrs.field(validator=_rate)  # on 16-bit floats; with no such instruction, it is that of `mma`
    mma: float = attrs.field(validator=_rate)
    dmma: float = attrs.field(validator=_rate)
    single: float = attrs.field(validator=_rate)  # multiply-add, in float32 and in float64
    double: float = attrs.field(validator=_rate)
    memory: float = attrs.field(validator=_rate)
    cache: float = attrs.field(validator=_rate)

    def scaled(self, share: float) -> "Rates":
        return Rates(*(rate * share for rate in attrs.astuple(self)))


@attrs.frozen(cache_hash=True)
class Target:
    name: str
    arch: str  # as NVRTC names it
    sms: int
    shared_bytes: int  # the most that one block may have
    cache_bytes: int
    memory_bytes: int
    rates: Rates
    clusters: tuple[int, ...] = attrs.field()  # how many of 1 block, of 2, and so on, run at once, with an SM each

    @clusters.default
    def _usual_clusters(self) -> tuple[int, ...]:
        """A cluster lies within one group of SMs, so those of over 2 leave some idle: 12 of an H100's 132."""
        return tuple(max(1, (self.sms if n <= 2 else self.sms * 10 // 11) // n) for n in range(1, MAX_CLUSTER + 1))

    @classmethod
    def queried(cls, name: str, arch: str, *limits: int) -> "Target":
        """With the data sheet's rates for the GPU that is most like it, in proportion to their SMs."""
        sms, shared, cache, memory = limits

        def distance(other: Target) -> tuple[Any, ...]:
            return abs(other.capability - _capability(arch)), other.name not in name, abs(other.sms - sms)

        like = min(GPUS.values(), key=distance)
        return cls(name, arch, sms, shared, cache, memory, like.rates.scaled(sms / like.sms))

    @property
    def capability(self) -> int:
        return _capability(self.arch)

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_tma(self) -> bool:
        """TMA comes with `stmatrix`, clusters and early launch."""
        return self.capability >= 90


def _capability(arch: str) -> int:
    return int(arch[3:].rstrip("a"))


def _sheet(name: str, arch: str, sms: int, shared: int, cache: int, memory: int, *peaks: float) -> Target:
    tensor, dmma, single, double, bandwidth = peaks
    mma = tensor * (HOPPER_MMA if arch == "sm_90a" else 1)
    rates = Rates(tensor, mma, dmma, single, double, bandwidth, L2_SPEEDUP * bandwidth)
    return Target(name, arch, sms, shared * 2**10, cache * 2**20, memory * 2**30, rates)


# SMs; KiB of shared memory, MiB of L2 and GiB of memory; dense TFLOP/s of the tensor cores in 16 bits (summed in 32)
# and in float64, and of multiply-add in float32 and float64; TB/s. A B200's 2250 need instructions that no core here
# has, so its figure is an estimate for `mma.sync`.
GPUS = {
    row[0]: _sheet(*row)
    for row in (
        ("A100", "sm_80", 108, 163, 40, 40, 312, 19.5, 19.5, 9.7, 1.555),
        ("RTX 3090", "sm_86", 82, 99, 6, 24, 71, 0.556, 35.6, 0.556, 0.936),
        ("L4", "sm_89", 58, 99, 48, 24, 121, 0.47, 30.3, 0.47, 0.3),
        ("RTX 4090", "sm_89", 128, 99, 72, 24, 165, 1.29, 82.6, 1.29, 1.008),
        ("H200", "sm_90a", 132, 227, 60, 141, 989, 67, 67, 34, 4.8),
        ("H100", "sm_90a", 132, 227, 50, 80, 989, 67, 67, 34, 3.35),
        ("B200", "sm_100", 148, 227, 126, 180, 560, 37, 75, 37, 7.7),
        ("RTX 5090", "sm_120", 170, 99, 96, 32, 209.5, 1.64, 104.8, 1.64, 1.792),
    )
}
TARGETS = {target.arch: target for target in GPUS.values()} | GPUS  # an architecture stands for the last that has it
