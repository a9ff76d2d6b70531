"""The operator's real commands and the real sweep, run at awkward moments."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.functions.sweep import Cursor, Sweep
from claimcheck.model.config import SWEEP_SECONDS
from claimcheck.model.errors import ClaimCheckError, Unprocessable
from claimcheck.model.rows import State
from claimcheck.ops import dlq
from claimcheck.ops import resend as reopen
from claimcheck.ops.dlq import LetterGroup
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.resend import Fixer
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.standings import all_standings
from claimcheck.stage.status import stored_check
from simulation.referee import Referee
from simulation.scheduler import Actor, current
from simulation.world import BUCKET, World, version_in

COMMANDS = {"replay": 5, "tag": 3, "redrive": 3, "discard": 2, "fix": 1, "sweep": 3, "erase": 0.5}
COMMANDS |= {"console": 2, "period": 0.5, "stop": 1}
_ROLES = {"period": "replay", "stop": "discard"}
REFUSALS = (ClaimCheckError, Unprocessable, BotoCoreError, ClientError, KeyboardInterrupt)


class SweepLog:
    def __init__(self, began: float = 0) -> None:
        self.began = began
        self.warnings: set[tuple[str, str | None, str | None]] = set()

    def warning(self, message: str, extra: dict[str, str] | None = None, **fields: Any) -> None:
        fields |= extra or {}
        self.warnings.add((message, fields.get("consumer"), fields.get("version_id")))

    def info(self, message: str, **fields: Any) -> None:
        pass


def sweep(world: World, deployment: Deployment, older_than: float) -> SweepLog:
    log, cursor, more = SweepLog(world.scheduler.now), None, True
    while more:  # an invocation for each page
        current().deadline = world.scheduler.now + SWEEP_SECONDS
        page = Sweep(deployment, log, older_than, cursor and Cursor(**json.loads(cursor)))
        more, cursor = page.advance(), json.dumps(vars(page.cursor))
    return log


class Operators:
    def __init__(self, world: World, referee: Referee) -> None:
        self._world, self._referee, self._deployment = world, referee, world.deployment
        self._weights = [
            usual * world.rng.choice([0, 1, 1, 3]) + 0.01 for usual in COMMANDS.values()
        ]
        self._duplicates = 30  # or each would provoke more than one other
        self.report = SweepLog()  # of the last sweep to finish
        world.faults.provoke, world.faults.aim = self.provoke, self._aim

    def _aim(self, command: str, version: str) -> bool:
        """Whether it was worth starting."""
        world = self._world
        if version not in world.uploads:
            return False
        consumer = current().consumer or world.rng.choice(list(world.configs))
        stored = world.s3.buckets[BUCKET].get(world.uploads[version].check.identity)
        mistyped = stored and stored.tags.get("claim-type", "auto") != "auto"
        if command == "tag" and not (mistyped and world.configs[consumer].types):
            return False
        if command == "duplicate":
            self._duplicate(consumer, version)
        else:
            self.start(command, consumer, version)
        return True

    def _duplicate(self, consumer: str, version: str) -> None:
        world, body = self._world, self._world.uploads[version].check.to_body()
        world.scheduler.call_at(world.scheduler.now, lambda: world.sqs.send_message(consumer, body))

    def provoke(self, stalled: Actor | None = None) -> None:
        """Aims a command or a duplicate at whatever the stalled actor is in the middle of."""
        world, rng = self._world, self._world.rng
        if not world.uploads:
            return
        version = (stalled is not None and stalled.version) or rng.choice(list(world.uploads))
        consumer = (stalled is not None and stalled.consumer) or rng.choice(list(world.configs))
        if rng.random() < 0.5 and self._duplicates:
            self._duplicates -= 1
            self._duplicate(consumer, version)
        elif world.counts["commands"] < 30:
            world.counts["commands"] += 1
            if rng.random() < 0.2:
                consumer = rng.choice(list(world.configs))
            self.start(rng.choices(list(COMMANDS), self._weights)[0], consumer, version)

    def start(self, command: str, consumer: str = "", version: str = "", **options: Any) -> None:
        def run() -> None:
            world.trace(f"starts, for {consumer} {version}")
            finished = False
            try:
                getattr(self, f"_{command}")(consumer, version, **options)
                finished = True
            except REFUSALS as error:
                world.trace(f"stops: {error!r}")
            finally:
                if not finished and command in ("replay", "tag"):  # it may not have sent its check
                    reopened = world.configs if command == "tag" else [consumer]
                    world.excused.update((name, version) for name in reopened)
                for name, each, state in () if finished else current().wrote:
                    if state == "pending" and command in ("period", "discard", "stop", "erase"):
                        world.excused.add((name, each))
                    elif state in ("discarded", "erased"):  # it may not have woken the next
                        world.unwoken.add((name, each))

        world = self._world
        traits = {"role": _ROLES.get(command, command), "consumer": consumer, "version": version}
        world.scheduler.spawn(
            run, name=f"{command}@{len(world.lines)}", skew=world.faults.skew(), **traits
        )

    def _uri(self, version: str) -> str:
        return self._world.uploads[version].check.uri

    def _replay(self, consumer: str, version: str) -> None:
        check = stored_check(self._deployment, self._uri(version), version)
        reopen.replay(
            self._deployment, self._deployment.consumer(consumer), [check], self._world.trace
        )

    def _period(self, consumer: str, version: str) -> None:
        world, chosen = self._world, self._deployment.consumer(consumer)
        period = world.uploads[version].check.time.timestamp(), world.scheduler.now
        sent = list(reopen.replay_period(self._deployment, chosen, period, world.trace))
        world.counts["replayed by period"] += len(sent)

    def _console(self, consumer: str, version: str) -> None:
        """SQS's own redrive moves each letter with its attributes, and knows of no ledger."""
        world, letters = self._world, self._world.sqs.queues[f"{consumer}-dlq"]
        for id in world.rng.sample(list(letters), len(letters)):
            if id in letters and letters[id].visible_at <= world.scheduler.now:
                letter = letters.pop(id)
                world.trace(f"moves a letter of {version_in(letter.body)} back")
                world.counts["moved by the console"] += 1
                world.sqs.send_message(consumer, letter.body, letter.attributes)
                world.scheduler.sleep(world.rng.random())

    def _stop(self, consumer: str, version: str) -> None:
        """Discards one version by its id, whether or not it has died."""
        states = (State.DEAD, State.RETRYING, State.RUNNING, State.PENDING)
        named = dlq.Selection(claim=self._uri(version), version_id=version, states=states)
        self._discard(consumer, version, selection=named)

    def _tag(self, consumer: str, version: str) -> None:
        check = stored_check(self._deployment, self._uri(version), version)
        reopen.retag(self._deployment, check, "auto", self._world.trace)

    def _redrive(
        self, consumer: str, version: str, only: Callable[[LetterGroup], bool] = bool
    ) -> None:
        with self._letters(consumer) as selected:
            selected.groups = list(filter(only, selected.groups))
            selected.redrive(100, lambda count: None)

    def _discard(
        self,
        consumer: str,
        version: str,
        only: Callable[[LetterGroup], bool] = bool,
        selection: dlq.Selection | None = None,
    ) -> None:
        world = self._world
        with self._letters(consumer, selection) as selected:
            selected.groups = list(filter(only, selected.groups))
            current().facts = world.scheduler.now  # when the operator was shown the rows
            if world.faults.active and selected.groups:
                self.provoke(current())
                world.scheduler.sleep(world.rng.choice([0, 5, 60]))  # at the prompt
            # Such a letter may have been the only check for an announcement or a newer run.
            owed = [x.check.version_id for x in selected.groups if x.owed]
            world.excused.update(product([consumer, *world.next_steps(consumer)], owed))
            before, began = dict(world.dynamodb.tables[consumer]), world.scheduler.now
            selected.discard(100, lambda count: None)
        if world.configs[consumer].versions == "ordered" and not world.configs[consumer].after:
            for group in (x for x in selected.finished if not x.stale and not x.owed):
                self._judge_discard(consumer, group, before, began)

    def _judge_discard(
        self, consumer: str, group: LetterGroup, before: dict[Any, Any], began: float
    ) -> None:
        """At once, since a sweep would later hide it. Only for rows that nobody else touched."""
        world, version = self._world, group.row.version_id
        newer = [world.uploads[each] for each in world.around(version)[1]]
        ids, rows = [each.check.identity for each in newer], world.dynamodb.tables[consumer]
        quiet = all(x.completed_at < began and world.is_stored(x.check.version_id) for x in newer)
        if not (newer and quiet and world.is_stored(version)):
            return
        if any(before.get(each) != rows.get(each) for each in ids):
            return
        states = [world.state(consumer, id) for _, id in ids]
        if states[0] in (None, "pending") and (consumer, ids[0][1], "woken") not in current().wrote:
            world.fail("a discard did not wake the next version", version)
        tried = group.row.state != "dead" and group.row.failures
        if tried and states[-1] == "done" and "sealed_until" not in rows[ids[-1]]:
            world.fail("a discard left an older version's effects last", version)

    def _letters(self, consumer: str, selection: dlq.Selection | None = None) -> Any:
        chosen = self._deployment.consumer(consumer)
        return dlq.select(self._deployment, chosen, selection or dlq.Selection(), self._world.trace)

    def _fix(self, consumer: str, version: str) -> None:
        fixer = Fixer(self._deployment, self._world.trace, include_old=False)
        for page in all_standings(self._deployment, self._deployment.consumers, 0):
            fixer.fix([each for each in page if each.open])

    def _sweep(self, consumer: str, version: str) -> None:
        self.report = sweep(self._world, self._deployment, 0)

    def _erase(self, consumer: str, version: str, **options: bool) -> None:
        world = self._world
        erasure = Erasure(self._deployment, self._uri(version), world.trace, **options)
        erasure.run()
        if not erasure.left:
            world.counts["erasures"] += 1
            versions = {x.version_id for x in erasure.found if x.kind in ("payload", "row")}
            versions &= set(world.uploads)  # the rest are delete markers
            self._referee.erased |= versions
            for each in sorted(versions):
                states = {world.state(name, each) for name in world.configs}
                if states != {"erased"} or (erasure.key, each) in world.s3.buckets[BUCKET]:
                    world.fail("an erasure said that it had finished, and had not", each)
