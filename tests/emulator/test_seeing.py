"""`list` and `logs` on a deployed stage, under the operator's policy."""

import time

from tests.support.stage import Stage, eventually


def test_info_says_whether_the_alarms_reach_anybody(stage, host):
    assert stage.cli("info", "--json").json["alarm_problem"] is None
    silent = Stage(host, "diamond").cli("info", "--json", expect=None).json
    assert silent["alarm_problem"].startswith("The alarms reach nobody. Set alarm_email")


def test_a_failed_claim_is_listed_and_its_log_is_found(stage):
    key = 'probe/see "this" ไทย [1]'
    stage.put(key, b"reject")
    stage.settled(key, "probe")
    try:
        failed = stage.cli("list", "--state=dead", "--since=1h", "--json").items
        assert (key, "probe") in [(x["key"], x["consumer"]) for x in failed]
        lines = eventually(lambda: stage.cli("logs", key, "--consumer=probe", "--json").items)
        assert [x["message"] for x in lines[:2]] == ["handler started", "delivery ended"]
        assert lines[1]["fields"]["reason"] == "rejected"
    finally:
        stage.cli("dlq", "discard", key, "--yes")


def test_a_crashed_claims_log_ends_with_lambdas_report(stage):
    def crashes():
        lines = stage.cli("logs", "crash/always", "--json").items
        return [x for x in lines if x["message"].startswith("REPORT")]

    assert eventually(crashes)[0]["consumer"] == "crasher"


def test_log_events_have_ids_and_come_in_pages(stage):
    logs, where = stage.client("logs"), {"logGroupName": "paged", "logStreamName": "one"}
    logs.create_log_group(logGroupName="paged")
    logs.create_log_stream(**where)
    now = int(time.time() * 1000)
    logs.put_log_events(**where, logEvents=[{"timestamp": now, "message": x} for x in "aab"])
    pages = list(logs.get_paginator("filter_log_events").paginate(logGroupName="paged", limit=2))
    assert [[x["message"] for x in page["events"]] for page in pages] == [["a", "a"], ["b"]]
    assert len({x["eventId"] for page in pages for x in page["events"]}) == 3
