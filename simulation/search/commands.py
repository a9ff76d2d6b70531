"""The operator's real commands and the real sweep. Each starts with the next race or settling."""

from collections.abc import Callable
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from claimcheck.model.checks import Check, Token
from claimcheck.model.errors import ClaimCheckError
from claimcheck.ops import dlq, resend
from claimcheck.ops.erasure import Erasure
from claimcheck.ops.replays import Choice, Replay
from claimcheck.runtime.leaving import NotTold
from claimcheck.stage.deployment import Deployment
from claimcheck.stage.standings import all_standings
from claimcheck.stage.status import status_of_key
from claimcheck.sweep.rounds import Json, next_round, run_here, run_task
from simulation.search import actors
from simulation.search.record import Record

Start = Callable[[str, Callable[[], None]], None]


class Command:
    """One that has neither finished nor been refused was stopped by a fault."""

    def __init__(self, record: Record, number: int, start: Callable[[], None]) -> None:
        self._record, self._number, self._start = record, number, start

    @property
    def _ending(self) -> tuple[str, Any]:
        return self._record.commands.get(self._number, ("stopped", None))

    @property
    def finished(self) -> bool:
        return self._ending[0] == "finished"

    @property
    def refused(self) -> bool:
        return self._ending[0] == "refused"

    @property
    def result(self) -> Any:
        return self._ending[1]

    def again_if_stopped(self) -> None:
        """As its operator would."""
        if not (self.finished or self.refused):
            self._start()


class Operator:
    def __init__(
        self, record: Record, clients: dict[str, Any], checks: dict[str, Check], start: Start
    ) -> None:
        self._record, self._clients, self._checks, self._start = record, clients, checks, start
        self._commands = 0

    def replay(self, consumer: str, version: str) -> Command:
        def work(stage: Deployment) -> None:
            resend.replay(stage, stage.consumer(consumer), [self._checks[version]], actors.log)

        return self._command(f"replay {version}", work)

    def replay_all(
        self, consumer: str, *, obsolete: bool = False, outdated: bool = False
    ) -> Command:
        def work(stage: Deployment) -> None:
            choice = Choice(only_outdated=outdated, even_obsolete=obsolete)
            list(Replay(stage, stage.consumer(consumer), actors.log).chosen(choice))

        return self._command("replay --outdated" if outdated else "replay --since", work)

    def tag(self, version: str, type: str) -> Command:
        check = self._checks[version]
        return self._command(f"tag {version}", lambda x: resend.retag(x, check, type, actors.log))

    def wake(self, token: str, answer: Any = None) -> Command:
        return self._command("wake", lambda x: resend.wake(x, Token.parse(token), answer))

    def redrive(self, consumer: str, **selection: Any) -> Command:
        def work(stage: Deployment) -> None:
            chosen = dlq.Selection(**selection)
            with dlq.select(stage, stage.consumer(consumer), chosen, actors.log) as letters:
                letters.redrive(100, lambda count: None)

        return self._command("dlq redrive", work)

    def discard(self, consumer: str, version: str = "", **selection: Any) -> Command:
        """A version that is named is given up even if it has not died."""
        chosen = dlq.Selection(**selection)
        if version:
            named = dlq.Selection(claim=self._checks[version].uri, version_id=version)
            chosen = named.for_discarding(of_one_consumer=True)

        def work(stage: Deployment) -> None:
            with dlq.select(stage, stage.consumer(consumer), chosen, actors.log) as letters:
                letters.discard(100, lambda count: None)

        return self._command("dlq discard", work)

    def erase(self, version: str) -> Command:
        """Its result is whether it said that nothing was left."""

        def work(stage: Deployment) -> bool:
            erasure = Erasure(stage, self._checks[version].uri, actors.log)
            erasure.run()
            return not erasure.left

        return self._command("erase", work)

    def reconcile_fix(self, **options: bool) -> Command:
        def work(stage: Deployment) -> None:
            fixer = resend.Fixer(stage, actors.log, include_old=False, **options)
            for page in all_standings(stage, stage.consumers, 0):
                fixer.fix([each for each in page if each.open])

        return self._command("reconcile --fix", work)

    def sweep(self, **options: Any) -> Command:
        """By default the daily one. Its result is each warning's consumer and version."""

        def work(stage: Deployment) -> list[tuple[str, str]]:
            run_here(stage, log := _SweepLog(), **options)
            return log.warned

        return self._command("sweep", work)

    def sweep_round(self, event: Json) -> Command:
        """One round of a sweep, which `{}` begins. Its result is the event for the next."""

        def work(stage: Deployment) -> Json:
            if "tasks" not in (state := next_round(stage, event)):
                return state
            tasks = ({"shared": state["shared"], "task": each} for each in state["tasks"])
            return state | {"tasks": [run_task(stage, _SweepLog(), each) for each in tasks]}

        return self._command("sweep", work)

    def status(self, consumer: str, version: str) -> Command:
        """Its result is the state that it shows, and whether that is settled."""

        def work(stage: Deployment) -> tuple[str, bool]:
            found = status_of_key(stage, self._checks[version].key)
            own = next(x for x in found if (x.consumer, x.version_id) == (consumer, version))
            return str(own.state), own.settled

        return self._command("status", work)

    def _command(self, name: str, work: Callable[[Deployment], Any]) -> Command:
        def run() -> None:
            deployment = Deployment("app", "small", None)
            vars(deployment)["_clients"] = self._clients
            try:
                how, result = "finished", work(deployment)
            except (BotoCoreError, ClientError, NotTold):
                actors.log("stops")
                return
            except ClaimCheckError as error:
                how, result = "refused", str(error)
            actors.log(f"is {how}: {result}")
            actors.call("record", "command_ended", number=number, how=how, result=result)

        number = self._commands = self._commands + 1
        self._start(name, run)
        return Command(self._record, number, lambda: self._start(name, run))


class _SweepLog:
    def __init__(self) -> None:
        self.warned: list[tuple[str, str]] = []

    def warning(self, message: str, extra: dict[str, str] | None = None, **fields: Any) -> None:
        fields |= extra or {}
        self.warned.append((fields.get("consumer", ""), fields.get("version_id", "")))
        actors.log(f"warns: {message} {' '.join(self.warned[-1])}")

    def info(self, message: str, **fields: Any) -> None:
        actors.log(f"logs: {message}")
