"""Deploying a CDK app to the emulator with the real CDK CLI."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from claimcheck.bundling.project import cache_folder
from claimcheck.local.emulator import Emulator, uninterrupted
from claimcheck.local.environment import (
    ACCOUNT,
    BUNDLE_FOR_EMULATOR,
    CDK_CLI_VERSION,
    REGION,
    REGION_FILE,
    without_aws,
)
from claimcheck.model.errors import ClaimCheckError, StepFailed, UsageError
from claimcheck.stage.deployment import app_context, new_session, read_json

Report = Callable[[str], None]
# jsii's banner about Node.js, Node's own stack frames, and a deploy's progress.
_NOISE = re.compile(
    r"^b'!!|^\s+at .*:\d+:\d+\)?$|\| [A-Z_]+_(IN_PROGRESS|COMPLETE) |: (start|success): "
)
# The commonest lookup. Answering it at once saves a second synthesis.
_ZONES = {f"availability-zones:account={ACCOUNT}:region={REGION}": [REGION + z for z in "abc"]}


def require_node() -> None:
    if not (shutil.which("node") and shutil.which("npm")):
        raise ClaimCheckError(
            "Node.js is missing: the CDK needs `node` and `npm` on PATH. "
            "Install it from https://nodejs.org"
        )


def deploy(
    emulator: Emulator, app: Path, context: Mapping[str, Any], report: Report = lambda step: None
) -> None:
    """Deploys the app, or updates its stacks. `context` overrides that of cdk.json."""
    package = _cdk_cli(app, report)
    assembly = emulator.folder / "cdk.out"

    def cdk(*words: str) -> None:
        command = [str(package / "bin" / "cdk"), "--no-notices", "--no-color", *words]
        command += ["--app", str(assembly)]
        run(f"cdk {words[0]}", command, emulator.folder, emulator.environment)

    report("Bundling the functions and synthesizing the stacks")
    asked: list[Any] = []
    while True:
        # The CLI writes what it looks up in the emulator's folder, and not in the user's.
        looked_up = read_json(emulator.folder / "cdk.context.json")
        synthesize(app, {"claimcheck:local": {}, **context}, assembly, looked_up)
        regions = stack_regions(assembly)
        (emulator.folder / REGION_FILE).write_text(regions[0])
        for region in regions:
            _bootstrap(emulator, package, region, report)
        missing = read_json(assembly / "manifest.json").get("missing")
        if not missing or missing == asked:
            break
        asked = missing
        report("Looking up context in the emulator, and synthesizing again")
        cdk("list")
    report("Deploying the stacks with the CDK CLI")
    cdk("deploy", "--all", "--require-approval=never", "--method=direct", "--concurrency=4")


def synthesize(
    app: Path,
    context: Mapping[str, Any],
    assembly: Path,
    looked_up: Mapping[str, Any] | None = None,
) -> None:
    """Runs cdk.json's `app` as the CLI would, but with this interpreter first on PATH."""
    command = read_json(app / "cdk.json").get("app")
    if not (isinstance(command, str) and command):
        raise UsageError(f'{app / "cdk.json"} names no "app" to run')
    shutil.rmtree(assembly, ignore_errors=True)
    saved = _ZONES | dict(looked_up or {}) | read_json(app / "cdk.context.json")
    environment = without_aws(os.environ) | {
        **BUNDLE_FOR_EMULATOR,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "CDK_DEFAULT_ACCOUNT": ACCOUNT,
        "CDK_DEFAULT_REGION": REGION,
        "CDK_OUTDIR": str(assembly),
        "CDK_CONTEXT_JSON": json.dumps(saved | app_context(app) | dict(context)),
    }
    run("synthesis", ["/bin/sh", "-c", command], app, environment)
    if not (assembly / "manifest.json").exists():
        raise ClaimCheckError(f"`{command}` wrote no stacks: does it call app.synth()?")


def stack_regions(assembly: Path) -> list[str]:
    """Returns the stacks' regions, in order. Refuses an account that is not the emulator's."""
    regions = []
    for name, artifact in read_json(assembly / "manifest.json").get("artifacts", {}).items():
        if artifact["type"] == "aws:cloudformation:stack":
            account, region = artifact["environment"].removeprefix("aws://").split("/")
            if account not in (ACCOUNT, "unknown-account"):
                raise ClaimCheckError(
                    f"the env of the stack {name} names the account {account}, but the emulator "
                    f"is the account {ACCOUNT}. Leave the account out, or take it from "
                    'os.environ["CDK_DEFAULT_ACCOUNT"], which suits AWS and the emulator alike'
                )
            regions.append(REGION if region == "unknown-region" else region)
    if not regions:
        raise ClaimCheckError("the app has no stack at its top level, so nothing was deployed")
    return list(dict.fromkeys(regions))


def _bootstrap(emulator: Emulator, package: Path, region: str, report: Report) -> None:
    """Makes the stack that `cdk bootstrap` would, without its start-up and its slow polling."""
    marker = emulator.folder / f"bootstrapped-{region}"
    if marker.exists():
        return
    report("Bootstrapping the emulator's account")
    template = package / "lib" / "api" / "bootstrap" / "bootstrap-template.yaml"
    with emulator.as_aws():
        client = new_session(region=region).create_client("cloudformation")
        with suppress(client.exceptions.AlreadyExistsException):
            client.create_stack(
                StackName="CDKToolkit",
                TemplateBody=template.read_text("utf-8"),
                Parameters=[
                    {
                        "ParameterKey": "FileAssetsBucketKmsKeyId",
                        "ParameterValue": "AWS_MANAGED_KEY",
                    }
                ],
                Capabilities=["CAPABILITY_NAMED_IAM"],
            )
        client.get_waiter("stack_create_complete").wait(
            StackName="CDKToolkit", WaiterConfig={"Delay": 0.1, "MaxAttempts": 1200}
        )
    marker.touch()


def run(step: str, command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
    with tempfile.TemporaryFile() as log, ExitStack() as if_interrupted:
        with uninterrupted():
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            if_interrupted.callback(_kill, process)
        process.wait()
        if_interrupted.pop_all()
        if process.returncode:
            log.seek(0)
            raise StepFailed(step, _worth_showing(log.read().decode(errors="replace")))


def _worth_showing(output: str) -> list[str]:
    if "ValidationFailed" in output:  # the findings come first, and the traceback adds nothing
        output = output.partition("jsii.errors.JavaScriptError")[0].strip() or output
    return [line for line in output.splitlines() if not _NOISE.search(line)]


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Kills a process and its children, such as pip and Node.js."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def cdk_version(app: Path) -> str:
    """Returns the CDK CLI's version: the one that package.json pins exactly, or else ours."""
    package = read_json(app / "package.json")
    listed = package.get("dependencies", {}) | package.get("devDependencies", {})
    version = str(listed.get("aws-cdk"))
    return version if re.fullmatch(r"\d+\.\d+\.\d+", version) else CDK_CLI_VERSION


def _cdk_cli(app: Path, report: Report) -> Path:
    """The folder of the aws-cdk package."""
    version = cdk_version(app)
    cache = cache_folder()
    home = cache / f"aws-cdk-{version}"
    if not home.exists():
        report(f"Installing the CDK CLI {version}")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "cdk")
            install = ["npm", "install", "--no-audit", "--no-fund", "--prefix", str(draft)]
            run("npm install", [*install, f"aws-cdk@{version}"], cache, without_aws(os.environ))
            with suppress(OSError):  # another process got there first
                draft.rename(home)
    return home / "node_modules" / "aws-cdk"
