"""What can befall a call to AWS, or an event on its way to a queue."""

import random
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from botocore.exceptions import ClientError, ReadTimeoutError

from claimcheck.testing.stand_ins.services import pages, refusal
from simulation.scheduler import Actor, Killed, Scheduler, current

MAX_SKEW = 3
FATES = ["error", "reply lost", "retried", "dies before", "dies after", "frozen", "entry fails"]
_FAILED = {"Code": "InternalError"}
_UNATTENDED = ("delivery", "supervisor", "sweep", "intake")


class Faults:
    """Each episode draws its own mix, since a bug may need one fault often and another never."""

    def __init__(
        self, rng: random.Random, scheduler: Scheduler, trace: Callable[..., None]
    ) -> None:
        self.active = True
        self.provoke: Callable[[Actor], None] = lambda actor: None
        self.aim: Callable[[str, str], bool] = lambda command, version: False
        self.has_rival: Callable[[Actor], bool] = lambda actor: False
        self._rng, self._scheduler, self._trace = rng, scheduler, trace
        self._rate = rng.choice([0.02, 0.05, 0.1, 0.15, 0.25])
        self._weights = [rng.choice([0.05, 1, 3]) for _ in FATES]
        self._stall_rate = rng.choice([0.01, 0.03, 0.06])
        self._latency = rng.choice([0.05, 0.5])
        self._duplicates, self.losses = rng.choice([0.1, 0.3, 0.5]), rng.choice([0, 0, 0.1])
        self._outage_rate = rng.choice([0.002, 0.002, 0.002, 0.05])
        self._outage: tuple[object, float] = (None, 0)
        self.gap = rng.choice(["renewal", "lease", "output", None])  # one that it aims at often

    def skew(self) -> float:
        return self._rng.uniform(-MAX_SKEW, MAX_SKEW) if self.active else 0

    def delays(self) -> list[float]:
        """One for each copy of an event that arrives. None arrives if it is lost."""
        rng = self._rng
        if not self.active:
            return [0.1]
        if rng.random() < self.losses:
            return []
        delays = [rng.choice([0.1, 1, 1, 30]) * rng.random()]
        while rng.random() < self._duplicates:
            delays.append(rng.choice([1, 20, 200, 2000]) * rng.random())
        return delays

    def call(self, service: object, name: str, request: dict[str, Any]) -> Any:
        actor, rng, sleep = current(), self._rng, self._scheduler.sleep
        sleep(self._latency * rng.random())
        fate = (
            (self._aimed(actor, service, name, request) or self._fate(actor, service))
            if self.active
            else None
        )
        operation = getattr(service, name)
        if fate is None:
            return operation(**request)
        actor.faults += 1
        actor.faulted_calls += (name,)
        self._trace(f"{name}: {fate}")
        if fate == "frozen":
            # Lambda does end a sweep at its limit, which its seals rely on.
            actor.frozen = actor.role != "sweep"
            self.provoke(actor)
            sleep(rng.uniform(30, 300))
            return operation(**request)
        if fate == "entry fails" and (reply := _with_failed_entry(operation, name, request)):
            return reply
        if fate in ("error", "entry fails"):
            raise refusal("InternalError")
        if fate != "dies before":
            with suppress(ClientError):
                operation(**request)
        if fate == "retried":  # by the client itself, after a lost reply
            sleep(5 * rng.random())
            return operation(**request)
        if fate == "reply lost":
            raise ReadTimeoutError(endpoint_url="simulated")
        if actor.role not in _UNATTENDED and rng.random() < 0.5:
            raise KeyboardInterrupt  # which lets a command tidy up
        actor.killed = True
        raise Killed

    def _aimed(
        self, actor: Actor, service: object, name: str, request: dict[str, Any]
    ) -> str | None:
        """At the narrow gaps that chance alone would seldom hit."""
        rng = self._rng
        if actor.role == "sweep" and name.startswith("delete_object"):
            (first, *_) = request["Delete"]["Objects"] if "Delete" in request else [request]
            if self.aim("late upload", first["VersionId"]):
                return "dies before"  # so an older version runs while this one stays sealed
            if rng.random() < 0.3:
                self.aim(rng.choice(["replay", "period"]), first["VersionId"])
                self._scheduler.sleep(10)
        elif actor.role == "tag" and name == "delete_message_batch" and rng.random() < 0.5:
            return "dies after"
        elif actor.role == "tag" and name == "send_message_batch" and self.gap == "lease":
            self._scheduler.sleep(25)  # so that a delivery that is under way leases the row first
        elif name == "put_events" and rng.random() < 0.03:
            self._outage = service, self._scheduler.now + 15
        elif self.gap and self.gap == _gap_before(actor, name, request):
            self._fill_gap(actor)
        return None

    def _fill_gap(self, actor: Actor) -> None:
        if self.gap != "lease" and self._rng.random() >= 0.3:  # few have a tag to correct
            return
        sleep = self._scheduler.sleep
        if self.gap == "renewal":  # it arrives when a rival has the lease
            sleep(30)
            self.aim("duplicate", actor.version)
            for _ in range(200):
                if self.has_rival(actor):
                    break
                sleep(0.3)
        elif self.aim("tag" if self.gap == "lease" else "erase", actor.version):
            sleep(20)
        else:
            return
        actor.faults += 1

    def _fate(self, actor: Actor, service: object) -> str | None:
        rng, now = self._rng, self._scheduler.now
        if rng.random() < self._stall_rate:  # long enough for someone else to get in between
            self.provoke(actor)
            self._scheduler.sleep(rng.choice([1, 4, 12]) * rng.random())
        if service is self._outage[0] and now < self._outage[1]:
            return "error"
        # A command makes many calls, and would otherwise never finish.
        if rng.random() >= (self._rate if actor.role == "delivery" else self._rate / 6):
            return None
        if rng.random() < self._outage_rate:
            self._outage = service, now + rng.choice([15, 15, 60, 400])
        return rng.choices(FATES, self._weights)[0]


def _gap_before(actor: Actor, name: str, request: dict[str, Any]) -> str | None:
    if actor.role == "supervisor":
        return "renewal" if name == "update_item" else None
    if actor.role != "delivery":
        return None
    if name == "put_object":
        return "output"
    leases = {"S": "running"} in request.get("ExpressionAttributeValues", {}).values()
    return "lease" if leases else None


def _with_failed_entry(operation: Callable[..., Any], name: str, request: dict[str, Any]) -> Any:
    """The calls that can fail entry by entry under HTTP 200."""
    if name == "put_events":
        return {"FailedEntryCount": 1, "Entries": [{"ErrorCode": "InternalFailure"}]}
    if name == "delete_objects":
        first, *rest = request["Delete"]["Objects"]
        return operation(request["Bucket"], {"Objects": rest}) | {"Errors": [first | _FAILED]}
    if name.endswith("_batch"):
        first, *rest = request["Entries"]
        reply = operation(request["QueueUrl"], rest)
        return reply | {"Failed": [{"Id": first["Id"]} | _FAILED, *reply["Failed"]]}
    return None


class Client:
    """A stand-in as botocore would offer it, with every call going through the faults."""

    def __init__(self, service: object, faults: Faults, sleep: Callable[[float], None]) -> None:
        self._service, self._faults, self._sleep = service, faults, sleep

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(**request: Any) -> Any:
            return self._faults.call(self._service, name, request)

        setattr(self, name, call)
        return call

    def receive_message(self, **request: Any) -> Any:
        reply = self._faults.call(self._service, "receive_message", request)
        if not reply:
            self._sleep(request["WaitTimeSeconds"])
        return reply

    def get_paginator(self, name: str) -> SimpleNamespace:
        return pages(getattr(self, name))
