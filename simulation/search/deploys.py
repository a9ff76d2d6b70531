"""The consumers of a small stage, and the parameters and rules that a deploy would give them."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from claimcheck.model.config import (
    CLAIM_DONE,
    ConsumerConfig,
    OperationsConfig,
    StorageConfig,
    describe_upstreams,
    parameter_path,
)
from claimcheck.testing.stand_ins.services import SSM, Event, pages
from simulation.search.aws import BUCKET

MAX_ATTEMPTS, RETRY_SECONDS, MAX_RECEIVES = 3, 15, 20
NONCURRENT_DAYS, UNFINISHED_DAYS = 19, 90
_RETENTION_DAYS, _TYPES = 30, ["auto", "home"]


class Deploys:
    """Only a script changes any of this, and never in a race, so actors read it directly."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.configs: dict[str, ConsumerConfig] = {}
        self.covered_since: dict[str, float] = {}
        self.paused: set[str] = set()
        self._ssm, self._clock = SSM(clock), clock
        self.clients = {
            "ssm": SimpleNamespace(
                get_parameter=self._ssm.get_parameter,
                get_paginator=lambda name: pages(getattr(self._ssm, name)),
            ),
            "lambda": SimpleNamespace(get_event_source_mapping=self._mapping),
        }
        storage = StorageConfig(
            bucket=BUCKET,
            types=_TYPES,
            noncurrent_days=NONCURRENT_DAYS,
            retention_days=_RETENTION_DAYS,
            unfinished_days=UNFINISHED_DAYS,
        )
        self._describe("storage", vars(storage))
        self.set_operations()

    def set_operations(self, **settings: Any) -> None:
        unused = ["dashboard_url", "sweep_function", "sweep_failed_alarm", "sweep_log_group"]
        operations = OperationsConfig(**dict.fromkeys([*unused, "sweep_machine"], ""), **settings)
        self._describe("operations", vars(operations))

    def set_consumer(self, name: str, after: Sequence[str], settings: dict[str, Any]) -> None:
        for each in after:
            self.set_consumer(each, (), {"announce": True})
        if after:
            above = [self.configs[each] for each in after]
            gathers = settings.get("folder") and not above[0].folder
            settings = settings | {"gathers" if gathers else "after": describe_upstreams(above)}
        config = self.configs[name] = replace(self.configs.get(name) or _usual(name), **settings)
        lambdas = dict.fromkeys(["function", "log_group", "poller"], name)
        self._describe(f"consumers/{name}", vars(config) | lambdas)
        coverage = {x: getattr(config, x) for x in ("prefix", "match", "ignore", "since")}
        if self._describe(f"coverage/{name}", coverage):
            self.covered_since[name] = self._clock()

    def rules(self) -> list[tuple[Event, str]]:
        def patterns(config: ConsumerConfig) -> Iterator[Event]:
            if upstreams := [*config.after, *config.gathers]:
                yield {"detail-type": [CLAIM_DONE], "detail": {"consumer": upstreams}}
            if not config.after:
                only_uploads = {} if config.follows_content else {"detail-type": ["Object Created"]}
                yield {"source": ["aws.s3"]} | only_uploads

        return [(each, name) for name, config in self.configs.items() for each in patterns(config)]

    def _describe(self, part: str, values: dict[str, Any]) -> bool:
        """Whether it changed. CloudFormation leaves a parameter alone unless it has."""
        path, described = f"{parameter_path('app', 'small')}/{part}", json.dumps(values)
        if changed := self._ssm.parameters.get(path) != described:
            self._ssm.put_parameter(path, described, Overwrite=True)
        return changed

    def _mapping(self, UUID: str) -> dict[str, str]:
        return {"State": "Disabled" if UUID in self.paused else "Enabled"}


def _usual(name: str) -> ConsumerConfig:
    return ConsumerConfig(
        app="app",
        stage="small",
        name=name,
        bucket=BUCKET,
        queue_url=name,
        dlq_url=f"{name}-dlq",
        table=name,
        output_bucket=name,
        known_types=_TYPES,
        versions="ordered",
        retention_days=_RETENTION_DAYS,
        unfinished_days=UNFINISHED_DAYS,
        timeout_seconds=30,
        max_attempts=MAX_ATTEMPTS,
        retry_base_seconds=RETRY_SECONDS,
        retry_max_seconds=60,
        tag_wait_seconds=60,
    )
