"""Versions that a newer one has overtaken, or whose key is deleted, run only if a person asks."""

from simulation.search.handlers import REJECT
from simulation.search.scenario import scenario


def _let_the_older_die(stage):
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    stage.handler("a", v1, REJECT)
    stage.settle()
    return v1, v2


@scenario
def redrive_of_an_overtaken_version(stage):
    """It is left with its letter, until the operator asks for obsolete versions too."""
    v1, v2 = _let_the_older_die(stage)
    stage.operator.redrive("a")
    stage.settle()
    assert stage.ran("a") == [v1, v2]
    assert stage.letters("a") == {v1: "rejected"}
    stage.operator.redrive("a", obsolete=True)
    stage.settle()
    assert stage.ran("a") == [v1, v2, v1, v2]


@scenario
def console_redrive_of_an_overtaken_version(stage):
    """The console cannot choose, so its letter comes back and says why."""
    v1, v2 = _let_the_older_die(stage)
    stage.redrive_in_the_console("a")
    stage.settle()
    assert stage.ran("a") == [v1, v2]
    assert stage.letters("a") == {v1: "obsolete"}


@scenario
def redrive_of_a_whole_key(stage):
    """The newer version is sent back too, and so makes nothing obsolete."""
    stage.deploy("a")
    v1, v2 = stage.upload(), stage.upload()
    for version in (v1, v2):
        stage.handler("a", version, REJECT)
    stage.settle()
    stage.operator.redrive("a")
    stage.settle()
    assert stage.ran("a") == [v1, v2, v1, v2]


@scenario
def bulk_replay_of_a_deleted_key(stage):
    """Its owner has withdrawn it."""
    stage.deploy("a")
    kept, deleted = stage.upload("claims/kept"), stage.upload("claims/deleted")
    stage.settle()
    stage.delete("claims/deleted")
    stage.operator.replay_all("a")
    stage.settle()
    assert stage.ran("a") == [kept, deleted, kept]


@scenario
def backfill_of_a_deleted_key(stage):
    """A new consumer does not owe it, so it is neither reported nor sent."""
    kept, _ = stage.upload("claims/kept"), stage.upload("claims/deleted")
    stage.delete("claims/deleted")
    stage.pass_days(1)
    stage.deploy("a")
    sweep = stage.operator.sweep()
    stage.settle()
    assert sweep.result == [("a", kept)]
    stage.operator.reconcile_fix()
    stage.settle()
    assert stage.ran("a") == [kept]
