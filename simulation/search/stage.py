"""The small stage that a scenario's script works on: it deploys, uploads, and lets time pass."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import permutations
from typing import Any

from claimcheck.model.checks import Check
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.services import EventBridge
from simulation.search import actors
from simulation.search.actors import Who
from simulation.search.aws import BUCKET, CURRENT, DAY, Buckets, Client, Queues, Tables
from simulation.search.commands import Operator
from simulation.search.deploys import MAX_RECEIVES, Deploys
from simulation.search.handlers import HANDLERS, SUCCEED, Act, Called, Handlers
from simulation.search.moves import ALL_SERVICES, Moves, State, told
from simulation.search.record import Record, text
from simulation.search.schedules import Search, follow
from simulation.search.workers import setup_for, version_in
from simulation.search.world import Violation, World

KEY, FOLDER, MARKER = "claims/a", "claims/x/", "claims/x/_SUCCESS"


class SmallStage:
    def __init__(self, search: Search, trace: list[str] | None) -> None:
        self._world = world = World()
        self.s3, self.sqs, self.tables = Buckets(world.clock), Queues(world.clock), Tables()
        self.record, self._handlers = Record(world), Handlers(world)
        self._events, self._deploys = EventBridge(world.clock, self._carry), Deploys(world.clock)
        self.tables.on_write, self.s3.on_delete = self.record.written, self.record.removed
        self._events.on_event = self.record.announced
        world.serve("s3", self.s3, [self.s3, self.record])
        world.serve("sqs", self.sqs, [self.sqs])
        world.serve("dynamodb", self.tables, [self.tables, self.record])
        world.serve("events", self._events, [self.sqs, self.record])
        world.serve("record", self.record, [self.record])
        world.serve(HANDLERS, self._handlers, [self._handlers])
        world.serve("user", self, [self.s3, self.sqs, self.record])

        self.configs = self._deploys.configs
        self.checks: dict[str, Check] = {}  # of each upload, by its version
        clients = {name: Client(name) for name in ("s3", "sqs", "dynamodb", "events")}
        clients |= self._deploys.clients
        self.operator = Operator(self.record, clients, self.checks, self._start)
        self._moves, self._search = Moves(world, self.sqs), search
        self._moves.trace = trace
        self._state = State(world.now, ())
        self._has_raced = False

    def close(self) -> None:
        self._moves.close()

    # Deploys and outages, which come before any race.

    def deploy(self, name: str, after: Sequence[str] = (), **settings: Any) -> None:
        """Adds a consumer, or changes these settings of one that is there."""
        self._deploys.set_consumer(name, after, settings)
        self.sqs.redrive[name] = f"{name}-dlq", MAX_RECEIVES
        self.tables.made_at.setdefault(name, self.now)
        self._deployed()

    def deploy_mirror(self, name: str, after: Sequence[str] = (), **settings: Any) -> None:
        """Its row for `KEY` is then known by `CURRENT`, as another consumer's is by a version."""
        self.checks[CURRENT] = Check(BUCKET, KEY, CURRENT, 0, datetime.fromtimestamp(self.now, UTC))
        self.deploy(
            name, after, versions="mirror", keeps_rows=True, retention_days=None, **settings
        )

    def deploy_folder(self, name: str, after: Sequence[str] = (), **settings: Any) -> None:
        """Its members end in .csv, and its row for `FOLDER` is known by `CURRENT`."""
        now = datetime.fromtimestamp(self.now, UTC)
        self.checks[CURRENT] = Check(BUCKET, FOLDER, CURRENT, 0, now)
        settings |= {"folder": "claims/*/", "complete_when": "_SUCCESS", "match": [["*.csv"]]}
        self.deploy(name, after, versions="unordered", keeps_rows=True, **settings)

    def delete_finished_payloads(self) -> None:
        self._deploys.set_operations(delete_after_done_hours=0)
        self._deployed()

    def pause(self, name: str) -> None:
        self._deploys.paused.add(name)
        self._deployed()

    def resume(self, name: str) -> None:
        self._deploys.paused.discard(name)
        self._deployed()

    def outage(self, call: str, seconds: float) -> None:
        """Every call of that name fails for that long."""
        self._require_no_race_yet()
        self._moves.outages[call] = self.now + seconds

    def list_in_pages_of(self, size: int) -> None:
        self.s3._page = size
        self._deployed()

    def refuse_markers_that_have_gone(self) -> None:
        """The sweep must not count on S3's listing on from a version that has been deleted."""
        self.s3.checks_markers = True
        self._deployed()

    def let_scans_lag(self) -> None:
        """From now on, a scan that is not consistent shows the rows as they are at this moment."""
        self.tables.lagging = DynamoDB()
        self.tables.lagging.tables.update({k: dict(x) for k, x in self.tables.tables.items()})
        self._deployed()

    def _deployed(self) -> None:
        self._require_no_race_yet()
        deploys = self._deploys
        self._events.rules = deploys.rules()
        self._moves.setups = {
            name: setup_for(config, deploys.covered_since[name])
            for name, config in self.configs.items()
            if name not in deploys.paused
        }
        self._world.forget()
        self._moves.forget()

    def _require_no_race_yet(self) -> None:
        if self._has_raced:
            raise TypeError("this is no part of a state, so it would pass from ending to ending")

    # What handlers, users and AWS do.

    def handler(self, consumer: str, version: str, *first: Act, then: Act = SUCCEED) -> None:
        """What its next calls do, and what every later one does."""
        self._handlers.script(consumer, version, (*first, then))

    def upload(self, key: str = KEY, type: str | None = "auto", *, event: bool = True) -> str:
        return self.finish_upload(self.start_upload(key, type), event=event)

    def start_upload(self, key: str = KEY, type: str | None = "auto") -> str:
        """A multipart upload, which takes its place among the key's versions now."""
        tags = f"claim-type={type}" if type else ""
        version = "v" + self.s3.create_multipart_upload(BUCKET, key, Tagging=tags)["UploadId"][1:]
        started = datetime.fromtimestamp(int(self.now), UTC)
        self.checks[version] = Check(BUCKET, key, version, len(version), started)
        return version

    def finish_upload(self, version: str, *, event: bool = True) -> str:
        """Returns its id, which is `null` while versioning is suspended."""
        check = self.checks[version]
        upload = {"Bucket": BUCKET, "Key": check.key, "UploadId": f"u{version[1:]}"}
        part = {"PartNumber": 1} | self.s3.upload_part(1, version.encode(), **upload)
        id = self.s3.complete_multipart_upload({"Parts": [part]}, **upload)["VersionId"]
        if id != version:
            check = self.checks[id] = Check(BUCKET, check.key, id, check.size, check.time)
            del self.checks[version]
        self._world.lines.append(
            f"{check.key} {id} is uploaded{'' if event else ', with no event'}"
        )
        if event:
            detail = json.dumps(json.loads(check.to_body())["detail"])
            entry = {"Source": "aws.s3", "DetailType": "Object Created", "Detail": detail}
            self._events.put_events([entry])
        return id

    def _carry(self, consumer: str, body: str) -> None:
        detail = json.loads(body)["detail"]
        config = self.configs[consumer]
        if config.folder or config.covers(detail.get("key") or detail["object"]["key"]):
            self.sqs.send_message(consumer, body)

    def send_check(self, consumer: str, version: str) -> None:
        """A duplicate of its event, or one that comes late."""
        self.sqs.send_message(consumer, self.checks[version].to_body())

    def set_tag(self, version: str, type: str) -> None:
        self.s3.buckets[BUCKET][self.checks[version].identity].tags["claim-type"] = type

    def delete(self, key: str = KEY, version: str = "") -> str:
        """As S3 does. Without a version, it adds a delete marker and returns that one's id."""
        self._world.lines.append(f"{key} {version or 'is given a marker, and so'} is deleted")
        return str(self.s3.delete_object(BUCKET, key, version).get("VersionId", ""))

    def write(self, content: str, type: str = "auto", *, key: str = KEY, event: bool = True) -> str:
        """An upload whose bytes are chosen, so that they can come again."""
        tags = f"claim-type={type}"
        version = self.s3.put_object(BUCKET, key, content, Tagging=tags)["VersionId"]
        uploaded = datetime.fromtimestamp(int(self.now), UTC)
        self.checks[version] = Check(BUCKET, key, version, len(content), uploaded)
        self._world.lines.append(f"{key} {version} is uploaded, and holds {content}")
        if event:
            self._send_event("Object Created", key, version, size=len(content))
        return version

    def remove(self, version: str = "", key: str = KEY) -> str:
        """For a mirror or a folder: `delete`, with its event."""
        marker = self.delete(key, version)
        self._send_event("Object Deleted", key, version or marker)
        return marker

    def retag(self, version: str, type: str) -> None:
        """For a mirror: `set_tag`, with its event."""
        self.set_tag(version, type)
        self._send_event("Object Tags Added", KEY, version)

    def _send_event(self, kind: str, key: str, version: str, **more: int) -> None:
        detail = {"bucket": {"name": BUCKET}, "object": {"key": key, "version-id": version} | more}
        entry = {"Source": "aws.s3", "DetailType": kind, "Detail": json.dumps(detail)}
        self._events.put_events([entry])

    def redrive_in_the_console(self, consumer: str) -> None:
        """SQS moves each letter with its attributes, and knows of no ledger."""
        letters = self.sqs.queues[f"{consumer}-dlq"]
        for letter in letters.values():
            self.sqs.send_message(consumer, letter.body, letter.attributes)
        letters.clear()

    def meanwhile(self, action: Callable[..., object], **arguments: str) -> None:
        """Leaves one of the methods above to the race, at any moment before the clock moves."""
        self._start("a user", lambda: actors.call("user", action.__name__, **arguments))

    def _start(self, name: str, work: Callable[[], object]) -> None:
        actor = self._moves.new_actor(work, Who(name), self.now)
        self._state = self._state._replace(others=(*self._state.others, actor))

    # Time.

    @property
    def now(self) -> float:
        return self._world.now

    def settle(self, seconds: float = math.inf) -> None:
        """Lets everything run in the plain order, until it has ended or for that long."""
        self._arrive(follow(self._moves, self._set_out(seconds)))

    def settle_until_a_handler_runs(self) -> None:
        """For a handler whose act takes time."""
        for _ in range(3600):
            self.settle(1)
            if any(each.step.in_handler for each in self._state.others):
                return
        raise Violation("no handler was called for an hour")

    def pass_days(self, days: float) -> None:
        """With no sweep. Messages and rows expire, but no lifecycle rule is applied."""
        self.settle(days * DAY)
        self.sqs.expire(self.now)
        self.tables.expire(self.now)

    def race(
        self, seconds: float = math.inf, faulty: Sequence[str] = ALL_SERVICES
    ) -> Iterator[None]:
        """As `settle`, but through every schedule, from every order of the checks that came at the
        same moment. The loop's body is run on each different state that a schedule ends in."""
        self._require_no_race_yet()
        self._has_raced, moves = True, self._moves
        moves.faulty = faulty
        first = self._set_out(seconds)
        starts = dict[State, None]()
        for order in permutations(range(self.sqs.count_checks())):
            self._world.load(first.parts, first.now)
            self.sqs.reorder_checks(order)
            starts[first._replace(parts=self._world.save())] = None
        # A delivery never writes to the payloads' bucket, but a command or a user may.
        racing = True, all(each.step.who.token for each in first.others), moves.until
        moves.is_a_race, moves.bucket_is_constant, moves.until = racing
        for ending in self._search.endings_from(moves, list(starts)):
            moves.is_a_race = moves.bucket_is_constant = False
            self._arrive(ending)
            yield
            moves.is_a_race, moves.bucket_is_constant, moves.until = racing

    def _set_out(self, seconds: float) -> State:
        world = self._world
        if self._moves.trace is not None:
            self._moves.trace += [told(self.now, "", line) for line in world.lines]
        world.lines = []
        self._moves.until = self.now + seconds
        return self._state._replace(now=self.now, parts=world.save())

    def _arrive(self, state: State) -> None:
        until, self._state = self._moves.until, state
        self._world.load(state.parts, state.now if until == math.inf else until)

    # What has happened, from the record and the stand-ins.

    @property
    def had_a_fault(self) -> bool:
        return self._state.had_a_fault

    @property
    def lost_a_worker(self) -> bool:
        """Whether the race's fault was that someone died or froze."""
        return self._state.lost_a_worker

    @property
    def overlapped(self) -> bool:
        """Whether a handler ever ran beside another of the same version or, if its consumer keeps
        order, of any version. One that froze does not count."""
        return self._state.overlapped

    def calls(self, consumer: str, version: str | None = None) -> list[Called]:
        return [x for x in self._handlers.calls.get(consumer, ()) if version in (None, x.version)]

    def ran(self, consumer: str) -> list[str]:
        """The version of each call, in the order of their effects."""
        return [each.version for each in self.calls(consumer)]

    def mirrored(self, consumer: str) -> list[str | None]:
        """What each of a mirror's calls wrote, in the order of effects. None is a deletion."""
        return [each.content for each in self.calls(consumer)]

    def content(self) -> str | None:
        """What `KEY` holds now."""
        own = (each for each in self.s3.buckets[BUCKET].values() if each.key == KEY)
        newest = max(own, key=lambda each: each.number, default=None)
        return newest.body.decode() if newest and not newest.is_marker else None

    def commits(self, consumer: str, version: str) -> list[Any]:
        return list(self.record.commits.get((consumer, version), ()))

    def row(self, consumer: str, version: str) -> dict[str, Any]:
        """As DynamoDB holds it."""
        return self.tables.tables[consumer].get(self.checks[version].identity, {})

    def state(self, consumer: str, version: str) -> str | None:
        return text(self.row(consumer, version), "state")

    def letters(self, consumer: str) -> dict[str, str]:
        """The reason of each version's last letter, which is `moved` if SQS made it."""
        return {
            version_in(x.body): "moved" if x.moved_from else x.attributes["reason"]["StringValue"]
            for x in self.sqs.queues[f"{consumer}-dlq"].values()
        }

    def queued(self, consumer: str) -> list[str]:
        return [version_in(each.body) for each in self.sqs.queues[consumer].values()]

    def is_stored(self, version: str) -> bool:
        return self.checks[version].identity in self.s3.buckets[BUCKET]
