"""`claimcheck work` and `dev` as real processes, under signals."""

import json
import os
import signal

import pytest

from claimcheck.ledger.events import Cause, Restart
from tests.support.bare import BareStage
from tests.support.docs import block, commands, write_block
from tests.support.stage import eventually, processes_using

pytestmark = pytest.mark.xdist_group("bare")
# It waits for the file that its payload names, so that no test depends on how long a step takes.
HANDLER = """
import os, subprocess, time
from pathlib import Path
from claimcheck import consumer

@consumer
def handler(claim):
    gate = claim.open().read().decode()
    print("printed by the handler")
    helper = gate and subprocess.Popen(["sleep", "600"])
    with open("runs", "a") as runs:
        runs.write(f"{claim.key} {os.getpid()} {os.getppid()}\\n")
    while gate and not Path(gate).exists():
        time.sleep(0.02)
    if helper:
        helper.kill()
    return "first"
"""
LEASE = 4


@pytest.fixture
def staged(emulator, tmp_path):
    """Whatever a test does to its workers, none of their processes may be left."""
    stages, folder = [], tmp_path / "app"
    (folder / "functions" / "slow").mkdir(parents=True)
    for name in ("functions/__init__.py", "runs"):
        (folder / name).touch()
    (folder / "functions/slow/handler.py").write_text(HANDLER)

    def make(**options):
        stages.append(
            BareStage(
                emulator, folder, **{"lease_seconds": LEASE, "timeout_seconds": 300} | options
            )
        )
        return stages[-1]

    yield make
    for process in (process for stage in stages for process in stage.started):
        process.kill()
        process.wait()
    eventually(lambda: not processes_using(folder), seconds=30)


def runs(stage, check=None):
    """(child's id, worker's id) for each start of the handler."""
    lines = [line.split() for line in (stage.folder / "runs").read_text().splitlines()]
    return [
        (int(child), int(worker)) for key, child, worker in lines if not check or key == check.key
    ]


def outcomes(*workers):
    lines = [
        json.loads(x) for each in workers for x in each.said().splitlines() if '"outcome"' in x
    ]
    return [(line["key"], line["outcome"]) for line in lines]


def test_a_handler_that_runs_for_five_leases_commits_once(staged):
    stage = staged()
    check = stage.put("gate")
    workers = [stage.start("work", "slow", "--concurrency=2") for _ in range(2)]
    eventually(lambda: runs(stage))
    first_end = stage.row(check).handler_until
    stage.send(check), stage.send(check)
    eventually(lambda: stage.row(check).handler_until > first_end + 5 * LEASE)
    (stage.folder / "gate").touch()
    eventually(lambda: (check.key, "done") in outcomes(*workers))
    row = stage.row(check)
    assert (row.state, row.commits, row.attempts, len(runs(stage))) == ("done", 1, 1, 1)
    # Without backing off, each duplicate would have come back at least five times.
    assert 2 <= outcomes(*workers).count((check.key, "busy")) < 10
    printed = {"message": "printed by the handler", "consumer": "slow", "key": check.key}
    assert any(json.dumps(printed)[:-1] in each.said() for each in workers)


@pytest.mark.parametrize("backlog", [14, pytest.param(194, marks=pytest.mark.scale)])
def test_killed_and_stopped_workers_lose_nothing_and_commit_nothing_twice(staged, backlog):
    stage = staged()
    workers = [stage.start("work", "slow", "--concurrency=2", "--grace=0") for _ in range(3)]
    held = [stage.put("gate") for _ in range(6)]
    eventually(lambda: len(runs(stage)) >= 6)
    checks = held + [stage.put("") for _ in range(backlog)]
    killed, bereaved, stopped = workers
    cut_short = [x for x in held if runs(stage, x)[0][1] == stopped.pid]
    killed.kill()
    os.kill(next(child for child, worker in runs(stage) if worker == bereaved.pid), signal.SIGKILL)
    stopped.terminate()
    assert stopped.wait() == 0
    (stage.folder / "gate").touch()
    eventually(lambda: not stage.depth().total, seconds=300)
    assert {(x.state, x.commits) for x in map(stage.row, checks)} == {("done", 1)}
    done = [key for key, outcome in outcomes(*workers) if outcome == "done"]
    assert sorted(done) == sorted(each.key for each in checks)
    assert [stage.row(each).attempts for each in cut_short] == [1, 1]  # a shutdown is no attempt


def test_a_shutdown_lets_a_handler_finish_within_its_grace_and_takes_nothing_new(staged):
    stage = staged()
    running, worker = (
        stage.put("gate"),
        stage.start("work", "slow", "--concurrency=2", "--grace=200"),
    )
    eventually(lambda: runs(stage))
    worker.terminate()
    eventually(lambda: "taking no more" in worker.said())
    later = stage.put("")
    (stage.folder / "gate").touch()
    assert worker.wait() == 0
    assert (stage.row(running).state, stage.row(later).updated_at) == ("done", None)
    assert (stage.depth().visible, stage.depth().in_flight) == (1, 0)


@pytest.mark.parametrize("with_rival", [True, False])
def test_a_worker_that_is_frozen_past_its_lease_commits_nothing(staged, with_rival):
    stage = staged()
    check, frozen = stage.put("gate"), stage.start("work", "slow")
    ((child, _),) = eventually(lambda: runs(stage))
    for pid in (frozen.pid, child):
        os.kill(pid, signal.SIGSTOP)
    if with_rival:
        rival = stage.start("work", "slow")
        eventually(lambda: len(runs(stage)) == 2)
    else:
        eventually(lambda: stage.depth().visible)
    (stage.folder / "gate").touch()
    os.kill(child, signal.SIGCONT)  # first, so that nothing but the ledger can stop it
    assert eventually(lambda: outcomes(frozen)) == [(check.key, "fenced")]
    os.kill(frozen.pid, signal.SIGCONT)
    eventually(lambda: stage.row(check).state == "done")
    assert (stage.row(check).commits, len(runs(stage))) == (1, 2)
    if with_rival:
        eventually(lambda: (check.key, "done") in outcomes(rival))


def test_a_worker_whose_renewal_is_refused_kills_its_child(staged):
    stage = staged()
    check, worker = stage.put("gate"), stage.start("work", "slow")
    ((child, _),) = eventually(lambda: runs(stage))
    assert {child, worker.pid} <= set(processes_using(stage.folder))
    row = stage.row(check)
    stage.consumer.ledger.apply(row, Restart(Cause.REPLAY, row))
    eventually(lambda: "had been taken from it" in worker.said())
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_a_handler_that_hangs_is_stopped_and_ends_crashed(staged):
    stage = staged(timeout_seconds=3, lease_seconds=2)
    check = stage.put("never")
    stage.start("work", "slow")
    eventually(lambda: stage.row(check).state == "dead")
    assert (stage.row(check).reason, stage.row(check).attempts) == ("crashed", 3)


def test_a_handler_that_cannot_be_imported_stops_the_worker_before_any_check(staged):
    stage = staged()
    (stage.folder / "functions/slow/handler.py").write_text("import absent_package")
    check, worker = stage.put(""), stage.start("work", "slow", "--concurrency=2")
    assert worker.wait() == 1
    assert all(x in worker.said() for x in ("Traceback", "No module named 'absent_package'"))
    assert (stage.depth().visible, stage.row(check).updated_at) == (1, None)


def test_dev_reloads_on_an_edit_and_shows_an_exceptions_text(staged):
    stage, handler = (made := staged()), made.folder / "functions/slow/handler.py"
    check, dev = stage.put(""), stage.start("dev", "slow")
    eventually(lambda: f'{check.key}: done "first"' in dev.said())
    handler.write_text("def broken(:")
    eventually(lambda: "SyntaxError" in dev.said())
    check = stage.put("")
    handler.write_text(HANDLER.replace('return "first"', 'raise ValueError("the whole" + " text")'))
    eventually(lambda: "ValueError: the whole text" in dev.said())
    assert "the whole text" not in str(stage.row(check))
    dev.send_signal(signal.SIGTERM)
    assert dev.wait() == 0


def test_the_manuals_edit_loop(staged):
    stage = staged(consumer="read", lease_seconds=60)
    write_block("README.md", "functions/read/handler.py", stage.folder)
    start, replay = commands(block("docs/recipes/edit-a-handler-live.md", "claimcheck dev"))
    check, dev = stage.put("item,amount\nbolts,2.5\n", id="march"), stage.start(*start)
    eventually(lambda: 'claims/march: done {"total":2.5}' in dev.said())
    handler = stage.folder / "functions/read/handler.py"
    handler.write_text(handler.read_text().replace('"total"', '"sum"'))
    eventually(lambda: "Reloading" in dev.said())
    assert stage.start(*replay).wait() == 0
    eventually(lambda: stage.row(check).commits == 2)
    eventually(lambda: 'claims/march: done {"sum":2.5}' in dev.said())
    dev.terminate()
    assert dev.wait() == 0
