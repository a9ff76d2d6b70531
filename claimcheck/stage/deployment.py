"""A deployed stage: its description, and clients to reach it with."""

import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError

from claimcheck.ledger.table import Ledger
from claimcheck.model.config import (
    CONFIG_VARIABLE,
    PARAMETER_ROOT,
    Client,
    ConsumerConfig,
    OperationsConfig,
    StorageConfig,
    command,
    known_fields,
    parameter_path,
    require_known,
)
from claimcheck.model.errors import ClaimCheckError, UsageError, aws_code
from claimcheck.model.names import CLAIMS_PREFIX
from claimcheck.s3.clients import s3_client

_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 5},
    connect_timeout=5,
    max_pool_connections=32,  # several uploads at once, each in parallel parts
)


@dataclass(frozen=True)
class DeployedConsumer:
    """One consumer of a stage."""

    config: ConsumerConfig
    ledger: Ledger
    function: str | None  # None for a consumer that workers run
    log_group: str
    poller: str | None
    covered_since: float = math.inf  # when its present coverage began
    # How often its coverage has changed since it was first deployed.
    coverage_changes: int | None = None
    handler: str | None = None  # module.function
    environment: dict[str, str] = field(default_factory=dict)  # for its workers
    max_concurrency: int | None = None  # None for the default, and for a worker

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def lineage(self) -> tuple[str, ...]:
        """Its name, and those of all the consumers before it."""
        return self.name, *self.config.ancestors


_NOT_SETTINGS = (*DeployedConsumer.__annotations__, "changed_at", "changes")


def app_context(folder: Path) -> dict[str, Any]:
    """The context in a folder's cdk.json; empty if it has none."""
    return read_json(folder / "cdk.json", "context")


def read_json(path: Path, part: str | None = None) -> dict[str, Any]:
    """A file's object, or one object inside it. Either is empty if it is missing."""
    try:
        found = dict(json.loads(path.read_bytes()))
        return dict(found.get(part, {})) if part else found
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a valid {path.name}: {error}") from None


def default_name() -> str:
    here = Path.cwd()
    root = next((x for x in (here, *here.parents) if (x / "cdk.json").is_file()), here)
    return str(app_context(root).get("name", "claimcheck"))


def new_session(profile: str | None = None, region: str | None = None) -> botocore.session.Session:
    session = botocore.session.Session(profile=profile)
    # botocore alone ignores AWS_REGION, which the CDK and AWS CLIs obey.
    if region := region or os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


class Deployment:
    """A deployed stage, as its SSM parameters describe it. A claim's id is a key under `prefix`."""

    def __init__(
        self,
        name: str,
        stage: str,
        session: botocore.session.Session,
        prefix: str = CLAIMS_PREFIX,
        *,
        results: bool = True,
        paths: bool = True,
        client_config: Config = _CONFIG,
    ) -> None:
        self._client_config = client_config
        self._results = results
        self.prefix = prefix
        self.confined = prefix != CLAIMS_PREFIX  # the rest of the bucket is someone else's
        # Whether a local file's path may name the claim that `upload` made of it.
        self.paths = paths
        self.name = name
        self.stage = stage
        self.session = session
        self._clients: dict[str, Client] = {}
        self._path = parameter_path(name, stage)

    def client(self, service: str) -> Client:
        if service not in self._clients:
            self._clients[service] = (
                s3_client(self.session, self._client_config)
                if service == "s3"
                else self.session.create_client(service, config=self._client_config)
            )
        return self._clients[service]

    def idle(self, seconds: float) -> None:
        """Waits that long for the consumers to work. A stage in memory runs them instead."""
        time.sleep(seconds)

    def may_touch(self, key: str) -> bool:
        return not self.confined or key.startswith(self.prefix)

    def within_prefix(self, prefix: str) -> str:
        if self.may_touch(prefix):
            return prefix
        if not self.prefix.startswith(prefix):
            raise UsageError(f"the prefix {prefix!r} is outside {self.prefix!r}")
        return self.prefix

    def command(self, words: str) -> str:
        return command(words, self.name, self.stage)

    @property
    def region(self) -> str:
        return str(self.client("sqs").meta.region_name)

    # This is read apart from the other parameters, which a producer may not read.
    @cached_property
    def storage(self) -> StorageConfig:
        try:
            found = self.client("ssm").get_parameter(Name=f"{self._path}/storage")
        except ClientError as error:
            if aws_code(error) != "ParameterNotFound":
                raise
            raise self._not_deployed() from None
        return known_fields(StorageConfig, _parsed(found["Parameter"]))

    @cached_property
    def _description(self) -> dict[str, dict[str, Any]]:
        """Each parameter, by its name under the stage's path."""
        start = len(self._path) + 1
        found = {
            each["Name"][start:]: _parsed(each)
            | {"changed_at": each["LastModifiedDate"].timestamp(), "changes": each["Version"] - 1}
            for each in self._parameters(self._path)
        }
        if "operations" not in found:
            raise self._not_deployed()
        return found

    @property
    def operations(self) -> OperationsConfig:
        return known_fields(OperationsConfig, self._description["operations"])

    @property
    def bucket(self) -> str:
        return self.storage.bucket

    @property
    def types(self) -> list[str]:
        return self.storage.types

    @cached_property
    def consumers(self) -> list[DeployedConsumer]:
        described = {
            x["name"]: x for k, x in self._description.items() if k.startswith("consumers/")
        }
        found = []
        for name, each in sorted(described.items()):
            config = self._config_of(each)
            more = {
                "config": config,
                "ledger": Ledger(self.client("dynamodb"), config, results=self._results),
            }
            if coverage := self._description.get(f"coverage/{name}"):
                more["covered_since"] = coverage["changed_at"]
                more["coverage_changes"] = coverage["changes"]
            found.append(known_fields(DeployedConsumer, each | more))
        return found

    @cached_property
    def configs(self) -> dict[str, ConsumerConfig]:
        return {each.name: each.config for each in self.consumers}

    @property
    def listed_prefixes(self) -> list[str]:
        """The prefixes to list, sorted and disjoint. The rest of an existing bucket may be vast."""
        if not self.storage.existing_bucket:
            return [""]
        covered = {each.prefix for each in self.configs.values() if not each.intake}
        return sorted(x for x in covered if not x.startswith(tuple(covered - {x})))

    def refresh(self, *, with_storage: bool = False) -> None:
        """Forgets the consumers, since a deploy may have added one."""
        for name in ("_description", "consumers", "configs", *["storage"] * with_storage):
            vars(self).pop(name, None)

    def reread(self, consumer: DeployedConsumer) -> DeployedConsumer:
        """Reads again what a consumer's workers need, in at most three calls."""
        read = self.client("ssm").get_parameter
        vars(self).pop("storage", None)
        found = _parsed(read(Name=f"{self._path}/consumers/{consumer.name}")["Parameter"])
        require_known(found, _NOT_SETTINGS)
        config, since = self._config_of(found), consumer.covered_since
        if config.reads_coverage_date:
            dated = read(Name=config.coverage_parameter)["Parameter"]
            since = dated["LastModifiedDate"].timestamp()
        own = {"function": found["function"], "environment": found.get("environment", {})}
        return replace(consumer, config=config, covered_since=since, **own)

    def require_known(self, consumer: DeployedConsumer) -> None:
        require_known(self._description[f"consumers/{consumer.name}"], _NOT_SETTINGS)

    def _config_of(self, described: dict[str, Any]) -> ConsumerConfig:
        return ConsumerConfig.of(described | {"bucket": self.bucket, "known_types": self.types})

    def with_upstreams(self, consumers: Sequence[DeployedConsumer]) -> list[DeployedConsumer]:
        """Returns these consumers, and every consumer before them, however far back."""
        names = {name for each in consumers for name in each.lineage}
        return [each for each in self.consumers if each.name in names]

    def steps_after(self, consumer: DeployedConsumer) -> list[str]:
        """Returns the names of the steps that come after the consumer, however far on."""
        return [each.name for each in self.consumers if consumer.name in each.config.ancestors]

    def consumer(self, name: str) -> DeployedConsumer:
        for each in self.consumers:
            if each.name == name.replace("_", "-"):  # a name may be spelled as its folder is
                return each
        names = ", ".join(each.name for each in self.consumers)
        raise ClaimCheckError(f"stage {self.stage} has no consumer {name!r}; it has: {names}")

    def select(self, name: str | None) -> list[DeployedConsumer]:
        return self.consumers if name is None else [self.consumer(name)]

    def environment_of(self, consumer: DeployedConsumer) -> dict[str, str]:
        """Returns the variables that the consumer's handler is deployed with."""
        if consumer.function is None:
            return consumer.environment
        found = self.client("lambda").get_function_configuration(FunctionName=consumer.function)
        return {k: v for k, v in found["Environment"]["Variables"].items() if k != CONFIG_VARIABLE}

    def _parameters(self, path: str) -> list[dict[str, Any]]:
        paginator = self.client("ssm").get_paginator("get_parameters_by_path")
        return [
            x for page in paginator.paginate(Path=path, Recursive=True) for x in page["Parameters"]
        ]

    def _not_deployed(self) -> ClaimCheckError:
        advice = "Look at --stage, --name, and your AWS profile and region"
        with suppress(ClientError):
            paths = [each["Name"].split("/") for each in self._parameters(PARAMETER_ROOT)]
            if others := [
                f"--name {p[2]} --stage {p[3]}" for p in paths if p[4:] == ["operations"]
            ]:
                advice = f"Deployed there: {'; '.join(sorted(others))}"
        return ClaimCheckError(
            f"stage {self.stage!r} is not deployed: {self.region} has no parameters under "
            f"{self._path}. {advice}"
        )


def _parsed(parameter: dict[str, str]) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(parameter["Value"]), dict):
            return found
    raise ClaimCheckError(
        f"the parameter {parameter['Name']} is not a JSON object. Either it was changed by hand, "
        "or a worker's environment has a value that gained a quote, a backslash or a line break "
        "as it was deployed. Mend that, and deploy again"
    )
