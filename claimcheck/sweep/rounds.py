"""What a sweep does next. Step Functions runs a round's tasks, and brings back what is left."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from aws_lambda_powertools import Logger
from botocore.exceptions import BotoCoreError
from botocore.exceptions import ConnectionError as BotoConnectionError

from claimcheck.model.config import SWEEP_RANGES, SWEEP_SECONDS
from claimcheck.s3.versions import first_key
from claimcheck.stage.deployment import DeployedConsumer, Deployment
from claimcheck.stage.queues import depth, is_paused
from claimcheck.stage.standings import DEFAULT_AGE_SECONDS
from claimcheck.sweep.letters import tend_letters
from claimcheck.sweep.ranges import cut_up
from claimcheck.sweep.repairs import Repairs
from claimcheck.sweep.scan import LedgerScan
from claimcheck.sweep.scope import DAY, ROTATION_DAYS, Bookmark, Scope, coverage_of
from claimcheck.sweep.tasks import Findings, Kind, Task
from claimcheck.sweep.walk import Walk

MAX_BACKLOG = 1000  # behind more checks than this, one that seems lost is probably just queued
_FIRST_SECONDS = 2  # a bucket that is walked in this time is not cut up
_SHORTEST_SECONDS = 15
_TASKS_A_RANGE = 3  # in a round, so that a range that ends early finds another piece to do
_SEGMENT_BYTES = 500 * 10**6
_MOST_STATE_BYTES = 150_000  # of the 256 KB that Step Functions carries
_MOST_SHARES = 7
_MOST_SEGMENTS = 16  # which read about half of a table's default quota, and leave it the rest
_ROWS_ROTATION_DAYS = 360  # a row whose version someone else has deleted only has to expire
Json = dict[str, Any]


@dataclass
class SweepState:
    """All that one round hands to the next, besides the tasks that it ran."""

    scope: Scope
    coverage: dict[str, str]  # of each consumer, as the sweep began
    ranges: int
    time_limit: float  # of any task
    kind: str = ""
    seconds: float = 0  # that each task of this round may take
    waiting: list[Task] = field(default_factory=list)
    found: Findings = field(default_factory=Findings)


def next_round(deployment: Deployment, event: Json) -> Json:
    """For a sweep's input, or for the last round with its `tasks` replaced by their replies.

    Its answer has `tasks`, with the `shared` input of each, or else it is what the sweep `found`.
    """
    progress = _resumed(event) if "progress" in event else _begun(deployment, event)
    left = []
    for reply in event["tasks"] if "progress" in event else []:
        progress.found.add(Findings(**reply["found"]))
        left += [] if (task := Task(**reply["task"])).finished else [task]
    tasks = _carried_on(deployment, progress, left)
    while not tasks and (kind := _kind_after(progress.kind)):
        tasks = _begin_with(deployment, progress, kind)
    if not tasks:
        _leave_bookmarks(deployment, progress)
        return {"found": asdict(progress.found), "older_than": progress.scope.older_than}
    most = _TASKS_A_RANGE * progress.ranges + _MOST_SEGMENTS
    own = asdict(progress) | {"waiting": [each.to_json() for each in tasks[most:]]}
    return {
        "progress": own,
        "shared": {"scope": own["scope"], "seconds": min(progress.seconds, progress.time_limit)},
        "ranges": progress.ranges,
        "tasks": [each.to_json() for each in tasks[:most]],
    }


def run_task(
    deployment: Deployment, logger: Logger, event: Json, seconds_left: float = math.inf
) -> Json:
    """Does at least one page of a task, and then goes on for its time.

    No deletion begins after `seconds_left`.
    """
    scope, task, found = Scope(**event["shared"]["scope"]), Task(**event["task"]), Findings()
    began = time.monotonic()
    repairs = Repairs(deployment, logger, scope, found)
    page: Callable[[Task], None]
    if task.kind == Kind.BUCKET:
        page = Walk(deployment, repairs, lambda: time.monotonic() > began + seconds_left).page
    elif task.name not in deployment.configs:  # a deploy has removed it
        page = _finish
    else:
        page = (
            LedgerScan(deployment, repairs).page
            if task.kind == Kind.LEDGER
            else partial(_letters, repairs)
        )
    page(task)
    while not task.finished and time.monotonic() < began + event["shared"]["seconds"]:
        page(task)
    return {"task": task.to_json(), "found": asdict(found)}


def run_here(deployment: Deployment, logger: Logger, **options: Any) -> Findings:
    """A whole sweep in this process, with its tasks one after another."""
    state = next_round(deployment, options)
    while "tasks" in state:
        events = ({"shared": state["shared"], "task": each} for each in state["tasks"])
        replies = [run_task(deployment, logger, each) for each in events]
        state = next_round(deployment, state | {"tasks": replies})
    return Findings(**state["found"])


def _finish(task: Task) -> None:
    task.finished = True


def _letters(repairs: Repairs, task: Task) -> None:
    consumer, age = repairs.deployment.consumer(task.name), repairs.scope.older_than
    unlettered, more = tend_letters(repairs.deployment, consumer, repairs.logger, age)
    task.finished = not more
    for row in unlettered:
        repairs.report("dead version has no letter", task.name, row)


def _begun(deployment: Deployment, options: Json) -> SweepState:
    consumers, everything = deployment.consumers, bool(options.get("everything"))
    scope = Scope(
        round(time.time(), 3),
        options.get("older_than", DEFAULT_AGE_SECONDS),
        everything=everything,
        held_back=list(_held_back(deployment)),
    )
    coverage = {each.name: coverage_of(each) for each in consumers}
    bookmarks = {each.name: Bookmark.of(each) for each in consumers if not each.config.intake}
    if left := [each for each in bookmarks.values() if each]:
        marked = Findings()
        for each in left:
            marked.add(Findings(marked=each.marked))
        is_the_same = all(x and x.coverage == coverage[name] for name, x in bookmarks.items())
        scope = replace(
            scope,
            last_began=min(each.began for each in left),
            is_full=everything or not is_the_same,
            marked=marked.marked,
        )
    ranges = max(1, min(SWEEP_RANGES, options.get("ranges", SWEEP_RANGES)))
    return SweepState(scope, coverage, ranges, options.get("time_limit", SWEEP_SECONDS))


def _resumed(event: Json) -> SweepState:
    own = event["progress"]
    waiting = [Task(**each) for each in own["waiting"]]
    parts = {"scope": Scope(**own["scope"]), "found": Findings(**own["found"]), "waiting": waiting}
    return SweepState(**own | parts)


def _held_back(deployment: Deployment) -> Iterator[str]:
    """Judged once, before the sweep's own checks have lengthened any queue."""
    reaches_lambda = True
    for consumer in (each for each in deployment.consumers if not each.config.intake):
        is_held = depth(deployment.client("sqs"), consumer.config.queue_url).visible > MAX_BACKLOG
        try:
            is_held = is_held or (reaches_lambda and is_paused(deployment, consumer))
        except BotoCoreError as error:
            # A VPC may have no way to Lambda's own API, and finding that out is slow.
            reaches_lambda = not isinstance(error, BotoConnectionError)
        if is_held:
            yield consumer.name


def _kind_after(kind: str) -> Kind | None:
    kinds = list(Kind)
    return next(iter(kinds[kinds.index(Kind(kind)) + 1 :] if kind else kinds), None)


def _begin_with(deployment: Deployment, progress: SweepState, kind: Kind) -> list[Task]:
    progress.kind, progress.seconds = kind, SWEEP_SECONDS
    if kind == Kind.LEDGER:
        return [task for each in deployment.consumers for task in _scans(each, progress.scope)]
    if kind == Kind.LETTERS:
        return [Task(kind, each.name) for each in deployment.consumers]
    # What the scans have marked is for this walk. What the walk marks is for the next sweep.
    progress.found.add(Findings(marked=progress.scope.marked))
    progress.scope = replace(progress.scope, marked=progress.found.marked)
    progress.found.marked, progress.seconds = "0", _FIRST_SECONDS
    return [Task(kind, prefix) for prefix in deployment.listed_prefixes]


def _scans(consumer: DeployedConsumer, scope: Scope) -> Iterator[Task]:
    """Yields the tasks that scan one ledger.

    Where rows do not expire by themselves, a share of them is also checked for a key that has gone,
    which the bucket cannot show. Each such row takes a listing.
    """
    config, size = consumer.config, consumer.ledger.size()
    segments = max(1, min(_MOST_SEGMENTS, math.ceil(size / _SEGMENT_BYTES)))
    days = ROTATION_DAYS if config.follows_content else _ROWS_ROTATION_DAYS
    rotates = config.follows_content or (
        config.keeps_rows and config.ledger_ttl_days and not config.intake
    )
    shares = scope.shares(days) if rotates else set()
    # Each share is a task, and the state must stay small. So only a mirror makes up for days with
    # no sweep. Any other consumer's missed share waits for its next turn.
    shares = shares if config.follows_content else shares & {int(scope.began // DAY) % days}
    takes_all = bool(rotates and (scope.everything or len(shares) > _MOST_SHARES))
    for segment in range(segments):
        yield Task(Kind.LEDGER, consumer.name, segment=segment, segments=segments)
        if takes_all:
            yield Task(
                Kind.LEDGER, consumer.name, segment=segment, segments=segments, every_row=True
            )
    for share in [] if takes_all else sorted(shares):
        pieces = segments if len(shares) == 1 else 1
        for segment in range(share * pieces, (share + 1) * pieces):
            yield Task(
                Kind.LEDGER, consumer.name, segment=segment, segments=days * pieces, every_row=True
            )


def _carried_on(deployment: Deployment, progress: SweepState, left: Sequence[Task]) -> list[Task]:
    tasks = [*left, *progress.waiting]
    if progress.kind != Kind.BUCKET or not tasks:
        return tasks
    # A round lasts as long as its slowest range, so it is short until most ranges have much to do.
    is_busy = 2 * len(tasks) > progress.ranges
    # Even then it grows a little, so that no spread of keys can fill the execution's history.
    longer = min(SWEEP_SECONDS, (2 if is_busy else 1.15) * progress.seconds)
    progress.seconds = max(_SHORTEST_SECONDS, longer)
    if len(tasks) == progress.ranges or (is_busy and len(tasks) > 2 * progress.ranges):
        return tasks
    asking = partial(first_key, deployment.client("s3"), deployment.bucket)
    # Each range comes back with a key of its own, and all of them have to fit into the state.
    each_takes = 3 * max(len(json.dumps(task.after)) for task in tasks) + 400
    wanted = min(_TASKS_A_RANGE * progress.ranges, _MOST_STATE_BYTES // each_takes)
    return cut_up(tasks, wanted, asking)


def _leave_bookmarks(deployment: Deployment, progress: SweepState) -> None:
    """A sweep that left more to time than the daily one does may not stand in for it."""
    if progress.scope.older_than > DEFAULT_AGE_SECONDS:
        return
    for consumer in deployment.consumers:
        # One that was added meanwhile has had no full pass.
        if (coverage := progress.coverage.get(consumer.name)) and not consumer.config.intake:
            Bookmark(progress.scope.began, coverage, progress.found.marked).leave_with(consumer)
