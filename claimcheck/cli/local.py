"""Commands that run an app on the emulator: demo, and local up, env and down."""

import json
import os
import runpy
import shlex
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from claimcheck.bundling.project import cache_folder
from claimcheck.cli.new import packaged_app
from claimcheck.cli.options import Name, Stage, pairs
from claimcheck.cli.output import notify, print_table, say
from claimcheck.local.environment import (
    NOWHERE,
    client_variables,
    is_aws_setting,
    pointing_at,
)
from claimcheck.model.errors import ClaimCheckError
from claimcheck.s3.files import require_readable
from claimcheck.stage.deployment import app_context

if TYPE_CHECKING:
    from claimcheck.local.emulator import Emulator

STATE = Path(".claimcheck", "local")
_EXTRA = ("ministack", "trustme", "aws_cdk", "cdk_nag", "PIL")


def _require_extra() -> None:
    """Raises if the `local` extra is missing. Call this before importing what needs the extra."""
    if not all(map(find_spec, _EXTRA)):
        raise ClaimCheckError(
            "this needs the `local` extra, claimcheck-aws[local]. Install it from where "
            "you got this package; in a checkout: pip install '.[local]'"
        )


def _stopwatch() -> Callable[[str], None]:
    started = time.monotonic()
    return lambda step: notify(f"[{time.monotonic() - started:3.0f} s] {step}")


def demo(
    claim: Annotated[
        Path | None, typer.Option(help="Your own zip or folder, in place of the sample.")
    ] = None,
) -> None:
    """Start the emulator, deploy, upload claims, show what became of them, and stop."""
    _require_extra()
    from claimcheck.local.deploy import require_node

    if claim is not None:
        claim = claim.expanduser()  # make passes CLAIM=~/... on unexpanded
        require_readable(claim)
    require_node()
    with tempfile.TemporaryDirectory(prefix="claimcheck-demo-") as scratch:
        story = load_demo()
        lines = story["run_demo"](packaged_app(), claim, Path(scratch), _stopwatch())
        made = Path(scratch, story["PAGE"])
        page = made.read_bytes() if made.exists() else None
    say()
    print_table(
        ["Claim", "Consumer", "Outcome", "Detail"],
        [(line.claim, line.consumer, line.seen, line.note) for line in lines],
    )
    for line in lines:
        if line.seen != line.expected:
            raise ClaimCheckError(
                f"{line.claim}: expected {line.expected} from {line.consumer}, not {line.seen}"
            )
    if page:
        say()
        say(f"Open the first claim's page in a browser: {_keep(made.name, page).as_uri()}")


def _keep(name: str, content: bytes) -> Path:
    """Saves a file in a private cache folder, since it may show the user's own claim."""
    path = cache_folder() / "demo" / name
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def up(
    context: Annotated[
        list[str] | None,
        typer.Option(
            "--context",
            "-c",
            metavar="NAME=VALUE",
            help="CDK context, or a setting if cdk.json has context.stages.",
        ),
    ] = None,
    stage: Annotated[str | None, typer.Option(help="The context value `stage`.")] = None,
    name: Name = None,
) -> None:
    """Deploy this folder's app to an emulator that stays up. Run it again to update."""
    _require_extra()
    from claimcheck.local.deploy import deploy, require_node
    from claimcheck.local.emulator import Emulator

    app = Path.cwd()
    chosen = up_context(app, context or [], stage, name)
    if not (app / "cdk.json").exists():
        raise ClaimCheckError("there is no CDK app here: write one with `claimcheck new DIR`")
    require_node()
    running = Emulator.find(app / STATE)
    emulator = running or Emulator.start(app / STATE, tied=False)
    try:
        deploy(emulator, app, chosen, _stopwatch())
    except BaseException:
        if not running:
            emulator.stop()
        raise
    what = f"Stage {chosen['stage']}" if "stage" in chosen else "The app"
    say(f"{what} is up at https://127.0.0.1:{emulator.port}. To use it:")
    say('  eval "$(claimcheck local env)"')


def up_context(app: Path, flags: list[str], stage: str | None, name: str | None) -> dict[str, Any]:
    named = {key: value for key, value in (("stage", stage), ("name", name)) if value}
    given = {key: value for flag in flags for key, value in pairs("-c", [flag]).items()}
    if "stages" not in app_context(app):
        return named | given | {"claimcheck:local": {}}
    named |= {key: value for key in ("stage", "name") if (value := given.pop(key, None))}
    overrides = {key: _setting(key, value) for key, value in given.items()}
    return {"stage": "dev"} | named | {"claimcheck:local": overrides}


def _setting(name: str, value: str) -> Any:
    try:
        return json.loads(value)
    except ValueError:
        return [word.strip() for word in value.split(",")] if name == "types" else value


def _running() -> "Emulator | None":
    _require_extra()
    from claimcheck.local.emulator import Emulator

    found = (Emulator.find(folder / STATE) for folder in (Path.cwd(), *Path.cwd().parents))
    return next(filter(None, found), None)


def env(stage: Stage = "dev", name: Name = None) -> None:
    """Print shell lines that point any AWS client at the emulator, whichever stages it holds."""
    try:
        if (emulator := _running()) is None:
            raise ClaimCheckError(
                "no emulator is running here: start one with `claimcheck local up`. A shell that "
                "evaluated this reaches no AWS account, so open a new one for that"
            )
        variables = client_variables(emulator.folder, emulator.port)
    except BaseException:
        # `eval` ignores this command's exit status, and the next command may run either way.
        _export(pointing_at(NOWHERE))
        print("false")
        raise
    _export(variables)


def _export(variables: dict[str, str]) -> None:
    for variable in sorted(filter(is_aws_setting, os.environ.keys() - variables.keys())):
        print(f"unset {shlex.quote(variable)}")
    for variable, value in variables.items():
        print(f"export {variable}={shlex.quote(value)}")


def down(stage: Stage = "dev", name: Name = None) -> None:
    """Stop the emulator. Every stage in it, and all their data, is gone."""
    if emulator := _running():
        emulator.stop()
        say("Stopped. A shell that ran `local env` still points at it: open a new one.")
    else:
        say("No emulator is running here.")


def load_demo() -> dict[str, Any]:
    """The names in the worked example's demo.py."""
    return runpy.run_path(str(packaged_app() / "demo.py"))
