"""What the commands share: how they fail, and how a product is described."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer

Dtype = Annotated[str, typer.Option(help="The operands' type.")]
OutDtype = Annotated[str | None, typer.Option(help="The result's type, such as float32.")]
Transposes = Annotated[str, typer.Option(help="Of row-major A and B: NN, NT (a linear layer), TN or TT.")]


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input and a missing GPU get a line on stderr, not a traceback."""
    warnings.formatwarning = lambda message, *args, **options: f"warning: {message}\n"
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def sizes(shape: str) -> tuple[int, ...]:
    """M, N and K."""
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", shape):
        raise ValueError(f"{shape!r} is not a shape; write M, N and K as in 4096x1024x512")
    return tuple(map(int, shape.split("x")))


def orders(transposes: str) -> list[str]:
    """A's and B's orders in memory, as NumPy names them."""
    if transposes not in ("NN", "NT", "TN", "TT"):
        raise ValueError(f"--transposes is {transposes!r}; it must be NN, NT, TN or TT")
    return ["F" if letter == "T" else "C" for letter in transposes]
