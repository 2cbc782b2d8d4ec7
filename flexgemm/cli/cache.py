"""`flexgemm cache`."""

from pathlib import Path
from typing import Annotated

import typer

from .common import plain_errors


def _summary(files: list[Path]) -> str:
    from rich.filesize import decimal

    return f"{len(files)} file{'s' * (len(files) != 1)}, {decimal(sum(path.stat().st_size for path in files))}"


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the compiled kernels. Tuning results stay.")] = False,
) -> None:
    """Show where the cache is and what it holds, or clear its kernels."""
    from ..backends.cuda import compiler

    with plain_errors():
        if (folder := compiler.cache_folder()).exists() and not folder.is_dir():
            raise ValueError(f"{folder} is not a folder; set FLEXGEMM_CACHE_DIR to one")
        typer.echo(f"{'folder':<10}{folder}")
        if clear:
            before = _summary(compiler.cached_files())
            compiler.clear_cache()
            typer.echo(f"{'cleared':<10}{before}")
        typer.echo(f"{'kernels':<10}{_summary(compiler.cached_files())}, of at most {compiler.CACHE_BYTES >> 20} MiB")
        typer.echo(f"{'tuning':<10}{_summary(list(folder.glob('tuning/*.json')))}")
