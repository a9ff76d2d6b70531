"""The command table, and the exit status: 0 fine, 1 failed or found trouble, 2 wrong usage."""

import importlib
import signal
import sys

import typer

from claimcheck.cli.encoding import allow_every_key, is_beyond_locale
from claimcheck.cli.help import Command, Group
from claimcheck.cli.output import notify
from claimcheck.model.errors import StepFailed, UsageError

# Each as module.function, so that a command imports only its own module.
COMMANDS = {
    "new": "new.new",
    "demo": "local.demo",
    "init": "new.init",
    "run": "running.run",
    "dev": "working.dev",
    "work": "working.work",
    "upload": "producing.upload",
    "upload-url": "producing.upload_url",
    "share": "producing.share",
    "status": "claims.status",
    "list": "listing.list_rows",
    "logs": "listing.logs",
    "get": "claims.get",
    "tag": "claims.tag",
    "replay": "claims.replay",
    "wake": "claims.wake",
    "info": "stage.info",
    "reconcile": "stage.reconcile",
    "sweep": "stage.sweep",
    "erase": "claims.erase",
    "pause": "stage.pause",
    "resume": "stage.resume",
    "smoke": "stage.smoke",
}
GROUPS = {
    "dlq": (
        "List, redrive or discard dead letters.",
        {"list": "dlq.list_letters", "redrive": "dlq.redrive", "discard": "dlq.discard"},
    ),
    "local": (
        "Run the stacks on an emulator, on this machine.",
        {"up": "local.up", "env": "local.env", "down": "local.down"},
    ),
}


def _group(help: str, commands: dict[str, str]) -> typer.Typer:
    group = typer.Typer(
        cls=Group,
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    group.callback()(lambda: None)  # or typer would take a lone command for the whole program
    for name, path in commands.items():
        module, function = path.split(".")
        command = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        group.command(name, cls=Command)(command)
    return group


def _app(first: str | None) -> typer.Typer:
    """Builds the app with only the named command. Help and misspellings need every command."""
    known = [*COMMANDS, *GROUPS]
    wanted = [first] if first in known else known
    app = _group(
        "The claim-check pattern on AWS: upload claims, and see what became of each.",
        {name: path for name, path in COMMANDS.items() if name in wanted},
    )
    for name, group in GROUPS.items():
        if name in wanted:
            app.add_typer(_group(*group), name=name)
    return app


def run(arguments: list[str] | None = None) -> None:
    first = next(iter(sys.argv[1:] if arguments is None else arguments), None)
    try:
        _app(first)(arguments, prog_name="claimcheck")
    except Exception as error:
        if is_beyond_locale(error):
            notify(f"Error: {error}. To use UTF-8 whatever the locale, set PYTHONUTF8=1")
            sys.exit(1)
        # Imported late, as it loads botocore.
        from claimcheck.stage.problems import EXPECTED, one_line

        if not isinstance(error, EXPECTED):
            raise
        for line in error.lines if isinstance(error, StepFailed) else []:
            notify(line)
        notify(f"Error: {one_line(error)}")
        sys.exit(2 if isinstance(error, UsageError) else 1)


def main() -> None:
    allow_every_key()
    # Treat these signals as Ctrl-C, so that held letters are released and children are stopped.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        # Nohup ignores SIGHUP, and that must stay so.
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    run()
