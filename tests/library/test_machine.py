"""What holds for every phase and every event."""

import ast
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import pytest

from claimcheck.ledger import codec, events, judge, machine
from claimcheck.ledger.events import Cause
from claimcheck.ledger.machine import RULES, Refused, step
from claimcheck.ledger.row import Dead, Dying, Erased, Pending, Phase, Row, Run
from claimcheck.ledger.table import Ledger
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from tests.support.machine import CONFIG, NOW, PHASES, USED_RUN, diagram, events_for, transitions

TRANSITIONS = list(transitions())
PACKAGE = Path(machine.__file__).parents[1]


def is_for_other_bytes(event):
    """The id `null` passes to another upload, which is another claim."""
    return isinstance(event, events.Restart) and event.cause == Cause.OTHER_BYTES


def test_these_tests_meet_every_phase_and_every_event():
    assert {type(each) for each in PHASES} == set(get_args(Phase))
    kinds = {*get_args(events.Change), *events.Verdict.__subclasses__()} - {events.Verdict}
    kinds |= set(events.Note.__subclasses__())
    assert {type(event) for row, event, after in TRANSITIONS if after != row} == kinds == set(RULES)
    assert [
        x.name for x in fields(Run) if getattr(USED_RUN, x.name) == getattr(Run(), x.name)
    ] == []


def test_an_erased_row_stays_erased_and_gains_nothing_private():
    for row, event, after in TRANSITIONS:
        if isinstance(row.phase, Erased) and not is_for_other_bytes(event):
            assert isinstance(after.phase, Erased), event
        if isinstance(after.phase, Erased):
            assert "secret" not in repr(after), event


@pytest.mark.parametrize("later", [0, 5])
def test_a_repeated_event_changes_nothing(later):
    for row, event, after in TRANSITIONS:
        again = step(after, event, CONFIG, NOW + later)
        assert isinstance(again, Refused) or again == after, (row, event)


def test_whoever_repeats_a_write_that_it_depends_on_is_told_that_it_was_made():
    depended_on = events.Lease | events.Verdict | events.Discard | events.Erase | events.Seal
    for row, event, after in TRANSITIONS:
        if isinstance(event, depended_on):
            assert step(after, event, CONFIG, NOW) == after, (row, event)


def test_a_new_run_has_a_new_number_and_nothing_of_the_last():
    begun = set()
    for row, event, after in TRANSITIONS:
        restarts = isinstance(event, events.Restart) and after != row
        if restarts and not row.updated_at:  # it has no run to replace
            continue
        if restarts and event.cause not in (Cause.TAG, Cause.REDRIVE):
            turn = row.run.turn if event.content else None  # a mirror keeps its place in line
            stays_dead = isinstance(after.phase, Dead | Dying)
            plan = row.run.plan if stays_dead else None  # by which its dead parts are named
            assert after.run == Run(row.run.number + 1, turn=turn, plan=plan), (row, event)
            begun.add(event.cause)
        elif isinstance(event, events.Retarget) and after.run.number != row.run.number:
            assert (after.run.number, after.run.note) == (row.run.number + 1, None)
        else:
            assert after.run.number == row.run.number, (row, event)
    assert begun == set(Cause) - {Cause.TAG, Cause.REDRIVE}


def test_a_commit_stands_until_the_next():
    for row, event, after in (each for each in TRANSITIONS if not each[0].is_below_a_file):
        if not (isinstance(event, events.Succeed | events.Erase) or is_for_other_bytes(event)):
            assert after.commit == row.commit, (row, event)
        assert after.commits - row.commits == (isinstance(event, events.Succeed) and after != row)


def test_a_running_handler_is_forgotten_only_by_its_own_lease():
    for row, event, after in TRANSITIONS:
        if row.handler_until > NOW and getattr(event, "token", None) != "ours":
            assert after.handler_until == row.handler_until, (row, event)


def test_a_sealed_row_does_not_start_again():
    for row, event, after in TRANSITIONS:
        if row.sealed_until and row.ended and not is_for_other_bytes(event):
            assert after.phase != Pending(), (row, event)


def test_a_change_gives_an_expiry_to_a_final_row_and_to_no_other():
    for row, event, after in TRANSITIONS:
        if after != row and not isinstance(event, events.Note):
            assert (after.expires_at is not None) == after.final, (row, event)


def stored(row):
    """A table that holds the row, beside an attribute of some later release."""
    ledger = Ledger(table := DynamoDB(), CONFIG, lambda: NOW)
    values = {name: value for name, value in codec.encode(row).items() if value is not None}
    absent = codec.Condition("attribute_not_exists(#key)")
    ledger.update(row.identity, codec.Update(absent, values | {"novelty": "kept"}))
    return ledger, table.tables[CONFIG.table]


@pytest.mark.slow
def test_the_table_ends_where_the_machine_does_even_from_a_wrong_guess():
    for row, event, after in TRANSITIONS:
        ledger, items = stored(row)
        applied = ledger.apply(Row(*row.identity), event)
        # The sweep's mark has no attribute of its own, so a row with a reason cannot show it.
        assert (replace(applied.row, kept=after.kept), applied.refused) == (after, None), event
        assert items[row.identity]["novelty"] == {"S": "kept"}


@pytest.mark.slow
def test_a_row_that_was_read_without_its_results_keeps_or_loses_them_as_a_whole_one_would():
    for row, event, _ in TRANSITIONS:
        (ledger, whole), (other, partial) = stored(row), stored(row)
        ledger.apply(ledger.row(row), event)
        small = Ledger(other._dynamodb, CONFIG, lambda: NOW, results=False)
        small._small = Ledger(None, replace(CONFIG, versions="mirror"))._small  # the widest
        small.apply(small.row(row), event)
        assert partial == whole, (row, event)


def test_a_refused_event_writes_nothing():
    for row in {repr(row): row for row, _, _ in TRANSITIONS}.values():
        ledger, items = stored(row)
        before = dict(items)
        for event in events_for(row):
            if isinstance(refused := step(row, event, CONFIG, NOW), Refused):
                assert ledger.apply(Row(*row.identity), event).refused == refused
        assert items == before


@pytest.mark.parametrize("module", [machine, judge])
def test_the_machine_and_the_judge_can_reach_no_service_and_no_clock(module):
    tree = ast.parse(Path(module.__file__).read_text())
    imported = {x.module for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)}
    imported |= {y.name for x in ast.walk(tree) if isinstance(x, ast.Import) for y in x.names}
    pure = {"collections.abc", "dataclasses", "enum", "functools", "itertools", "math", "typing"}
    values = {
        "ledger",
        "ledger.content",
        "ledger.events",
        "ledger.folders",
        "ledger.row",
        "model.progress",
        "model.checks",
        "model.config",
        "model.states",
    }
    assert imported <= pure | {f"claimcheck.{each}" for each in values}


def test_only_the_table_writes_to_dynamodb_and_only_a_rate_writes_without_an_event():
    def holding(text):
        sources = (x for x in PACKAGE.rglob("*.py") if x.parts[len(PACKAGE.parts)] != "testing")
        return sorted(x.name for x in sources if text in x.read_text())

    assert (holding(".update_item("), holding("ledger.update(")) == (["table.py"], ["rate.py"])


def test_the_manuals_diagram_is_the_machines():
    page = (PACKAGE.parent / "docs/protocol.md").read_text()
    assert diagram() in page, "paste the output of: python -m tests.support.machine"
