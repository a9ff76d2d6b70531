"""One key's versions: in what order they run, in each mode, and what an operator sees of it."""

import itertools
import json
import random

import pytest

from claimcheck import Later, Reject, Skip, consumer
from claimcheck.testing import Stage
from tests.support.chain import Chain
from tests.support.rig import aws_error

KEY = "claims/a.zip"


@pytest.fixture(autouse=True)
def ordered(rig):
    use(rig, "ordered")


def use(rig, versions):
    rig.configure(versions=versions, retention_days=30)
    rig.publish(retention_days=30)


def put(rig, *texts, **more):
    return [rig.put(str(text).encode(), **more) for text in texts]


def deliver_all(rig, handler, events):
    assert all(rig.deliver(handler, event) for event in events)
    rig.drain(handler)


def id_of(event):
    return event["detail"]["object"]["version-id"]


def statuses(rig):
    """Oldest first."""
    return rig.cli("status", "a", "--json", expect=None).items[::-1]


def states(rig):
    return [each["state"] for each in statuses(rig)]


def staged(handler, versions="ordered"):
    stage = Stage(types=["auto", "home"])
    stage.add_consumer("reader", handler, types=["auto"], versions=versions)
    return stage


def send(stage, *texts, arrival=None, **more):
    """Uploads versions of one key, whose checks come in the order of `arrival`, and settles."""
    for n, text in enumerate(texts):
        type, delay = "home" if text == "home" else "auto", arrival.index(n) if arrival else 0
        stage.upload(text.encode(), key=KEY, type=type, delay=delay, **more)
    stage.settle(len(texts))  # too short for a retry
    if not stage.failures:  # then no check may be left in the queue, for the clock to jump to
        before = stage.now
        stage.settle()
        assert stage.now == before
    return [(each.state, each.reason) for each in stage.status(KEY)][::-1]


@pytest.mark.parametrize("arrival", list(itertools.permutations(range(3))))
def test_versions_run_once_each_and_oldest_first_however_their_checks_arrive(rig, loader, arrival):
    events = put(rig, *"abc")
    deliver_all(rig, loader, [events[n] for n in arrival * 2])
    assert (loader.loaded, rig.waits, rig.letters()) == (list("abc"), [], [])


def test_a_version_that_arrives_while_the_older_one_runs_does_not_overlap_it(rig):
    steps = []

    @consumer
    def handler(claim):
        steps.append(f"start {(text := claim.open().read().decode())}")
        if text == "old":
            assert rig.deliver(handler, rig.put(b"new"))
        steps.append(f"end {text}")

    deliver_all(rig, handler, put(rig, "old"))
    assert steps == ["start old", "end old", "start new", "end new"]


def test_a_retrying_version_holds_up_the_next_and_status_says_which(rig, loader):
    old, new = put(rig, "old", "new")
    loader.faults["old"] = OSError()
    assert not rig.deliver(loader, old)
    deliver_all(rig, loader, [new])
    assert loader.loaded == []
    waits = [(x["state"], x["waiting_for_version"]) for x in statuses(rig)]
    assert waits == [("retrying", None), ("waiting", id_of(old))]
    assert f"older version {id_of(old)}" in rig.cli("status", "a").out
    listed = rig.cli("list", "--state=waiting", "--json").items
    assert [(x["version_id"], x["waiting_for_version"]) for x in listed] == [
        (id_of(new), id_of(old))
    ]
    rig.end_lease(old)
    deliver_all(rig, loader, [old])
    assert (loader.loaded, states(rig)) == (["old", "new"], ["done", "done"])


@pytest.fixture
def overtaken(rig, loader):
    """An old version that died, and a new one that then ran."""
    loader.faults["old"] = Reject("not now")
    deliver_all(rig, loader, events := put(rig, "old", "new"))
    assert (loader.loaded, states(rig)) == (["new"], ["dead", "done"])
    return events


@pytest.mark.parametrize("by", ["dlq redrive", "replay"])
def test_the_newest_runs_again_after_an_older_one_is_sent_back(rig, loader, overtaken, by):
    if by == "dlq redrive":
        rig.cli("dlq", "redrive", "--obsolete")
    else:
        rig.cli("replay", "a", "--consumer=reader", "--version-id", id_of(overtaken[0]))
    rig.drain(loader)
    assert (loader.loaded, states(rig)) == (["new", "old", "new"], ["done", "done"])
    first, _, second = loader.claims
    assert (first.run, second.run, statuses(rig)[1]["run"]) == (1, 2, 2)
    assert first.idempotency_key == second.idempotency_key


@pytest.mark.variations
@pytest.mark.parametrize("interruption", [OSError(), Later(600)], ids=["failure", "wait"])
@pytest.mark.parametrize("end", ["tag", "tag and discard", "replay and discard"])
def test_the_newest_runs_again_after_an_older_one_was_cut_short(rig, loader, interruption, end):
    loader.faults["old"] = Reject("not now")
    deliver_all(rig, loader, events := put(rig, "old", "new", tags="claim-type=auto"))
    old = ["a", "--version-id", id_of(events[0])]
    rig.cli("dlq", "redrive", "--obsolete")
    loader.faults["old"] = interruption
    rig.deliver(loader, events[0])
    rig.cli(*(["tag", "--type=home"] if "tag" in end else ["replay", "--consumer=reader"]), *old)
    if "discard" in end:
        rig.cli("dlq", "discard", *old, "--consumer=reader", "--yes")
    rig.drain(loader)
    assert loader.loaded == ["new", "new"]


@pytest.mark.parametrize("by", [["tag", "--type=home"], ["replay", "--consumer=reader"]])
def test_the_newest_does_not_run_again_after_an_older_one_that_never_ran(rig, loader, by):
    old = rig.put(b"old", tags="claim-type=home")
    deliver_all(rig, loader, [old, rig.put(b"new", tags="claim-type=auto")])
    rig.cli(by[0], "a", by[1], "--version-id", id_of(old))
    rig.drain(loader)
    assert (loader.loaded, states(rig)) == (["new"], ["skipped", "done"])


def test_nor_does_it_after_a_lease_whose_reply_was_lost(rig, loader):
    def lose_the_reply(call, parameters):
        call()
        del rig.intercepts["UpdateItem"]
        raise aws_error("InternalServerError")

    old = rig.put(b"old", tags="claim-type=home")
    deliver_all(rig, loader, [old, rig.put(b"new")])
    rig.restart(old)
    rig.intercepts["UpdateItem"] = lose_the_reply
    assert not rig.deliver(loader, old)
    deliver_all(rig, loader, [old])
    assert loader.loaded == ["new"]


@pytest.mark.parametrize("retagged", [False, True])
def test_attempts_from_before_an_upgrade_count_as_effects(rig, loader, overtaken, retagged):
    failed = {"state": "retrying", "failures": 1, "format": 1}
    rig.store(overtaken[0], **failed)
    if retagged:
        rig.cli("tag", "a", "--type=home", "--version-id", id_of(overtaken[0]))
    loader.faults["old"] = Skip("no longer wanted")
    deliver_all(rig, loader, overtaken[:1])
    assert loader.loaded == ["new", "new"]


def test_erasing_again_does_not_rerun_a_later_upload(rig, loader):
    loader.faults["old"] = OSError()
    assert not rig.deliver(loader, rig.put(b"old"))
    rig.cli("erase", "a", "--yes")
    deliver_all(rig, loader, put(rig, "new"))
    rig.cli("erase", "a", "--yes", "--only-leftovers")
    rig.drain(loader)
    assert loader.loaded == ["new"]


def test_a_plain_duplicate_does_not_restart_a_dead_version(rig, loader, overtaken):
    deliver_all(rig, loader, overtaken)
    assert (loader.loaded, states(rig), rig.reasons()) == (["new"], ["dead", "done"], ["rejected"])


def test_a_letter_says_when_its_version_has_been_overtaken(rig, loader, overtaken):
    loader.faults["only"] = Reject("no")
    deliver_all(rig, loader, put(rig, "only", key="claims/b.zip"))
    for words in (["list"], ["redrive", "--obsolete", "--dry-run"], ["discard", "--dry-run"]):
        items = rig.cli("dlq", *words, "--json", expect=None).items
        assert {x["key"]: x["overtaken"] for x in items} == {KEY: True, "claims/b.zip": False}
        out = rig.cli("dlq", *words, expect=None).out
        assert (out.count("Overtaken:"), f"Overtaken: {KEY}" in out) == (1, True)


@pytest.mark.variations
@pytest.mark.parametrize(
    "send", [["reconcile", "--older-than=0", "--fix"], ["replay", "--since=2d"]]
)
def test_a_backfill_ends_on_each_keys_newest(rig, loader, backdate, send):
    for key in "ab":
        backdate(*put(rig, *(f"{key}{n}" for n in range(5)), key=f"claims/{key}.zip"), days=1)
    rig.cli(*send, "--consumer=reader")
    deliver_all(rig, loader, [x["Body"] for x in iter(rig.take, None)][::-1])
    for key in "ab":
        assert [x for x in loader.loaded if x[0] == key] == [f"{key}{n}" for n in range(5)]


def test_a_version_from_before_the_consumer_holds_up_nothing_and_is_not_run(loader):
    send(stage := Stage(types=["auto"]), "history")
    stage.add_consumer("reader", loader)
    send(stage, "new")
    assert loader.loaded == ["new"]


def test_a_version_whose_check_was_lost_is_run_first_by_the_next(loader):
    send(stage := staged(loader), "lost", event="never")
    send(stage, "new")
    assert loader.loaded == ["lost", "new"]


def test_a_version_of_another_type_passes_the_turn_on(loader):
    ends = send(staged(loader), "old", "home", "new", arrival=(2, 1, 0))
    assert (loader.loaded, [x for x, _ in ends]) == (["old", "new"], ["done", "skipped", "done"])


def test_a_step_ends_on_the_newest_though_it_hears_of_it_first(rig, loader):
    chain = Chain(rig, first=[], second=["first"])
    chain.upload(body=b"old"), chain.upload(body=b"new")
    chain.use("second")
    deliver_all(rig, loader, [x for x in chain.events[::-1] if x["detail"]["consumer"] == "first"])
    assert loader.loaded == ["old", "new"]


def test_a_deleted_key_shows_as_deleted_and_is_replayed_only_by_version(rig, loader, backdate):
    [event] = backdate(rig.put(b"withdrawn"), minutes=1)
    deliver_all(rig, loader, [event])
    rig.s3.delete_object(Bucket="payloads", Key=KEY)
    for [shown] in (statuses(rig), rig.cli("list", "--json").items):
        assert (shown["latest"], bool(shown["deleted_at"])) == (False, True)
    assert f"{KEY} (deleted " in rig.cli("status", "a").out
    assert "--version-id" in rig.cli("replay", "a", "--consumer=reader", expect=1).err
    assert "key has been deleted" in rig.cli("replay", "--since=1h", "--consumer=reader").err
    assert rig.take() is None
    rig.cli("replay", "a", "--consumer=reader", "--version-id", id_of(event))
    rig.drain(loader)
    assert loader.loaded == ["withdrawn"] * 2


def test_a_key_that_the_lifecycle_expired_does_not_count_as_deleted(rig, loader, backdate):
    backdate(rig.put(b"expired"), days=31)
    rig.s3.delete_object(Bucket="payloads", Key=KEY)
    rig.cli("replay", "a", "--consumer=reader")
    rig.drain(loader)
    assert (loader.loaded, statuses(rig)[0]["deleted_at"]) == (["expired"], None)


@pytest.fixture
def held_up(rig, loader):
    """A version that is retrying, and two that wait behind it."""
    events = put(rig, *"abc")
    loader.faults["a"] = OSError()
    assert not rig.deliver(loader, events[0])
    deliver_all(rig, loader, events[1:])
    assert states(rig) == ["retrying", "waiting", "waiting"]
    return events


def test_discarding_a_retrying_version_lets_the_waiting_ones_through(rig, loader, held_up):
    discarded = rig.cli("dlq", "discard", "a", "--yes", "--json").items
    assert [each["version_id"] for each in discarded] == [id_of(held_up[0])]
    rig.drain(loader)
    assert (loader.loaded, states(rig)) == (["b", "c"], ["discarded", "done", "done"])
    deliver_all(rig, loader, held_up[:1])
    assert loader.loaded == ["b", "c"]


def test_erasing_a_key_wakes_a_version_that_was_uploaded_meanwhile(
    rig, loader, held_up, monkeypatch
):
    def upload_while_asked(*question):
        deliver_all(rig, loader, put(rig, "later"))
        assert loader.loaded == []

    monkeypatch.setattr("claimcheck.cli.claims.confirm", upload_while_asked)
    rig.cli("erase", "a", expect=None)
    rig.drain(loader)
    assert loader.loaded == ["later"]


@pytest.mark.parametrize("arrival", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_latest_runs_only_the_newest(loader, arrival):
    ends = send(staged(loader, "latest"), *"abc", arrival=arrival)
    assert (loader.loaded, ends) == (["c"], [("skipped", "superseded")] * 2 + [("done", None)])


@pytest.mark.parametrize(("fault", "state"), [(OSError(), "retrying"), (Reject("no"), "dead")])
def test_latest_supersedes_a_retrying_or_dead_version_at_once(loader, fault, state):
    stage, loader.faults["old"] = staged(loader, "latest"), fault
    assert send(stage, "old")[0][0] == state
    assert (send(stage, "new")[0], loader.loaded) == (("skipped", "superseded"), ["new"])


def test_latest_means_the_newest_of_the_consumers_types(loader):
    send(staged(loader, "latest"), "auto", "home")
    assert loader.loaded == ["auto"]


def test_latest_skips_a_key_that_was_deleted(rig, loader):
    use(rig, "latest")
    event = rig.put()
    rig.s3.delete_object(Bucket="payloads", Key=KEY)
    deliver_all(rig, loader, [event])
    assert (loader.loaded, rig.row(event).state, rig.row(event).reason) == (
        [],
        "skipped",
        "deleted",
    )


def test_unordered_runs_each_version_as_its_check_arrives(loader):
    send(staged(loader, "unordered"), *"abc", arrival=(2, 1, 0))
    assert loader.loaded == list("cba")


@pytest.mark.parametrize(
    ("versions", "more"),
    [("unordered", []), ("ordered", ["ListObjectVersions"]), ("latest", ["ListObjectVersions"])],
)
def test_ordering_adds_one_call_to_the_four_for_a_keys_only_version(rig, loader, versions, more):
    use(rig, versions)
    rig.put(key=f"{KEY}.bak")
    assert rig.deliver(loader, rig.put())
    assert sorted(rig.calls) == ["GetObject", "GetObjectTagging", *more, "UpdateItem", "UpdateItem"]


@pytest.mark.slow
def test_500_versions_drain_in_order_in_linear_calls_and_hold_up_no_other_key(rig, loader):
    def calls_to_drain(count):
        loader.loaded.clear()
        oldest, *rest = put(rig, *range(count), key=f"claims/{count}.zip")
        random.Random(count).shuffle(rest)
        for event in [*rest, rig.put(b"other", key=f"claims/other-{count}.zip"), oldest]:
            rig.sqs.send_message(QueueUrl=rig.config.queue_url, MessageBody=json.dumps(event))
        calls = rig.drain(loader)
        assert loader.loaded.index("other") < count / 10
        assert [x for x in loader.loaded if x != "other"] == list(map(str, range(count)))
        return len(calls)

    half, whole = calls_to_drain(250), calls_to_drain(500)
    assert (rig.letters(), rig.waits) == ([], [])
    # By the luck of the shuffle a version costs about 35 calls or about 43, at any length.
    assert whole < 2.6 * half
    assert whole < 50 * 500


@pytest.mark.slow
def test_spare_checks_of_finished_versions_do_not_follow_the_rest_down_the_key(rig, loader):
    def calls_to_drain(count):
        loader.loaded.clear()
        events = put(rig, *range(count), key=f"claims/{count}.zip")
        for event in events[: count // 2] + events[count // 2 :][::-1]:
            rig.sqs.send_message(QueueUrl=rig.config.queue_url, MessageBody=json.dumps(event))
        calls = rig.drain(loader)
        assert loader.loaded == list(map(str, range(count)))
        return len(calls)

    assert calls_to_drain(24) < 2.5 * calls_to_drain(12)


@pytest.mark.parametrize("interruption", [OSError(), Later(600)], ids=["failure", "wait"])
def test_the_newest_runs_again_after_a_step_that_its_upstream_cut_short(interruption):
    stage, effects = Stage(), []

    @consumer
    def first(claim):
        if claim.run > 1:
            raise Skip("withdrawn")

    @consumer
    def step(claim):
        effects.append(claim.open().read().decode())
        if len(effects) == 3:
            raise interruption

    stage.add_consumer("first", first)
    stage.add_consumer("step", step, after=["first"])
    old = stage.upload(b"old", key=KEY)
    stage.upload(b"new", key=KEY)
    for name in ("step", "first"):
        stage.settle(seconds=5)
        stage.replay(old, consumer=name)
    stage.settle(seconds=3 * 86_400)
    assert effects == ["old", "new", "old", "new"]


def test_but_not_one_that_was_uploaded_after_that_steps_last_call():
    stage, effects = Stage(), []

    @consumer
    def step(claim):
        effects.append(claim.open().read().decode())
        if effects == ["old"]:
            raise Later(86_400)

    stage.add_consumer("first", consumer(lambda claim: None))
    stage.add_consumer("step", step, after=["first"])
    stage.upload(b"old", key=KEY)
    stage.settle(seconds=60)
    stage.add_consumer("scan", consumer(lambda claim: None))
    stage.redeploy("step", after=["first", "scan"])
    stage.upload(b"new", key=KEY)
    stage.settle(seconds=3600)
    assert effects == ["old", "new"]


@pytest.mark.variations
@pytest.mark.parametrize("old", [b"rejected", b"redriven", b"approve"])
@pytest.mark.parametrize("new", [b"read", b"approve"])
def test_discarding_a_claim_spares_its_correction_with_every_consumer(old, new):
    def waiting_for(word):
        @consumer
        def handler(claim):
            if (text := claim.open().read()) in (b"rejected", b"redriven"):
                raise Reject("bad")
            if text == word:
                raise Later(3600)

        return handler

    stage = Stage()
    stage.add_consumer("read", waiting_for(b"read"))
    stage.add_consumer("approve", waiting_for(b"approve"), after=["read"])
    first, correction = (stage.upload(each, key=KEY) for each in (old, new))
    stage.settle(seconds=5)
    if old == b"redriven":
        stage.redrive(obsolete=True)
        assert stage.discard(KEY) == []
        stage.settle(seconds=5)
    assert [each.version_id for each in stage.discard(KEY)] == [first.version_id]
    stage.settle(seconds=5)
    assert stage.discard(KEY) == []
    assert [each.version_id for each in stage.discard(correction)] == [correction.version_id]
