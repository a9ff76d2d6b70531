"""Running handlers on one local claim, each with its own packages.

A handler's process imports this module behind the handler's packages, so it must not need typer.
"""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from claimcheck.cli.handlers import (
    aws_variables,
    declares,
    is_declared_mirror,
    locate,
    upstreams_of,
)
from claimcheck.cli.installing import HandlerPackages, importing_first
from claimcheck.local.environment import NOWHERE
from claimcheck.model.checks import CURRENT, Check
from claimcheck.model.errors import ClaimCheckError, Later, Reject, Skip, Unprocessable, UsageError
from claimcheck.model.labels import MESSAGE_METADATA
from claimcheck.model.signals import deciding
from claimcheck.model.states import State, Unit
from claimcheck.model.throttling import is_throttling
from claimcheck.runtime.claim import Claim, Upstream, run_handler
from claimcheck.runtime.entry import handler_in, load
from claimcheck.runtime.results import storable
from claimcheck.testing import LocalPayload

if TYPE_CHECKING:
    from claimcheck.ledger.row import Row
    from claimcheck.stage.deployment import DeployedConsumer, Deployment

# In a traceback, the marks of a call to AWS. A child process's reason cannot be seen.
_WANTED_AWS = rf"botocore|[Cc]redentials|CalledProcessError|{re.escape(NOWHERE)}\b"


@dataclass(frozen=True)
class Ending:
    """How a handler ended. It is text, since another process may lack an exception's class."""

    outcome: str = "done"
    error: str | None = None
    traceback: str | None = None
    upstream: str | None = None  # the consumer that ended so, if it is not the one that was run


@dataclass
class Ran:
    outputs: dict[str, Path] = field(default_factory=dict)  # by name
    result: Any = None
    ending: Ending = Ending()


class UpstreamFailed(BaseException):
    """An upstream did not end as done, so a deployed step would never have started.

    This is a `BaseException`, so that a handler's broad `except` does not catch it.
    """

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Trial:
    """One claim, on which each consumer runs at most once."""

    def __init__(self, payload: LocalPayload, scratch: Path) -> None:
        self.payload = payload
        self.variables: dict[str, str] = {}  # the consumer's own environment
        self.previous: dict[str, Any] = {}  # the last result, by consumer
        self.aws = False  # whether handlers may reach AWS
        self.install = True  # whether handlers get the packages that they list
        self._scratch = scratch
        self._finished: dict[str, Ran] = {}
        self._started: list[str] = []
        # As it is before any handler's packages are added.
        self._python_path = os.environ.get("PYTHONPATH")
        self._in_child = False

    def run(self, name: str, code: Path | None = None) -> Ran:
        """Runs a consumer's handler unless it has run already, and returns how it ended.

        This raises only if the handler is not found, or its packages cannot be installed.
        """
        if name in self._finished:
            return self._finished[name]
        if name in self._started:
            raise UsageError(f"{name} is its own upstream: {' -> '.join([*self._started, name])}")
        self._require_one_file(name)
        top, path = self._locate(name, code)
        own = HandlerPackages(name, top, path, self._scratch).install() if self.install else None
        self._started.append(name)
        # A process holds one version of a package, and may already have imported another.
        if own or self._in_child:
            self._run_in_child(name, top, path, own)
        else:
            self._run_here(name, top, path)
        return self._finished[self._started.pop()]

    def _run_here(self, name: str, top: Path, path: str) -> None:
        claim, outputs = self._claim(name)
        claim.previous = self.previous.get(name)
        ran = Ran(outputs)
        try:
            ran.result = json.loads(run_handler(handler_in(load(path, top)), claim)[0])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            ran.ending = _ending(error, self.aws)
            if isinstance(deciding(error), Skip) and self._is_mirror(name):
                from claimcheck.runtime.attempt import SKIP_IN_A_MIRROR  # it loads botocore

                ran.ending = Ending("rejected", SKIP_IN_A_MIRROR)
        self._finished[name] = ran

    def _run_in_child(self, name: str, top: Path, path: str, packages: Path | None) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "asked").write_bytes(pickle.dumps((self, name, top, path)))
        start = f"from {__name__} import Trial; Trial._serve()"
        variables = os.environ | importing_first(packages, self._python_path)
        variables["PYTHONIOENCODING"] = "utf-8:backslashreplace"  # as `printing_as_text` reads it
        done = subprocess.run([sys.executable, "-P", "-u", "-c", start, folder], env=variables)
        if (folder / "finished").exists():
            self._finished = pickle.loads((folder / "finished").read_bytes())
        else:
            error = f"the handler's process ended with the status {done.returncode}"
            self._finished[name] = Ran(ending=Ending("failed", error))

    @staticmethod
    def _serve() -> None:
        """Runs a handler in the child process, and hands back its upstreams too, so none reruns."""
        folder = Path(sys.argv.pop())
        trial, *handler = pickle.loads((folder / "asked").read_bytes())
        trial._in_child = True
        with suppress(KeyboardInterrupt):  # The parent got the interrupt too, and reports it.
            trial._run_here(*handler)
            (folder / "finished").write_bytes(pickle.dumps(trial._finished))

    def _require_one_file(self, name: str) -> None:
        lineage = [name]
        for each in lineage:  # the list grows as upstreams are found
            lineage += [x for x in upstreams_of(each) or [] if x not in lineage]
        _refuse_a_set(
            name,
            of_a_folder=any(declares(each, "folder") for each in lineage),
            of_parts=declares(name, "each_output_of"),
            after_parts=any(declares(x, "each_output_of") for x in upstreams_of(name) or []),
        )

    def _locate(self, name: str, code: Path | None) -> tuple[Path, str]:
        return locate(name, code, None)

    def _is_mirror(self, name: str) -> bool:
        return self.payload.deleted or is_declared_mirror(name)

    def _claim(self, name: str) -> tuple[Claim, dict[str, Path]]:
        claim, outputs = self.payload.claim(self._scratch, [name])
        claim.upstream = _Upstreams(self, name, claim)  # type: ignore[assignment]
        return claim, outputs


class DeployedTrial(Trial):
    """A trial on a deployed claim. It copies all that the handler may read, to need no AWS."""

    def __init__(
        self, deployment: "Deployment", name: str, claim: str, version_id: str | None, scratch: Path
    ) -> None:
        # These load botocore, which a run on a file does without.
        from claimcheck.runtime.intakes import Intakes
        from claimcheck.runtime.outputs import CommittedOutputs
        from claimcheck.s3.downloads import Payload
        from claimcheck.stage.status import stored_check

        def copied(source: Payload) -> Path:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                try:
                    source.fetch(file)
                except Unprocessable as failure:
                    raise ClaimCheckError(f"{source.check.key}: {failure.detail}") from None
            return Path(file.name)

        deployed = deployment.consumer(name)
        if deployed.config.intake:
            raise UsageError(f"{deployed.name} is an intake, and has no handler of yours")
        _refuse_a_set(
            deployed.name,
            of_a_folder=deployed.config.unit == Unit.FOLDER,
            of_parts=bool(deployed.config.each_output_of),
            after_parts=any(each.get("parts") for each in deployed.config.after.values()),
        )
        s3 = deployment.client("s3")
        if deployed.config.follows_content:
            check, self._row = _as_mirrored(deployment, deployed, claim, version_id)
        else:
            check = stored_check(deployment, claim, version_id)
            self._row = deployed.ledger.row(check)
        self._upstreams = {}
        for each in map(deployment.consumer, deployed.config.after):
            row = each.ledger.row(check)
            if row.state != State.DONE:
                raise ClaimCheckError(
                    f"the upstream {each.name} is not done with this version of {check.key}, so "
                    f"{deployed.name} would not start: `claimcheck status` says why"
                )
            written = CommittedOutputs(s3, each.config.output_bucket, row, lambda: False)
            self._upstreams[each.name] = row.result, {k: copied(v) for k, v in written.items()}
        # Only plain values are kept, since a child process gets a copy of this object.
        self._handler, self._config = deployed.handler, deployed.config
        if check.version_id == CURRENT:
            payload = LocalPayload(check, b"", deleted=True)
        else:
            stored = Payload(s3, check)
            file, tags = copied(stored), stored.read_tags()
            payload = LocalPayload(check, file, None, tags, {}, stored.headers())
            if packed := stored.headers()["Metadata"].get(MESSAGE_METADATA):
                ledgers = {x.name: x.ledger for x in deployment.consumers if x.config.intake}
                intakes = Intakes(s3, ledgers, ledgers.__getitem__)
                payload.from_intake = intakes.stored(check, packed)
        super().__init__(payload, scratch)
        self.previous[name] = self._row.result
        self.variables = deployment.environment_of(deployed) | aws_variables(deployment.region)

    def _require_one_file(self, name: str) -> None:
        """Does nothing: the deployed settings were checked already, and the sources may differ."""

    def _locate(self, name: str, code: Path | None) -> tuple[Path, str]:
        return locate(self._config.name, code, self._handler)

    def _is_mirror(self, name: str) -> bool:
        return self._config.follows_content

    def _claim(self, name: str) -> tuple[Claim, dict[str, Path]]:
        row = self._row
        scope = row.idempotency_scope(self._config, self.payload.check)
        claim, outputs = self.payload.claim(self._scratch, scope, row.run.number)
        claim.note, claim.answer = row.note, row.unseen_answer
        if self._config.follows_content:
            claim._row = self.payload.check.for_consumer(self._config)
        for each, committed in self._upstreams.items():
            claim.upstream[each] = self.payload.upstream(claim, *committed)
        return claim, outputs


def _refuse_a_set(name: str, *, of_a_folder: bool, of_parts: bool, after_parts: bool) -> None:
    """Refuses a consumer that takes a folder or parts.

    One file cannot stand for a set, and a handler that saw no members might empty its store.
    """
    if of_a_folder:
        takes, arguments = "a whole folder", "folder=..., members=..."
    elif of_parts:
        takes, arguments = "each part of a file", "payload, part=..."
    elif after_parts:
        takes, arguments = "the results of a file's parts", "payload, upstream=..."
    else:
        return
    raise UsageError(
        f"{name} takes {takes}, and `run` gives a handler one file. Try it with "
        f"claimcheck.testing.run(handler, {arguments}), or on a stage with `claimcheck dev {name}`"
    )


def _as_mirrored(
    deployment: "Deployment", mirror: "DeployedConsumer", claim: str, version_id: str | None
) -> tuple[Check, "Row"]:
    """The version that the mirror would run on now, and its row as that run would have it.

    For a deletion, the check has the version id `CURRENT`.
    """
    from claimcheck.ledger import judge
    from claimcheck.ledger.row import Run
    from claimcheck.stage.standings import newest_version, read_lineage, view_of_key
    from claimcheck.stage.status import mirrored_key

    if version_id not in (None, CURRENT):
        raise UsageError("a mirror runs on what a key holds now, so it takes no --version-id")
    key = mirrored_key(deployment, mirror, claim).key
    rows = read_lineage(mirror, [(key, CURRENT)])
    view = view_of_key(deployment, mirror, key, newest_version(deployment, key), rows)
    row, content = view.row, view.content
    if content is None or not judge.is_ready(view):
        raise ClaimCheckError(
            f"the consumers before {mirror.name} are not done with what {key} holds now, so it "
            "would not start: `claimcheck status` says why"
        )
    if judge.restart_cause(view):  # other content must not reuse the last run's idempotency key
        row = replace(row, run=Run(row.run.number + 1))
    elif row.content and row.content.deleted:  # a listing does not show a type that is not taken
        content = row.content
    row = replace(row, run=replace(row.run, id=row.run.id or uuid.uuid4().hex))
    return view.check if content.deleted else content.check(deployment.bucket, key), row


class _Upstreams(Mapping[str, Upstream]):
    """A handler's `claim.upstream`, which runs each upstream when it is first asked for."""

    def __init__(self, trial: Trial, consumer: str, claim: Claim) -> None:
        self._trial = trial
        self._consumer = consumer
        self._claim = claim

    @cached_property
    def _declared(self) -> list[str] | None:
        return upstreams_of(self._consumer)

    def __getitem__(self, name: str) -> Upstream:
        if self._declared is not None and name not in self._declared:
            raise KeyError(f"{name!r} is not in the after of {self._consumer}")
        try:
            ran = self._trial.run(name)
        except UsageError as error:
            raise KeyError(str(error).replace("with --code", "in add_consumer")) from None
        if ran.ending.outcome != "done":
            raise UpstreamFailed(replace(ran.ending, upstream=ran.ending.upstream or name))
        return self._trial.payload.upstream(self._claim, ran.result, ran.outputs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared or ())

    def __len__(self) -> int:
        return len(self._declared or ())


def _ending(error: BaseException, aws: bool) -> Ending:
    if isinstance(error, UpstreamFailed):
        return error.ending
    error, note, trace = deciding(error), "", None
    if isinstance(error, Later) and error.note is not None:
        try:
            note = f", with the note {storable(error.note)}"
        except Unprocessable as refusal:  # as it would be when deployed
            error = refusal
    if isinstance(error, Later):
        outcome, text = "deferred", f"{error}{note}"
    elif is_throttling(error):
        outcome, text = "deferred", f"a service throttled it. {type(error).__name__}: {error}"
    elif isinstance(error, Skip):
        outcome, text = "skipped", str(error)
    elif isinstance(error, Reject | Unprocessable):
        outcome, text = "rejected", str(getattr(error, "detail", error))
    else:
        outcome, text = "failed", f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
    # The words of a handler's own verdict say nothing about AWS, but what led to it may.
    cause = error.__context__ if isinstance(error, Reject | Skip | Later) else error
    if cause and not aws and re.search(_WANTED_AWS, "".join(traceback.format_exception(cause))):
        text = f"{text}. The handler is cut off from AWS: if it needs your account, give --aws"
    return Ending(outcome, text, trace)
