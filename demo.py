"""The demo's story. Every line of it is read back from the deployed system."""

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claimcheck.local.deploy import Report, deploy, run
from claimcheck.local.emulator import Emulator
from claimcheck.local.environment import without_aws
from claimcheck.model.errors import ClaimCheckError
from claimcheck.model.names import id_of
from claimcheck.ops import dlq
from claimcheck.ops.resend import replay, retag
from claimcheck.producer import Producer
from claimcheck.stage.deployment import DeployedConsumer, Deployment, new_session
from claimcheck.stage.names import find_version
from claimcheck.stage.queues import send_checks
from claimcheck.stage.status import Status, wait_for

ASSESSOR, ARCHIVE, REPORTER = "damage-assessment", "archive", "report"
PAGE = "report.html"
NAME, STAGE = "claimcheck", "demo"
PATIENCE_SECONDS = 120
IGNORED, NEWEST_LAST = "ignored as a duplicate", "ended on the newest"


@dataclass(frozen=True)
class Line:
    claim: str
    consumer: str
    expected: str
    seen: str
    note: str


def run_demo(app: Path, claim: Path | None, scratch: Path, report: Report) -> list[Line]:
    """Runs the demo, and returns its lines. Any page for the first claim is `scratch / PAGE`."""
    report("Making the sample claims")
    sample = [sys.executable, "-m", "functions.damage_assessment.sample"]
    small = scratch / "small.zip"
    run("making a claim", [*sample, str(small), "--small"], app, without_aws(os.environ))
    if claim is None:
        claim = scratch / "auto-1.zip"
        run("making a claim", [*sample, str(claim)], app, without_aws(os.environ))
    report("Starting the emulator")
    emulator = Emulator.start(scratch / "emulator", tied=True)
    try:
        deploy(emulator, app, {"name": NAME, "stage": STAGE, "stages": {STAGE: {}}}, report)
        with emulator.as_aws():
            return list(_Story(report).tell(claim, small, scratch / PAGE))
    finally:
        emulator.stop()


class _Story:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._deployment = Deployment(NAME, STAGE, new_session())

    def tell(self, claim: Path, small: Path, page: Path) -> Iterator[Line]:
        self._report("Uploading three claims and waiting for the consumers")
        producer = Producer(STAGE, name=NAME)
        auto = producer.upload(claim, type="auto", id="auto-1")
        producer.upload(small, type="home", id="home-1")
        # The producer API would refuse this type; any other S3 client lets it through.
        self._deployment.client("s3").put_object(
            Bucket=self._deployment.bucket,
            Key="claims/typo-1.zip",
            Body=small.read_bytes(),
            Tagging="claim-type=atuo",
        )
        label = f"{id_of(claim)} (auto, {auto.size / 1e6:.1f} MB)"
        expected = {ASSESSOR: "done", REPORTER: "done", ARCHIVE: "done"}
        yield from self._outcomes("auto-1", label, expected)
        if (reported := self._wait("auto-1")[REPORTER]).state == "done":
            page.write_bytes(self._output(reported))
        expected = {ASSESSOR: "skipped", REPORTER: "skipped", ARCHIVE: "done"}
        yield from self._outcomes("home-1", "home-1 (home)", expected)

        self._report("Sending the first claim's event again")
        for consumer in map(self._deployment.consumer, (ASSESSOR, ARCHIVE)):
            yield self._repeat(f"{id_of(claim)}, event repeated", consumer)

        self._report("Reading the dead letter, then correcting its tag")
        label = "typo-1 (tagged atuo)"
        self._wait("typo-1")
        letters = self._letters()
        seen = ", ".join(f"dead: {letter.reason}" for letter in letters) or "no letter"
        note = "; ".join(letter.detail for letter in letters)
        yield Line(label, ASSESSOR, "dead: unknown_type", seen, note)
        retag(
            self._deployment, find_version(self._deployment, "typo-1").check, "auto", self._report
        )
        label = "claimcheck tag typo-1 --type auto"
        yield from self._outcomes("typo-1", label, {ASSESSOR: "done", REPORTER: "done"})
        yield Line(label, ASSESSOR, "0 letters left", f"{len(self._letters())} letters left", "")

        self._report("Overwriting a claim, then replaying its older version")
        older, newer = (producer.upload(small, type="auto", id="auto-2") for _ in range(2))
        names = {str(older.version_id): "older", str(newer.version_id): "newer"}
        yield self._order("auto-2, uploaded twice", names, runs=2)
        check = find_version(self._deployment, "auto-2", older.version_id).check
        replay(self._deployment, self._deployment.consumer(ASSESSOR), [check], self._report)
        yield self._order("auto-2, older one replayed", names, runs=4)

    def _order(self, label: str, names: dict[str, str], runs: int) -> Line:
        """Reports the order in which the versions ran. `names` holds a word for each version id."""
        lines = self._logged(self._deployment.consumer(ASSESSOR), "auto-2", runs, only="done")
        ran = [names[line["version_id"]] for line in lines]
        seen = NEWEST_LAST if ran[-1] == "newer" else "ended on the older"
        return Line(label, ASSESSOR, NEWEST_LAST, seen, f"it ran: {', '.join(ran)}")

    def _wait(self, claim: str) -> dict[str, Status]:
        check = find_version(self._deployment, claim).check
        found = wait_for(self._deployment, [(check.key, check.version_id)], PATIENCE_SECONDS)
        return {str(each.consumer): each for each in found}

    def _outcomes(self, claim: str, label: str, expected: dict[str, str]) -> Iterator[Line]:
        found = self._wait(claim)
        for consumer, state in expected.items():
            yield Line(label, consumer, state, found[consumer].state, self._note(found[consumer]))

    def _repeat(self, label: str, consumer: DeployedConsumer) -> Line:
        check = find_version(self._deployment, "auto-1").check
        before = self._deliveries(consumer, check.version_id, at_least=1)
        send_checks(self._deployment.client("sqs"), consumer, [check.to_body()])
        after = self._deliveries(consumer, check.version_id, at_least=len(before) + 1)
        seen = IGNORED if after[-1] == "duplicate" else after[-1]
        note = f"its log: {', then '.join(after)}"
        return Line(label, consumer.name, IGNORED, seen, note)

    def _deliveries(self, consumer: DeployedConsumer, version_id: str, at_least: int) -> list[str]:
        return [line["outcome"] for line in self._logged(consumer, version_id, at_least)]

    def _logged(
        self, consumer: DeployedConsumer, text: str, at_least: int, only: str | None = None
    ) -> list[dict[str, Any]]:
        """The outcomes in the log that mention `text`, oldest first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            events = self._deployment.client("logs").filter_log_events(
                logGroupName=consumer.log_group, filterPattern=f'"{text}"'
            )["events"]
            lines: list[dict[str, Any]] = [json.loads(event["message"]) for event in events]
            found = [x for x in lines if "outcome" in x and only in (None, x["outcome"])]
            if len(found) >= at_least:
                return sorted(found, key=lambda line: line["timestamp"])
            time.sleep(0.2)
        raise ClaimCheckError(f"{consumer.name} logged fewer than {at_least} deliveries of {text}")

    def _letters(self) -> list[dlq.LetterReport]:
        consumer = self._deployment.consumer(ASSESSOR)
        selection = dlq.Selection(claim="typo-1")
        return dlq.list_letters(self._deployment, consumer, selection, self._report)[0]

    def _output(self, status: Status) -> bytes:
        stored = self._deployment.client("s3").get_object(
            Bucket=self._deployment.consumer(str(status.consumer)).config.output_bucket,
            Key=status.result["output_key"],
        )
        return bytes(stored["Body"].read())

    def _note(self, status: Status) -> str:
        if status.state == "skipped":
            return "nothing was assessed" if status.consumer == REPORTER else "not its type"
        if status.state == "waiting":
            return f"for {ASSESSOR}"
        if status.state != "done":
            return f"{status.reason}: {status.detail}"
        if status.consumer == ARCHIVE:
            return f"archived, verified by {status.integrity}"
        if status.consumer == REPORTER:
            return f"wrote the adjuster's page, {len(self._output(status)) / 1e3:.0f} kB"
        document = json.loads(self._output(status))
        codes = ", ".join(dict.fromkeys(each["code"] for each in document["findings"]))
        note = f"assessed: {document['verdict']}, {document['usable_photos']} usable photos"
        return f"{note}; findings: {codes}" if codes else note
