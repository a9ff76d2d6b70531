"""The product's own uses of a ledger. Each takes a `Recorder`, and spells out no request."""

import itertools
import json
from dataclasses import replace
from unittest import mock

from claimcheck.ledger import codec, events
from claimcheck.ledger.row import Done, Row, Running
from claimcheck.ledger.table import Ledger
from claimcheck.model.checks import CURRENT, Check
from claimcheck.model.states import State
from claimcheck.runtime.rate import Rate
from claimcheck.sets import parts
from claimcheck.testing.stand_ins.services import refusal
from tests.support.machine import CONFIG, NOW, SOON, events_for, rows

CHECK = Check("payloads", "key", "v1", 7, NOW)


def ledger_on(recorder, config=CONFIG, **options):
    return Ledger(recorder, config, lambda: NOW, **options)


def store(recorder, row, **more):
    """Puts the row in the table, unrecorded. With no `revision`, it is an earlier release's."""
    recorder.stand_in.delete_item(CONFIG.table, codec.primary_key(row.identity))
    if row != Row(*row.identity):
        values = {name: x for name, x in codec.encode(row).items() if x is not None} | more
        absent = codec.Condition("attribute_not_exists(#key)")
        Ledger(recorder.stand_in, CONFIG).update(row.identity, codec.Update(absent, values))


def every_event(recorder):
    """On every row, by someone who has read it and by someone who guesses that it is absent."""
    ledger = ledger_on(recorder)
    for row in rows():
        store(recorder, row, revision=4)
        seen = ledger.row(row)
        assert seen.phase == row.phase  # or the events would all meet one unreadable row
        for event, guess in itertools.product(events_for(seen), (seen, Row(*row.identity))):
            store(recorder, row, revision=4)
            ledger.apply(guess, event)


def races(recorder):
    """Every event on a running row that changes between the read and the write."""
    row = Row("key", "v1", Running("ours", SOON), updated_at=NOW)
    whole, small = ledger_on(recorder), ledger_on(recorder, results=False)
    rivals = [
        lambda: None,
        lambda: whole.apply(whole.row(row), events.Renew("ours", SOON + 9)),
        lambda: whole.wake(CHECK, 1, '"an answer"'),
        lambda: store(recorder, Row(*row.identity)),  # it has expired
    ]
    revisions = [{}, {"revision": 4}, {"revision": 4, "wakes": 1}, {"revision": "spoilt"}]
    for ledger, rival, more in itertools.product((whole, small), rivals, revisions):
        store(recorder, row, **more)
        seen = ledger.row(row)
        for event in events_for(seen):
            store(recorder, row, **more)
            rival()
            ledger.apply(seen, event)


def wakes(recorder):
    ledger = ledger_on(recorder)
    for row, answer in itertools.product(rows(), (None, '"réponse"')):
        store(recorder, row, revision=4)
        ledger.wake(CHECK, row.run.number, answer)
    # The run ends, or its row expires, after the waker has read it.
    for then in (Row("key", "v1", Done(), updated_at=NOW), Row("key", "v1")):
        for answer in (None, "1"):
            store(recorder, Row("key", "v1", Running("ours", SOON), updated_at=NOW))

            def late(then=then, write=recorder.update_item, **request):
                store(recorder, then)
                return write(**request)

            with mock.patch.object(recorder, "update_item", late):
                assert ledger.wake(CHECK, 1, answer) is None


def rates(recorder):
    """A burst that outruns the rate, claims that come back for their turns, and a long lull."""
    config = replace(CONFIG, rate_per_second=3)
    for now, turn in [(NOW, 0), (NOW + 0.5, NOW + 1), (NOW + 9, NOW - 60), (NOW + 900, 0)]:
        for _ in range(12):
            rate = Rate(config, ledger_on(recorder), "tenant", lambda now=now: now, lambda _: None)
            rate.wait(turn)


def reads(recorder):
    """Of a table with every kind of row, a rate's row, and more than a batch can return at once."""
    stored = [
        replace(row, key=f"claims/Łódź {n % 5}.csv", version_id=f"v{n}")
        for n, row in enumerate(rows())
    ]
    for n, row in enumerate(stored):
        age = {"updated_at": NOW - 90 * 86_400, "expires_at": NOW + n % 4 - 1} if n % 2 else {}
        large = {"result": json.dumps("x" * 300_000)} if 1 <= n <= 5 else {}
        store(recorder, row, revision=4, **age, **large)
    Rate(replace(CONFIG, rate_per_second=3), ledger_on(recorder), "", lambda: NOW, id).wait(0)

    for results, days in itertools.product((True, False), (0, 30)):
        ledger = ledger_on(recorder, replace(CONFIG, unfinished_days=days), results=results)
        for some in (stored, stored[:1], stored[:2], stored[9:10]):
            ledger.rows([row.identity for row in some])
        for key in (stored[1].key, "no such key"):
            list(ledger.rows_for_key(key))
        list(ledger.scan())
        for states in ([State.DEAD], [State.RETRYING], [State.DEAD, State.RETRYING], []):
            for throttled in (True, False) if states else (True,):
                list(ledger.in_trouble(states, throttled=throttled))
                # While the index is being built, the same question is put as a scan.
                with mock.patch.object(
                    recorder, "query", side_effect=refusal("ValidationException")
                ):
                    list(ledger.in_trouble(states, throttled=throttled))

    # The sweep's filter depends on the kind of consumer. Which rows a segment has is each
    # DynamoDB's own choice, so this scans the table as one.
    for versions, days in itertools.product(("ordered", "latest", "mirror"), (0, 30)):
        config = replace(CONFIG, versions=versions, unfinished_days=days)
        ledger = ledger_on(recorder, config, results=False)
        for written_since in (None, NOW - 86_400):
            ledger.page_of_loose_ends(None, (0, 1), written_since)
        ledger.page_of_final_rows(None, (0, 1))
    for text in ("the first", "the next"):
        ledger.set_bookmark(text)
        assert ledger.bookmark() == text


def parts_of_a_file(recorder):
    """A key's range of files' rows, and one file's range of parts, among rows of other kinds."""
    ledger = ledger_on(recorder, replace(CONFIG, each_output_of="split"))
    files = [Row("key", x, Done(), updated_at=NOW) for x in ("v1", "v10", "zZ._-", CURRENT)]
    ids = sorted(parts.part_id(str(n)) for n in range(60))
    for file, count in zip(files, (60, 1, 0, 2), strict=True):
        store(recorder, file, revision=1)
        store(recorder, Row(*parts.page_identity(file, "plan", 0), Done(), updated_at=NOW))
        for id in ids[:count]:
            part = Row(*parts.part_identity(file, id), Done(), updated_at=NOW)
            store(recorder, part, revision=1, result="1", **{codec.PART_NAME: f"Łódź {id}"})
    assert len(list(ledger.rows_for_key("key"))) == len(files)
    for file, after, names in itertools.product(files, (ids[0], ""), (True, False)):
        list(parts.rows_of(ledger, file, after, names=names))
