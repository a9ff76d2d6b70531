"""The work done under a lease: judge the type, run the handler, and say how that ended."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

from claimcheck.ledger.row import Row
from claimcheck.ledger.table import Ledger
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.errors import Later, Reject, Skip, Unprocessable, is_throttling
from claimcheck.model.names import listed_type
from claimcheck.model.states import Reason
from claimcheck.runtime.claim import Claim, Handler, Upstream, run_handler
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
from claimcheck.runtime.outputs import Outputs, committed_outputs
from claimcheck.runtime.rate import Rate
from claimcheck.runtime.reporting import Telemetry
from claimcheck.runtime.results import storable_as
from claimcheck.s3.clients import Clients
from claimcheck.s3.downloads import Payload
from claimcheck.s3.files import remove_abandoned_folders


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

    @classmethod
    def on_aws(
        cls, handler: Handler, config: ConsumerConfig, telemetry: Telemetry | None = None
    ) -> Self:
        remove_abandoned_folders()  # the first delivery after a kill may run no handler
        clients = Clients.for_function(config.timeout_seconds, announce=config.announce)
        date = partial(Clients.date_of, config.coverage_parameter, config.timeout_seconds)
        return cls(
            handler, config, clients, telemetry or Telemetry(config), covered_since=cache(date)
        )


@dataclass
class Attempt:
    setup: Setup
    payload: Payload
    row: Row
    upstreams: Mapping[str, Row]
    read_tags: Callable[[], dict[str, str]]
    out_of_time: Callable[[], bool]
    ledger: Ledger
    superseded: Row | None  # whose turn it takes over, or each overwrite would lengthen the line
    _started: bool = False

    def run(self) -> Outcome:
        outcome = outcome_of(self._unless_throttled, self.setup.config, self.row)
        return replace(outcome, started=self._started)

    def _unless_throttled(self) -> Outcome:
        """Our own calls for the claim can be throttled as well as the handler's."""
        try:
            return self._process(self.read_tags())
        except Exception as error:
            if isinstance(error, Reject | Skip | Unprocessable) or not is_throttling(error):
                raise
            wait = after_throttling(self.setup.config, self.row, error)
            if wait.ending == Ending.DEAD and not self._started:  # the handler is owed a last look
                raise
            return wait

    def _process(self, tags: dict[str, str]) -> Outcome:
        config, check, s3 = self.setup.config, self.payload.check, self.setup.clients.s3
        outputs = Outputs(s3, config.output_bucket, check, self.row.uploaded or "")
        outputs.written |= self.row.written
        scope = self.row.idempotency_scope(config, check)
        claim = Claim(self.payload, outputs, tags, self.row.run.number, scope)
        for name, row in self.upstreams.items():
            written = committed_outputs(
                s3, config.after[name]["output_bucket"], row, self.out_of_time
            )
            claim.upstream[name] = Upstream(row.result, written, claim._download)
        if config.types is not None:
            declared = claim._declared_types()
            if not declared:
                return without_type(config, self.setup.clock() - check.time.timestamp())
            if listed_type(declared, config.known_types) not in config.types:
                return Outcome(Ending.SKIPPED)
        if not config.after:  # a later step may never open the payload, and is refused if it does
            self.payload.require_within_limit()
        claim.note, claim.answer = self.row.note, self.row.unseen_answer
        claim._consumer = config.name
        if wait := self._wait_for_rate():
            return wait
        self.setup.telemetry.note("handler started", check)
        self._started = True
        try:
            result, integrity = run_handler(self.setup.handler, claim)
        except Later as later:
            note = None if later.note is None else storable_as("note", later.note)
            why = "its handler asked to wait"
            wait = deferral(config, self.row, later.seconds, Reason.LATER, why)
            return replace(wait, note=note, outputs=outputs.written)
        return Outcome(
            Ending.DONE,
            result=result,
            integrity=integrity,
            outputs=outputs.written if all(outputs.written.values()) else None,
        )

    def _wait_for_rate(self) -> Outcome | None:
        setup, config, row = self.setup, self.setup.config, self.row
        if not config.rate_per_second:
            return None
        turn = row.turn_under(config) or (self.superseded or row).turn_under(config)
        rate = Rate(config, self.ledger, config.tenant(row.key), setup.clock, setup.sleep)
        return rate.wait(turn)


def outcome_of(work: Callable[[], Outcome], config: ConsumerConfig, row: Row) -> Outcome:
    try:
        return work()
    except Unprocessable as failure:
        return replace(dead(failure.reason, failure.detail), error=failure)
    except Reject as rejection:
        return replace(dead(Reason.REJECTED, str(rejection)), error=rejection)
    except Skip as skip:
        return Outcome(Ending.SKIPPED, Reason.BY_HANDLER, readable(str(skip)))
    except KeyboardInterrupt:  # the process is being stopped, which is not the handler's failure
        raise
    except BaseException as error:
        return after_failure(config, row.run.failures + 1, error)
