"""The other services: CloudWatch, IAM, SQS, Secrets Manager, Step Functions, CloudFormation."""

import asyncio
import functools
import json
import re
import threading
import time
from typing import Any
from urllib.parse import parse_qs

from ministack.core import iam_actions, iam_evaluator
from ministack.services import (
    cloudformation,
    eventbridge,
    iam,
    lambda_svc,
    secretsmanager,
    sqs,
    stepfunctions,
)
from ministack.services.cloudformation import provisioners

from claimcheck.local.patches import patch, wrap


@patch
def _alarms_take_metric_math() -> None:
    """An alarm may use metric math. No alarm moves here, so its first metric stands in."""

    @wrap(provisioners, "_cw_metric_alarm_record")
    def record(original: Any, name: str, properties: dict[str, Any]) -> Any:
        stats = [x["MetricStat"] for x in properties.get("Metrics", []) if "MetricStat" in x]
        first = {"Metrics": None, **stats[0]["Metric"]} if stats else {}
        return original(name, properties | first)


_SESSION = re.compile(r"arn:[^:]+:sts::(?P<account>\d+):assumed-role/(?P<role>[^/]+)/(?P<name>.+)")


@patch
def _callers_are_known() -> None:
    """What a policy can know of a caller: its VPC, its role, and whether it is a service.

    No traffic is routed. A call comes from a VPC if a function in that VPC signed it.
    """

    @wrap(iam_evaluator, "_resolve_condition_key")
    def resolve(original: Any, key: str, request: Any) -> Any:
        session = _SESSION.fullmatch(request.principal_arn)
        match key.lower():
            case "aws:principalisawsservice":
                return str(request.principal_type == "Service").lower()
            case "aws:principalarn" if session:  # the role's ARN, and not the session's
                role = iam._roles.get_scoped(session["account"], None, session["role"])
                return role["Arn"] if role else original(key, request)
            case "aws:sourcevpc" if session:  # Lambda names a session after its function
                function = lambda_svc._functions.get(session["name"])
                return function and function["config"].get("VpcConfig", {}).get("VpcId")
        return original(key, request)


@patch
def _functions_keep_their_vpc() -> None:
    """Keeps a function's VpcConfig, which ministack's CloudFormation drops."""
    handlers = provisioners._RESOURCE_HANDLERS["AWS::Lambda::Function"]

    def create(logical_id: str, properties: Any, *args: Any) -> Any:
        return _place(provisioners._lambda_create(logical_id, properties, *args), properties)

    def update(name: str, old: Any, new: Any, *args: Any, **more: Any) -> Any:
        return _place(provisioners._lambda_update(name, old, new, *args, **more), new)

    handlers.update(create=create, update=update)


def _place(made: Any, properties: dict[str, Any]) -> Any:
    config = lambda_svc._functions[made[0]]["config"]
    config["VpcConfig"] = lambda_svc._vpc_config_with_id(properties.get("VpcConfig"))
    return made


@patch
def _actions() -> None:
    """IAM: the action that a request needs, and the resource that it is judged on."""

    @wrap(iam_actions, "extract_iam_action")
    def action(original: Any, service: str, method: str, path: str, *args: Any) -> str | None:
        name: str | None = original(service, method, path, *args)
        if name == "lambda:ListEventSourceMappings" and not path.rstrip("/").endswith("mappings"):
            return "lambda:GetEventSourceMapping"
        if name == "s3:DeleteObject" and method == "POST":  # a bulk delete, by its first entry
            targets = iam_actions._s3_batch_delete_targets("", args[1])
            return "s3:DeleteObjectVersion" if targets and targets[0][1] else name
        # IAM has no sqs:SendMessageBatch: sqs:SendMessage covers it, and so for the others.
        return name.removesuffix("Batch") if name and name.startswith("sqs:") else name

    @wrap(iam_actions, "extract_resource_arn")
    def resource(original: Any, service: str, *args: Any) -> str:
        _, _, headers, body, _, region, account = args
        # A read by path is judged on that path's ARN.
        if service == "ssm" and (path := json.loads(body or "{}").get("Path")):
            return f"arn:aws:ssm:{region}:{account}:parameter{path}"
        arn = str(original(service, *args))
        # A policy that names a log group's ARN, which ends in `:*`, allows searching the group.
        if service == "logs" and headers.get("x-amz-target", "").endswith(".FilterLogEvents"):
            return f"{arn}:log-stream:"
        return arn


@patch
def _queues_have_one_writer() -> None:
    """SQS: one writer at a time."""
    # ministack deletes by copying a queue's list, which drops a message sent meanwhile.
    sqs._queues_lock = threading.RLock()  # its pollers already take this one

    def locked(original: Any, *args: Any) -> Any:
        with sqs._queues_lock:
            return original(*args)

    wrap(eventbridge, "_dispatch_to_sqs")(locked)
    for action, handler in sqs._HANDLERS.items():
        sqs._HANDLERS[action] = functools.partial(locked, handler)
    # ReceiveMessage is a coroutine, which runs after the lock above is released.
    for step in ("_expire_retained", "_dlq_sweep", "_collect_msgs"):
        wrap(sqs, step)(locked)


@patch
def _secrets_are_named_by_arn() -> None:
    """Secrets Manager: a secret's physical id, which `Ref` gives, is its ARN and not its name."""
    handlers = provisioners._RESOURCE_HANDLERS["AWS::SecretsManager::Secret"]
    create, update, delete = handlers["create"], handlers["update"], handlers["delete"]
    handlers.update(
        create=lambda *args: _by_arn(*create(*args)),
        update=lambda arn, *args, **kwargs: _by_arn(*update(_name(arn), *args, **kwargs)),
        delete=lambda arn, *args: delete(_name(arn), *args),
    )


def _by_arn(name: str, attributes: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return attributes["Arn"], attributes


def _name(arn: str) -> str:
    return secretsmanager._resolve(arn)[0] or arn


@patch
def _batches_name_their_attributes() -> None:
    """DynamoDB: a policy's conditions see the projection of a batch, which is inside its table's
    part of the request. Ours read one table at a time."""

    @wrap(iam_actions, "dynamodb_service_context")
    def context(original: Any, body: bytes) -> Any:
        tables = json.loads(body).get("RequestItems", {}) if b'"RequestItems"' in body else {}
        return original(json.dumps(*tables.values()).encode() if len(tables) == 1 else body)


@patch
def _maps_take_their_concurrency_from_a_path() -> None:
    """Step Functions: ministack ignores `MaxConcurrencyPath`, and runs all the items at once."""

    @wrap(stepfunctions, "_run_map_items")
    def run(original: Any, state: dict[str, Any], given: Any, execution: Any, context: Any) -> Any:
        if path := state.get("MaxConcurrencyPath"):
            effective = stepfunctions._apply_input_path(state, given, context)
            most = stepfunctions._resolve_path_or_ctx(path, effective, context)
            state = state | {"MaxConcurrency": most}
        return original(state, given, execution, context)


_PATIENCE_SECONDS = 5


@patch
def _looks_at_stacks_wait() -> None:
    """CloudFormation: a look at a stack that is changing waits a little for it to finish.

    A deployment here takes a moment, but a client that finds it unfinished sleeps for seconds.
    """

    @wrap(cloudformation, "handle_request")
    async def request(
        original: Any, method: str, path: str, headers: Any, body: bytes, query: Any
    ) -> Any:
        form = parse_qs(body.decode(errors="replace")) if b"Action=DescribeStacks" in body else {}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _changing(form.get("StackName", [])) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return await original(method, path, headers, body, query)


def _changing(names: list[str]) -> bool:
    return any(
        stack["StackStatus"].endswith("_IN_PROGRESS")
        and stack["StackStatus"] != "REVIEW_IN_PROGRESS"  # which waits for the client
        for name, stack in cloudformation._stacks.items()
        if name in names or stack.get("StackId") in names
    )
