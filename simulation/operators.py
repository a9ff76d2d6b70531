"""The operator's real commands and the real sweep, run at awkward moments."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.errors import ClaimCheckError, Unprocessable
from claimcheck.model.states import State
from claimcheck.model.text import iso
from claimcheck.ops import dlq
from claimcheck.ops import resend as reopen
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.reconcile import Reconciliation
from claimcheck.ops.replays import Choice, Replay
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.status import stored_check
from simulation.record import Record, is_by_aws
from simulation.scheduler import Actor, current
from simulation.sweeps import SweepLog, sweep
from simulation.world import BUCKET, World

COMMANDS = {"replay": 5, "tag": 3, "redrive": 3, "discard": 2, "fix": 1, "sweep": 3, "erase": 0.5}
COMMANDS |= {"console": 2, "period": 0.5, "stop": 1, "retype": 0.5, "insist": 1.5}
_ROLES = {"period": "replay", "stop": "discard", "retype": "tag", "insist": "redrive"}
_INSISTING = ("replay", "tag", "retype", "insist")
REFUSALS = (ClaimCheckError, Unprocessable, BotoCoreError, ClientError, KeyboardInterrupt)


class Operators:
    usual_weights = COMMANDS

    def __init__(self, world: World, referee: Record, commands: Iterable[str] = ()) -> None:
        self._world, self._referee = world, referee
        self.running = 0  # commands and sweeps
        self._weights = {
            each: self.usual_weights[each] * world.rng.choice([0, 1, 1, 3]) + 0.01
            for each in commands or self.usual_weights
        }
        self._duplicates = 30  # or each would provoke more than one other
        self.report = SweepLog()  # of the last sweep to finish
        world.faults.provoke, world.faults.aim = self.provoke, self._aim

    @property
    def _deployment(self) -> Deployment:
        return self._world.deployment

    def _aim(self, command: str, version: str) -> bool:
        """Whether it was worth starting."""
        world = self._world
        if version not in world.uploads or (command in COMMANDS and command not in self._weights):
            return False
        consumer = current().consumer or world.rng.choice(list(world.configs))
        stored = world.s3.buckets[BUCKET].get(world.uploads[version].check.identity)
        mistyped = stored and stored.tags.get("claim-type", "auto") != "auto"
        if command == "tag" and not (mistyped and world.configs[consumer].types):
            return False
        if command == "late upload":
            if not (complete := world.stalled_uploads.pop(world.key_of(version), None)):
                return False
            world.scheduler.call_at(world.scheduler.now, complete)
        elif command == "duplicate":
            self._duplicate(consumer, version)
        elif command == "replay first":
            self.start("replay", next(iter(world.configs)), version)
        else:
            self.start(command, consumer, version)
        return True

    def _duplicate(self, consumer: str, version: str) -> None:
        world, body = self._world, self._world.uploads[version].check.to_body()
        world.scheduler.call_at(world.scheduler.now, lambda: world.sqs.send_message(consumer, body))

    def provoke(self, stalled: Actor | None = None) -> None:
        """Aims a command or a duplicate at whatever the stalled actor is in the middle of."""
        world, rng = self._world, self._world.rng
        if not world.subjects:
            return
        version = (stalled is not None and stalled.version) or rng.choice(world.subjects)
        consumer = (stalled is not None and stalled.consumer) or rng.choice(list(world.configs))
        if rng.random() < 0.5 and self._duplicates:
            self._duplicates -= 1
            self._duplicate(consumer, version)
        elif world.counts["commands"] < 30:
            world.counts["commands"] += 1
            if rng.random() < 0.2:
                consumer = rng.choice(list(world.configs))
            self.start(
                rng.choices(list(self._weights), list(self._weights.values()))[0], consumer, version
            )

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
                self.running -= 1
                if not finished:
                    self._interrupted(command, consumer, version)

        world = self._world
        traits = {"role": _ROLES.get(command, command), "consumer": consumer, "version": version}
        asks = command in ("fix", "period") and world.faults.active and world.rng.random() < 0.3
        traits |= {"command": command, "insists": asks or command in _INSISTING}
        self.running += 1
        world.scheduler.spawn(
            run, name=f"{command}@{len(world.lines)}", skew=world.faults.skew(), **traits
        )

    def _interrupted(self, command: str, consumer: str, version: str) -> None:
        """It may have reopened a row, and not sent its check."""
        world = self._world
        if command in ("replay", "tag", "retype"):
            reopened = [consumer] if command == "replay" else world.configs
            world.excused.update((name, version) for name in reopened)
        for name, each, state in current().wrote:
            if state == "pending" and command in ("period", "discard", "stop", "erase"):
                world.excused.add((name, each))
            elif state in ("discarded", "erased"):  # it may not have woken the next
                world.unwoken.add((name, each))

    def _uri(self, version: str) -> str:
        return self._world.uploads[version].check.uri

    def _replay(self, consumer: str, version: str) -> None:
        check = stored_check(self._deployment, self._uri(version), version)
        reopen.replay(
            self._deployment, self._deployment.consumer(consumer), [check], self._world.trace
        )

    def _period(self, consumer: str, version: str) -> None:
        world, chosen = self._world, self._deployment.consumer(consumer)
        since, until = world.uploads[version].check.time.timestamp(), world.scheduler.now
        choice = Choice(iso(since), iso(until, "milliseconds"), even_obsolete=current().insists)
        sent = list(Replay(self._deployment, chosen, world.trace).chosen(choice))
        world.counts["replayed by period"] += len(sent)

    def _console(self, consumer: str, version: str) -> None:
        """SQS's own redrive moves each letter with its attributes, and knows of no ledger."""
        world, letters = self._world, self._world.sqs.queues[f"{consumer}-dlq"]
        for id in world.rng.sample(list(letters), len(letters)):
            if id in letters and letters[id].visible_at <= world.scheduler.now:
                letter = letters.pop(id)
                world.trace(f"moves a letter of {world.subject_of(letter.body)} back")
                world.counts["moved by the console"] += 1
                world.sqs.send_message(consumer, letter.body, letter.attributes)
                world.scheduler.sleep(world.rng.random())

    def _stop(self, consumer: str, version: str) -> None:
        """Discards one version by its id, whether or not it has died."""
        states = (State.DEAD, State.RETRYING, State.DEFERRED, State.RUNNING, State.PENDING)
        named = dlq.Selection(claim=self._uri(version), version_id=version, states=states)
        self._discard(consumer, version, selection=named)

    def _tag(self, consumer: str, version: str, type: str = "auto") -> None:
        check = stored_check(self._deployment, self._uri(version), version)
        reopen.retag(self._deployment, check, type, self._world.trace)

    def _retype(self, consumer: str, version: str) -> None:
        """To a type that the first consumer and its steps do not take."""
        self._world.counts["types taken away"] += 1
        self._tag(consumer, version, "home")

    def _redrive(self, consumer: str, version: str, selection: dlq.Selection | None = None) -> None:
        with self._letters(consumer, selection) as selected:
            selected.redrive(100, lambda count: None)
            self._world.counts["obsolete letters that a redrive left"] += selected.obsolete.total()

    def _insist(self, consumer: str, version: str) -> None:
        """A redrive that also sends what is obsolete."""
        selection = dlq.Selection(obsolete=True)
        if version and self._world.rng.random() < 0.5:
            selection = dlq.Selection(claim=self._uri(version), version_id=version)
        self._redrive(consumer, version, selection)

    def _discard(
        self,
        consumer: str,
        version: str,
        only: Callable[[str], bool] = bool,
        selection: dlq.Selection | None = None,
    ) -> None:
        """`only` chooses among the versions that the command has selected."""
        world = self._world
        with self._letters(consumer, selection) as selected:
            selected.groups = [x for x in selected.groups if only(x.check.version_id)]
            current().facts = world.scheduler.now  # when the operator was shown the rows
            if world.faults.active and selected.groups:
                self.provoke(current())
                world.scheduler.sleep(world.rng.choice([0, 5, 60]))  # at the prompt
            for each in (group.check.version_id for group in selected.groups):
                self._excuse_a_discarded_check(consumer, each)
            before, began = dict(world.dynamodb.tables[consumer]), world.scheduler.now
            selected.discard(100, lambda count: None)
            world.counts["discards that a seal refused"] += len(selected.sealed)
        if "unordered" not in world.modes[consumer] and not world.configs[consumer].after:
            for _, each, state in current().wrote:
                if state == "discarded":
                    self._judge_discard(consumer, each, before, began)

    def _excuse_a_discarded_check(self, consumer: str, version: str) -> None:
        """AWS's letter may be the only check for an announcement, or for a newer run."""
        world, referee = self._world, self._referee
        by_aws = any(map(is_by_aws, referee.letters(consumer, version)))
        if by_aws and referee.follows_upstreams(consumer, version):
            world.excused.update(product([consumer, *world.next_steps(consumer)], [version]))

    def _judge_discard(
        self, consumer: str, version: str, before: dict[Any, Any], began: float
    ) -> None:
        """At once, since a sweep would later hide it. Only for rows that nobody else touched."""
        world, histories = self._world, self._referee.histories
        newer, rows = world.around(version)[1], world.dynamodb.tables[consumer]
        ids = [world.uploads[each].check.identity for each in newer]
        if not (newer and all(map(world.is_stored, [version, *newer]))):
            return
        if world.rearranged_at[world.key_of(version)] >= began:
            return
        if any(before.get(each) != rows.get(each) for each in ids):
            return
        queued = newer[0] in world.queued_behind(consumer, version)
        waits = queued and world.state(consumer, newer[0]) in (None, "pending")
        if waits and (consumer, newer[0], "woken") not in current().wrote:
            world.fail("a discard did not wake the next version", version)
        # A death has restored the order already, and the last audit judges that.
        alive = before.get(world.uploads[version].check.identity, {}).get("state") != {"S": "dead"}
        last = histories[consumer, version].effect_at > histories[consumer, newer[-1]].committed_at
        if alive and last and world.state(consumer, newer[-1]) == "done":
            world.fail("a discard left an older version's effects last", version)

    def _letters(self, consumer: str, selection: dlq.Selection | None = None) -> Any:
        chosen = self._deployment.consumer(consumer)
        return dlq.select(self._deployment, chosen, selection or dlq.Selection(), self._world.trace)

    def _fix(self, consumer: str, version: str) -> None:
        options = {"older_than": 0, "fix": True, "obsolete": current().insists}
        list(Reconciliation(self._deployment, None, self._world.trace, **options).run())

    def _sweep(self, consumer: str, version: str) -> None:
        """One that is audited is `claimcheck sweep`. In a storm it may be the daily one."""
        world = self._world
        everything = not world.faults.active or world.rng.random() < 0.5
        self.report = sweep(world, lambda: self._deployment, older_than=0, everything=everything)

    def _erase(self, consumer: str, version: str, **options: bool) -> None:
        world, covers = self._world, self._referee.covers
        erasure = Erasure(self._deployment, self._uri(version), world.trace, **options)
        erasure.run()
        if not erasure.left:
            world.counts["erasures"] += 1
            versions = {x.version_id for x in erasure.found if x.kind in ("payload", "row")}
            versions &= set(world.uploads)  # the rest are delete markers
            self._referee.erased |= versions
            for each in sorted(versions):
                rows = (x for x in world.configs if world.state(x, each) or covers(x, each))
                states = {world.state(name, each) for name in rows}
                if states - {"erased"} or (erasure.key, each) in world.s3.buckets[BUCKET]:
                    world.fail("an erasure said that it had finished, and had not", each)
