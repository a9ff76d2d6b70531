"""Each rule of the protocol, as an edit to the real source that breaks it.

`python -m simulation --break NAME` makes one edit in memory, and searches the scenario named here.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1] / "claimcheck"
ROW, MACHINE, JUDGE = "ledger.row", "ledger.machine", "ledger.judge"
TABLE, CODEC = "ledger.table", "ledger.codec"
DELIVERY, LEAVING, ORDER = "runtime.delivery", "runtime.leaving", "runtime.order"
OUTCOMES, ATTEMPT, RATE = "runtime.outcomes", "runtime.attempt", "runtime.rate"
ROUNDS, SCOPE, SCAN, WALK = "sweep.rounds", "sweep.scope", "sweep.scan", "sweep.walk"
REPAIRS, DELETION, LETTERS = "sweep.repairs", "sweep.deletion", "sweep.letters"
RANGES, VERSIONS = "sweep.ranges", "s3.versions"
DLQ, RESEND, REPLAYS = "ops.dlq", "ops.resend", "ops.replays"
LOOKS, REMINDERS, MIRROR = "runtime.looks", "runtime.reminders", "runtime.mirror"
FOLDERS, CENSUS, FOLDER_LOOKS = "ledger.folders", "sets.folders", "runtime.folder_looks"
LEAD, PART_LOOKS = "runtime.lead", "runtime.part_looks"


class Mutant(NamedTuple):
    caught_by: str  # a scenario, within the bound that the tests use
    module: str
    old: str  # which the module holds exactly once
    new: str


_WRITES = {
    # Every write is a compare-and-swap on the row's revision. Otherwise two writers would each
    # overwrite what the other had decided.
    "compare-and-swap": Mutant(
        "two-versions", CODEC, '"#revision = :revision"', '"#revision >= :revision"'
    ),
    # An outcome that meets its own write has succeeded. Otherwise a lost reply would pass for a
    # lost lease, and the newest version would run again.
    "own-outcome": Mutant("overwrite", MACHINE, "if row.recorded_by == event.token:", "if False:"),
    # A write names only the attributes that change. Otherwise it would drop what a later release
    # had stored.
    "keep-unknown-attributes": Mutant(
        "row-from-a-later-release",
        CODEC,
        "in encode(after).items() if",
        "in (dict.fromkeys(was.keys() - {'key', 'version_id'}) | encode(after)).items() if",
    ),
    # A new phase is written only if no wake has come since. Otherwise a commit that was under way
    # would not see the answer, and would leave it in the finished row.
    "wake-is-a-change": Mutant("answer-beside-a-commit", CODEC, "if not is_a_note and", "if 0 and"),
    # A wake's write is refused once its run has ended. Otherwise an answer could land in a row that
    # was finished or erased after the waker read it.
    "wake-is-fenced": Mutant(
        "answer-beside-a-commit", CODEC, "run.number if row.final else run.number - 1", "0"
    ),
}

_LEASES = {
    # Only the holder of the lease records an outcome. Otherwise a worker that outlived its lease
    # could commit over another.
    "lease-token": Mutant(
        "duplicate-check", MACHINE, "lapsed or not row.is_leased_to(event.token)", "not row.lease"
    ),
    # A refused write that shows your own token is a success. Otherwise a lost reply would lock a
    # worker out of its own lease.
    "own-token": Mutant(
        "ledger-fault-costs-nothing",
        TABLE,
        "row = codec.decode(item)",
        "item = item if written or not item else item | {'lease_token': {'S': 'another'}}; "
        "row = codec.decode(item)",
    ),
    # A delivery whose try for the lease fails gives the lease back. Otherwise a lost reply would
    # spend an attempt.
    "give-lease-back": Mutant(
        "ledger-fault-costs-nothing",
        DELIVERY,
        "a crash.\n            self._give_back(view.row)",
        "a crash.",
    ),
    # Recording an outcome is retried harder than other calls. Otherwise one failed call would cost
    # a handler's run.
    "retry-outcomes": Mutant(
        "ledger-fault-costs-nothing", "runtime.retries", "(*_PAUSES, *[4] * 10)", "()"
    ),
    # A failure holds its row until the next attempt is due. Otherwise duplicates would spend the
    # attempts.
    "retry-holds-lease": Mutant(
        "failing-handler", OUTCOMES, "held_until = until if", "held_until = 0 if"
    ),
    # Waiting for a tag is not an attempt. Otherwise a slow tag would exhaust the retries.
    "waiting-is-free": Mutant("late-tag", MACHINE, "if event.reason == Reason.FAILED:", "if True:"),
    # A retry changes the message's visibility, and never sends it again. Otherwise the redrive
    # policy's count would restart.
    "never-resend": Mutant(
        "endless-outage",
        DELIVERY,
        "self._envelope.hide(outcome.retry_after)",
        "return bool(self._envelope._send_again({}, outcome.retry_after))",
    ),
    # A row whose lease was taken away gives no other until that handler must have stopped.
    # Otherwise two handlers would run at once.
    "fence-lasts": Mutant(
        "replay-beside-its-own-delivery",
        MACHINE,
        "fenced_until=row.handler_until",
        "fenced_until=0",
    ),
    # Three leases in a row with no outcome are a death. Otherwise a file that kills its handler
    # would be tried for ever.
    "three-crashes": Mutant(
        "crashes-with-an-outcome-between", OUTCOMES, ">= MAX_CRASHES", ">= 1000"
    ),
    # A recorded outcome resets the count of crashes. Otherwise ordinary retries would look like
    # crashes.
    "reset-crash-count": Mutant(
        "crashes-with-an-outcome-between", MACHINE, "attempts, open_leases=0)", "attempts)"
    ),
    # A delivery that cannot reach the ledger says so in a fresh check. Otherwise three leases lost
    # to an outage would make a letter that blames the handler's time or memory.
    "lost-lease-is-no-crash": Mutant(
        "leases-lost-to-an-outage", DELIVERY, "if self._may_hold_lease:", "if False:"
    ),
    # Such a lease spends an attempt. Otherwise a handler whose outcome can never be written would
    # run again and again.
    "lost-lease-is-an-attempt": Mutant(
        "leases-lost-to-an-outage", MACHINE, "failures = row.run.failures + 1", "failures = 0"
    ),
    # A worker's renewal of its lease needs its token. Otherwise it would extend a rival's lease.
    "renewal-token": Mutant(
        "worker-renews-its-lease",
        MACHINE,
        "(row.lease and row.is_leased_to(event.token))",
        "row.lease",
    ),
}

_DEATHS = {
    # Send the letter, mark the row `dead`, then acknowledge the check. Otherwise a failure in
    # between would leave neither check nor letter.
    "letter-first": Mutant(
        "letter-cannot-be-sent",
        DELIVERY,
        "return unsent, events.RetryLetter(",
        "events.RetryLetter(",
    ),
    # A letter that cannot be sent is noted in the row, and retried alone. Otherwise the handler
    # would run again and again.
    "letter-alone": Mutant(
        "letter-cannot-be-sent", OUTCOMES, "isinstance(row.phase, Dying)", "False"
    ),
    # A death is written under the lease before its letter and its announcement. Otherwise a worker
    # that had lost its lease could announce the death of a finished claim.
    "death-under-lease": Mutant(
        "rejection-or-success",
        DELIVERY,
        "not left.refused and isinstance(dying := left.row.phase, Dying)",
        "dying := outcome.ending == Ending.DEAD and Dying(outcome.reason, outcome.detail)",
    ),
    # Only a check that was sent back revives a dead row. Otherwise any duplicate would.
    "dead-stays-dead": Mutant("dead-stays-dead", DELIVERY, "if self._is_sent_back:", "if True:"),
    # A letter is stale once its claim no longer shows as dead. Otherwise discarding an old letter
    # would give up on a healthy run.
    "stale-once-revived": Mutant(
        "revived-step-keeps-running",
        JUDGE,
        "not (own == NeedsOperator(Trouble.DEAD) or is_dying)",
        "view.row.final",
    ),
    # The letter of a row that is still dying is not stale. Otherwise it could be cleared a moment
    # before its row was dead.
    "dying-is-not-stale": Mutant(
        "stale-letters-are-cleared-beside-a-death", JUDGE, " or is_dying)", ")"
    ),
    # Nor is a check that SQS moved while its commit was unannounced. Otherwise clearing it would
    # end the chain.
    "unannounced-is-not-stale": Mutant(
        "moved-check-still-owes-an-announcement", JUDGE, " and not unannounced", ""
    ),
    # A dead step whose upstream has committed since is not dead. Otherwise `wait` would return just
    # before the step ran again.
    "revived-is-not-dead": Mutant(
        "status-of-a-revived-step",
        JUDGE,
        "isinstance(row.phase, Dead) and not cause",
        "isinstance(row.phase, Dead)",
    ),
}

_CHAINS = {
    # A commit comes before its announcement. Otherwise a later step would read an upstream that is
    # not done.
    "commit-then-announce": Mutant(
        "chain-of-two",
        DELIVERY,
        "nonlocal outcome",
        "nonlocal outcome; from claimcheck.ledger.machine import step; self._leaving.tell(step("
        "row, event_for(outcome, row, self._token, 0), self._config, 0))",
    ),
    # The announcement comes before the acknowledgement. Otherwise a later step might never hear of
    # the commit.
    "announce-then-acknowledge": Mutant(
        "commit-cannot-be-announced",
        DELIVERY,
        "UNANNOUNCED, detail=detail, retry_after=wait",
        "UNANNOUNCED",
    ),
    # A duplicate of a `done` row announces again. Otherwise a worker that died after its commit
    # would end the chain.
    "announce-again": Mutant(
        "chain-of-two",
        DELIVERY,
        "tell(view.row)\n",
        "order.wake(to_tell(view.row, self._config))\n",
    ),
    # A `done` row runs again when an upstream has committed since. Otherwise a replay would not
    # flow down the chain.
    "rerun-on-newer": Mutant(
        "upstream-is-replayed", JUDGE, "NEW_INPUTS if self._is_behind(name)", "NEW_INPUTS if False"
    ),
    # It never runs again on older upstream commits. Otherwise a late delivery would undo a newer
    # result.
    "rerun-on-no-other": Mutant(
        "upstream-is-replayed", JUDGE, "latest.is_after(seen)", "latest != seen"
    ),
    # A step is not called while any ancestor is unfinished or behind. Otherwise it could put a new
    # result beside one that stands on the old.
    "ancestors": Mutant("one-branch-dies-in-a-replay", JUDGE, "self.obstacles(upstream) or ", ""),
    # It reads each of them before that one's upstreams. Otherwise a commit between two reads could
    # pass for one that every branch had caught up with.
    "ancestors-in-order": Mutant(
        "join-beside-a-replay", "model.config", "reversed(found.items())", "found"
    ),
    # A delivery that read older inputs than its row's gets no lease. Otherwise it would repeat the
    # old work in the new run.
    "no-lease-on-old-inputs": Mutant("upstream-is-replayed", MACHINE, " or own.is_after(read)", ""),
    # A step judges the type on each call. Otherwise an invoice that `tag` had made a receipt would
    # still be paid.
    "step-judges-type": Mutant(
        "retagged-while-a-step-waits",
        ATTEMPT,
        "(config.follows_content and config.after)",
        "config.after",
    ),
    # An upstream's commit during a wait starts a new run. Otherwise a result about old inputs would
    # be committed.
    "new-inputs-new-run": Mutant(
        "upstream-commits-during-a-wait",
        MACHINE,
        "case Cause.NEW_INPUTS, _",
        "case Cause.NEW_INPUTS, Deferred(): return replace(row.run, inputs=event.inputs)\n"
        "        case Cause.NEW_INPUTS, _",
    ),
    # That run starts with no answer. Otherwise an old approval would cover new inputs.
    "rerun-forgets-answer": Mutant(
        "upstream-commits-after-an-approval",
        MACHINE,
        "Run(number, event.inputs,",
        "Run(number, event.inputs, answer=row.run.answer, answers=row.run.answers,",
    ),
}

_TURNS = {
    # A version waits while the one before it has not ended. Otherwise two versions would run at
    # once, or out of order.
    "wait-for-older": Mutant("two-versions", ORDER, "if not judge.is_due(ahead):", "if True:"),
    # It writes its id on that version's row. Otherwise nothing would wake it.
    "mark-older": Mutant(
        "two-versions",
        ORDER,
        "self._ledger.apply(ahead.row, events.Follow(follower))\n        return self.n",
        "return self.n",
    ),
    # It then reads that row again. Otherwise it could wait for a version that had just ended.
    "look-after-marking": Mutant(
        "two-versions", ORDER, "self.neighbours.view(ahead.check)", "ahead"
    ),
    # It sends the check of an older version that nobody is working on. Otherwise a lost event would
    # hold up the key until the next sweep.
    "nudge-older": Mutant("older-event-is-lost", ORDER, "if is_idle and", "if False and"),
    # A version is put on record before it gives up its check. Otherwise a deploy could leave it
    # with no check, no row and no report.
    "row-before-queueing": Mutant(
        "queued-as-the-coverage-narrows", MACHINE, "_on_record(row), ahead=", "row, ahead="
    ),
    # A version that is on record is owed, whenever its coverage began. Otherwise one more glob
    # would keep the sweep from repairing it.
    "record-makes-owed": Mutant(
        "queued-as-the-coverage-widens",
        JUDGE,
        "view.has_check or view.row.on_record",
        "view.has_check",
    ),
    # A version that has ended sends its followers' checks before it acknowledges. Otherwise they
    # would wait for ever.
    "wake-next": Mutant("two-versions", LEAVING, "self.order.wake(told)", "None"),
    # A duplicate of such a version sends them again. Otherwise a worker that died after its commit
    # would strand the next.
    "wake-again": Mutant(
        "two-versions",
        DELIVERY,
        "tell(view.row)\n",
        "tell(replace(view.row, place=type(view.row.place)()))\n",
    ),
    # Followers are woken whatever the mode has become. Otherwise a change to `"unordered"` would
    # strand them.
    "wake-in-any-mode": Mutant(
        "queued-as-the-mode-changes",
        MACHINE,
        "if not (row.ended or",
        "if config.versions == 'unordered' or not (row.ended or",
    ),
    # A version that is no longer covered wakes them too. Otherwise they would wait for an end that
    # will never come.
    "wake-when-uncovered": Mutant(
        "queued-behind-one-that-is-dropped",
        LEAVING,
        "stands_aside=end is None",
        "stands_aside=False",
    ),
    # A row with more followers than it can name searches for them. Otherwise the rest would wait
    # for ever.
    "search-for-followers": Mutant(
        "burst-behind-a-slow-version", ORDER, "if told.unnamed_followers:", "if False:"
    ),
    # A discard wakes them too. Otherwise the next version would wait out the retries.
    "discard-wakes": Mutant(
        "discard-wakes-the-next", LEAVING, "if not left.refused:", "if holds_lease or not end:"
    ),
    # A step that passed over an older version, which was not ready, looks again under its lease.
    # Otherwise that one could run in between, and vouch for a late upload that both had passed.
    "still-its-turn": Mutant(
        "step-after-an-unordered-consumer", ORDER, "if not self._passed_over:", "if True:"
    ),
}

_OUT_OF_TURN = {
    # A version that ran out of turn has the newest run again, before it records its own end.
    # Otherwise an old file's effects would stay last.
    "rerun-newest": Mutant(
        "upload-ends-late", ORDER, "self.rerun_the_newest(last_effect)", "False"
    ),
    # It does so when it dies too. Otherwise a failed handler's effects would stay last.
    "rerun-after-death": Mutant(
        "replayed-older-version-dies", DELIVERY, "ending != Ending.SKIPPED", "ending == Ending.DONE"
    ),
    # A handler that has lost its lease does so too. Otherwise a frozen handler's effects would stay
    # last.
    "rerun-when-fenced": Mutant(
        "overwrite", DELIVERY, "self._leaving.after_losing_the_lease()", "pass"
    ),
    # So does the discard of a version that has had attempts. Otherwise those attempts' effects
    # would stay last.
    "rerun-on-discard": Mutant(
        "replayed-older-version-is-discarded",
        LEAVING,
        "else self._last_effect(row)",
        "else None if end else self._last_effect(row)",
    ),
    # So does a step that is blocked between two attempts. Otherwise the first one's effects would
    # stay last, since it may never run again.
    "rerun-when-blocked": Mutant(
        "step-is-blocked-after-an-effect",
        LEAVING,
        "else self._last_effect(row)",
        "else end and self._last_effect(row)",
    ),
    # A version that has waited counts as having had effects. Otherwise an old file's job would stay
    # last.
    "rerun-after-wait": Mutant(
        "replayed-older-version-waits-and-skips",
        MACHINE,
        "_counted(row if event.called else",
        "_counted(row if False else",
    ),
    # A newer version that is past a `Later` begins again. Otherwise an old file's job would stay
    # last.
    "rerun-a-wait": Mutant(
        "replay-while-the-newest-waits", MACHINE, "Running) or row.resumes", "Running)"
    ),
    # A version that takes over the duty of that rerun counts as having had effects. Otherwise
    # nobody would do it if that version skipped.
    "hand-over": Mutant("redriven-together", MACHINE, "max(1, row.place.calls)", "row.place.calls"),
    # A version writes its id even on one before it that has ended. Otherwise an upload that ends
    # late could not tell that a newer version had gone past.
    "mark-in-passing": Mutant(
        "late-upload-deep-in-a-key",
        ORDER,
        "self._ledger.apply(ahead.row, events.Follow(follower))\n                self._take",
        "self._take",
    ),
    # A version ran in turn only if the one before it names no other follower. Otherwise a late
    # upload's effects would stay last.
    "no-other-follower": Mutant("late-upload-deep-in-a-key", JUDGE, "not (others or ", "not ("),
    # That one must have run in turn itself. Otherwise one late upload would vouch for the next.
    "in-turn-itself": Mutant("two-late-uploads-deep-in-a-key", JUDGE, "place.in_turn and ", ""),
    # The newest few versions must not have begun. Otherwise one that ran under another mode, and
    # left no sign, would be overlooked.
    "newest-not-begun": Mutant(
        "late-upload-after-another-mode", ORDER, "for each in newest)", "for each in ())"
    ),
    # A version does not end while a seal keeps the newest from running again. Otherwise its effects
    # would stay last.
    "seal-holds-the-older": Mutant(
        "late-upload-behind-a-seal", ORDER, "raise Sealed(row.sealed_until)", "pass"
    ),
    # That seal also refuses its discard. Otherwise its attempts' effects would stay last.
    "seal-refuses-discard": Mutant(
        "discard-behind-a-seal",
        DLQ,
        "self.sealed.append(group)",
        "self.consumer.ledger.apply(group.row, events.Discard(group.reason, group.row))",
    ),
}

_LATEST = {
    # Under `"latest"`, a version waits for an older one that is running. Otherwise the two would
    # run at once.
    "latest-waits": Mutant(
        "overwrite-under-latest",
        ORDER,
        "if refused == Refused.HELD:",
        "if refused == Refused.HELD:\n                    break",
    ),
    # Only a newer version of a type that the consumer takes supersedes one. Otherwise neither would
    # run.
    "latest-that-is-taken": Mutant(
        "newer-version-of-another-type", JUDGE, " and newer.has_taken_type()", ""
    ),
    # A step holds back while a newer version is unfinished upstream. Otherwise it would pay an
    # invoice whose correction was on its way.
    "latest-holds-back": Mutant(
        "correction-upstream", JUDGE, "by=newest) if newest", "by=newest) if False"
    ),
    # It keeps a check meanwhile. Otherwise it would not learn that the correction was skipped.
    "held-back-looks-again": Mutant(
        "correction-is-skipped-upstream",
        DELIVERY,
        "if age > self._config.max_wait_days",
        "if age > 0",
    ),
    # The current version does not stay `superseded` or `deleted`. Otherwise it would never run
    # after an undelete or a rollback.
    "current-is-reopened": Mutant("undeleted", JUDGE, "return Cause.CURRENT_AGAIN", "pass"),
    # A delivery lists the key again before it reopens such a version. Otherwise one that had just
    # been superseded would run beside the newest.
    "current-for-certain": Mutant(
        "overwrite-under-latest", DELIVERY, "if cause == Cause.CURRENT_AGAIN and", "if False and"
    ),
}

_OBSOLETE = {
    # A redrive leaves a version that a newer one has overtaken. Otherwise an old amount would be
    # paid, and the newest then paid again.
    "redrive-leaves-obsolete": Mutant(
        "redrive-of-an-overtaken-version", DLQ, "if self.sends_obsolete", "if True"
    ),
    # A delivery leaves such a version if the console sent its letter back. Otherwise the console's
    # redrive, which cannot choose, would run it.
    "console-leaves-obsolete": Mutant(
        "console-redrive-of-an-overtaken-version", DELIVERY, "self._envelope.was_chosen", "True"
    ),
    # A newer version that is being sent back too has overtaken nothing. Otherwise a redrive after
    # an outage would leave all but the newest.
    "sent-back-together": Mutant("redrive-of-a-whole-key", JUDGE, " and not sent_back(each)", ""),
    # Every version of a deleted key is obsolete. Otherwise handlers would run on files that their
    # owners had withdrawn.
    "deleted-is-obsolete": Mutant(
        "bulk-replay-of-a-deleted-key", JUDGE, "each.deleted or overtaken", "overtaken"
    ),
    # A bulk replay leaves what is obsolete. Otherwise it would run on withdrawn files.
    "replay-leaves-obsolete": Mutant(
        "bulk-replay-of-a-deleted-key",
        REPLAYS,
        "{} if choice.even_obsolete else",
        "{} if True else",
    ),
    # A backfill leaves it too. Otherwise a new consumer would run on withdrawn files.
    "backfill-leaves-obsolete": Mutant(
        "backfill-of-a-deleted-key", RESEND, "if not self._obsolete:", "if False:"
    ),
    # An obsolete version that nobody owes is not reported. Otherwise the alarm would never clear.
    "obsolete-is-not-reported": Mutant(
        "backfill-of-a-deleted-key", JUDGE, "not (obsolete or (view.held", "not ((view.held"
    ),
}

_COMMANDS = {
    # A discard is conditional on the row that the operator was shown. Otherwise a claim that was
    # replayed meanwhile would be lost.
    "conditional-discard": Mutant(
        "discard-beside-a-replay",
        DLQ,
        "events.Discard(group.reason, row,",
        "events.Discard(group.reason, self.consumer.ledger.row(row),",
    ),
    # A command writes all of a key's rows before it sends their checks. Otherwise the newest would
    # find nothing to wait for, and run twice.
    "rows-before-checks": Mutant(
        "backfill-of-two-versions",
        RESEND,
        "not each.consumer.ledger.apply(each.row, event).refused",
        "True",
    ),
    # `tag` deletes old letters only after it has reset the rows and sent the checks. Otherwise an
    # interruption would lose the claim.
    "tag-deletes-last": Mutant(
        "tag-for-a-dead-claim",
        RESEND,
        "stale = list(scanned.letters.values())",
        "stale = scanned.delete(list(scanned.letters.values()))",
    ),
    # A row that was ever started again reads its tags under the lease. Otherwise it could act on
    # the type from before `tag`.
    "reread-tags": Mutant(
        "tag-beside-a-delivery", DELIVERY, "if leased.row.reopened_at", "if False"
    ),
    # Starting again keeps a row's result. Otherwise a failed replay would destroy a good result.
    "commit-stands": Mutant(
        "replayed-older-version-dies",
        MACHINE,
        "Pending()), run=run, reopened_at=",
        "Pending()), run=run, commit=None, reopened_at=",
    ),
    # Erasing a row takes its lease away. Otherwise a running handler would commit its result after
    # all.
    "erasure-fence": Mutant(
        "erase-beside-a-delivery",
        MACHINE,
        "_fenced(row, Erased())",
        "row if row.lease else _fenced(row, Erased())",
    ),
    # An erasure waits for any live lease to end. Otherwise that handler would write an output
    # afterwards.
    "erasure-waits": Mutant(
        "erase-beside-a-delivery", "ops.erasure", "time.sleep(seconds)", "pass"
    ),
    # It does not wait for the end of a backoff or a `Later`. Otherwise it would sleep for a handler
    # that does not exist.
    "erase-ends-wait": Mutant(
        "erase-during-a-wait",
        MACHINE,
        "fenced_until=row.handler_until",
        "fenced_until=getattr(row.phase, 'until', 0)",
    ),
    # It removes the row's note and answer. Otherwise private data would stay.
    "erase-the-wait": Mutant(
        "erase-during-a-wait", MACHINE, "uploads)),\n        run=Run(row.run.number),", "uploads)),"
    ),
    # Other bytes under the id `null` get a new run. Otherwise an ended upload's token would fit the
    # one that replaced it.
    "other-bytes-new-run": Mutant(
        "other-bytes-under-the-same-id", MACHINE, "Run(row.run.number + 1)", "Run(row.run.number)"
    ),
}

_SWEEPS = {
    # Before the sweep deletes a payload it seals each row, with a write that fails if the row has
    # changed. Otherwise a replay that came first would lose its payload.
    "seal": Mutant("replay-beside-a-deletion", DELETION, " and _seal(each.standings)", ""),
    # A sealed row cannot start again. Otherwise a replay that came later would find no payload.
    "seal-refuses-replay": Mutant(
        "replay-beside-a-deletion", MACHINE, "if row.sealed_until > now:", "if False:"
    ),
    # A key's versions are deleted oldest first. Otherwise an older version would become current.
    "oldest-first": Mutant(
        "finished-payloads-go-oldest-first",
        DELETION,
        "in reversed(candidates):",
        "in candidates:",
    ),
    # A row that is not final holds its payload, whether or not it is still covered. Otherwise a
    # narrower prefix would delete unfinished work.
    "row-holds": Mutant(
        "unfinished-and-no-longer-covered",
        JUDGE,
        "return not isinstance(need, Finished)\n",
        "return view.covered and not isinstance(need, Finished)\n",
    ),
    # So does a consumer that owes the version and has no row for it. Otherwise the first sweep
    # after a gap would delete what it should repair.
    "owed-holds": Mutant(
        "lost-event", WALK, "|= each.holds or", "|= each.holds and each.row.exists or"
    ),
    # A key's newest and last `done` versions stay while an older one is held. Otherwise a late
    # redrive would have the last effect.
    "newest-done-stays": Mutant(
        "newest-outlasts-a-dead-version", DELETION, "(each.held or needed)", "each.held"
    ),
    # The sweep deletes a payload that is due and that nothing holds. Otherwise finished payloads
    # would stay for `unfinished_days` more.
    "delete-when-due": Mutant(
        "payload-goes-on-its-date", DELETION, "self._is_out_of_date(each.version) or ", ""
    ),
    # It counts the days as S3 does, up to the next midnight in UTC. Otherwise payloads would go a
    # day early.
    "never-sooner": Mutant(
        "payload-goes-on-its-date", DELETION, " + 1 + self._days)", " + self._days)"
    ),
    # Only a final row has an expiry. Otherwise an unfinished claim could vanish from the ledger.
    "only-final-expires": Mutant("dead-stays-dead", MACHINE, " if after.final else None", ""),
    # A final row lives `unfinished_days` longer until its version has gone. Otherwise finished work
    # would look owed, and run again.
    "row-outlasts-version": Mutant(
        "months-with-no-sweep",
        MACHINE,
        "int(now) + config.row_life_seconds",
        "int(now) + config.ledger_ttl_days * 86_400",
    ),
    # The sweep writes a row for an owed version whose check it holds back. Otherwise a paused
    # consumer's claims could vanish.
    "put-on-record": Mutant(
        "paused-until-the-payload-goes",
        REPAIRS,
        "consumer.ledger.apply(row, events.Keep(owed))",
        "pass",
    ),
    # The sweep reads each ledger as well as the bucket. Otherwise an expired payload would end in
    # an all-clear.
    "read-the-ledger": Mutant(
        "paused-until-the-payload-goes", ROUNDS, "kinds = list(Kind)", "kinds = list(Kind)[1:]"
    ),
    # It sends the check of an owed version that has been left alone. Otherwise a lost event would
    # need a person.
    "resend-lost": Mutant("lost-event", REPAIRS, "[x.check.to_body() for x in own]", "[]"),
    # It sends none to a paused consumer. Otherwise each day would add duplicates to the queue.
    "spare-the-paused": Mutant(
        "paused-until-the-payload-goes",
        ROUNDS,
        "reaches_lambda and is_paused(deployment, consumer)",
        "False",
    ),
    # It sends none for a version that is not owed. Otherwise a wider prefix would run the handler
    # on old files.
    "never-backfill": Mutant(
        "wider-prefix",
        REPAIRS,
        "elif judge.needs_a_check(",
        "elif isinstance(need, NotOurs) or judge.needs_a_check(",
    ),
    # It renews each letter before it expires. Otherwise an intake's only copy of a message would be
    # lost.
    "renew-letters": Mutant(
        "intakes-letter-is-renewed", LETTERS, "if started - oldest <", "if 0 <"
    ),
    # It writes a new letter for a dead row that has none. Otherwise the DLQ and its alarm would
    # show nothing.
    "replace-letters": Mutant(
        "letter-expires", LETTERS, "(config.intake or not send(", "(True or not send("
    ),
    # It reports an intake's dead row that has no letter. Otherwise that loss would end in an
    # all-clear.
    "report-lost-message": Mutant(
        "intakes-letter-expires",
        LETTERS,
        "(config.intake or not send(",
        "(not config.intake and not send(",
    ),
}

_DAILY_SWEEPS = {
    # The sweep looks back four days before the last one began. Otherwise a slow multipart upload,
    # which S3 dates by its start, would pass for old.
    "slow-upload-margin": Mutant(
        "slow-upload-loses-its-event", SCOPE, " - SLOW_UPLOAD_SECONDS", ""
    ),
    # It looks back from the last sweep that finished. Otherwise it would miss the days that had
    # none.
    "since-the-last-sweep": Mutant(
        "days-that-no-sweep-stood-in-for",
        SCOPE,
        "or moment >= self.last_began",
        "or moment >= self.began",
    ),
    # Only a sweep that has finished leaves a bookmark. Otherwise the next would pass by what it
    # never reached.
    "bookmark-when-finished": Mutant(
        "days-that-no-sweep-stood-in-for",
        ROUNDS,
        "    most = _TASKS",
        "    _leave_bookmarks(deployment, progress)\n    most = _TASKS",
    ),
    # One that leaves more to time leaves none. Otherwise what it took for young would be old the
    # next day.
    "bookmark-of-the-daily": Mutant(
        "days-that-no-sweep-stood-in-for",
        ROUNDS,
        "scope.older_than > DEFAULT_AGE_SECONDS",
        "scope.older_than < 0",
    ),
    # A bookmark holds when its sweep began. Otherwise an upload behind a long walk would be missed.
    "bookmark-of-its-start": Mutant(
        "upload-behind-a-long-sweep",
        ROUNDS,
        "Bookmark(progress.scope.began,",
        "Bookmark(time.time(),",
    ),
    # A consumer that was added during a sweep gets no bookmark. Otherwise it would have no full
    # pass.
    "bookmark-for-those-seen": Mutant(
        "consumer-is-added-during-a-sweep",
        ROUNDS,
        "progress.coverage.get(consumer.name)",
        "coverage_of(consumer)",
    ),
    # A ledger with no bookmark gets a full pass. Otherwise a new consumer's old files would go
    # unreported for weeks.
    "full-pass-for-the-new": Mutant(
        "alarm-for-a-new-consumer", ROUNDS, "all(x and x.coverage", "all(not x or x.coverage"
    ),
    # So does a change of coverage. Otherwise the same would follow a wider prefix.
    "full-pass-for-coverage": Mutant(
        "alarm-for-a-wider-coverage", ROUNDS, " and x.coverage == coverage[name]", ""
    ),
    # A new delete marker is a change. Otherwise a mirror's lost deletion would wait for its turn.
    "marker-is-a-change": Mutant(
        "old-mirrored-key-is-deleted", WALK, "is_new or scope.has_been_deleted(", "is_new and bool("
    ),
    # Each key has its turn once in 30 days. Otherwise a mirror would never learn of a lost change
    # of tags.
    "rotation": Mutant(
        "mirror-has-its-turn-late", SCOPE, " or cell % ROTATION_DAYS in self._shares", ""
    ),
    # A sweep takes the turns of the days that had none. Otherwise those keys would wait another
    # month.
    "missed-turns": Mutant(
        "mirror-has-its-turn-late", SCOPE, "max(first, today - days + 1)", "today"
    ),
    # A mirror's rows have their turns too. Otherwise a key that was deleted for good would stay in
    # the store.
    "rotation-of-rows": Mutant(
        "mirrored-keys-go-without-trace",
        ROUNDS,
        "scope.shares(days) if rotates else set()",
        "set()",
    ),
    # Tasks that do not fit one round go to the next. Otherwise they would never run.
    "tasks-wait-their-round": Mutant(
        "mirrored-keys-go-without-trace", ROUNDS, "[*left, *progress.waiting]", "[*left]"
    ),
    # A key with a version that is due is looked up. Otherwise its payload would wait for its turn.
    "due-is-looked-up": Mutant(
        "old-key-is-due", WALK, "if key.name in due\n            or ", "if "
    ),
    # Its rows are read in every ledger, covered or not. Otherwise a held payload would be deleted
    # unread.
    "read-before-deleting": Mutant(
        "unfinished-and-no-longer-covered", WALK, "x.key in due or each", "each"
    ),
    # The walk looks up the keys that the scans have marked. Otherwise an old version's lost replay
    # would wait for its turn.
    "scan-marks": Mutant(
        "old-version-loses-its-replay",
        ROUNDS,
        "marked=progress.found.marked)",
        "marked=progress.scope.marked)",
    ),
    # The scan takes an upstream's rows that were lately written. Otherwise so would a lost
    # announcement.
    "scan-finds-commits": Mutant(
        "old-version-loses-its-announcement",
        SCAN,
        "lately if listeners else",
        "lately if False else",
    ),
    # It takes rows that were passed over. Otherwise so would a rollback under "latest".
    "scan-finds-rollbacks": Mutant(
        "old-version-is-current-again", SCAN, "if row.was_passed_over]", "if False]"
    ),
    # It reads a scanned row again before it acts. Otherwise finished work could raise the alarm.
    "reread-a-scanned-row": Mutant(
        "scan-is-out-of-date",
        SCAN,
        "if x.row.exists]\n        if consumer",
        "]\n        found = [replace(x, view=replace(x.view, row=y)) for x, y in zip(found, loose)]"
        "\n        if consumer",
    ),
    # Whatever a sweep reports is marked for the next. Otherwise an alarm for a version with no row
    # would clear unlooked at.
    "findings-are-marked": Mutant(
        "alarm-for-a-new-consumer", REPAIRS, "self.mark(row.key)  # it", "pass  # it"
    ),
    # The next sweep looks up what the bookmark has marked. Otherwise the same would happen.
    "marks-are-taken-up": Mutant(
        "alarm-for-a-new-consumer", ROUNDS, "marked=marked.marked", 'marked="0"'
    ),
    # A check that this same sweep sent raises no alarm. Otherwise a range that was run again would.
    "own-repair-is-no-alarm": Mutant(
        "range-is-run-again", REPAIRS, "repaired_at <= self.scope.began and", "repaired_at and"
    ),
    # A row keeps the time of its first repair. Otherwise a range that was run again would clear the
    # alarm.
    "first-repair-stands": Mutant(
        "range-is-run-again",
        MACHINE,
        "row.repaired_at or event.repaired_at",
        "event.repaired_at or row.repaired_at",
    ),
    # A stored version's row is renewed 45 days before it expires. Otherwise it could expire between
    # two turns.
    "expiry-notice": Mutant(
        "row-outlasts-a-quiet-version", REPAIRS, "(ROTATION_DAYS + 15) * DAY", "2 * DAY"
    ),
    # A range has the key at its end. Otherwise that key would fall between two ranges.
    "cut-has-its-key": Mutant(
        "keys-at-the-cuts", WALK, "x.check.key <= task.until", "x.check.key < task.until"
    ),
    # It has no key beyond its end. Otherwise two ranges would repair and count the same version.
    "range-ends-at-its-cut": Mutant(
        "keys-at-the-cuts", WALK, "task.until is None or x.check.key <= task.until", "True"
    ),
    # Each piece of a range ends where the next begins. Otherwise the keys between would never be
    # swept.
    "cuts-leave-no-gap": Mutant(
        "keys-at-the-cuts", RANGES, "[*cuts[1:], task.until]", "[*cuts[1:], cuts[-1]]"
    ),
    # A page's last key is left for the next page. Otherwise its older versions would be passed by.
    "page-ends-on-a-whole-key": Mutant(
        "keys-at-the-cuts",
        VERSIONS,
        'if x < page["NextKeyMarker"]',
        'if x <= page["NextKeyMarker"]',
    ),
    # Only the first piece of a range goes on within a large key. Otherwise the others would take
    # that key too.
    "cut-starts-afresh": Mutant("cut-beside-a-large-key", RANGES, ", inside=None)", ")"),
    # A piece assumes that an older version is held. Otherwise the newest would go while the oldest
    # was dead.
    "unseen-may-be-held": Mutant(
        "large-key-with-a-dead-version", DELETION, "= has_more, has_more", "= has_more, False"
    ),
    # It also assumes that an older one stays. Otherwise finished payloads would go early, while an
    # older version was dead.
    "unseen-may-stay": Mutant(
        "large-key-goes-oldest-first", DELETION, "= has_more, has_more", "= False, has_more"
    ),
    # A piece's last version stays for the day. Otherwise the next piece could not be listed from
    # it.
    "piece-keeps-its-marker": Mutant(
        "large-key-with-a-dead-version",
        WALK,
        "key.acted_on[:-1] if key.older else key.acted_on",
        "key.acted_on",
    ),
    # The pieces end elsewhere the next day. Otherwise that version could stay for good.
    "pieces-move": Mutant(
        "piece-ends-on-the-only-one-due", WALK, "int(self._scope.began // DAY) % 2", "0"
    ),
    # A piece's first version is dated by the last of the piece before. Otherwise it would be
    # deleted early.
    "piece-knows-its-successor": Mutant(
        "piece-begins-with-an-old-version",
        VERSIONS,
        "_pages(s3, request, None, newer)",
        "_pages(s3, request, None, None)",
    ),
    # A piece is judged with the newer versions that matter. Otherwise its first would pass for the
    # key's newest.
    "piece-sees-the-newer": Mutant("large-key-in-a-mirror", WALK, "keys[0].newer = newer", "pass"),
    # And with the next older ones. Otherwise a version that only waits its turn would seem to have
    # lost its check.
    "piece-sees-the-older": Mutant(
        "large-key-waits-in-line", WALK, "*self.own, *self.older]", "*self.own]"
    ),
    # A reason that means no trouble is stored apart. Otherwise a backlog would throttle the index,
    # and so the table.
    "quiet-reasons": Mutant(
        "only-trouble-is-indexed",
        CODEC,
        '"reason": not is_quiet and row.reason',
        '"reason": row.reason',
    ),
    # Any other stays in the index. Otherwise a dead claim would not be listed.
    "trouble-is-indexed": Mutant(
        "only-trouble-is-indexed", CODEC, "is_quiet = row.is_below_a_file or", "is_quiet = True or"
    ),
    # A quiet reason is read back. Otherwise a version that was passed over would seem skipped for
    # good.
    "quiet-reason-is-read": Mutant(
        "undeleted", CODEC, "        reason = quiet\n", "        pass\n"
    ),
}

_WAITS = {
    # A wait holds its row until it is due. Otherwise any duplicate would end the wait.
    "wait-holds-lease": Mutant("long-wait", ROW, " | Deferred(until=until)", ""),
    # A wait adds no failure. Otherwise waiting would use up the retries.
    "wait-is-no-attempt": Mutant(
        "throttled-handler",
        MACHINE,
        "waited=row.run.waited +",
        "failures=row.run.failures + 1, waited=row.run.waited +",
    ),
    # A handler's throttled call is a wait. Otherwise a busy service would dead-letter healthy
    # claims.
    "throttling-is-a-wait": Mutant("throttled-handler", ATTEMPT, " or is_throttling(decided)", ""),
    # The time since which a key has been failing passes to its next version. Otherwise overwrites
    # would hide a stall.
    "stall-outlasts-overwrite": Mutant(
        "stall-through-overwrites", MACHINE, "failing_since=event.failing_since", "failing_since=0"
    ),
    # Each wait counts toward `max_wait_days`. Otherwise a claim could wait for ever.
    "wait-expires": Mutant("endless-wait", MACHINE, "max(0, event.until - now)", "0"),
    # A `Later` resets the count of failures. Otherwise a long poll's scattered errors would kill
    # it.
    "later-resets-failures": Mutant("long-poll-with-errors", MACHINE, "failures=0,  #", "#"),
    # A check that comes during a wait sends the next before it is acknowledged. Otherwise a long
    # wait would lose its check.
    "relay-then-acknowledge": Mutant(
        "long-wait",
        DELIVERY,
        "self._relay(row, until, Outcome(Ending.RELAYED), after_hop=row.run.hop)",
        "Outcome(Ending.RELAYED)",
    ),
    # Those checks are numbered, and one that the row has passed is dropped. Otherwise each
    # duplicate would last as long as the wait.
    "drop-spare-checks": Mutant("long-wait", DELIVERY, "self._envelope.hop < row.run.hop", "False"),
    # No check is spare until a wait has sent its own. Otherwise its only one could be dropped.
    "hops-start-anew": Mutant(
        "wait-after-a-lost-check", MACHINE, "turn=None, hop=0)", "turn=None)"
    ),
    # A woken row can be leased at once. Otherwise an answer would lie unread until the wait ended.
    "wake-ends-wait": Mutant(
        "answer-ends-one-wait", ROW, "self.run.wakes > self.run.wakes_seen", "False"
    ),
    # A `Later` uses up only the wakes that came before its lease. Otherwise a quick answer would
    # not end the wait.
    "early-wake": Mutant("answer-at-any-moment", MACHINE, "pause.wakes_seen", "row.run.wakes"),
    # It does use those up. Otherwise one wake would end every later wait.
    "wake-once": Mutant("answer-ends-one-wait", MACHINE, "pause.wakes_seen", "0"),
    # It leaves an answer that its handler has not seen. Otherwise a quick answer would be lost.
    "early-answer": Mutant(
        "answer-at-any-moment", MACHINE, "pause.answers_seen", "row.run.answers"
    ),
    # It uses up the answer that its handler saw. Otherwise the next question would get the last
    # one's answer.
    "answer-once": Mutant("answer-ends-one-wait", MACHINE, "pause.answers_seen", "0"),
    # `wake` refuses a row that has ended. Otherwise the sender would not learn that it came too
    # late.
    "late-answer": Mutant("answer-for-a-dead-run", TABLE, "if state == State.DEAD", "if False"),
    # It still stores the answer on a dead row. Otherwise the redriven claim would wait for an
    # answer that had been and gone.
    "answer-for-redrive": Mutant(
        "answer-for-a-dead-run", TABLE, "state in FINAL", "state in (*FINAL, State.DEAD)"
    ),
    # It refuses the token of an earlier run. Otherwise a replay would get an old run's answer.
    "token-names-run": Mutant(
        "replay-during-a-wait", RESEND, "token.run,", "consumer.ledger.row(check).run.number,"
    ),
    # A new run starts with no note or answer. Otherwise a replay would resume the old run's job.
    "replay-forgets-wait": Mutant(
        "replay-during-a-wait",
        MACHINE,
        "if has_new_run else new",
        "if has_new_run else replace(row.run, number=number)",
    ),
    # `tag` keeps the run's note and answer. Otherwise an answer would be lost.
    "tag-keeps-wait": Mutant(
        "tag-during-a-wait",
        MACHINE,
        "resumed = _resumed(row, event)",
        "resumed = Run(row.run.number)",
    ),
}

_RATES = {
    # Each reservation moves the next free start on by one interval. Otherwise handlers would start
    # together.
    "reserve-a-start": Mutant("burst-at-a-rate", RATE, "{line: self._step})", "{line: 1})"),
    # A handler starts no sooner than its reserved time. Otherwise handlers would start together.
    "start-on-time": Mutant(
        "burst-at-a-rate", RATE, "self._sleep(max(0, start - self._clock()))", "pass"
    ),
    # A claim whose turn has come still reserves a start. Otherwise late checks would crowd the
    # rate.
    "turn-is-no-start": Mutant(
        "late-check-meets-the-next-turn", RATE, "if (start := ", "if (start := now if in_turn else "
    ),
    # One that has missed its turn does not sleep for a start. Otherwise after a pause, one tenant
    # would fill every function.
    "missed-turn": Mutant(
        "other-tenant-after-a-pause", RATE, "<= now < turn + _TURN_SECONDS", "<= now and turn"
    ),
    # A start that follows an idle minute voids the turns ahead. Otherwise new claims would wait
    # behind a backlog that had been discarded.
    "void-old-turns": Mutant("backlog-is-discarded", RATE, 'changes["next_turn"] = None', "pass"),
    # A rate's wait keeps the count of crashes. Otherwise a claim could crash for ever.
    "rate-keeps-crashes": Mutant("crashes-at-a-rate", MACHINE, ", open_leases=crashes", ""),
    # Each folder of `rate_by` has its own next free start. Otherwise one tenant would hold up the
    # rest.
    "rate-for-each": Mutant("other-tenant-after-a-pause", ATTEMPT, "config.tenant(row.key)", '""'),
}

_MIRRORS = {
    # The look that decides what to run is made under the lease. Otherwise a deletion could run
    # after the undelete's own check had found nothing to do.
    "look-under-the-lease": Mutant(
        "mirror-undelete", LOOKS, "self._with_what_it_holds(leased)", "leased"
    ),
    # A check that meets a live lease comes back later. Otherwise a change during a run would be
    # lost.
    "come-back-after-a-lease": Mutant(
        "mirror-overwrite", REMINDERS, "self.come_back(row, max(_SOONEST_SECONDS, seconds))", "pass"
    ),
    # Once a run has begun, the last commit no longer says what the store holds. Otherwise A, a
    # failed B and A again would leave B there.
    "begun-run-voids-the-commit": Mutant(
        "mirror-after-a-failed-change",
        MACHINE,
        "if event.restart:",
        "if row.commit and event.content.is_unchanged_from(row.commit.content):\n"
        "        return replace(row, phase=Skipped(), content=event.content)\n"
        "    if event.restart:",
    ),
    # A handler that has lost its lease puts the store in doubt. Otherwise its effect could be last.
    "doubt-after-a-lost-lease": Mutant(
        "mirror-overwrite", LOOKS, "self._ledger.apply(row, events.Doubt(token)).row", "row"
    ),
    # It also sees to it that a check comes. Otherwise nothing would settle the doubt.
    "doubt-keeps-its-check": Mutant(
        "mirror-overwrite", DELIVERY, "self._reminders.come_back(doubted, 1)", "None"
    ),
    # That check is a fresh one. Otherwise a rival that was given the old one could delete it.
    "doubt-sends-a-fresh-check": Mutant(
        "mirror-chain",
        DELIVERY,
        "self._time.call(lambda: self._reminders.come_back(doubted, 1), to_the_end=True)",
        "return Outcome(Ending.FENCED, retry_after=1)",
    ),
    # The doubt outlasts a rival's run that was under way. Otherwise a rival that had its effect
    # first would vouch for the store.
    "doubt-outlasts-a-commit": Mutant(
        "mirror-overwrite",
        MACHINE,
        "_recorded(row, event, Done())",
        "_recorded(_with_run(row, in_doubt=False), event, Done())",
    ),
    # New content revives a dead row. Otherwise a corrected file would wait for a redrive.
    "change-revives-the-dead": Mutant(
        "mirror-revived",
        JUDGE,
        "if self._mirrors:",
        "if self._mirrors and not isinstance(row.phase, Dead):",
    ),
    # It revives a discarded row too. Otherwise one discard would end a key's mirroring for ever.
    "change-revives-the-discarded": Mutant(
        "mirror-revived",
        JUDGE,
        "if self._mirrors:",
        "if self._mirrors and not isinstance(row.phase, Discarded):",
    ),
    # It ends a backoff or a wait. Otherwise the store would be stale for as long as that lasts.
    "change-ends-a-wait": Mutant(
        "mirror-changes-during-a-wait", JUDGE, "if not cause and (until :=", "if (until :="
    ),
    # It starts a new run. Otherwise a note about the old content would reach the new.
    "change-is-a-new-run": Mutant(
        "mirror-changes-during-a-wait", MACHINE, "replace(new, turn=row.run.turn)", "row.run"
    ),
    # Each run has its own idempotency key. Otherwise an API would drop the second A of A, B, A.
    "key-for-each-run": Mutant("mirror-follows-every-change", ROW, "if self.run.id:", "if False:"),
    # Content is compared by its digest. Otherwise an identical upload would cost a call.
    "unchanged-is-free": Mutant(
        "mirror-follows-every-change",
        "ledger.content",
        "if self.version_id and self.digest is None:",
        "if self.version_id:",
    ),
    # An identical upload moves the row to its version. Otherwise a step would read one that may
    # have gone.
    "move-the-version": Mutant(
        "mirror-step-after-an-identical-upload", JUDGE, "content != row.content", "False"
    ),
    # A check relies on a reminder that is on its way. Otherwise a busy key would fill the queue.
    "one-reminder": Mutant(
        "mirror-written-during-a-slow-run",
        REMINDERS,
        "if now < row.reminder",
        "if 0 > row.reminder",
    ),
    # A reminder takes its note away before it looks. Otherwise a later check would rely on it.
    "reminder-arrives": Mutant(
        "mirror-reminder-comes-early", REMINDERS, "if not (is_noted or", "if True or (is_noted or"
    ),
    # An overdue reminder does not count. Otherwise a lost one would swallow later changes.
    "overdue-reminder": Mutant(
        "mirror-reminder-is-lost", REMINDERS, "if now < row.reminder", "if 0 < row.reminder"
    ),
    # A join's first ancestors must stand on the same content. Otherwise it would mix two files.
    "join-on-one-content": Mutant(
        "mirror-join",
        JUDGE,
        "if not (is_the_same or all(each.deleted for each in contents)):",
        "if False:",
    ),
    # A step runs only on the tags that its upstreams saw. Otherwise its inputs would not agree.
    "step-on-the-same-tags": Mutant(
        "mirror-step-meets-other-tags", MIRROR, "!= content.tags:", "is None:"
    ),
    # The sweep reads tags. Otherwise a lost change of type would never be mirrored.
    "sweep-reads-tags": Mutant(
        "mirror-loses-its-events", WALK, "with_their_tags(deployment, self._in", "list(self._in"
    ),
    # An erased key's deletion runs before any new version. Otherwise a store that merges would
    # keep what was erased.
    "erasure-runs-first": Mutant(
        "mirror-written-after-an-erasure",
        MACHINE,
        "Erasure(event.at, newest, last)",
        "Erasure(event.at, newest, last, pending=False)",
    ),
    # That deletion keeps its check. Otherwise a version that waited for it would have none.
    "look-after-an-erasure": Mutant(
        "mirror-written-after-an-erasure", DELIVERY, "if ended_an_erasure else", "if False else"
    ),
    # One that dies keeps no check. Otherwise a redrive's check would revive it again and again.
    "dead-erasure-rests": Mutant(
        "mirror-dies-during-an-erasure",
        DELIVERY,
        "erased and outcome.ending == Ending.DONE",
        "erased",
    ),
    # Its commit wipes the row. Otherwise the row would keep a result about the erased key.
    "erasure-wipes-the-row": Mutant(
        "mirror-erased", MACHINE, "commit=row.commit\n        and", "commit=row.commit\n        or"
    ),
    # So does any repeat of that deletion. Otherwise an upstream's commit would put a result back.
    "erased-row-stays-wiped": Mutant(
        "mirror-erased", MACHINE, "if row.erasure and is_wiped and", "if False and"
    ),
    # The mark names the versions that it covers. Otherwise a payload that `erase` had yet to delete
    # would be mirrored again.
    "erased-is-not-mirrored": Mutant(
        "mirror-erasure-is-interrupted", JUDGE, "erasure.covers(held)", "False"
    ),
    # It names every one of the newest second. Otherwise one of them would pass for a later upload.
    "erasure-names-its-second": Mutant(
        "mirror-erases-two-versions-of-one-second",
        MACHINE,
        "uploaded == last))",
        "uploaded == last))[-1:]",
    ),
    # A step that is being erased still follows its upstreams' commits. Otherwise its retry would be
    # refused for ever, as outdated.
    "erased-step-keeps-up": Mutant(
        "mirror-step-retries-an-erasure",
        JUDGE,
        "if self._is_behind(name):",
        "if self._is_behind(name) and not row.is_being_erased:",
    ),
    # The erasure's check counts as a redrive. Otherwise a deletion that had died, and whose letter
    # `erase` had deleted, would have neither.
    "erasure-stands-for-its-letters": Mutant(
        "mirror-dies-during-an-erasure",
        "ops.erasure",
        '"MessageAttributes": mark',
        '"MessageAttributes": {}',
    ),
}

_FOLDERS = {
    # A folder waits for its marker. Otherwise half a drop would be loaded.
    "folder-needs-its-marker": Mutant(
        "folder-runs-once",
        FOLDERS,
        "if marker.deleted:\n        is_empty",
        "if False:\n        is_empty",
    ),
    # It waits for every member. Otherwise it would run without one that is slow or dead.
    "folder-needs-its-members": Mutant(
        "folder-with-a-dead-member", FOLDERS, "if census.blocked_by:", "if False:"
    ),
    # It waits until nothing has changed for a while. Otherwise a file that trails its marker would
    # be left out.
    "folder-goes-quiet": Mutant(
        "folder-file-trails-its-marker", FOLDERS, "if now < (quiet_at", "if 0 > (quiet_at"
    ),
    # An event is dropped only in favour of a reminder. Otherwise nothing would look.
    "event-sets-a-reminder": Mutant(
        "folder-runs-once", FOLDER_LOOKS, "self._reminders.come_back(row, QUIET_SECONDS)", "pass"
    ),
    # It runs only if the look under its lease finds it complete. Otherwise it would run without a
    # file that had just come.
    "complete-under-the-lease": Mutant(
        "folder-gains-a-file",
        FOLDER_LOOKS,
        "if not view.lack or self._verdict(view) else None",
        "if not view.lack or self._verdict(view) else leased",
    ),
    # A folder that waits looks again by itself. Otherwise a skipped member, which is not
    # announced, would hold it for ever.
    "folder-polls": Mutant(
        "folder-whose-last-member-is-skipped",
        FOLDER_LOOKS,
        "self._reminders.come_back(view.row, max(",
        "(view.row, max(",
    ),
    # It stops watching a member that has gone. Otherwise a replaced file would block it.
    "watch-only-what-is-current": Mutant(
        "folder-with-a-dead-member", CENSUS, " and self._is_current(watched[index])", ""
    ),
    # It dies at its deadline. Otherwise a missing marker would never be reported.
    "folder-has-a-deadline": Mutant(
        "folder-is-incomplete",
        JUDGE,
        "if not lack.fatal and view.now < until:",
        "if not lack.fatal:",
    ),
    # A dead one that has only to go quiet gets a reminder. Otherwise it would stay dead.
    "dead-folder-goes-quiet": Mutant(
        "folder-is-incomplete", FOLDER_LOOKS, "if found.quiet_at and not waits:", "if False:"
    ),
    # After a commit, a new file needs a new marker. Otherwise old and new files would be mixed.
    "rewrite-needs-a-marker": Mutant(
        "folder-is-rewritten", FOLDERS, " or _is_half_rewritten(row, content):", ":"
    ),
    # A replay runs it as it is. Otherwise a person could not do without that marker.
    "replay-needs-no-marker": Mutant("folder-is-rewritten", FOLDERS, "row.run.replayed or ", ""),
    # A removal reopens nothing. Otherwise tidying up would load what was left.
    "removal-reopens-nothing": Mutant(
        "folder-runs-once",
        FOLDERS,
        "if not (row.ended and row.content and members):",
        "if True:",
    ),
    # An upstream's new commit runs it again. Otherwise it would stand on a replaced result.
    "folder-follows-its-upstreams": Mutant(
        "folder-member-is-replayed", FOLDERS, " or has_new_commit:", ":"
    ),
    # A member's result is of the commit that the look judged. Otherwise one run would mix two.
    "member-as-it-was-judged": Mutant(
        "folder-member-is-replayed", "runtime.upstreams", "row.commits != commits or ", ""
    ),
    # It never runs once a file has expired. Otherwise it would replace a whole load with a part.
    "folder-is-whole": Mutant("folder-is-thinned", FOLDERS, "    if is_thinned:", "    if False:"),
}

_PARTS = {
    # A part sends the next of its lane. Otherwise each would wait for the file's repair.
    "pass-the-lane-on": Mutant(
        "parts-run-once", PART_LOOKS, "if following < plan.size:", "if False:"
    ),
    # So does one that waits. Otherwise a few long waits would stop the file.
    "waiting-part-passes-on": Mutant(
        "part-waits", PART_LOOKS, "(is_through or row.run.paused)", "is_through"
    ),
    # The last parts wake the file. Otherwise it would commit only at its next look.
    "last-part-wakes-the-file": Mutant(
        "parts-run-once", PART_LOOKS, "if may_be_last and", "if False and"
    ),
    # The file sends what was lost. Otherwise one lost check would hang it.
    "file-repairs-its-parts": Mutant(
        "part-loses-its-check", LEAD, "is_stuck or not plan.moved_at", "not plan.moved_at"
    ),
    # A part has ended only if it did so in this plan. Otherwise a replay would commit at once.
    "ended-in-this-plan": Mutant(
        "parts-are-replayed", "sets.parts", "part.ended and has_begun(part, plan)", "part.ended"
    ),
    # A dead part makes its file dead. Otherwise the next step would run without it.
    "dead-part-fails-the-file": Mutant("parts-die", LEAD, "if plan.dead:", "if False:"),
    # Only the file makes a letter. Otherwise an outage would make one for each part.
    "one-letter-for-a-file": Mutant("parts-die", DELIVERY, "if row.is_below_a_file:", "if False:"),
    # A part's work belongs to its file's run, and not to one plan. Otherwise a redrive would run
    # every part.
    "redrive-keeps-the-parts": Mutant(
        "parts-die", LEAD, "object = self.row.run.number", "object = plan.id"
    ),
    # In a mirror, it goes by the part's bytes. Otherwise an edit would run every part.
    "unchanged-part-is-kept": Mutant(
        "parts-in-a-mirror", LEAD, "digest or version_id", "version_id"
    ),
    # A part runs only while its file does. Otherwise a discard would stop nothing.
    "part-stops-with-its-file": Mutant(
        "parts-are-discarded", PART_LOOKS, "not (is_blocked or has_stopped)", "not is_blocked"
    ),
    # It confirms that under its own lease. Otherwise it could start after the next plan had found
    # no lease to wait for.
    "part-confirms-its-plan": Mutant(
        "part-beside-a-new-version", PART_LOOKS, "leased if self._plan else None", "leased"
    ),
    # A new plan waits out the parts' leases. Otherwise an old part's effect could land last.
    "plan-waits-for-leases": Mutant(
        "parts-are-replayed", LEAD, "if part and part.handler_until > self.clock():", "if False:"
    ),
    # So does the next version. Otherwise the same could happen after a discard or an overwrite.
    "version-waits-for-leases": Mutant(
        "part-is-superseded", LEAD, "if row.has_parts_out:", "if False:"
    ),
    # So does an erasure. Otherwise a part could have its effect after the receipt.
    "erasure-waits-for-parts": Mutant(
        "parts-are-erased",
        RESEND,
        "until = max(until, *pool.map(erase, batch))",
        "pool.map(erase, batch)",
    ),
    # An erasure wipes the parts' rows and the plan. Otherwise their names would stay.
    "erasure-wipes-the-parts": Mutant(
        "parts-are-erased", MACHINE, "commit=commit, name=None)", "commit=commit)"
    ),
    # A mirror removes a part that is no longer named. Otherwise it would stay in the store.
    "mirror-removes-a-part": Mutant(
        "parts-in-a-mirror", LEAD, "(part and self.config.follows_content and", "(False and"
    ),
    # A mirror's replay makes unchanged parts due. Otherwise it would run nothing.
    "replay-reaches-the-parts": Mutant(
        "parts-in-a-mirror", LEAD, "plan.code_version, self.row.replays", "plan.code_version"
    ),
    # A mirror's part that lost its lease puts its file in doubt. Otherwise its effect would stay.
    "part-doubts-its-file": Mutant(
        "part-in-a-mirror-is-edited", PART_LOOKS, "self._doubt_the_file()  # whose", "pass  # whose"
    ),
}

MUTANTS = _WRITES | _LEASES | _DEATHS | _CHAINS | _TURNS | _OUT_OF_TURN | _LATEST | _OBSOLETE
MUTANTS |= _COMMANDS | _SWEEPS | _DAILY_SWEEPS | _WAITS | _RATES | _MIRRORS | _FOLDERS | _PARTS


def broken_source(name: str) -> tuple[Path, str]:
    _, module, old, new = MUTANTS[name]
    path = _PACKAGE / f"{module.replace('.', '/')}.py"
    if (source := path.read_text()).count(old) != 1:
        raise SystemExit(f"the mutant {name} no longer fits {module}: bring it up to date")
    return path, source.replace(old, new)


def install(name: str) -> None:
    """In this process alone, and before anything has imported the module."""
    module, (path, source) = f"claimcheck.{MUTANTS[name].module}", broken_source(name)
    assert module not in sys.modules

    class Broken(SourceFileLoader):
        def find_spec(self, wanted: str, *where: object) -> ModuleSpec | None:
            return spec_from_file_location(module, path, loader=self) if wanted == module else None

        def get_code(self, wanted: str) -> CodeType:
            return compile(source, path, "exec")

    sys.meta_path.insert(0, Broken(module, str(path)))
