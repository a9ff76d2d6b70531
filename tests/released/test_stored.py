"""Today's code opens what the released code stored.

679f82a/stored.json holds what that commit's handler, commands, `Producer` and `Store` wrote, on
moto. Users hold the like, so these fixtures are never changed.
"""

import hashlib
import json
from operator import attrgetter

import pytest

from claimcheck.ledger.codec import decode
from claimcheck.messages.wire import read
from claimcheck.model.checks import Check
from claimcheck.model.config import ConsumerConfig
from claimcheck.ops.scan import read_letter
from claimcheck.producer.tickets import Ticket
from tests.support import released

STORED = released.stored("679f82a/stored.json")
DIGEST = hashlib.sha256(b"payload").hexdigest()


@pytest.mark.parametrize(
    ("state", "fields"),
    [
        ("done", {"result": {"bytes": 7}, "commits": 1, "attempts": 1, "integrity": "sha256"}),
        ("dead", {"reason": "rejected", "detail": "told to", "deaths": 1, "commits": 0}),
        ("retrying", {"reason": "failed", "run.failures": 1, "run.open_leases": 0}),
        ("running", {"run.open_leases": 1, "result": None}),
        ("skipped", {"commits": 0, "result": None}),
        ("discarded", {"reason": "rejected"}),
        ("pending", {"deaths": 1, "run.failures": 0}),
    ],
)
def test_a_row(state, fields):
    row = decode(STORED["rows"][state])
    assert (row.key, row.state) == (f"claims/{state}.zip", state)
    assert {name: attrgetter(name)(row) for name in fields} == fields


def test_a_done_row_names_its_outputs():
    assert list(decode(STORED["rows"]["done"]).outputs) == ["out.txt"]


def test_a_done_row_of_format_1_counts_as_one_commit():
    row = decode(released.stored("done_row.json"))
    assert (row.state, row.commits, row.result, row.outputs) == ("done", 1, {"bytes": 7}, None)


def test_a_letter_names_its_row():
    letter = read_letter(STORED["letter"], ConsumerConfig.of(json.loads(STORED["config"])))
    assert (letter.reason, letter.detail) == ("rejected", "told to")
    assert letter.identity == decode(STORED["rows"]["dead"]).identity


def test_a_check_that_a_redrive_queued_names_its_row():
    check = Check.parse(STORED["check"], "payloads")
    assert (check.identity, check.size) == (decode(STORED["rows"]["pending"]).identity, 6)


def test_a_ticket():
    ticket = Ticket.parse(STORED["ticket"], "payloads")
    assert (ticket.key, ticket.size, ticket.sha256) == ("claims/März.csv", 7, DIGEST)


def test_messages():
    inline, pointer, extended = map(read, STORED["messages"].values())
    assert inline.data == b"payload"
    version = json.loads(STORED["messages"]["pointer"])["payload"]["versionId"]
    assert (pointer.bucket, pointer.key, pointer.version_id) == ("payloads", "a", version)
    assert (pointer.size, pointer.sha256) == (7, DIGEST)
    assert (extended.bucket, extended.key, extended.version_id) == ("payloads", "a", None)
