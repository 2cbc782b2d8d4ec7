"""The command line. Each command imports what it needs when it runs, so `info` works on a broken installation."""

import typer

import flexgemm as fg

from . import cache, demo, info, matmul, source, tuning

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, help=fg.__doc__.splitlines()[0]
)
COMMANDS = demo.demo, info.info, matmul.matmul, source.source, tuning.tune, tuning.tuned, tuning.calibrate, cache.cache
for command in COMMANDS:
    app.command()(command)
