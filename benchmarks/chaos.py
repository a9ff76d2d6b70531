"""Sends uploads through the emulator under faults, then audits them from the bucket's listing."""

import argparse
import hashlib
import json
import random
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from benchmarks.staging import staged
from claimcheck.model.checks import Check
from claimcheck.ops.resend import replay
from claimcheck.ops.scan import scan
from claimcheck.s3.versions import listing, versions
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.queues import depth, send_checks
from tests.support.isolation import isolate

SWITCH, JOURNAL = "faults-on", "journal.jsonl"  # in the emulator's folder, for faulty_server
LIMITS = "timeout_seconds=5, max_payload_bytes=1000, max_concurrency=3"
CONSUMERS = [
    f'"worker", code="functions/worker", types=["auto"], {LIMITS}',
    f'"archive", code="functions/archive", output=True, {LIMITS}',
    f'"joiner", code="functions/joiner", after=["worker", "archive"], {LIMITS}',
]
SETTINGS = {"retry_base_seconds": 1, "retry_max_seconds": 2, "tag_wait_seconds": 5}
# In every 50 uploads. The last five kinds are poison.
MIX = {"healthy": 36, "home": 8, "killed": 1}
MIX |= dict.fromkeys(["rejected", "failing", "corrupt", "mistyped", "untagged"], 1)
TAGS = {"home": "claim-type=home", "mistyped": "claim-type=atuo", "untagged": ""}
FAULTS = (
    "lost",
    "committed twice",
    "healthy but dead-lettered",
    "letters without a reason",
    "wrong",
    "behind its upstreams",
)


def expected(consumer: str, kind: str) -> str:
    if consumer == "joiner":  # it writes no row unless both upstreams are done
        return "done" if expected("worker", kind) == "done" else "pending"
    if consumer == "archive":
        return "dead" if kind == "corrupt" else "done"
    return {"healthy": "done", "killed": "done", "home": "skipped"}.get(kind, "dead")


def send(deployment: Deployment, uploads: int, seed: int) -> dict[str, str]:
    """Returns each version's payload. One upload in ten overwrites, and one in five repeats."""
    chance = random.Random(seed)
    pattern = [kind for kind, share in MIX.items() for _ in range(share)]
    kinds = [pattern[-1 - number % len(pattern)] for number in range(uploads)]
    chance.shuffle(kinds)
    repeated = set(chance.sample(range(uploads), uploads // 5))
    s3, sqs, consumers = deployment.client("s3"), deployment.client("sqs"), deployment.consumers
    bucket = deployment.bucket

    def upload(number: int) -> tuple[str, str]:
        kind, key = kinds[number], f"claims/{number - (number % 10 == 1)}.zip"
        text = f"{kind} {number}"
        digest = hashlib.sha256(b"other" if kind == "corrupt" else text.encode()).hexdigest()
        version = s3.put_object(
            Bucket=bucket,
            Key=key,
            Body=text.encode(),
            Tagging=TAGS.get(kind, "claim-type=auto"),
            Metadata={"sha256": digest},
        )["VersionId"]
        for consumer in consumers if number in repeated else []:
            check = Check(bucket, key, version, len(text), datetime.now(UTC))
            send_checks(sqs, consumer, [check.to_body()])
        return version, text

    with ThreadPoolExecutor(2) as pool:
        return dict(pool.map(upload, range(uploads)))


def replay_some(deployment: Deployment, payloads: dict[str, str]) -> set[str]:
    """Replays `worker` on one healthy version in ten. Returns their ids."""
    stored = [each.check for each in versions(deployment.client("s3"), deployment.bucket)]
    chosen = [each for each in stored if payloads[each.version_id].startswith("healthy")][::10]
    replay(deployment, deployment.consumer("worker"), chosen, print)
    return {each.version_id for each in chosen}


def drain(deployment: Deployment, patience: float) -> None:
    deadline, quiet = time.monotonic() + patience, 0
    while quiet < 3 and time.monotonic() < deadline:
        queues = (each.config.queue_url for each in deployment.consumers)
        left = sum(depth(deployment.client("sqs"), url).total for url in queues)
        quiet = 0 if left else quiet + 1
        time.sleep(0.5)


def audit(
    deployment: Deployment, payloads: dict[str, str], replayed: set[str], journal: list[Any]
) -> Counter[str]:
    pages = listing(deployment.client("s3"), deployment.bucket)
    stored = [(each["Key"], each["VersionId"]) for page in pages for each in page["Versions"]]
    oldest = dict(stored)  # the listing gives a key's versions newest first
    revisions = defaultdict(set)
    for entry in journal:
        if "commit" in entry:
            revisions[tuple(entry["commit"])].add(entry["revision"])
    found = Counter(dict.fromkeys(FAULTS, 0) | {"versions": len(stored)})
    found["lost"] += len(payloads.keys() - {version for _, version in stored})
    rows = {each.name: each.ledger.rows(stored) for each in deployment.consumers}
    for consumer in deployment.consumers:
        with scan(deployment.client("sqs"), consumer.config, print) as scanned:
            letters = list(scanned.letters.values())
        lettered = {letter.check.version_id for letter in letters if letter.check}
        found["letters"] += len(letters)
        # With no `reason` attribute, a letter is read as the redrive policy's.
        found["letters without a reason"] += sum(x.reason == "receives_exhausted" for x in letters)
        for (key, version), row in rows[consumer.name].items():
            wanted = expected(consumer.name, payloads[version].split()[0])
            commits = len(revisions[consumer.config.table, version])
            final = row.state in ("done", "skipped")
            if wanted == "pending":
                found["wrong"] += row.state != wanted
                continue
            if upstreams := {name: rows[name][key, version] for name in consumer.config.after}:
                last = {name: each.result for name, each in upstreams.items()}
                found["behind its upstreams"] += row.result != last
            found[row.state] += 1
            found["lost"] += not final and version not in lettered
            again = int(version in replayed and consumer.name != "archive")
            if version != oldest[key]:
                # It runs again after an older one ran out of turn, and so does the step after it.
                again = sum(each.run.number - 1 for each in (row, *upstreams.values()))
                found["run again for order"] += row.run.number - 1 > (
                    version in replayed and consumer.name == "worker"
                )
            found["committed twice"] += commits > 1 + again
            if wanted != "dead" and version in lettered:
                found["healthy but dead-lettered"] += 1
                print(f"{consumer.name} has a letter for {key}: {row.reason}, {row.detail}")
            mixed_up = isinstance(row.result, list) and row.result[0] != payloads[version]
            found["wrong"] += final and (row.state != wanted or mixed_up or commits == 0)
    return found


def run(uploads: int, seed: int) -> dict[str, int]:
    with staged(CONSUMERS, SETTINGS, "benchmarks.faulty_server") as (emulator, deployment):
        started = time.monotonic()
        (emulator.folder / SWITCH).touch()
        payloads = send(deployment, uploads, seed)
        drain(deployment, patience=300 + uploads)
        replayed = replay_some(deployment, payloads)
        drain(deployment, patience=300 + uploads)
        journal = [json.loads(x) for x in (emulator.folder / JOURNAL).read_text().splitlines()]
        found = audit(deployment, payloads, replayed, journal)
        found["replayed"] = len(replayed)
        found["workers killed"] = len(list((emulator.folder / "tmp").glob("?" * 64)))
        found.update(f"{x['service']} calls failed" for x in journal if "fault" in x)
        return dict(found) | {"seconds": round(time.monotonic() - started)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--uploads", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1, help="fixes the uploads, not the timing")
    arguments = parser.parse_args()
    isolate()
    print(f"Deploying, then sending {arguments.uploads:,} uploads under faults.", flush=True)
    figures = run(arguments.uploads, arguments.seed)
    for name, figure in figures.items():
        print(f"{figure:>7,}  {name}")
    sys.exit(any(figures[name] for name in FAULTS))
