"""The work done under a lease: judge the type, run the handler, and say how that ended."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Self

from claimcheck.ledger.judge import View
from claimcheck.ledger.row import RateSlot, Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import Later, Reject, Skip, Unprocessable
from claimcheck.model.names import listed_type
from claimcheck.model.signals import deciding, leaves
from claimcheck.model.states import Reason
from claimcheck.model.throttling import is_throttling
from claimcheck.runtime.claim import Claim, Handler, Withdrawn, run_handler
from claimcheck.runtime.code_version import running_version
from claimcheck.runtime.intakes import Intakes
from claimcheck.runtime.lead import Lead
from claimcheck.runtime.outcomes import (
    Ending,
    Outcome,
    after_failure,
    after_throttling,
    dead,
    deferral,
    readable,
    without_type,
)
from claimcheck.runtime.outputs import CommittedOutputs, Outputs
from claimcheck.runtime.rate import Rate
from claimcheck.runtime.reporting import Telemetry
from claimcheck.runtime.results import storable_as
from claimcheck.runtime.upstreams import Upstreams
from claimcheck.s3.clients import Clients
from claimcheck.s3.downloads import Payload
from claimcheck.s3.files import remove_abandoned_folders

SKIP_IN_A_MIRROR = (
    'the handler raised Skip, which in a mirror could mean "keep the old entry" or "drop it". '
    "Do whichever you mean, and return"
)


@dataclass(frozen=True)
class Setup:
    """What a function keeps between invocations."""

    handler: Handler
    config: ConsumerConfig
    clients: Clients
    telemetry: Telemetry
    clock: Callable[[], float] = time.time
    sleep: Callable[[float], None] = time.sleep
    covered_since: Callable[[], float] = lambda: math.inf
    intakes: Intakes | None = None
    code_version: str | None = None  # of its handler, which may not yet be the consumer's

    @classmethod
    def on_aws(
        cls, handler: Handler, config: ConsumerConfig, telemetry: Telemetry | None = None
    ) -> Self:
        remove_abandoned_folders()  # the first delivery after a kill may run no handler
        clients = Clients.for_function(config.timeout_seconds, announce=config.announce)
        date = partial(Clients.date_of, config.coverage_parameter, config.timeout_seconds)
        return cls(
            handler,
            config,
            clients,
            telemetry or Telemetry(config),
            covered_since=cache(date),
            intakes=Intakes.on_aws(config, clients),
            code_version=running_version(config),
        )


@dataclass(frozen=True)
class Subject:
    """What a handler is to be called on."""

    payload: Payload | Withdrawn
    read_tags: Callable[[], dict[str, str]]
    furnish: Callable[[Claim], None] = lambda claim: None  # adds what only its kind of row has


@dataclass
class Attempt:
    setup: Setup
    subject: Subject
    row: Row
    upstreams: Mapping[str, Row]
    out_of_time: Callable[[], bool]
    ledger: Ledger
    superseded: Row | None  # whose turn it takes over, or each overwrite would lengthen the line
    older: Callable[[], Iterable[View]]  # its key's versions, nearest first
    _started: bool = False

    @property
    def payload(self) -> Payload | Withdrawn:
        return self.subject.payload

    def run(self) -> Outcome:
        outcome = outcome_of(self._unless_it_waits, self.setup.config, self.row)
        return replace(self._with_its_turn(outcome), started=self._started)

    @cached_property
    def _outputs(self) -> Outputs:
        config, s3 = self.setup.config, self.setup.clients.s3
        digests = config.versions == "mirror"
        return Outputs(s3, config.output_bucket, self.payload.check, self.row, digests=digests)

    @property
    def _turn(self) -> float:
        config = self.setup.config
        return self.row.turn_under(config) or (self.superseded or self.row).turn_under(config)

    def _with_its_turn(self, outcome: Outcome) -> Outcome:
        """A claim that is set back before its start has not missed its turn, so the turn waits."""
        if self._started or outcome.turn or outcome.retry_after is None or not self._turn:
            return outcome
        comes_back = self.setup.clock() + outcome.retry_after
        return replace(outcome, turn=RateSlot(max(self._turn, comes_back), self.setup.config.rate))

    def _unless_it_waits(self) -> Outcome:
        """Our own calls for the claim can be throttled as well as the handler's."""
        try:
            return self._process(self.subject.read_tags())
        except Exception as error:
            decided = deciding(error)
            if not (isinstance(decided, Later) or is_throttling(decided)):
                raise
            wait = self._longest_wait(error, decided if isinstance(decided, Later) else None)
            if wait.ending == Ending.DEAD and not self._started:  # the handler is owed a last look
                raise
            return wait

    def _longest_wait(self, error: Exception, later: Later | None) -> Outcome:
        config, row = self.setup.config, self.row
        waits = [after_throttling(config, row, x) for x in leaves(error) if is_throttling(x)]
        if later:
            why = "its handler asked to wait"
            waits.append(deferral(config, row, later.seconds, Reason.LATER, why))
        wait = max(waits, key=lambda each: each.retry_after or 0)
        if not later:
            return wait
        note = None if later.note is None else storable_as("note", later.note)
        outputs, manifest = self._outputs.record()
        return replace(wait, paused=True, note=note, outputs=outputs, manifest=manifest)

    def _process(self, tags: dict[str, str]) -> Outcome:
        config, check = self.setup.config, self.payload.check
        outputs, scope = self._outputs, self.row.idempotency_scope(config, check)
        claim = Claim(self.payload, outputs, tags, self.row.run.number, scope)
        reader = Upstreams(config, self.setup.clients, claim, self.out_of_time)
        for name, row in self.upstreams.items():
            claim.upstream[name] = reader.of(config.after[name], row)
        if verdict := self._judge_the_type(claim):
            return verdict
        if config.each_output_of:
            return self._lead(claim, config.each_output_of)
        # A later step may never open the payload, and is refused if it does.
        if isinstance(self.payload, Payload) and not config.after:
            self.payload.require_within_limit()
        claim.note, claim.answer = self.row.note, self.row.unseen_answer
        claim.previous = self.row.result
        claim._consumer = config.name
        self.subject.furnish(claim)
        if intakes := self.setup.intakes:
            claim._is_from_intake = partial(
                intakes.stored, claim._file.check, sleep=self.setup.sleep
            )
        if wait := self._wait_for_rate():
            return wait
        self.setup.telemetry.note(
            "handler started", claim._row if claim.part and claim._row else check
        )
        self._started = True
        result, integrity = run_handler(self.setup.handler, claim)
        listed, manifest = outputs.record()
        return Outcome(
            Ending.DONE,
            result=result,
            integrity=integrity,
            code_version=self.setup.code_version,
            outputs=listed,
            manifest=manifest,
        )

    def _lead(self, claim: Claim, upstream: str) -> Outcome:
        """The handler is called for each part, by that part's own delivery."""
        setup, config = self.setup, self.setup.config
        bucket, row = config.after[upstream]["output_bucket"], self.upstreams[upstream]
        outputs = CommittedOutputs(setup.clients.s3, bucket, row, self.out_of_time)

        def labels() -> object:
            """An edit of one part changes the file's `sha256`, and must not rerun the rest."""
            return claim.tags, {k: v for k, v in claim.metadata.items() if k != "sha256"}

        self._started = True  # its parts have effects, which the order has to allow for
        return Lead(
            config,
            self.ledger,
            setup.clients.sqs,
            setup.clock,
            self.row,
            None if claim.deleted else outputs,
            labels,
            self.older,
            setup.code_version,
        ).run()

    def _judge_the_type(self, claim: Claim) -> Outcome | None:
        """None if the handler is to be called."""
        config, content = self.setup.config, self.row.content
        # A mirror's step follows its upstreams, which turn a type that they drop into a deletion.
        if config.types is None or config.folder or (config.follows_content and config.after):
            return None
        if content and content.deleted:
            was_never_taken = content.version_id and not self.row.mirrored
            return Outcome(Ending.SKIPPED) if was_never_taken else None
        if not (declared := claim._declared_types()):
            return without_type(config, self.setup.clock() - self.payload.check.time.timestamp())
        is_taken = listed_type(declared, config.known_types) in config.types
        return None if is_taken else Outcome(Ending.SKIPPED)

    def _wait_for_rate(self) -> Outcome | None:
        setup, config, row = self.setup, self.setup.config, self.row
        if not config.rate_per_second:
            return None
        rate = Rate(config, self.ledger, config.tenant(row.key), setup.clock, setup.sleep)
        return rate.wait(self._turn)


def outcome_of(work: Callable[[], Outcome], config: ConsumerConfig, row: Row) -> Outcome:
    try:
        return work()
    except BaseException as raised:
        match deciding(raised):
            case Unprocessable() as failure:
                return replace(dead(failure.reason, failure.detail), error=failure)
            case Reject() as rejection:
                return replace(dead(Reason.REJECTED, str(rejection)), error=rejection)
            case Skip() as skip if config.versions == "mirror":
                return replace(dead(Reason.REJECTED, SKIP_IN_A_MIRROR), error=skip)
            case Skip() as skip:
                return Outcome(Ending.SKIPPED, Reason.BY_HANDLER, readable(str(skip)))
            case KeyboardInterrupt() as stop:  # of the process, which is not the handler's failure
                raise stop from None
        return after_failure(config, row.run.failures + 1, raised)
