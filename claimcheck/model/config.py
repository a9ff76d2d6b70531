"""What the stack tells a consumer's function, and the operator's commands, about the consumer."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

from claimcheck.model.errors import CannotStart
from claimcheck.model.states import Unit
from claimcheck.model.unfinished import is_left_as_unfinished

Client: TypeAlias = Any  # botocore builds its client classes at run time
T = TypeVar("T")
CONFIG_VARIABLE = "CLAIMCHECK_CONFIG"
HANDLER_VARIABLE = "CLAIMCHECK_HANDLER"  # module.function
# The intakes' names, with spaces between. This is not a setting in the config, since older code
# refuses a setting that it does not know.
INTAKES_VARIABLE = "CLAIMCHECK_INTAKES"
CODE_VERSION_VARIABLE = "CLAIMCHECK_CODE_VERSION"  # which an image may set for its own code
CODE_VERSION_FILE = "claimcheck/code_version.txt"  # in a bundle
EVENT_SOURCE, CLAIM_DONE, CLAIM_DEAD = "claimcheck", "Claim Done", "Claim Dead"
METRIC_NAMESPACE = "ClaimCheck"
LATENCY_METRIC = "UploadToCommit"
TAG_POLL_SECONDS = 20
DEFAULT_LEASE_SECONDS = 60
DEFAULT_CONCURRENCY = 10
MAX_BUSY_WAIT_SECONDS = 900
SWEEP_SECONDS = 900  # the longest that one invocation of the sweep can last
SWEEP_RANGES = 24  # how many of its tasks run at once
FOLDER_MARKS = ("/", "_$folder$")  # the console's, and Hadoop's
SMOKE_MARK = "claimcheck-smoke"  # in the key of every test claim
PARAMETER_ROOT = "/claimcheck"
TROUBLE_INDEX = "by-reason"  # the name of a ledger's index


@dataclass(frozen=True)
class Ancestor:
    """A consumer that comes before a step, however far back."""

    table: str
    after: tuple[str, ...]
    versions: str


@dataclass(frozen=True, kw_only=True)
class ConsumerConfig:
    app: str
    stage: str
    name: str
    bucket: str
    queue_url: str
    dlq_url: str
    table: str
    known_types: list[str]
    types: list[str] | None = None
    prefix: str = ""
    match: list[list[str]] = field(default_factory=list)  # a key needs one glob of each list
    ignore: list[str] = field(default_factory=list)
    since: float = 0
    versions: str = "unordered"  # for a description that does not say
    retention_days: int | None = None  # None if no rule of the stage's expires current versions
    output_bucket: str | None = None
    timeout_seconds: int = 60
    max_payload_bytes: int = 256 * 2**20
    max_attempts: int = 10
    retry_base_seconds: int = 15
    retry_max_seconds: int = 900
    tag_wait_seconds: int = 300
    ledger_ttl_days: int | None = 60  # None keeps rows for ever
    keeps_rows: bool = False  # a row gets its expiry only when the sweep finds its payload gone
    unfinished_days: int = 0  # How much longer an unfinished version can live, and so must its row.
    dlq_retention_days: int = 14
    log_exception_text: bool = False
    after: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `describe_upstreams`
    announce: bool = False
    intake: dict[str, Any] | None = None  # `buckets` and `type`, for a queue that senders write to
    lease_seconds: int | None = None  # for a worker, which renews it; Lambda's lasts the invocation
    tracing: bool = False
    max_wait_days: float = 7
    rate_per_second: float | None = None
    rate_by: str | None = None
    code_version: str | None = None  # A commit that recorded any other version is outdated.
    folder: str | None = None  # a pattern, for a consumer of folders and for its steps
    complete_when: str | None = None  # the marker's name, for both of those
    gathers: dict[str, dict[str, Any]] = field(default_factory=dict)  # `after`, for the members
    each_output_of: str | None = None
    parts_in_flight: int = 0  # the most that one file has running at once

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return known_fields(cls, values)

    @property
    def service(self) -> str:
        return service_name(self.app, self.stage, self.name)

    @property
    def follows_content(self) -> bool:
        """Whether a row follows what its key or its folder holds now, and is not a version's."""
        return self.versions == "mirror" or bool(self.folder)

    @property
    def unit(self) -> Unit:
        return Unit.FOLDER if self.folder else Unit.KEY if self.follows_content else Unit.VERSION

    @property
    def gathers_a_folder(self) -> bool:
        """Whether this is a folder's first consumer, and not a step after one.

        Its upstreams, if it has any, take the folder's members.
        """
        return bool(self.folder and not self.after)

    @cached_property
    def of_members(self) -> "ConsumerConfig":
        """This folder's consumer as a step for one member, which says what a member waits for."""
        mirrored = any(each.get("versions") == "mirror" for each in self.gathers.values())
        versions = "mirror" if mirrored else "unordered"
        # `since` leaves whole folders out. Among the members, it would cut a set in two.
        return replace(
            self, folder=None, after=self.gathers, gathers={}, versions=versions, since=0
        )

    @cached_property
    def of_parts(self) -> "ConsumerConfig":
        """The settings by which one part runs. Its file's row sees to the rest."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        own |= {"after": {}, "each_output_of": None, "types": None, "announce": False}
        return _PartConfig(**own)

    def folder_of(self, key: str) -> str | None:
        return folder_of(self.folder or "", key) or None

    @property
    def reads_coverage_date(self) -> bool:
        """Whether a delivery may have to tell what is owed from what came before the coverage."""
        return self.follows_content or self.keeps_order

    @property
    def keeps_order(self) -> bool:
        """Whether a key's versions take turns."""
        return self.versions in ("ordered", "latest") and not self.follows_content

    def covers(self, key: str, uploaded: datetime | None = None) -> bool:
        """Whether a version is this consumer's concern. Folder markers never are.

        For a consumer of folders, the key is a folder's name. `of_members` covers the files.
        """
        if self.folder:
            is_too_old = uploaded is not None and uploaded.timestamp() < self.since
            return self.folder_of(key) == key and not is_too_old
        if self.intake or not key.startswith(self.prefix) or key.endswith(FOLDER_MARKS):
            return False

        def fits(globs: list[str]) -> bool:
            return any(fnmatchcase(key.lower(), glob.lower()) for glob in globs)

        too_old = uploaded is not None and uploaded.timestamp() < self.since
        ignored = fits(self.ignore) or is_left_as_unfinished(key, self.ignore)
        return not too_old and all(map(fits, self.match)) and not ignored

    @property
    def row_life_seconds(self) -> int | None:
        """How long a final row is kept, or None. It outlasts its version even if no sweep runs."""
        if self.keeps_rows:
            return None
        return self.ledger_ttl_days and (self.ledger_ttl_days + self.unfinished_days) * 86_400

    @property
    def rate(self) -> str:
        return f"{self.rate_per_second} {self.rate_by}"

    def tenant(self, key: str) -> str:
        """The folder whose rate the key shares. Keys that `rate_by` does not fit share one."""
        return folder_of(self.rate_by or "", key)

    @cached_property
    def ancestors(self) -> dict[str, Ancestor]:
        """Every consumer before this one, by name. Each comes before its own upstreams."""
        described = dict(self.after)
        for each in self.after.values():
            described |= each.get("earlier", {})
        found: dict[str, Ancestor] = {}

        def visit(name: str) -> None:
            if name not in found:
                each = described[name]
                after = tuple(each.get("after", ()))
                for upstream in after:
                    visit(upstream)
                found[name] = Ancestor(each["table"], after, each.get("versions", "ordered"))

        for name in self.after:
            visit(name)
        return dict(reversed(found.items()))

    @property
    def coverage_parameter(self) -> str:
        """The name of the parameter whose date says when the consumer's coverage last changed."""
        return f"{parameter_path(self.app, self.stage)}/coverage/{self.name}"


class _PartConfig(ConsumerConfig):
    """The config of a part. Its row follows its entry in the plan, as a mirror's follows a key."""

    @property
    def follows_content(self) -> bool:
        return True


def folder_of(pattern: str, key: str) -> str:
    """Returns the start of the key that fits the pattern, or "". A * is any text with no slash."""
    found = re.match("[^/]*".join(map(re.escape, pattern.split("*"))), key)
    return found[0] if found else ""


def describe_upstreams(upstreams: Sequence[ConsumerConfig]) -> dict[str, dict[str, Any]]:
    """Returns a step's `after`: the table and the settings of each upstream.

    Under `earlier`, each upstream lists the ancestors that no other has. Ancestors are not a
    setting of their own, because a deploy gives a function its new settings before its new code,
    and the old code would refuse a setting that it does not know.
    """

    def describe(table: str, after: Collection[str], versions: str) -> dict[str, Any]:
        # Lambda allows 4 KB of environment, so what is usual is left out.
        unusual = {"after": list(after), "versions": versions != "ordered" and versions}
        return {"table": table} | {name: value for name, value in unusual.items() if value}

    described, seen = {}, {each.name for each in upstreams}
    for each in upstreams:
        own = describe(each.table, each.after, each.versions)
        own["output_bucket"] = each.output_bucket
        if each.each_output_of:
            own["parts"] = True
        if new := {name: x for name, x in each.ancestors.items() if name not in seen}:
            own["earlier"] = {k: describe(x.table, x.after, x.versions) for k, x in new.items()}
        described[each.name] = own
        seen.update(new)
    return described


@dataclass(frozen=True, kw_only=True)
class StorageConfig:
    """What a producer needs to know of a stage."""

    bucket: str
    types: list[str]
    noncurrent_days: int | None = None  # None for a bucket that the stage did not make
    unfinished_days: int | None = None  # None for such a bucket too
    # None for such a bucket, and for a stage that keeps its current versions.
    retention_days: int | None = None

    @property
    def existing_bucket(self) -> bool:
        return self.noncurrent_days is None


@dataclass(frozen=True, kw_only=True)
class OperationsConfig:
    """What a stage's consumers share."""

    dashboard_url: str
    sweep_function: str
    sweep_failed_alarm: str
    sweep_log_group: str
    sweep_machine: str
    alarm_topic: str | None = None
    delete_after_done_hours: int | None = None
    log_retention_days: int = 90
    point_in_time_recovery: bool = True


def known_fields(kind: type[T], values: Mapping[str, Any]) -> T:
    """Builds a dataclass, ignoring unknown fields, since a stage may be newer than its reader."""
    return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})  # type: ignore[arg-type]


def require_known(settings: Mapping[str, Any], also: Collection[str] = ()) -> None:
    """Refuses settings that are in use and that this release does not know.

    An image or a worker installs its own claimcheck, which may be older than the stack's. So a
    setting that a later release adds must be empty or false until someone uses it.
    """
    known = {each.name for each in fields(ConsumerConfig)}.union(also)
    if unknown := sorted(name for name, value in settings.items() if value and name not in known):
        raise CannotStart(
            f"this release of claimcheck does not know the consumer's {', '.join(unknown)}: "
            "install the release that deployed the stage"
        )


def parameter_path(app: str, stage: str) -> str:
    """Returns the SSM path of a stage's `storage`, `operations` and `consumers/<name>`."""
    return f"{PARAMETER_ROOT}/{app}/{stage}"


def service_name(app: str, stage: str, part: str) -> str:
    """The name that the log lines and metrics of a consumer, or of the sweep, carry."""
    return f"{app}-{stage}-{part}"


def command(words: str, app: str, stage: str) -> str:
    """A command line that reaches this deployment from any folder."""
    return f"claimcheck {words} --name {app} --stage {stage}"
