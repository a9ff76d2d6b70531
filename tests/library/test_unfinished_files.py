"""A file is handled under its own name, and not under the one that it has on its way."""

import pytest

from claimcheck import consumer
from claimcheck.model.unfinished import UNFINISHED_FILES
from claimcheck.testing import Stage

TEMPORARY = [
    "march.csv.filepart",
    "march.csv.ocTransferId123.part",
    "README.ocTransferId9.part",
    "march.csv.part",
    "MARCH.CSV.TMP",
    "a.7z.temp",
    "march.csv.partial",
    "march.csv.0f3a9c1e.partial",
    ".march.csv.Gv4H3a",
    ".syncthing.march.csv.tmp",
    "~syncthing~README.tmp",
    ".in.march.csv",
    ".pureftpd-upload.5f3a.15.1c2b.9d",
    ".distcp.tmp.attempt_1_m_0",
    ".azDownload-1f-march.csv",
    "12.crdownload",
    "march.csv_.gstmp",
    "march.csv.!sync",
    "march.csv.writing",
    ".~tmp~/march.csv",
    ".rsync-partial/march.csv",
    ".aws-datasync/task-1/a",
    ".spark-staging-1f/part-0",
    ".hive-staging_hive_1/000000_0",
    "_temporary/0/a",
    "march.csv._COPYING_",
]
REAL = [
    "march.csv",
    "bracket.part",
    "backup.tar.001.part",
    "movie.part1.rar",
    "part-00000",
    "march.partial.csv",
    "readings.temp",
    "sensor.2026.temp",
    "a.tmp.csv",
    "tmp/march.csv",
    "a.csv.part/march.csv",
    ".env.backup",
    ".config/a.b.sqlite",
    "march.csv.backup",
    "check.in.csv",
    "essay.writing",
    ".part-0.crc",
]


def handled(names, folder="in/", **options):
    stage, seen = Stage(), []
    stage.add_consumer("load", consumer(lambda claim: seen.append(claim.key)), **options)
    for name in names:
        stage.upload(b"a", key=folder + name)
    stage.settle()
    assert stage.sweep() == {}
    return sorted(key.removeprefix(folder) for key in seen)


@pytest.mark.parametrize("folder", ["", "in/"])
def test_only_real_names_are_handled(folder):
    assert handled(TEMPORARY + REAL, folder) == sorted(REAL)


def test_an_ignore_of_ones_own_replaces_them_unless_it_holds_the_default():
    assert handled(TEMPORARY, ignore="*.bak") == sorted(TEMPORARY)
    assert handled([*TEMPORARY, "a.bak", "a"], ignore=[*UNFINISHED_FILES, "*.bak"]) == ["a"]


def test_checks_that_were_lost_or_queued_before_an_upgrade_are_still_owed():
    stage, seen = Stage(), []
    released = ["*.filepart", "*._COPYING_", "_temporary/*", "*/_temporary/*"]
    stage.add_consumer("load", consumer(lambda claim: seen.append(claim.key)), ignore=released)
    for name, event in (("lost", "never"), ("queued", "once")):
        for key in (f"{name}.csv.part", f"{name}.csv"):
            stage.upload(b"a", key=key, event=event)
    stage._clock.sleep(60)
    stage.redeploy("load", ignore=UNFINISHED_FILES)
    stage.settle()
    assert stage.sweep() == {}
    stage.settle()
    assert seen == ["queued.csv", "lost.csv"]
