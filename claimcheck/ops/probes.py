"""The test claims of `smoke`: choosing keys that the consumers cover, and removing them again."""

import glob
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product

from claimcheck.model.checks import CURRENT
from claimcheck.model.config import SMOKE_MARK, ConsumerConfig
from claimcheck.model.globs import TooIntricate, find_key, glob_of
from claimcheck.model.names import CLAIMS_PREFIX, MAX_KEY_BYTES
from claimcheck.model.states import FINAL, State, Unit
from claimcheck.model.text import Notify, shell_word
from claimcheck.ops import dlq
from claimcheck.s3.versions import versions_of
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.status import Status, status_of_key

_ODD_PATHS = ("/*", "*//*", ".*", "*/.*", "*./*", "*.")
_HANDLER_SECONDS = 90  # outlasts a function's default timeout


class Probes:
    """The test claims of one run of `smoke`.

    Every key holds the smoke mark and a random word, so it is never the key of a real claim. No key
    lies in a folder that a consumer gathers. There it would join a real folder's files, or else
    open a folder that waits for a marker until its deadline.
    """

    def __init__(self, deployment: Deployment, extension: str, notify: Notify) -> None:
        self._deployment, self._extension, self._notify = deployment, extension, notify
        self._run = f"{SMOKE_MARK}-{secrets.token_hex(4)}"
        self._keys: list[str] = []
        self.removed: list[str] = []
        # A key that a step covers also serves all the consumers before it, so steps choose first.
        configs = (x for x in deployment.configs.values() if not (x.intake or x.folder))
        self._configs = sorted(configs, key=lambda each: (-len(each.ancestors), -len(each.prefix)))
        self._of_folders = [each for each in deployment.configs.values() if each.folder]

    def keys(self, name: str) -> list[str]:
        """Returns keys that hold the name, and that together reach as many consumers as possible.

        They are noted before anything is uploaded, so that `remove` misses none.
        """
        chosen: list[str] = []
        for config in self._configs:
            if not any(_covers(config, key) for key in chosen):
                candidates = self._candidates(config, f"{self._run}-{name}")
                apart = (each for each in candidates if not self._is_in_a_folder(each))
                if key := next((each for each in apart if _covers(config, each)), None):
                    chosen.append(key)
        self._keys += chosen
        return chosen

    def out_of_reach(self, keys: Collection[str]) -> list[str]:
        """The consumers of files that cover none of these keys."""
        return sorted(x.name for x in self._configs if not any(_covers(x, key) for key in keys))

    @property
    def consumers_of_folders(self) -> list[str]:
        return sorted(each.name for each in self._of_folders)

    def _is_in_a_folder(self, key: str) -> bool:
        return any(each.folder_of(key) for each in self._of_folders)

    def _candidates(self, config: ConsumerConfig, id: str) -> Iterator[str]:
        """Yields keys that the consumer may cover, the most natural first."""
        yield f"{CLAIMS_PREFIX}{id}{self._extension}"
        yield f"{config.prefix}{id}{self._extension}"
        marked, extension = glob.escape(id), glob.escape(self._extension)
        searches = [
            (f"*{marked}{extension}", _ODD_PATHS),
            (f"*{marked}.*", _ODD_PATHS),
            (f"*{marked}*", _ODD_PATHS),
            (f"*{marked}*", ()),
        ]
        folders = {f"{glob_of(str(each.folder))}*" for each in self._of_folders}
        usual = [CLAIMS_PREFIX] if CLAIMS_PREFIX.startswith(config.prefix) else []
        for (shape, avoided), prefix in product(searches, [*usual, config.prefix]):
            with suppress(TooIntricate):
                match, ignore = [[shape], *config.match], [*config.ignore, *avoided, *folders]
                # The search pays no heed to case, but a policy that names the mark does.
                if (key := find_key(prefix, match, ignore)) and SMOKE_MARK in key:
                    yield key

    def discard(self, name: str, found: Collection[Status]) -> None:
        """Gives up on those versions for one consumer, and deletes their letters."""
        deployment, consumer = self._deployment, self._deployment.consumer(name)
        identities = [(each.key, each.version_id) for each in found if each.consumer == name]
        if consumer.config.follows_content:
            identities = list(dict.fromkeys((key, CURRENT) for key, _ in identities))
        with dlq.select(deployment, consumer, dlq.Selection(), self._notify) as selected:
            lettered = [x for x in selected.groups if x.check and x.check.identity in identities]
            stored = consumer.ledger.rows(identities)
            rows = [stored[each] for each in identities]
            others = dlq.without_letters(deployment, consumer, rows, lettered)
            selected.groups = [*lettered, *others]
            selected.discard(rate=100, advance=lambda count: None)

    def remove(self) -> None:
        """Deletes every test claim, unless a handler will not let go of one.

        Each is given up first. Otherwise a check that is still queued would find its payload
        gone, and become a dead letter.
        """
        stop_at, told = time.monotonic() + _HANDLER_SECONDS, False
        while (unfinished := self._delete_finished()) and time.monotonic() < stop_at:
            # A step needs nothing of its own, since it is skipped once its upstream is given up.
            own = [each for each in unfinished if not each.waiting_for]
            for name in dict.fromkeys(str(each.consumer) for each in own):
                self.discard(name, own)
            if any(each.state == State.RUNNING for each in own) and not told:
                self._notify("Waiting for a handler to finish, to remove its test claim.")
                told = True
            time.sleep(2 if told else 0.1)

    def _delete_finished(self) -> list[Status]:
        """Deletes each key that every consumer is done with, and returns what holds the rest."""
        s3, unfinished = self._deployment.client("s3"), []
        for key in list(self._keys):
            found = status_of_key(self._deployment, key)
            if own := [each for each in found if _holds_its_payload(each)]:
                unfinished += own
                continue
            # Oldest first, or each delete would make an older version current again.
            for version in reversed(versions_of(s3, self._deployment.bucket, key)):
                s3.delete_object(**version.check.address)
            self._keys.remove(key)
            self.removed.append(key)
        return unfinished

    def left_behind(self) -> list[str]:
        """A command to erase each test claim that may still be there."""
        uris = (shell_word(f"s3://{self._deployment.bucket}/{key}") for key in self._keys)
        return [self._deployment.command(f"erase {uri}") for uri in uris]


def _holds_its_payload(status: Status) -> bool:
    """Whether a consumer still needs the test claim to be kept.

    A mirror takes a missing payload for a delete, so it holds the claim only while it is dead.
    """
    if status.unit == Unit.KEY:
        return status.state == State.DEAD
    return bool(status.consumer) and status.state not in FINAL


def _covers(config: ConsumerConfig, key: str) -> bool:
    return len(key.encode()) <= MAX_KEY_BYTES and config.covers(key, datetime.now(UTC))
