"""The command line. Each command imports what it needs when it runs, so `info` works on a broken installation."""

import typer

import flexgemm as fg

from . import demo, info, matmul, tuning

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, help=fg.__doc__.splitlines()[0]
)
for command in (demo.demo, info.info, matmul.matmul, tuning.tune, tuning.tuned, tuning.calibrate):
    app.command()(command)
