"""One suite for both stages. A subclass gives the fixture `site`, with `stage` and `upload`."""

from datetime import UTC, datetime, timedelta

import pytest

from claimcheck import ClaimCheckError
from claimcheck.client import NoSuchClaim, Sent

# What each stage deploys, by name: the source of handler.py, and add_consumer's options.
HEAD = "import json\n\nfrom claimcheck import Reject, Skip, consumer\n\n\n@consumer\n"
CONSUMERS = {
    "extract": (
        HEAD
        + """def handler(claim):
    text = claim.open().read().decode()
    if text == "skip":
        raise Skip("not for us")
    if text == "bad" or (text == "0 once" and claim.run == 1):
        raise Reject("no amounts")
    if text == "flaky":
        raise ValueError(text)
    amounts = [float(word) for word in text.split() if word != "once"]
    claim.write_output("amounts.json", json.dumps(amounts))
    return {"count": len(amounts), "run": claim.run}
""",
        {"output": True, "prefix": "claims/"},
    ),
    "total": (
        HEAD
        + """def handler(claim):
    return sum(json.load(claim.upstream["extract"].open("amounts.json")))
""",
        {"after": ["extract"]},
    ),
}


def told(statuses):
    return [(each.consumer, each.state, each.reason, each.result) for each in statuses]


def done(count, total, run=1):
    return [("extract", "done", None, {"count": count, "run": run}), ("total", "done", None, total)]


DEAD = [("extract", "dead", "rejected", None), ("total", "waiting", None, None)]


class EitherStage:
    def test_a_claim_is_found_by_its_upload_id_key_and_stem(self, site):
        sent = site.upload(b"2.5 4", id="march.txt")
        found = site.stage.wait(sent)
        assert told(found) == done(2, 6.5)
        assert all(x.settled and x.latest and x.attempts == x.commits == 1 for x in found)
        for name in ("march", "march.txt", "claims/march.txt"):
            assert site.stage.status(name) == found

    def test_an_output_and_a_payload_open(self, site):
        site.stage.wait(sent := site.upload(b"1 2", id="opened"))
        with site.stage.open("opened", consumer="extract", name="amounts.json") as output:
            assert output.read() == b"[1.0, 2.0]"
        with site.stage.open(sent) as payload:
            assert payload.read() == b"1 2"
        with pytest.raises(ClaimCheckError, match="no output bucket"):
            site.stage.open(sent, consumer="total")

    def test_a_claim_that_is_not_there_has_an_error_of_its_own(self, site):
        stage = site.stage
        for ask in (
            stage.status,
            stage.wait,
            stage.open,
            stage.redrive,
            lambda name: stage.open(name, consumer="extract"),
            lambda name: stage.replay(name, consumer="extract"),
        ):
            with pytest.raises(NoSuchClaim):
                ask("never-sent")

    def test_an_upload_names_its_own_version_and_a_name_the_newest(self, site):
        first, second = site.upload(b"1", id="twice"), site.upload(b"5", id="twice")
        assert told(site.stage.wait("twice")) == done(1, 5)
        assert told(site.stage.wait(first)) == done(1, 1)
        ids = [each.version_id for each in site.stage.status("twice")]
        assert ids == [second.version_id] * 2 + [first.version_id] * 2

    def test_a_skip_ends_the_chain(self, site):
        found = site.stage.wait(site.upload(b"skip", id="skipped"))
        assert [(x.state, x.settled) for x in found] == [("skipped", True)] * 2

    def test_a_dead_claim_is_listed_and_a_replay_flows_down_the_chain(self, site):
        sent = site.upload(b"0 once", id="replayed")
        assert told(site.stage.wait(sent)) == DEAD
        since = datetime.now(UTC) - timedelta(hours=1)
        dead = site.stage.list(state="dead", consumer="extract", since=since)
        assert [x.detail for x in dead if x.key == sent.key] == ["no amounts"]
        again = site.stage.replay("replayed", consumer="extract")
        assert again == [Sent("extract", sent.key, sent.version_id)]
        assert told(site.stage.wait(sent)) == done(1, 0, run=2)

    def test_a_letter_is_redriven_and_then_discarded(self, site):
        sent = site.upload(b"bad", id="given-up")
        one = [Sent("extract", sent.key, sent.version_id)]
        assert told(site.stage.wait(sent)) == DEAD
        assert site.stage.redrive(sent, consumer="extract", reason="rejected") == one
        assert told(site.stage.wait(sent)) == DEAD
        assert site.stage.discard("given-up", consumer="extract") == one
        assert [x.state for x in site.stage.status(sent)] == ["discarded", "skipped"]

    def test_when_time_is_up_a_wait_returns_what_is_not_settled(self, site):
        found = site.stage.wait(site.upload(b"flaky", id="flaky"), timeout=1)
        assert [x.settled for x in found] == [False, False]
