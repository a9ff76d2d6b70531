"""Today's code goes on with the claims that an earlier release left unfinished.

47050fc/held.json holds what that commit's loop stored, on its stage in memory, for the claims of
tests/support/held.py. It also holds the calls that the same code went on to make when it was left
to finish them. Users hold the like, so this fixture is never changed.
"""

from functools import partial

import pytest

from claimcheck.model.checks import Check
from claimcheck.testing import Stage
from tests.support import held, released
from tests.support.held_handler import handler
from tests.support.scenes import DAY, command

STORED = released.stored("47050fc/held.json")


class InMemory:
    def __init__(self, capsys):
        self.stage = stage = Stage(**held.SETTINGS)
        self.cli, self._capsys = partial(command, stage), capsys
        self._calls = list(STORED["calls"])
        stage._clock.now = STORED["began"]
        for name in held.CONSUMERS:
            stage.add_consumer(name, handler, **held.options_of(name, "new"))
        stage._s3._id_length = 0  # the short ids that the stored rows name
        for each in STORED["payloads"]:
            stage._clock.now = each["time"]
            put = stage._s3.put_object("payloads", each["key"], each["body"], each["metadata"])
            assert put["VersionId"] == each["version_id"]
        stage._clock.now, stage._next_sweep = STORED["now"], STORED["now"] + DAY
        for table, rows in STORED["rows"].items():
            for row in rows:
                stage._tables.put_item(table, row)
        for url, messages in STORED["messages"].items():
            for each in messages:
                id = stage._sqs.send_message(url, each["body"], each["attributes"])["MessageId"]
                stage._sqs.queues[url][id].receives = each["receives"]
                stage._sqs.change_message_visibility(url, id, each["visible_at"] - STORED["now"])

    def calls(self):
        self._calls += held.calls_in(self._capsys.readouterr().out.splitlines())
        return self._calls

    def states(self, name, key):
        return [each.state for each in reversed(self.stage.status(key)) if each.consumer == name]

    def until(self, name, key, states):
        self.stage.settle(seconds=300)
        assert self.states(name, key) == states

    def repeat_checks(self):
        for each in self.stage._s3.buckets["payloads"].values():
            check = Check("payloads", each.key, each.version_id, len(each.body), each.time)
            for name in held.CONSUMERS:
                self.stage._sqs.send_message(f"{name}/queue", check.to_body())
        self.stage.settle(seconds=300)
        assert self.stage.sweep() == {}
        self.stage.settle(seconds=300)


@pytest.fixture
def site(capsys):
    return InMemory(capsys)


def test_status_shows_each_claim_as_it_was_left(site):
    shown = {place: site.states(*place) for place in held.HELD}
    assert shown == {place: list(versions.values()) for place, versions in held.HELD.items()}


def test_list_finds_each_claim_by_the_state_that_it_was_left_in(site):
    held.assert_each_is_listed(site)


@pytest.mark.slow
def test_each_claim_goes_on_as_it_would_have_without_the_upgrade(site):
    held.assert_each_goes_on(site)
    expected = held.by_name(STORED["calls_without_an_upgrade"], "new")
    assert held.by_name(site.calls(), "new") == expected


def test_versions_that_queued_with_no_row_are_woken_even_if_the_upgrade_changes_the_coverage(site):
    site.stage.redeploy("work", ignore="*.tmp")
    site.until("work", "work/line", ["done"] * 3)


@pytest.mark.slow
def test_the_sweep_brings_back_each_claim_whose_check_was_lost_in_the_upgrade(site):
    for name in held.CONSUMERS:
        site.stage._sqs.purge_queue(f"{name}/queue")
    site.stage.settle(seconds=600)
    site.stage.sweep()
    held.assert_each_goes_on(site)
