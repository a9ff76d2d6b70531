"""When the sweep deletes a payload, and every reason for it not to."""

import time
from contextlib import contextmanager
from unittest import mock

import pytest
from botocore.client import BaseClient

from claimcheck import Reject
from claimcheck.ledger.events import Seal
from claimcheck.ledger.table import Ledger
from tests.library.test_failures import Killed, raising
from tests.support.chain import Chain
from tests.support.rig import aws_error
from tests.support.sweeps import swept_by_the_handler


@pytest.fixture
def chain(rig, monkeypatch):
    monkeypatch.setenv("CLAIMCHECK_NAME", "app")
    monkeypatch.setenv("CLAIMCHECK_STAGE", "test")
    rig.operations["delete_after_done_hours"] = 0
    return Chain(rig, first=[], second=["first"])


def swept(**options):
    return swept_by_the_handler(**{"older_than": 0, "time_limit": 0} | options)


def kept(rig):
    listed = rig.s3.list_object_versions(Bucket="payloads").get("Versions", [])
    return [each["VersionId"] for each in listed]


def finished(chain, **options):
    event = chain.upload(**options)
    chain.flow()
    return event


@contextmanager
def before(operation, action, call=1):
    """Runs `action` just before the nth such call."""
    real, calls = BaseClient._make_api_call, []

    def watched(client, name, parameters):
        if name == operation:
            calls.append(name)
            if len(calls) == call:
                action()
        return real(client, name, parameters)

    with mock.patch.object(BaseClient, "_make_api_call", watched):
        yield
    assert len(calls) >= call


def later(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_a_finished_version_goes_and_its_rows_and_outputs_still_answer(rig, chain, tmp_path):
    event = finished(chain)
    assert (swept(), kept(rig)) == ({"unfinished": {}, "deleted": 1}, [])
    assert chain.deliver("first", event)
    chain.flow()
    assert (rig.letters(), chain.runs) == ([], {"first": 1, "second": 1})
    shown = [(x["state"], x["payload_readable"]) for x in chain.statuses().values()]
    assert shown == [("done", False)] * 2
    rig.cli("get", "a", "--consumer=second", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "second1(first1())"
    for command in (["get", "a"], ["replay", "a", "--consumer=first"], ["tag", "a", "--type=home"]):
        assert "has been deleted" in rig.cli(*command, expect=1).err


@pytest.mark.parametrize(("hours", "waited", "left"), [(None, 99, 1), (24, 23.9, 1), (24, 24.1, 0)])
def test_it_goes_only_once_the_time_has_passed(rig, chain, monkeypatch, hours, waited, left):
    rig.operations["delete_after_done_hours"] = hours
    rig.publish()
    finished(chain)
    later(monkeypatch, waited * 3600)
    swept()
    assert len(kept(rig)) == left


def pending(rig, chain):
    chain.upload()


def running(rig, chain):
    event = chain.upload()
    with pytest.raises(Killed):
        chain.deliver("second", event, raising(Killed()))


def dead(rig, chain):
    chain.deliver("second", chain.upload(), raising(Reject("no")))


def waiting(rig, chain):
    chain.deliver("first", rig.put(), raising(Reject("no")))


def behind(rig, chain):
    event = finished(chain)
    rig.cli("replay", "a", "--consumer=first")
    chain.deliver("first", event)


def all_skipped(rig, chain):
    finished(chain, tags="claim-type=home")


def consumer_added(rig, chain):
    finished(chain)
    Chain(rig, third=[])


@pytest.mark.parametrize(
    "case", [pending, running, dead, waiting, behind, all_skipped, consumer_added]
)
def test_a_version_stays(rig, chain, case):
    case(rig, chain)
    assert ("deleted" in swept(), len(kept(rig))) == (False, 1)


@pytest.mark.parametrize("seal", [1, 2])
def test_a_replay_that_beats_a_seal_keeps_the_payload_and_leaves_none(rig, chain, seal):
    finished(chain)
    with before("UpdateItem", lambda: rig.cli("replay", "a", "--consumer=second"), seal):
        swept()
    assert len(kept(rig)) == 1
    rig.cli("replay", "a", "--consumer=first")


def test_a_replay_that_read_its_row_before_the_seal_is_refused(rig, chain):
    event = finished(chain)
    with before("UpdateItem", swept):
        assert "is sealed" in rig.cli("replay", "a", "--consumer=first", expect=1).err
    assert (kept(rig), rig.row(event).state) == ([], "done")


def test_a_killed_sweeps_seal_refuses_operators_and_then_lapses(rig, chain, monkeypatch):
    finished(chain)
    with before("DeleteObject", mock.Mock(side_effect=Killed)), pytest.raises(Killed):
        swept()
    for command in (["replay", "a", "--consumer=first"], ["tag", "a", "--type=home"]):
        assert "is sealed" in rig.cli(*command, expect=1).err
    later(monkeypatch, 1801)
    rig.cli("replay", "a", "--consumer=first")


def test_a_sweep_that_loses_a_race_leaves_another_sweeps_seal(rig, chain):
    event = finished(chain)
    first = Ledger(rig.dynamodb, chain.configs["first"])
    row = first.row(rig.check(event))
    first.apply(row, Seal(time.time() + 1800, row))
    with before("UpdateItem", lambda: rig.cli("replay", "a", "--consumer=second"), 2):
        swept()
    assert first.row(rig.check(event)).sealed_until > time.time()


@pytest.mark.variations
@pytest.mark.parametrize("page", [1, 2, 1000])
@pytest.mark.usefixtures("chain")
def test_versions_go_oldest_first_however_the_listing_is_paged(rig, page):
    # Only a consumer that keeps no order can finish a version while an older one is unfinished.
    rig.configure(versions="unordered")
    chain = Chain(rig, first=[], second=["first"])
    finished(chain)
    unfinished = rig.put()
    finished(chain)
    finished(chain, key="claims/b.zip")
    real = BaseClient._make_api_call

    def paged(client, name, parameters):
        return real(client, name, parameters | ({"MaxKeys": page} if "Versions" in name else {}))

    newest, held, *_ = kept(rig)
    with mock.patch.object(BaseClient, "_make_api_call", paged):
        assert swept() == {"unfinished": {}, "repaired": {"first": 1}, "deleted": 2}
    assert kept(rig) == [newest, held]
    chain.deliver("first", unfinished)
    chain.flow()
    with mock.patch.object(BaseClient, "_make_api_call", paged):
        assert swept() == {"unfinished": {}, "deleted": 2}


def test_a_delete_that_fails_is_reported_and_keeps_the_newer_versions(rig, chain, capsys):
    finished(chain), finished(chain)
    with before("DeleteObject", mock.Mock(side_effect=aws_error("AccessDenied"))):
        assert swept() == {"unfinished": {}, "left_behind": 1}
    assert len(kept(rig)) == 2
