"""Commands that work a consumer's queue from this machine: work and dev."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer
from botocore.config import Config

from claimcheck.cli.handlers import aws_variables, locate
from claimcheck.cli.installing import HandlerPackages, importing_first
from claimcheck.cli.options import Code, ConsumerArgument, Yes, on_deployment, pairs
from claimcheck.cli.output import confirm, notify
from claimcheck.cli.running import NoInstall
from claimcheck.model.config import DEFAULT_LEASE_SECONDS
from claimcheck.model.errors import UsageError
from claimcheck.runtime.reporting import Telemetry
from claimcheck.runtime.worker.child import Program, TerminalTelemetry
from claimcheck.runtime.worker.supervisor import Supervisor
from claimcheck.s3.clients import Clients, fitted_config
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.problems import EXPECTED, one_line
from claimcheck.stage.queues import is_paused, set_polling

Env = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="Override one of the consumer's variables. Repeatable."),
]
# The files whose edits change which packages a handler gets.
_LISTS = {"requirements.txt", "pyproject.toml", "uv.lock", "poetry.lock", "pdm.lock", "pylock.toml"}
# Checks wait while the description is read again, and the next read is only seconds away.
_ONE_TRY = Config(retries={"total_max_attempts": 1}, connect_timeout=1, read_timeout=2)


@on_deployment
def work(
    deployment: Deployment,
    consumer: ConsumerArgument,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Handlers at once.")] = 1,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that a shutdown waits for them.")
    ] = 25,
    code: Code = None,
    env: Env = None,
    no_install: NoInstall = False,
) -> None:
    """Run a consumer's handler on its queue, here, until it is stopped."""
    deployed = deployment.consumer(consumer)
    program, latest = _programs(deployment, deployed, code, pairs("--env", env))
    with _packages_of(deployed, program) as packages:
        # A function gets its packages from its bundle, but a worker's image brings its own.
        if deployed.function and not no_install:
            program, latest = _with_packages(packages, program, latest)
        _work(_supervisor(deployment, program, latest), concurrency, grace)


def _work(supervisor: Supervisor, concurrency: int, grace: float) -> None:
    def stop(*_: object) -> None:
        supervisor.stop(grace)
        signal.signal(signal.SIGINT, lambda *_: supervisor.stop(0))  # a second Ctrl-C

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    # Nohup ignores SIGHUP, and that must stay so.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, stop)
    supervisor.run(concurrency)


@on_deployment
def dev(
    deployment: Deployment,
    consumer: ConsumerArgument,
    code: Code = None,
    env: Env = None,
    no_install: NoInstall = False,
    yes: Yes = False,
) -> None:
    """Pause a consumer's function, and work its queue from this folder, reloading on each edit."""
    deployed = deployment.consumer(consumer)
    # Write no bytecode: it is dated to the second, so could hide an edit within that second.
    overrides = {"PYTHONDONTWRITEBYTECODE": "1"} | pairs("--env", env)
    program, latest = _programs(deployment, deployed, code, overrides, for_terminal=True)
    if not yes and urlsplit(deployment.client("sqs").meta.endpoint_url).hostname != "127.0.0.1":
        confirm(
            f"{deployment.name} {deployment.stage} is not local. Its real claims for "
            f"{deployed.name} will be processed by the code in this folder. Go on?",
            "Nothing was changed.",
        )
    with _packages_of(deployed, program) as packages:

        def programs() -> tuple[Program, Callable[[], Program]]:
            return (program, latest) if no_install else _with_packages(packages, program, latest)

        # Install first, so that the function is not paused if the packages cannot be installed.
        programs()
        with _paused(deployment, deployed):
            _reload_on_edits(deployment, program, programs, packages.watched)


def _reload_on_edits(
    deployment: Deployment,
    program: Program,
    programs: Callable[[], tuple[Program, Callable[[], Program]]],
    installed_from: Sequence[Path],
) -> None:
    from watchfiles import DefaultFilter, watch

    skipped = DefaultFilter(ignore_dirs=[*DefaultFilter.ignore_dirs, "cdk.out", ".claimcheck"])
    folder = program.root.joinpath(*program.handler.split(".")[:-2])
    # A file is watched through its folder, since an editor may save it by replacing it.
    watched = {program.root, *(x if x.is_dir() else x.parent for x in installed_from)}

    def matters(change: object, path: str) -> bool:
        # Anything else could be what the handler itself wrote, or this command's own output.
        own = path.endswith(".py") or (folder != program.root and Path(path).is_relative_to(folder))
        return (own or Path(path).name in _LISTS) and skipped(change, path)  # type: ignore[arg-type]

    runs: list[tuple[Supervisor, threading.Thread]] = []

    def restart() -> None:
        # The new child starts while the old supervisor's last poll is still ending.
        for earlier, _ in runs[-1:]:
            earlier.stop(grace=0)
        try:
            supervisor = _supervisor(deployment, *programs())
        except EXPECTED as error:
            notify(f"Error: {one_line(error)}. No check is taken until the next edit.")
            return
        runs.append((supervisor, threading.Thread(target=_run_until_edited, args=[supervisor])))
        runs[-1][1].start()

    try:
        # The first yield comes once the watcher is in place, so that no edit is missed.
        edits = watch(*watched, watch_filter=matters, rust_timeout=100, yield_on_timeout=True)
        for number, changes in enumerate(edits):
            if changes:
                notify("Reloading.")
            if changes or number == 0:
                restart()
    except KeyboardInterrupt:
        pass
    finally:
        for supervisor, thread in runs:
            supervisor.stop(grace=0)
            thread.join()


@contextmanager
def _packages_of(deployed: DeployedConsumer, program: Program) -> Iterator[HandlerPackages]:
    with tempfile.TemporaryDirectory(prefix="claimcheck-packages-") as scratch:
        yield HandlerPackages(deployed.name, program.root, program.handler, Path(scratch))


def _with_packages(
    packages: HandlerPackages, program: Program, latest: Callable[[], Program]
) -> tuple[Program, Callable[[], Program]]:
    """Installs the handler's packages, and has the children import them first."""
    if (folder := packages.install()) is None:
        return program, latest

    def changed(each: Program) -> Program:
        python_path = each.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return replace(
            each, environment={**each.environment, **importing_first(folder, python_path)}
        )

    return changed(program), lambda: changed(latest())


def _run_until_edited(supervisor: Supervisor) -> None:
    try:
        supervisor.run(concurrency=1)
    except EXPECTED as error:
        for line in getattr(error, "lines", []):
            notify(line)
        notify(f"Error: {one_line(error)}. No check is taken until the next edit.")


@contextmanager
def _paused(deployment: Deployment, deployed: DeployedConsumer) -> Iterator[None]:
    """Pauses the consumer's function for the block, and then leaves it as it was found."""
    if deployed.poller is None:
        notify(f"{deployed.name} has no function to pause. Its other workers share the queue.")
        yield
        return
    resume = deployment.command(f"resume {deployed.name}")
    if is_paused(deployment, deployed):
        notify(f"{deployed.name} is already paused, and will stay so. To resume it: {resume}")
        yield
        return
    notify(f"Pausing {deployed.name}. If this command is killed, resume it with: {resume}")
    try:
        set_polling(deployment, deployed, enabled=False)
        yield
    finally:
        notify(f"Resuming {deployed.name}, which can take a minute.")
        set_polling(deployment, deployed, enabled=True)
        notify(f"Resumed {deployed.name}.")


def _programs(
    deployment: Deployment,
    deployed: DeployedConsumer,
    code: Path | None,
    overrides: dict[str, str],
    *,
    for_terminal: bool = False,
) -> tuple[Program, Callable[[], Program]]:
    """Returns the program that the children run, and a function that rereads it after a deploy."""
    if deployed.config.intake:
        raise UsageError(f"{deployed.name} is an intake, and has no handler of yours")
    deployment.require_known(deployed)
    if "" in overrides:
        raise UsageError("--env takes NAME=VALUE, and the name is missing")
    root, handler = locate(deployed.name, code, deployed.handler)
    profile = deployment.session.instance_variables().get("profile")
    chosen = aws_variables(deployment.region, profile)

    def program(stage: Deployment, now: DeployedConsumer) -> Program:
        lease_seconds = now.config.lease_seconds or DEFAULT_LEASE_SECONDS
        # A deploy does not change the code that is running here, and under `dev` it has no name.
        code_version = None if for_terminal else deployed.config.code_version
        config = replace(now.config, lease_seconds=lease_seconds, code_version=code_version)
        environment = stage.environment_of(now) | chosen | overrides
        return Program(config, root, handler, environment, for_terminal, now.covered_since)

    quick = Deployment(
        deployment.name, deployment.stage, deployment.session, client_config=_ONE_TRY
    )
    return program(deployment, deployed), lambda: program(quick, quick.reread(deployed))


def _supervisor(
    deployment: Deployment, program: Program, latest: Callable[[], Program]
) -> Supervisor:
    @cache
    def clients(lease_seconds: int) -> Clients:
        fitted = fitted_config(lease_seconds, longest_read=5)
        sqs, dynamodb = (
            deployment.session.create_client(x, config=fitted) for x in ("sqs", "dynamodb")
        )
        return Clients(None, sqs, dynamodb)

    telemetry = (TerminalTelemetry if program.for_terminal else Telemetry)(program.config)
    return Supervisor(program, latest, deployment.client("sqs"), clients, telemetry)
