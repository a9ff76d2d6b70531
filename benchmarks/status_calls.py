"""What a warm `Stage.status` of an exact key asks of AWS, and whether those calls overlap."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import boto3

from benchmarks.measuring import Row, timed
from benchmarks.staging import NAME, staged
from claimcheck.client import Stage

CONSUMERS, ROUNDS, LATENCY_SECONDS, KEY = 3, 9, 0.1, "claims/march.csv"


def rows() -> Iterator[Row]:
    consumers = [f'"c{number}", code="functions/worker"' for number in range(CONSUMERS)]
    calls: list[tuple[str, float, float]] = []  # the operation, its start and its end

    def begin(context: dict[str, Any], **_: object) -> None:
        context["began"] = time.perf_counter()
        time.sleep(LATENCY_SECONDS)

    def end(context: dict[str, Any], model: Any, **_: object) -> None:
        calls.append((model.name, context["began"], time.perf_counter()))

    with staged(consumers, {}) as (_, deployment):
        tag = f"claim-type={deployment.types[0]}" if deployment.types else ""
        deployment.client("s3").put_object(
            Bucket=deployment.bucket, Key=KEY, Body=b"a", Tagging=tag
        )
        session = boto3.Session()
        session.events.register("before-call", begin)
        session.events.register("after-call", end)
        stage = Stage(name=NAME, session=session)
        assert [each.state for each in stage.wait(KEY)] == ["done"] * CONSUMERS
        counts, in_turn, seconds = Counter[str](), 0, []
        for _ in range(ROUNDS):
            calls.clear()
            seconds.append(timed(lambda: stage.status(KEY))())
            counts |= Counter(name for name, _, _ in calls)  # the most in any round
            first_end = min(ended for _, _, ended in calls)
            in_turn = max(in_turn, sum(began > first_end for _, began, _ in calls))
    what = f"A warm status, {CONSUMERS} consumers"
    yield Row(f"{what}: listings", "", counts.pop("ListObjectVersions"), at_most=1)
    yield Row(f"{what}: other calls", "", counts.total(), at_most=CONSUMERS)
    yield Row(f"{what}: calls begun after one ended", "", in_turn, at_most=0)
    what += f", {LATENCY_SECONDS * 1000:.0f} ms a call"
    yield Row(what, "ms", statistics.median(seconds) * 1000)
