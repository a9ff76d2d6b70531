import json
import subprocess
import sys
import time

import pytest

from claimcheck import ClaimCheckError, consumer
from tests.support.rig import lambda_context


def test_a_claim_is_processed_once_however_often_its_event_comes(rig, reader):
    event = rig.put(b"hello")
    assert [rig.deliver(reader, event) for _ in range(3)] == [True] * 3
    assert reader.seen == [b"hello"]
    row = rig.row(event)
    assert (row.state, row.attempts, row.integrity) == ("done", 1, "sha256")
    assert row.result == {"bytes": 5}


@pytest.mark.parametrize(
    ("versions", "seen"), [("ordered", [b"first", b"third"]), ("unordered", [b"third", b"first"])]
)
def test_each_version_of_a_key_has_its_own_bytes_and_tags_in_any_order(rig, reader, versions, seen):
    rig.configure(versions=versions)
    events = [rig.put(b"first"), rig.put(b"second", tags="claim-type=home"), rig.put(b"third")]
    rig.s3.delete_object(Bucket="payloads", Key="claims/a.zip")
    for event in reversed(events):
        rig.deliver(reader, event)
    rig.drain(reader)
    assert reader.seen == seen
    assert [rig.row(event).state for event in events] == ["done", "skipped", "done"]


def test_keys_are_used_exactly_as_given(rig, reader):
    keys = ["a+b.zip", "a b.zip", "a%2Bb.zip", "เคลม.zip", "k" * 1024]
    for event in [rig.put(key.encode(), key=key) for key in keys]:
        rig.deliver(reader, event)
    assert reader.seen == [key.encode() for key in keys]


@pytest.mark.parametrize("key", ["claims/folder/", "elsewhere/a.zip"])
def test_folder_markers_and_other_prefixes_start_nothing(rig, reader, key):
    rig.configure(prefix="claims/")
    assert rig.deliver(reader, rig.put(b"", key=key))
    assert rig.calls == []


def test_a_claim_describes_its_version_and_downloads_nothing_unasked(rig):
    event = rig.put(b"12345", tags="claim-type=%20Auto&team=north", Metadata={"source": "app"})

    @consumer
    def handler(claim):
        names = ["bucket", "key", "version_id", "size", "type", "tags", "metadata"]
        return {name: getattr(claim, name) for name in names}

    rig.deliver(handler, event)
    assert rig.row(event).result == {
        "bucket": "payloads",
        "key": "claims/a.zip",
        "version_id": event["detail"]["object"]["version-id"],
        "size": 5,
        "type": "auto",
        "tags": {"claim-type": " Auto", "team": "north"},
        "metadata": {"source": "app"},
    }
    assert "GetObject" not in rig.calls
    assert rig.row(event).integrity is None


def test_the_idempotency_key_is_stable_for_a_version_and_differs_between_them(rig):
    keys = []
    handler = consumer(lambda claim: keys.append(claim.idempotency_key))
    first, second = rig.put(), rig.put()
    rig.deliver(handler, first)
    rig.restart(first)
    rig.deliver(handler, first)
    rig.deliver(handler, second)
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("tags", "metadata"),
    [
        ("Claim-Type=AUTO", {}),
        ("claim_type=auto", {}),
        ("claimType=auto", {}),
        ("%20claim-type%20=%20auto%20", {}),
        ("claim-type=auto&ClaimType=Auto", {}),
        ("claim-type=auto", {"claim-type": "home"}),
        (None, {"claim-type": "auto"}),
        ("claim-type=", {"claim_type": "Auto"}),
    ],
)
def test_the_type_is_found_however_it_is_spelled(rig, reader, tags, metadata):
    event = rig.put(tags=tags, Metadata=metadata)
    rig.deliver(reader, event)
    assert rig.row(event).state == "done"


@pytest.mark.parametrize("tags", [None, "claim-type=atuo", "claim-type=auto&claimType=home"])
def test_a_consumer_without_types_takes_everything_at_once(rig, reader, tags):
    rig.configure(types=None)
    assert rig.deliver(reader, rig.put(tags=tags))
    assert reader.seen == [b"payload"]


def test_a_late_tag_is_waited_for_without_spending_attempts(rig, reader):
    rig.configure(max_attempts=1)
    event = rig.put(tags=None, age=100)
    assert [rig.deliver(reader, event) for _ in range(4)] == [False] * 4
    assert rig.waits == [20] * 4
    assert (rig.row(event).state, rig.row(event).attempts) == ("retrying", 0)
    tag_set = {"TagSet": [{"Key": "claim-type", "Value": "auto"}]}
    rig.s3.put_object_tagging(**rig.check(event).address, Tagging=tag_set)
    assert rig.deliver(reader, event)
    assert (rig.row(event).state, rig.row(event).attempts) == ("done", 1)


@pytest.mark.parametrize(
    ("versions", "listing"), [("ordered", ["ListObjectVersions"]), ("unordered", [])]
)
def test_calls_a_delivery(rig, reader, versions, listing):
    rig.configure(versions=versions)
    event, tags = rig.put(), ["GetObjectTagging", *listing]
    rig.deliver(reader, event)
    assert sorted(rig.calls) == ["GetObject", *tags, "UpdateItem", "UpdateItem"]
    rig.deliver(reader, event)
    assert sorted(rig.calls) == [*tags, "UpdateItem"]
    rig.deliver(reader, rig.put(key="claims/b.zip", tags="claim-type=home"))
    assert sorted(rig.calls) == [*tags, "UpdateItem", "UpdateItem"]
    rig.deliver(reader, rig.put(key="claims/c.zip", tags=None, Metadata={"claim-type": "auto"}))
    assert (len(rig.calls), rig.calls.count("HeadObject")) == (5 + len(listing), 1)


def test_a_row_is_versioned_and_expires_after_its_payload(rig, reader):
    rig.deliver(reader, rig.put())
    (item,) = rig.dynamodb.scan(TableName="ledger")["Items"]
    assert item["format"] == {"N": "2"}
    assert (int(item["expires_at"]["N"]) - time.time()) / 86_400 == pytest.approx(60, abs=0.1)


def test_logs_follow_a_claim_and_metrics_count_outcomes(rig, reader, capsys):
    event = rig.put()
    rig.deliver(reader, event)
    rig.deliver(reader, event)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    logs = [line for line in lines if "_aws" not in line]
    assert [line.get("outcome") for line in logs] == [None, "done", "duplicate"]
    assert {(line["key"], line["version_id"]) for line in logs} == {
        ("claims/a.zip", rig.check(event).version_id)
    }
    metrics = [line for line in lines if "_aws" in line]
    assert [(line.get("Done"), line.get("Duplicate")) for line in metrics] == [
        ([1], None),
        (None, [1]),
    ]
    (declared,) = metrics[0]["_aws"]["CloudWatchMetrics"]
    assert (declared["Namespace"], declared["Dimensions"]) == ("ClaimCheck", [["service"]])
    assert metrics[0]["service"] == "app-test-reader"


def test_a_handler_called_outside_a_stack_says_how_to_run_it(reader):
    with pytest.raises(ClaimCheckError, match=r"claimcheck\.testing"):
        reader({"Records": []}, lambda_context())


def test_importing_the_package_loads_no_botocore_cli_cdk_or_imaging():
    heavy = "{'typer', 'rich', 'aws_cdk', 'jsii', 'PIL', 'ministack', 'stacks', 'botocore'}"
    code = f"import sys, claimcheck.testing; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.slow
@pytest.mark.usefixtures("moto")
def test_botocore_and_moto_take_every_request_of_a_claims_life(rig, deployment, reader):
    """The stand-ins know no reserved word, and put nothing on a wire."""
    event = rig.put(tags="claim-type=atuo")
    assert rig.deliver(reader, event)
    assert rig.reasons() == ["unknown_type"]
    rig.cli("tag", "a", "--type=auto")
    assert not rig.deliver(consumer(lambda claim: 1 / 0), event)
    rig.end_lease(event)
    assert rig.deliver(consumer(lambda claim: claim.copy_to_output("copy")), event)
    assert [each["state"] for each in rig.cli("list", "--json").items] == ["done"]
    rig.cli("replay", "a", "--consumer=reader")
    rig.end_lease(event)
    assert rig.deliver(reader, event)
    rig.cli("erase", "a", "--yes")
    assert (reader.seen, rig.row(event).state) == ([b"payload"], "erased")
