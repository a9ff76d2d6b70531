"""A stage's settings, and the lifetimes that follow from them."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

from claimcheck.cdk.validation import (
    holds_token,
    matches,
    require,
    require_int,
    require_name,
    require_origins,
    require_principals,
    require_services,
)
from claimcheck.model.config import (
    StorageConfig,
)

if TYPE_CHECKING:
    from aws_cdk import RemovalPolicy

EVENTBRIDGE_RETRY_DAYS = 1
# The values that CloudWatch Logs accepts.
LOG_RETENTION_DAYS = (
    *(1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731),
    *(1096, 1827, 2192, 2557, 2922, 3288, 3653),
)
_SWITCHES = ("ephemeral", "kms", "private_network", "access_logs", "point_in_time_recovery")
_MAX_TYPES_CHARS = 3000  # a function's environment and a parameter each hold 4 KB
_LIFECYCLE = ("retention_days", "noncurrent_days", "unfinished_days")
# The settings that an existing bucket cannot have, and why.
_FOR_OWN_BUCKET = {
    **dict.fromkeys(_LIFECYCLE, "an existing bucket's lifecycle is never changed"),
    "upload_origins": "an existing bucket is never changed: add the CORS rule yourself",
    "delete_after_done_hours": "others may read an existing bucket",
    "private_network": "an existing bucket's policy is never changed",
}


class SettingKeywords(TypedDict, total=False):
    """The fields of `StageSettings`, as keywords that an editor and mypy can see."""

    name: str
    stage: str
    local: bool
    types: Sequence[str]
    upload_origins: Sequence[str]
    ephemeral: bool
    kms: bool
    private_network: bool
    outside_principals: Sequence[str]
    extra_endpoints: Sequence[str]
    existing_endpoints: Sequence[str]
    alarm_email: str | None
    retention_days: int | None
    delete_after_done_hours: int | None
    queue_retention_days: int
    dlq_retention_days: int
    noncurrent_days: int | None
    unfinished_days: int
    ledger_ttl_days: int | None
    tag_wait_seconds: int
    retry_base_seconds: int
    retry_max_seconds: int
    access_logs: bool
    log_retention_days: int
    point_in_time_recovery: bool


@dataclass(frozen=True, kw_only=True)
class StageSettings:
    """A stage's settings, which `ClaimCheck` takes as keywords. Making one checks them."""

    name: str = "claimcheck"
    stage: str = "dev"
    # Bundle for this machine and its Python, rather than for Lambda. `local up` asks for that.
    local: bool = field(
        default_factory=lambda: os.environ.get("CLAIMCHECK_BUNDLE_FOR") == "this-machine"
    )

    types: Sequence[str] = ()
    upload_origins: Sequence[str] = ()
    ephemeral: bool = False
    kms: bool = False
    private_network: bool = False
    outside_principals: Sequence[str] = ()
    extra_endpoints: Sequence[str] = ()
    existing_endpoints: Sequence[str] = ()
    alarm_email: str | None = None
    retention_days: int | None = 30  # None keeps a key's current version until someone deletes it
    delete_after_done_hours: int | None = None
    queue_retention_days: int = 4
    dlq_retention_days: int = 14
    noncurrent_days: int | None = None
    unfinished_days: int = 365
    ledger_ttl_days: int | None = None
    tag_wait_seconds: int = 300
    retry_base_seconds: int = 15
    retry_max_seconds: int = 900
    access_logs: bool = True
    log_retention_days: int = 90
    point_in_time_recovery: bool = True

    def require_fit_for_existing_bucket(self, given: Collection[str] = ()) -> None:
        """Refuses the settings that an existing bucket cannot have.

        A lifetime that is among the `given` keywords is refused even at its default.
        """
        for name, why in _FOR_OWN_BUCKET.items():
            value = getattr(self, name)
            asked = name in given and name in _LIFECYCLE
            unset = value in (getattr(StageSettings, name), []) and not asked
            require(unset, name, value, f"left out, since {why}")

    def __post_init__(self) -> None:
        require_name("name", self.name, 32)
        require_name("stage", self.stage, 16)
        for name in _SWITCHES:
            value = getattr(self, name)
            require(isinstance(value, bool), name, value, "true or false")
        words = isinstance(self.types, list | tuple) and all(
            matches(r"[a-z0-9][a-z0-9_.-]{0,63}", each) for each in self.types
        )
        require(words, "types", self.types, "a list of lower-case words")
        short = len(str(self.types)) <= _MAX_TYPES_CHARS
        require(short, "types", self.types, f"under {_MAX_TYPES_CHARS:,} characters in all")
        require_origins(self.upload_origins)
        require_principals(self.outside_principals)
        require_services("extra_endpoints", self.extra_endpoints)
        require_services("existing_endpoints", self.existing_endpoints)
        if self.alarm_email is not None and not holds_token(self.alarm_email):
            valid = matches(r"[^@\s,;<>]+@[^@\s,;<>]+\.[^@\s,;<>]+", self.alarm_email)
            require(valid, "alarm_email", self.alarm_email, "one email address")
        require_int("tag_wait_seconds", self.tag_wait_seconds, 0, 3600)
        require_int("retry_base_seconds", self.retry_base_seconds, 1, 3600)
        require_int("retry_max_seconds", self.retry_max_seconds, 1, 6 * 3600)
        valid = (
            type(self.log_retention_days) is int and self.log_retention_days in LOG_RETENTION_DAYS
        )
        require(valid, "log_retention_days", self.log_retention_days, f"in {LOG_RETENTION_DAYS}")
        self._validate_lifetimes()

    def _validate_lifetimes(self) -> None:
        if self.retention_days is not None:
            why = ", or None to keep current versions"
            require_int("retention_days", self.retention_days, 1, 3650, why)
        if self.delete_after_done_hours is not None:
            require_int("delete_after_done_hours", self.delete_after_done_hours, 0, 3650 * 24)
        why = ", so that a check reaches the DLQ, and has time left there"
        require_int("queue_retention_days", self.queue_retention_days, 4, 13, why)
        # A message that the redrive policy moves keeps its first enqueue time.
        why = ", so that a letter outlasts the time its check spent in the queue"
        shortest = self.queue_retention_days + 1
        require_int("dlq_retention_days", self.dlq_retention_days, shortest, 14, why)
        if self.noncurrent_days is not None:
            require_int("noncurrent_days", self.noncurrent_days, 1, 3650)
        shortest = max(0, self.check_life_days - self.noncurrent_life_days)
        why = ", or a check could outlive its payload"
        require_int("unfinished_days", self.unfinished_days, shortest, 3650, why)
        if self.ledger_ttl_days is not None:
            why = ", or a version could outlive its ledger row and be processed again"
            shortest = self.version_life_days + 1
            require_int("ledger_ttl_days", self.ledger_ttl_days, shortest, 36_500, why)

    @property
    def check_life_days(self) -> int:
        return EVENTBRIDGE_RETRY_DAYS + self.queue_retention_days + self.dlq_retention_days

    @property
    def noncurrent_life_days(self) -> int:
        """How long a finished version lives if it is overwritten at once."""
        return self.noncurrent_days or self.check_life_days

    @property
    def version_life_days(self) -> int:
        """The longest life of a finished version, or of a late check for it.

        Two days are added, because two of the periods round up to midnight.
        """
        if self.retention_days is None:  # a row's time then starts once its version has gone
            return self.check_life_days + 2
        return self.retention_days + max(self.noncurrent_life_days, self.check_life_days) + 2

    @property
    def row_life_days(self) -> int:
        """How long a row is kept. The default has days to spare, since S3 expires objects late."""
        return self.ledger_ttl_days or self.version_life_days + 9

    @property
    def backs_up_ledgers(self) -> bool:
        """Whether the ledgers have point-in-time recovery.

        DynamoDB keeps a deleted table's backup for 35 days, and `ephemeral` must leave none.
        """
        return self.point_in_time_recovery and not self.ephemeral

    def storage_config(self, bucket: str, *, existing: bool) -> StorageConfig:
        return StorageConfig(
            bucket=bucket,
            types=list(self.types),
            retention_days=None if existing else self.retention_days,
            unfinished_days=None if existing else self.unfinished_days,
            noncurrent_days=None if existing else self.noncurrent_life_days,
        )

    @property
    def removal_policy(self) -> "RemovalPolicy":
        """The removal policy for data.

        Plain RETAIN would also keep what a failed first deploy made.
        """
        from aws_cdk import RemovalPolicy  # here, so that the settings load without the CDK

        return RemovalPolicy.DESTROY if self.ephemeral else RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE
