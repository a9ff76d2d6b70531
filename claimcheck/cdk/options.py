"""A consumer's options, their validation, and the limits derived from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TypedDict

from aws_cdk import aws_iam as iam

from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.validation import (
    one_of,
    require,
    require_int,
    require_name,
    require_prefix,
)
from claimcheck.core.config import (
    CONFIG_VARIABLE,
    DEFAULT_LEASE_SECONDS,
    HANDLER_VARIABLE,
    MAX_BUSY_WAIT_SECONDS,
    TAG_POLL_SECONDS,
)
from claimcheck.core.errors import SettingsError

MIB = 2**20
LAMBDA_BYTES_PER_SECOND = 78_000_000
MAX_WORKER_SECONDS = 11 * 3600  # SQS hides a message for at most 12 hours from its receive
_TAKEN_NAMES = ("sweep", "shared", "default", "resource")


def require_variable(name: str, value: object) -> None:
    free = name not in (CONFIG_VARIABLE, HANDLER_VARIABLE)
    require(free, "a name in environment", name, "left to the stack")
    require(isinstance(value, str), f"environment[{name!r}]", value, "a string")


class LimitKeywords(TypedDict, total=False):
    """The options that an intake takes too."""

    memory_mb: int
    timeout_seconds: int
    max_concurrency: int
    max_payload_bytes: int
    max_attempts: int
    grants: Sequence[iam.PolicyStatement]


class OptionKeywords(LimitKeywords, total=False):
    """The fields of `ConsumerOptions`, as keywords that an editor and mypy can see."""

    types: Sequence[str] | None
    prefix: str
    after: Sequence[str]
    announce: bool
    worker: bool
    lease_seconds: int | None
    output: bool
    output_cold_after_days: int | None
    log_exception_text: bool
    environment: Mapping[str, str]
    acknowledge: Mapping[str, str]


@dataclass(frozen=True)
class ConsumerOptions:
    name: str
    _: KW_ONLY
    types: Sequence[str] | None = None
    prefix: str = ""
    after: Sequence[str] = ()
    announce: bool = False
    worker: bool = False
    lease_seconds: int | None = None
    output: bool = False
    output_cold_after_days: int | None = None
    memory_mb: int = 512
    timeout_seconds: int = 60
    max_concurrency: int = 10
    max_payload_bytes: int = 256 * MIB
    max_attempts: int = 10
    log_exception_text: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    grants: Sequence[iam.PolicyStatement] = ()
    acknowledge: Mapping[str, str] = field(default_factory=dict)  # cdk-nag finding: why it is fine

    @property
    def construct_id(self) -> str:
        """Part of its resources' logical ids: a change here would strand their data."""
        return "".join(word.capitalize() for word in self.name.split("-"))

    @property
    def visibility_seconds(self) -> int:
        return self.worker_lease_seconds or 6 * self.timeout_seconds

    @property
    def worker_lease_seconds(self) -> int | None:
        return (self.lease_seconds or DEFAULT_LEASE_SECONDS) if self.worker else None

    @property
    def tmp_mib(self) -> int:
        return min(10_240, max(512, math.ceil(self.max_payload_bytes / MIB) + 256))

    def max_receives(self, settings: StageSettings) -> int:
        """High, since waiting uses up receives, yet reached before the message expires."""
        usual = min(100, 3 * 86_400 // max(self.visibility_seconds, settings.retry_max_seconds))
        # A duplicate keeps coming back for as long as a worker may hold the lease.
        return usual + (self._longest_life(settings) // MAX_BUSY_WAIT_SECONDS if self.worker else 0)

    def retry_span_seconds(self, settings: StageSettings) -> int:
        """The waits between all of its attempts, without jitter."""
        base, longest = settings.retry_base_seconds, settings.retry_max_seconds
        return sum(min(longest, base << n) for n in range(self.max_attempts - 1))

    def _longest_life(self, settings: StageSettings) -> int:
        """Of a check whose every attempt runs to the timeout. Three crashes may come instead."""
        waits = self.retry_span_seconds(settings)
        return max(3, self.max_attempts) * self.timeout_seconds + math.ceil(1.2 * waits)

    def validate(self, settings: StageSettings) -> None:
        self._validate_identity(settings)
        self._validate_limits(settings)

    def _validate_identity(self, settings: StageSettings) -> None:
        require_name("name", self.name, 40)
        require(self.name not in _TAKEN_NAMES, "name", self.name, "one the stack does not use")
        if self.types is not None:
            listed = isinstance(self.types, list | tuple) and self.types
            require(listed, "types", self.types, "a list of types, or left out to take everything")
            for each in self.types:
                require(each in settings.types, "a type", each, one_of(each, settings.types))
        require_prefix(self.prefix)
        require(
            isinstance(self.after, list | tuple), "after", self.after, "a list of consumers' names"
        )
        if self.after and (self.types is not None or self.prefix):
            raise SettingsError("after cannot go with types or prefix: it inherits its upstreams'")
        for name in ("output", "log_exception_text", "announce", "worker"):
            flag = getattr(self, name)
            require(isinstance(flag, bool), name, flag, "True or False")
        for name, value in self.environment.items():
            require_variable(name, value)

    def _validate_limits(self, settings: StageSettings) -> None:
        if self.output_cold_after_days is not None:
            require(self.output, "output", self.output, "True for output_cold_after_days")
            require_int("output_cold_after_days", self.output_cold_after_days, 0, 3650)
        require_int("memory_mb", self.memory_mb, 128, 10_240)
        require_int("max_concurrency", self.max_concurrency, 2, 1000)
        require_int("max_attempts", self.max_attempts, 1, 96)
        if self.worker:
            self._validate_worker(settings)
        else:
            self._validate_function()
        # The first polls for a tag come faster than the rest; a crash takes a receive too.
        polls = math.ceil(settings.tag_wait_seconds / TAG_POLL_SECONDS) + 8 if self.types else 0
        needed, allowed = polls + self.max_attempts + 4, self.max_receives(settings)
        if needed > allowed:
            raise SettingsError(
                f"a check could need {needed} receives but the queue allows {allowed}: lower "
                "max_attempts, timeout_seconds, tag_wait_seconds or retry_max_seconds"
            )

    def _validate_function(self) -> None:
        require(self.lease_seconds is None, "lease_seconds", self.lease_seconds, "for a worker")
        largest = 900 * LAMBDA_BYTES_PER_SECOND // 2
        require_int("max_payload_bytes", self.max_payload_bytes, 1, largest)
        shortest = math.ceil(2 * self.max_payload_bytes / LAMBDA_BYTES_PER_SECOND)
        why = ", to fetch max_payload_bytes twice at Lambda's 78 MB/s (worker=True allows longer)"
        require_int("timeout_seconds", self.timeout_seconds, shortest, 900, why)

    def _validate_worker(self, settings: StageSettings) -> None:
        require_int("max_payload_bytes", self.max_payload_bytes, 1, 50 * 2**40)
        require_int("timeout_seconds", self.timeout_seconds, 1, MAX_WORKER_SECONDS)
        if self.lease_seconds is not None:
            require_int("lease_seconds", self.lease_seconds, 2, MAX_BUSY_WAIT_SECONDS)
        if (seconds := self._longest_life(settings)) > settings.queue_retention_days * 86_400:
            raise SettingsError(
                f"its attempts could take {seconds // 3600} hours, and its check would expire "
                "first: lower max_attempts or timeout_seconds, or raise queue_retention_days"
            )
