"""A consumer's options, and the limits that follow from them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import UTC, date, datetime
from glob import escape
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, cast, get_args

from claimcheck.cdk import set_options, units
from claimcheck.cdk.reach import require_some_key
from claimcheck.cdk.settings import StageSettings
from claimcheck.cdk.validation import (
    holds_token,
    matches,
    one_of,
    require,
    require_int,
    require_name,
    require_number,
    require_prefix,
)
from claimcheck.model.config import (
    CODE_VERSION_VARIABLE,
    CONFIG_VARIABLE,
    DEFAULT_CONCURRENCY,
    DEFAULT_LEASE_SECONDS,
    HANDLER_VARIABLE,
    INTAKES_VARIABLE,
    MAX_BUSY_WAIT_SECONDS,
    TAG_POLL_SECONDS,
    ConsumerConfig,
    StorageConfig,
    describe_upstreams,
)
from claimcheck.model.errors import SettingsError
from claimcheck.model.globs import glob_of
from claimcheck.model.unfinished import UNFINISHED_FILES

if TYPE_CHECKING:
    from aws_cdk import aws_iam as iam

Versions = Literal["ordered", "latest", "unordered", "mirror"]
MIB = 2**20
LAMBDA_BYTES_PER_SECOND = 78_000_000
MAX_WORKER_SECONDS = 11 * 3600  # SQS hides a message for at most 12 hours from its receive
MAX_RECEIVES = 1000  # the most that a redrive policy takes
# Lambda runs one delivery at a time in each invocation. With a handler that does nothing, that is
# still an invocation and four calls to AWS in a row, which cannot take much under 25 ms.
MAX_STARTS_PER_INVOCATION = 40  # in one second
USUAL_STARTS_PER_INVOCATION = 10  # since such a delivery is measured at about 0.1 s
_TAKEN_NAMES = ("sweep", "shared", "default", "resource")


class _LeftOut(str):
    """A default that can be told from the same word when the user gave it."""


class _LeftOutNumber(int):
    """A default that can be told from the same number when the user gave it."""


_USUAL_VERSIONS = cast(Versions, _LeftOut("ordered"))
_USUAL_TIMEOUT = _LeftOutNumber(60)
_FOLDER_TIMEOUT = 900  # a folder's delivery reads every member's row twice, besides its handler
_RECEIVING_SECONDS = 3 * 86_400  # within which a check must have used up its receives
_TIMEOUTS_HIDDEN = 6  # a function's queue hides a received check for this many of its timeouts
_SPARE_RECEIVES = 4
_MAX_ATTEMPTS = 96


def _require_lasting_payloads(settings: StageSettings) -> None:
    """Refuses a stage that removes payloads, for a mirror.

    A mirror cannot tell the stage's own deletion of a payload from a user's.
    """
    why = "since a mirror would take each payload that the stage removes for a deleted file"
    days, hours = settings.retention_days, settings.delete_after_done_hours
    wanted = f"None for versions='mirror', {why}. Give the stage retention_days=None, or bucket="
    require(days is None, "the stage's retention_days", days, wanted)
    wanted = f"left out for versions='mirror', {why}"
    require(hours is None, "the stage's delete_after_done_hours", hours, wanted)


def require_variable(name: str, value: object) -> None:
    free = name not in (CONFIG_VARIABLE, HANDLER_VARIABLE, INTAKES_VARIABLE, CODE_VERSION_VARIABLE)
    require(free, "a name in environment", name, "left to the stack")
    require(isinstance(value, str), f"environment[{name!r}]", value, "a string")


class LimitKeywords(TypedDict, total=False):
    """The options that an intake takes too."""

    memory_mb: int
    timeout_seconds: int
    max_concurrency: int
    max_payload_bytes: int
    max_attempts: int
    grants: Sequence["iam.PolicyStatement"]


class OptionKeywords(LimitKeywords, total=False):
    """The fields of `ConsumerOptions`, as keywords that an editor and mypy can see."""

    types: Sequence[str] | None
    prefix: str
    match: str | Sequence[str]
    ignore: str | Sequence[str]
    since: str | date | None
    versions: Versions
    after: Sequence[str]
    announce: bool
    worker: bool
    lease_seconds: int | None
    output: bool
    output_cold_after_days: int | None
    log_exception_text: bool
    environment: Mapping[str, str]
    acknowledge: Mapping[str, str]
    retry_base_seconds: int | None
    retry_max_seconds: int | None
    max_wait_days: float
    rate_per_second: float | None
    rate_by: str | None
    code_version: str | None
    folder: str | None
    complete_when: str | None
    each_output_of: str | None


@dataclass(frozen=True)
class ConsumerOptions:
    """A consumer's options, which `add_consumer` takes as keywords."""

    name: str
    _: KW_ONLY
    types: Sequence[str] | None = None
    prefix: str = ""
    match: str | Sequence[str] = ()
    ignore: str | Sequence[str] = UNFINISHED_FILES
    since: str | date | None = None
    versions: Versions = _USUAL_VERSIONS  # a mirror's step inherits "mirror"
    after: Sequence[str] = ()
    announce: bool = False
    worker: bool = False
    lease_seconds: int | None = None
    output: bool = False
    output_cold_after_days: int | None = None
    memory_mb: int = 512
    timeout_seconds: int = _USUAL_TIMEOUT  # see `filled_in`
    max_concurrency: int = DEFAULT_CONCURRENCY
    max_payload_bytes: int = 256 * MIB
    max_attempts: int = 10
    retry_base_seconds: int | None = None  # None means the stage's setting
    retry_max_seconds: int | None = None
    max_wait_days: float = 7
    rate_per_second: float | None = None
    rate_by: str | None = None
    code_version: str | None = None
    folder: str | None = None
    complete_when: str | None = None
    each_output_of: str | None = None
    log_exception_text: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)
    grants: Sequence["iam.PolicyStatement"] = ()
    acknowledge: Mapping[str, str] = field(default_factory=dict)  # cdk-nag finding: why it is fine

    @property
    def construct_id(self) -> str:
        """The consumer's construct id. It is part of logical ids, so a change would strand data."""
        return "".join(word.capitalize() for word in self.name.split("-"))

    @property
    def mirrors(self) -> bool:
        return self.versions == "mirror"

    @property
    def unit(self) -> units.Unit:
        if self.each_output_of:
            return units.PARTS_OF_A_KEY if self.mirrors else units.PARTS
        return units.FOLDER if self.folder else units.KEY if self.mirrors else units.VERSION

    @property
    def upstreams(self) -> list[str]:
        """The names of the consumers that it comes straight after."""
        return [self.each_output_of] if self.each_output_of else list(dict.fromkeys(self.after))

    @property
    def since_seconds(self) -> float:
        """`since` in epoch seconds.

        No zone means UTC, so that every machine makes the same stack.
        """
        try:
            moment = datetime.fromisoformat(str(self.since or "1970-01-01"))
        except ValueError:
            wanted = "a date or a time with the year first, such as '2026-12-01'"
            raise SettingsError(f"since is {self.since!r}, but must be {wanted}") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def was_given(self, option: str) -> bool:
        """Whether the user chose a value, for an option that chooses files or their order."""
        value = getattr(self, option)
        if option == "ignore":
            return value is not UNFINISHED_FILES
        return not isinstance(value, _LeftOut) and value not in (None, "", (), [])

    def filled_in(self) -> Self:
        """Returns the options with a full folder pattern and the default timeout chosen."""
        folder = None if self.folder is None else set_options.folder_pattern(self.folder)
        seconds = self.timeout_seconds
        if isinstance(seconds, _LeftOutNumber):
            seconds = self._folder_timeout() if folder else int(seconds)
        return replace(self, folder=folder, timeout_seconds=seconds)

    def _folder_timeout(self) -> int:
        """Returns a folder's default timeout, cut if the queue would allow too few receives."""
        require_int("max_attempts", self.max_attempts, 1, _MAX_ATTEMPTS)
        timeouts = _TIMEOUTS_HIDDEN * (self.max_attempts + _SPARE_RECEIVES)
        return min(_FOLDER_TIMEOUT, _RECEIVING_SECONDS // timeouts)

    def globs(self, option: str) -> list[str]:
        given = getattr(self, option)
        globs = [given] if isinstance(given, str) else given
        valid = isinstance(globs, list | tuple) and all(matches("[^/].*", x) for x in globs)
        require(valid, option, given, "a glob on the whole key, such as '*.csv', or a list of them")
        return list(globs)

    @property
    def unusual_concurrency(self) -> int | None:
        """`max_concurrency` for the consumer's description, or None if it need not be stated.

        An older `claimcheck work` refuses any setting in the description that it does not know.
        """
        is_usual = self.worker or self.max_concurrency == DEFAULT_CONCURRENCY
        return None if is_usual else self.max_concurrency

    @property
    def visibility_seconds(self) -> int:
        return self.worker_lease_seconds or _TIMEOUTS_HIDDEN * self.timeout_seconds

    @property
    def worker_lease_seconds(self) -> int | None:
        return (self.lease_seconds or DEFAULT_LEASE_SECONDS) if self.worker else None

    @property
    def tmp_mib(self) -> int:
        return min(10_240, max(512, math.ceil(self.max_payload_bytes / MIB) + 256))

    def retry_waits(self, settings: StageSettings) -> tuple[int, int]:
        """Returns the first and the longest wait before a retry, in seconds."""
        base = self.retry_base_seconds or settings.retry_base_seconds
        return base, self.retry_max_seconds or settings.retry_max_seconds

    def max_receives(self, settings: StageSettings) -> int:
        """Returns how often a check may be received before SQS moves it to the DLQ.

        The limit is high, since waiting uses up receives, yet is reached before the message
        expires.
        """
        return min(MAX_RECEIVES, self._usual_receives(settings) + self._busy_receives(settings))

    def _usual_receives(self, settings: StageSettings) -> int:
        longest = max(self.visibility_seconds, self.retry_waits(settings)[1])
        return min(100, _RECEIVING_SECONDS // longest)

    def _busy_receives(self, settings: StageSettings) -> int:
        """Returns the receives that a duplicate check uses up while a worker holds the lease."""
        return self._longest_life(settings) // MAX_BUSY_WAIT_SECONDS if self.worker else 0

    def _longest_life(self, settings: StageSettings) -> int:
        """Returns the seconds that a check lives if every attempt runs to the timeout.

        At least three attempts are counted, because three crashes may come instead.
        """
        base, longest = self.retry_waits(settings)
        waits = sum(min(longest, base << n) for n in range(self.max_attempts - 1))  # no jitter
        return max(3, self.max_attempts) * self.timeout_seconds + math.ceil(1.2 * waits)

    def inheriting(self, added: Mapping[str, Self]) -> Self:
        """Returns the options with what the consumer inherits from its upstreams.

        A step takes only what all of its upstreams take, and is a mirror if they are.
        """
        for name in (each for each in self.upstreams if each not in added):
            option = "each_output_of" if self.each_output_of else "after"
            choices = f", {one_of(name, added)}" if added else ""
            raise SettingsError(
                f"{option} names the unknown consumer {name!r}. It must name one that was added "
                f"earlier{choices}. That order also rules out a cycle"
            )
        upstreams = [added[name] for name in self.upstreams]
        own = replace(self.filled_in(), after=self.upstreams)
        if self.each_output_of:
            set_options.require_splitter(*upstreams)
        if any(each.folder for each in upstreams):
            set_options.validate_step_of_folder(self, upstreams)
            first = upstreams[0]
            marker = first.complete_when
            return replace(own, prefix=first.prefix, folder=first.folder, complete_when=marker)
        if own.folder:
            return own._gathering(upstreams, added)
        if upstreams:
            prefix, types = _in_common(upstreams)
            own = replace(own, prefix=prefix, types=types, versions=own._versions_after(upstreams))
        own._require_some_key(added)
        return own

    def _gathering(self, upstreams: Sequence[Self], added: Mapping[str, Self]) -> Self:
        """Returns the options of a folder's first consumer.

        Its prefix comes from its pattern, even if its upstreams' prefix is longer.
        """
        set_options.require_one_kind_of_member(upstreams)
        prefix, (theirs, _) = str(self.folder).partition("*")[0], _in_common(upstreams)
        if not (prefix.startswith(theirs) or theirs.startswith(prefix)):
            raise SettingsError(
                f"folder is {self.folder!r}, but its upstreams take only keys that start with "
                f"{theirs!r}, so it could have no files. Change folder, or their prefix"
            )
        replace(self, prefix=max(prefix, theirs, key=len))._require_some_key(added)
        return replace(self, prefix=prefix)

    def placed(self, config: ConsumerConfig, above: Sequence[ConsumerConfig]) -> ConsumerConfig:
        """Returns the config with everything that follows from the upstreams' configs."""
        # A folder's upstreams take its members, and have no row for the folder itself.
        gathers = self.folder and not any(each.folder for each in above)
        described = describe_upstreams(above)
        return replace(
            config,
            versions="unordered" if self.folder else self.versions,
            after={} if gathers else described,
            gathers=described if gathers else {},
            **self.coverage(above),
        )

    def _versions_after(self, upstreams: Sequence[Self]) -> Versions:
        """A mirror has a row for each key and others one for each version, so no chain has both."""
        mirrors = " and ".join(each.name for each in upstreams if each.mirrors)
        others = " and ".join(each.name for each in upstreams if not each.mirrors)
        if others and (mirrors or self.mirrors):
            what = f"after names the mirror {mirrors}" if mirrors else "versions is 'mirror'"
            raise SettingsError(
                f"{what}, but a mirror can come only after other mirrors. Give versions='mirror' "
                f"to {others} too, or take {others} out of after"
            )
        if not mirrors:
            return self.versions
        wanted = f"left out, since a step that comes after the mirror {mirrors} is a mirror too"
        is_left_out = isinstance(self.versions, _LeftOut)
        require(is_left_out or self.mirrors, "versions", self.versions, wanted)
        return "mirror"

    def _require_some_key(self, added: Mapping[str, Self]) -> None:
        lineage, names = [self], list(self.after)
        for name in names:  # the list grows as ancestors are found
            lineage.append(added[name])
            names += [each for each in added[name].after if each not in names]
        match = [list(x) for x in dict.fromkeys(tuple(x.globs("match")) for x in lineage) if x]
        ignore = sorted({glob for each in lineage for glob in each._own_ignore()})
        if self.folder:
            match.append([f"{glob_of(self.folder)}*"])
        require_some_key(self.prefix, match, ignore, names)

    def _own_ignore(self) -> list[str]:
        """Returns this consumer's own `ignore`.

        A step has no default: its upstreams chose the files.
        """
        return [] if self.after and self.ignore is UNFINISHED_FILES else self.globs("ignore")

    def coverage(self, above: Sequence[ConsumerConfig]) -> dict[str, Any]:
        """Returns the prefix, match, ignore and since.

        A step covers only what all its upstreams do.
        """
        match = [globs for each in above for globs in each.match] + [self.globs("match")]
        # A folder's prefix must include its marker, so an upstream's narrower prefix becomes a
        # glob.
        if self.folder:
            match += [
                [f"{escape(x.prefix)}*"] for x in above if not self.prefix.startswith(x.prefix)
            ]
        return {
            "prefix": self.prefix,
            "match": [list(each) for each in dict.fromkeys(map(tuple, match)) if each],
            "ignore": sorted(
                {*self._own_ignore(), *(glob for each in above for glob in each.ignore)}
            ),
            "since": max([self.since_seconds, *(each.since for each in above)]),
        }

    def config(
        self, settings: StageSettings, storage: StorageConfig, **places: Any
    ) -> ConsumerConfig:
        """Returns the config that the consumer runs with. `places` names its queues and table."""
        # An existing bucket's objects may live for ever, and so must their rows.
        row_days = settings.ledger_ttl_days if storage.existing_bucket else settings.row_life_days
        keeps_payloads = not storage.existing_bucket and storage.retention_days is None
        return ConsumerConfig(
            app=settings.name,
            stage=settings.stage,
            name=self.name,
            bucket=storage.bucket,
            known_types=storage.types,
            types=None if self.types is None else list(self.types),
            prefix=self.prefix,
            retention_days=storage.retention_days,
            timeout_seconds=self.timeout_seconds,
            max_payload_bytes=self.max_payload_bytes,
            max_attempts=self.max_attempts,
            retry_base_seconds=self.retry_waits(settings)[0],
            retry_max_seconds=self.retry_waits(settings)[1],
            max_wait_days=self.max_wait_days,
            rate_per_second=self.rate_per_second,
            rate_by=self.rate_by,
            code_version=self.code_version,
            tag_wait_seconds=settings.tag_wait_seconds,
            ledger_ttl_days=row_days,
            keeps_rows=self.mirrors or bool(self.folder) or keeps_payloads,
            folder=self.folder,
            complete_when=self.complete_when,
            each_output_of=self.each_output_of,
            parts_in_flight=self.max_concurrency if self.each_output_of else 0,
            unfinished_days=storage.unfinished_days or 0,
            dlq_retention_days=settings.dlq_retention_days,
            lease_seconds=self.worker_lease_seconds,
            log_exception_text=self.log_exception_text,
            **places,
        )

    def validate(self, settings: StageSettings, *, existing_bucket: bool = False) -> None:
        self.filled_in()._validate(settings, existing_bucket=existing_bucket)

    def _validate(self, settings: StageSettings, *, existing_bucket: bool) -> None:
        require_name("name", self.name, 40)
        set_options.validate_folder(self, settings)
        require(self.name not in _TAKEN_NAMES, "name", self.name, "one the stack does not use")
        modes = get_args(Versions)
        require(self.versions in modes, "versions", self.versions, one_of(self.versions, modes))
        if self.mirrors and not existing_bucket:
            _require_lasting_payloads(settings)
        if self.types is not None:
            require(settings.types, "types", self.types, "left out, since the stage lists none")
            listed = isinstance(self.types, list | tuple) and self.types
            require(listed, "types", self.types, "a list of types, or left out to take everything")
            for each in self.types:
                require(each in settings.types, "a type", each, one_of(each, settings.types))
        require_prefix(self.prefix)
        require(
            isinstance(self.after, list | tuple), "after", self.after, "a list of consumers' names"
        )
        set_options.validate_parts(self)
        if self.after and (self.types is not None or self.prefix):
            raise SettingsError("after cannot go with types or prefix: it inherits its upstreams'")
        _ = self.globs("ignore"), self.since_seconds  # each refuses a wrong value
        for glob in self.globs("match"):  # the usual slip is to leave the prefix out
            start = re.split(r"[*?[]", glob.lower())[0]
            fits = start.startswith(self.prefix.lower()) or self.prefix.lower().startswith(start)
            require(
                fits or "${Token" in self.prefix,
                "match",
                glob,
                f"for the whole key, which starts with {self.prefix!r}",
            )
        for name in ("output", "log_exception_text", "announce", "worker"):
            flag = getattr(self, name)
            require(isinstance(flag, bool), name, flag, "True or False")
        require(isinstance(self.grants, list | tuple), "grants", self.grants, "a list")
        for name in ("environment", "acknowledge"):
            pairs = getattr(self, name)
            require(isinstance(pairs, Mapping), name, pairs, "a dict")
        for name, value in self.environment.items():
            require_variable(name, value)
        if (version := self.code_version) is not None:
            # No token fits, since the text goes into the bundle before anything is deployed.
            wanted = "up to 64 letters, digits and _.+:/@- as text, such as 'chunker-2'"
            require(matches(r"[\w.+:/@-]{1,64}", version), "code_version", version, wanted)
        self._validate_waits()
        self._validate_limits(settings)

    def _validate_waits(self) -> None:
        for name, most in (("retry_base_seconds", 3600), ("retry_max_seconds", 6 * 3600)):
            if (seconds := getattr(self, name)) is not None:
                require_int(name, seconds, 1, most)
        require_number("max_wait_days", self.max_wait_days, 0.001, 365)
        if (rate := self.rate_per_second) is not None:
            require_number("rate_per_second", rate, 0.001, 200)
            seconds, wanted = self.timeout_seconds, "at least 10, since a rate's start is slept for"
            require(isinstance(seconds, int) and seconds >= 10, "timeout_seconds", seconds, wanted)
        if (folders := self.rate_by) is not None:
            require(rate, "rate_per_second", rate, "given with rate_by")
            start = str(folders).partition("*")[0]
            fits = start.startswith(self.prefix) or self.prefix.startswith(start)
            valid = matches(r"(?!/)[^?\[]*\*[^?\[]*/", folders) and (
                fits or holds_token(self.prefix)
            )
            require(valid, "rate_by", folders, "a key's folders with a *, such as 'suppliers/*/'")

    def _validate_limits(self, settings: StageSettings) -> None:
        if self.output_cold_after_days is not None:
            require(self.output, "output", self.output, "True for output_cold_after_days")
            require_int("output_cold_after_days", self.output_cold_after_days, 0, 3650)
        require_int("memory_mb", self.memory_mb, 128, 10_240)
        require_int("max_concurrency", self.max_concurrency, 2, 1000)
        require_int("max_attempts", self.max_attempts, 1, _MAX_ATTEMPTS)
        if self.worker:
            self._validate_worker(settings)
        else:
            self._validate_function()
        # The first polls for a tag come faster than the rest; a crash takes a receive too.
        polls = math.ceil(settings.tag_wait_seconds / TAG_POLL_SECONDS) + 8 if self.types else 0
        needed, allowed = polls + self.max_attempts + _SPARE_RECEIVES, self.max_receives(settings)
        if needed > allowed:
            raise SettingsError(
                f"a check could need {needed} receives but the queue allows {allowed}: lower "
                "max_attempts, timeout_seconds, tag_wait_seconds or retry_max_seconds"
            )
        # The cap may take from the receives that are to spare, but not from those that are needed.
        needed = min(needed, self._usual_receives(settings)) + self._busy_receives(settings)
        if needed > MAX_RECEIVES:
            raise SettingsError(
                f"a check could need {needed:,} receives while a worker holds its claim, but SQS "
                f"allows {MAX_RECEIVES:,}: lower max_attempts, timeout_seconds or retry_max_seconds"
            )

    def _validate_function(self) -> None:
        require(self.lease_seconds is None, "lease_seconds", self.lease_seconds, "for a worker")
        largest = 900 * LAMBDA_BYTES_PER_SECOND // 2
        require_int("max_payload_bytes", self.max_payload_bytes, 1, largest)
        shortest = math.ceil(2 * self.max_payload_bytes / LAMBDA_BYTES_PER_SECOND)
        why = ", to fetch max_payload_bytes twice at Lambda's 78 MB/s (worker=True allows longer)"
        require_int("timeout_seconds", self.timeout_seconds, shortest, 900, why)
        if rate := self.rate_per_second:
            fewest = math.ceil(rate / MAX_STARTS_PER_INVOCATION)
            wanted = (
                f"at least {fewest} to reach rate_per_second={rate:g} with a handler that takes no "
                "time. Allow the rate times (the handler's seconds + 2), or lower the rate"
            )
            require(self.max_concurrency >= fewest, "max_concurrency", self.max_concurrency, wanted)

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


def _in_common(upstreams: Sequence[ConsumerOptions]) -> tuple[str, list[str] | None]:
    """Returns the prefix and the types that all the upstreams take."""
    prefix = max((each.prefix for each in upstreams), key=len, default="")
    wanted = [set(each.types) for each in upstreams if each.types is not None]
    types = sorted(set.intersection(*wanted)) if wanted else None
    if types == [] or not all(prefix.startswith(each.prefix) for each in upstreams):
        raise SettingsError("its upstreams have no type or prefix in common, so it could never run")
    return prefix, types
