"""Which stages and chains can have a mirror, and what `retention_days=None` does to rows."""

import pytest

from claimcheck import consumer, testing
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.settings import StageSettings
from claimcheck.model.errors import SettingsError
from tests.support.scenes import DAY


@consumer
def nothing(claim):
    pass


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({}, "retention_days is 30.*Give the stage retention_days=None, or bucket="),
        ({"retention_days": None, "delete_after_done_hours": 0}, "done_hours is 0.*left out"),
    ],
)
def test_a_mirror_is_refused_where_the_stage_removes_payloads(settings, says):
    with pytest.raises(SettingsError, match=says):
        testing.Stage(**settings).add_consumer("index", nothing, versions="mirror")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"after": ["plain"], "versions": "mirror"}, "take plain out of after"),
        ({"after": ["index", "plain"]}, "the mirror index.*take plain out of after"),
        ({"after": ["index"], "versions": "ordered"}, "versions is 'ordered'.*left out"),
        ({"after": ["step"], "versions": "latest"}, "versions is 'latest'.*mirror step"),
    ],
)
def test_no_chain_has_both_mirrors_and_other_consumers(options, says):
    stage = testing.Stage(retention_days=None)
    stage.add_consumer("plain", nothing)
    stage.add_consumer("index", nothing, versions="mirror")
    stage.add_consumer("step", nothing, after=["index"])
    with pytest.raises(SettingsError, match=says):
        stage.add_consumer("last", nothing, **options)


@pytest.mark.parametrize(("above", "inherited"), [("mirror", "mirror"), ("latest", "ordered")])
def test_a_step_inherits_only_that_it_is_a_mirror(above, inherited):
    added = {"first": ConsumerOptions("first", versions=above)}
    assert ConsumerOptions("step", after=["first"]).inheriting(added).versions == inherited


@pytest.mark.parametrize(
    ("days", "existing", "versions", "keeps_rows", "row_days"),
    [
        (30, False, "ordered", False, 60),
        (None, False, "ordered", True, 30),
        (None, False, "mirror", True, 30),
        (30, True, "ordered", False, None),
        (30, True, "mirror", True, None),
    ],
)
def test_a_row_stays_as_long_as_its_payload(days, existing, versions, keeps_rows, row_days):
    settings, options = StageSettings(retention_days=days), ConsumerOptions("a", versions=versions)
    options.validate(settings, existing_bucket=existing)
    storage = settings.storage_config("payloads", existing=existing)
    config = options.config(settings, storage, queue_url="", dlq_url="", table="")
    assert (config.keeps_rows, config.ledger_ttl_days) == (keeps_rows, row_days)


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["ordered", "mirror"])
def test_an_old_row_has_its_whole_time_once_the_sweep_has_deleted_its_version(versions):
    stage = testing.Stage(retention_days=None)
    stage.add_consumer("only", nothing, versions=versions)
    sent = stage.upload(b"kept", key="claims/a.txt")
    stage.settle(seconds=100 * DAY)
    stage.delete(sent.key)
    stage.settle(seconds=25 * DAY)  # the sweep deletes the version after 19 of these
    stage.sweep()  # the daily one reaches a mirror's row within a month
    with stage._asking():
        (row,) = stage._deployment.consumer("only").ledger.rows_for_key(sent.key)
    assert (
        24
        <= (row.expires_at - stage.now.timestamp()) / DAY
        <= (27 if versions == "ordered" else 30)
    )
