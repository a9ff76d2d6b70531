"""The simulation through its command, and what its seeds meet."""

import re

import pytest

from simulation.aging import AgingWorld
from simulation.changes import ChangingWorld
from simulation.episode import play
from simulation.mirrors.world import MirrorWorld
from simulation.sets.worlds import FolderWorld, PartWorld
from simulation.suspended import SuspendedWorld
from simulation.waits import WaitingWorld
from simulation.world import World
from tests.simulation.command import simulate


@pytest.mark.parametrize("deliveries", [18_000, pytest.param(100_000, marks=pytest.mark.scale)])
def test_the_promise_holds(deliveries):
    ran = simulate(f"--deliveries={deliveries}")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    counts = {
        what: int(n.replace(",", "")) for n, what in re.findall(r"(?m)^ *([\d,]+) (.+)", ran.stdout)
    }
    assert counts["faulted"] > counts["deliveries"] / 3
    assert {"commits", "erasures", "payloads deleted", "ended fenced", "ended unsent"} <= set(
        counts
    )
    assert {
        "wakes",
        "superseded",
        "reruns of a newer version",
        "late uploads",
        "delete markers",
        "moved by the console",
        "replayed by period",
        "calm keys checked",
        "deaths announced",
    } <= set(counts)
    assert counts["keys checked for their last effect"] > 10 * counts.get(
        "keys excused from that", 0
    )


def unmet(stage, wanted):
    """Any change to the protocol moves what a seed meets, so it takes as many seeds as it needs."""
    for seed in range(200):
        result = play(seed, stage(seed))
        assert result.violation is None
        wanted -= set(+result.counts)
        if not wanted:
            break
    return wanted


def test_months_with_no_operator_meet_every_kind_of_expiry_and_deploy():
    wanted = {
        *(f"{what} expired" for what in ("checks", "letters", "rows", "payloads")),
        *("consumers added", "consumers removed", "prefixes narrowed", "prefixes widened"),
        *("pauses", "days with no sweep", "messages to the intake", "losses reported"),
        *("repairs that ended done", "payloads deleted on their date"),
        *("uploads that took days", "alarms that had to stand", "pieces of large keys"),
        *("sweeps that never finished", "invocations of sweeps that were run again"),
        "ranges of sweeps that began at a cut",
    }
    assert unmet(AgingWorld, wanted) == set()


def test_waits_meet_every_kind_of_answer_beside_order_and_erasure():
    wanted = {
        *(f"waits: {why}" for why in ("later", "throttled", "rate_limited")),
        *("early answers", "repeated answers", "late answers refused", "answers seen"),
        *("waits expired", "ended relayed", "wakes timed", "starts reserved", "turns reserved"),
        *("ended queued", "ended blocked", "erasures"),
    }
    assert unmet(WaitingWorld, wanted) == set()


def test_the_commands_are_judged_beside_deleted_keys_and_uneven_chains():
    wanted = {
        *("statuses judged", "statuses that wait for a version", "promises of settled"),
        *("stale letters judged", "live letters judged"),
        "versions that `reconcile` and the sweep had to agree on",
        "acknowledgements of unfinished versions judged",
        *("deleted", "undeletes", "rollbacks", "versions that were current again"),
        *("obsolete letters that a redrive left", "obsolete versions sent on request"),
        *("calls of a step judged", "restarts for new inputs", "types taken away"),
        *("looks again for a correction", "lost leases written off"),
    }
    assert unmet(World, wanted) == set()


def test_deploys_change_the_order_the_chain_and_the_coverage_under_unfinished_claims():
    wanted = {
        *(f"changes of {option}" for option in ("versions", "prefix", "match", "since")),
        *("upstreams added", "upstreams removed", "unfinished claims at a deploy"),
        *("ended queued", "ended ignored", "obsolete versions that nobody owes"),
    }
    assert unmet(ChangingWorld, wanted) == set()


def test_the_id_null_passes_between_uploads_whose_handlers_wait():
    wanted = {
        *("uploads that took over the id", "answers seen", "late answers refused"),
        *("statuses judged", "stages that needed no repair"),
    }
    assert unmet(SuspendedWorld, wanted) == set()


def test_mirrors_meet_every_kind_of_change_beside_joins_waits_and_erasure():
    wanted = {
        *("identical uploads", "delete markers", "undeletes", "rollbacks", "changes of tags"),
        *("keys deleted for good", "calls for a deletion", "unchanged keys judged"),
        *(f"events lost: Object {kind}" for kind in ("Created", "Deleted", "Tags Added")),
        *("calls of a join judged", "answers seen", "deploys", "replays", "keys dead"),
        *("effects after a lost lease", "repeats that a store dropped", "erased rows judged"),
    }
    assert unmet(MirrorWorld, wanted) == set()


def test_folders_meet_empty_sets_late_members_and_expiry():
    wanted = {
        *("empty sets", "runs with a late member", "late duplicates judged", "files expired"),
        *("members' results judged", "calls of tell", "folders found loaded", "erasures"),
        *("load dead: incomplete", "load dead: payload_missing", "deploys", "answers seen"),
    }
    assert unmet(FolderWorld, wanted) == set()


def test_parts_meet_replaced_runs_removals_and_erasure():
    wanted = {
        *("empty sets", "parts removed", "parts found stored", "effects after a lost lease"),
        *("effects of a run that was replaced", "embed dead: parts_failed", "erased rows judged"),
        *("embed skipped: superseded", "rows expired", "deploys", "answers seen"),
    }
    assert unmet(PartWorld, wanted) == set()


@pytest.mark.parametrize("seed", [1, 2, 4, 5, 6, 7, 11])
def test_one_seed_decides_everything(seed):
    first, again = (simulate(f"--seed={seed}", hash_seed=each).stdout for each in "12")
    assert first == again != simulate("--seed=3").stdout
    assert "running -> done" in first
