"""NVRTC, and the cache of what it made. Neither needs a GPU."""

import contextlib
import functools
import hashlib
import io
import os
import re
from pathlib import Path

import attrs
from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions
from cuda.core.utils import FileStreamProgramCache

CACHE_BYTES = 512 * 2**20
_PTXAS_OPTIONS = ["-v"]


@attrs.frozen
class Binary:
    """A cubin, and what the assembler said about it."""

    cubin: bytes = attrs.field(repr=False)
    log: str

    @property
    def registers(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.log)[0])

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def serialised(self) -> bool:
        """Whether the assembler gave up overlapping the wgmmas, which leaves a kernel right but slow."""
        return "instructions are serialized" in self.log or "is injected" in self.log

    @property
    def unsound(self) -> bool:
        """Whether the assembler added a wait of its own among the wgmmas. NVRTC 13.0 can put it too early."""
        return "warpgroup.wait is injected" in self.log


def nvrtc_version() -> str:
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FLEXGEMM_CACHE_DIR") or f"{shared}/flexgemm")


def private_folder(name: str) -> Path:
    """A part of the cache, which only this user can enter. The cache's own folder may be an existing, shared one."""
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder := cache_folder() / name).mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user; set FLEXGEMM_CACHE_DIR to a folder of your own")
    if status.st_mode & 0o077:
        with contextlib.suppress(OSError):  # the file system is read-only, or has no modes
            folder.chmod(0o700)
    return folder


@functools.lru_cache(maxsize=16)
def _store(folder: Path) -> FileStreamProgramCache:
    return FileStreamProgramCache(folder, max_size_bytes=CACHE_BYTES)


def cached_files() -> list[Path]:
    """One for each kernel."""
    return list(cache_folder().glob("kernels/entries/*/*"))


def clear_cache() -> None:
    """Delete the kernels, and nothing else in the folder. Other processes may be using it."""
    if cached_files():
        _store(private_folder("kernels")).clear()


def cubin(source: str, arch: str) -> Binary:
    """Compile `source`, unless the disk cache has it. A damaged entry is rebuilt; a failing cache is ignored."""
    key = "\n".join(["cubin 2", nvrtc_version(), arch, *_PTXAS_OPTIONS, source])
    with contextlib.suppress(OSError, KeyError):
        entry = _store(private_folder("kernels"))[key]  # a digest of the rest; the log; a zero; the cubin
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            log, _, code = entry[32:].partition(b"\0")
            return Binary(code, log.decode())
    logs = io.StringIO()
    # The driver's own cache would give the cubin without the assembler's log.
    flags = {"minimal": True, "disable_warnings": True, "no_cache": True}
    program = Program(source, "c++", ProgramOptions(arch=arch, std="c++17", ptxas_options=_PTXAS_OPTIONS, **flags))
    binary = Binary(bytes(program.compile("cubin", logs=logs).code), logs.getvalue().replace("\0", ""))
    payload = binary.log.encode() + b"\0" + binary.cubin
    with contextlib.suppress(OSError):
        _store(private_folder("kernels"))[key] = hashlib.sha256(payload).digest() + payload
    return binary


def ptx(source: str, arch: str) -> str:
    """The PTX for `source`. It goes through the bindings, since `cuda.core` gives PTX only where there is a driver."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [f"--gpu-architecture={arch.replace('sm', 'compute')}".encode(), b"--std=c++17", b"--minimal"]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            cubin(source, arch)  # raises, with the compiler's log
        text = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, text)
        return text.rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
