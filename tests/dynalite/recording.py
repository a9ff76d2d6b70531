"""Keeps one of each distinct request that is made of the DynamoDB stand-in, with what it met."""

import json
from dataclasses import dataclass
from functools import partial

from botocore.exceptions import ClientError

from claimcheck.model.errors import aws_code
from claimcheck.testing.stand_ins.dynamodb import DynamoDB
from claimcheck.testing.stand_ins.services import pages

KEY = ("key", "version_id")


@dataclass
class Exchange:
    operation: str
    request: dict
    met: list  # the items that the table held
    outcome: dict


def key_of(item):
    return {name: item[name] for name in KEY}


def in_any_order(items):
    """Sorted, so that two answers compare equal whatever order each came in."""
    return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))


def whole_read(client, operation, request):
    """Every item that a read gives. Where its pages end is each DynamoDB's own choice."""
    if operation == "batch_get_item":
        items, asked = [], request["RequestItems"]
        while asked:
            reply = client.batch_get_item(RequestItems=asked)
            items += [item for found in reply["Responses"].values() for item in found]
            asked = reply.get("UnprocessedKeys")
    else:
        replies = pages(getattr(client, operation)).paginate(**request)
        items = [item for reply in replies for item in reply["Items"]]
    is_ordered = operation == "query" and "IndexName" not in request
    return items if is_ordered else in_any_order(items)


class Recorder:
    """A client for a `Ledger`. It has only these operations, so a new one cannot go unrecorded."""

    def __init__(self):
        self.stand_in = DynamoDB(page=50)
        self._by_shape = {}
        for operation in ("batch_get_item", "query", "scan"):
            setattr(self, operation, partial(self._read, operation))

    @property
    def exchanges(self):
        return list(self._by_shape.values())

    def get_paginator(self, operation):
        return pages(getattr(self, operation))

    def update_item(self, **request):
        table = self.stand_in.tables[request["TableName"]]
        identity = tuple(request["Key"][name]["S"] for name in KEY)
        before, outcome = table.get(identity), {}
        try:
            reply = self.stand_in.update_item(**request)
            outcome = {"error": None, "returned": reply.get("Attributes")}
            return reply
        except ClientError as error:
            outcome = {"error": aws_code(error), "returned": error.response.get("Item")}
            raise
        finally:
            outcome["row"] = table.get(identity)
            self._keep(Exchange("update_item", request, [before] if before else [], outcome))

    def _read(self, operation, **request):
        if "ExclusiveStartKey" not in request:  # a later page is part of the read that began it
            (table,) = request.get("RequestItems") or [request["TableName"]]
            met = list(self.stand_in.tables[table].values())
            outcome = {"error": None, "items": whole_read(self.stand_in, operation, request)}
            self._keep(Exchange(operation, request, met, outcome))
        return getattr(self.stand_in, operation)(**request)

    def _keep(self, exchange):
        self._by_shape.setdefault(_shape(exchange), exchange)


def _shape(exchange):
    """The request with types in place of values, and how it went.

    A write also differs by which of the attributes that it tests or adds to were there.
    """
    request, outcome = exchange.request, exchange.outcome
    if exchange.operation == "update_item":
        read = {*request.get("ConditionExpression", "").replace("(", " ").replace(")", " ").split()}
        names = request.get("ExpressionAttributeNames", {})
        read |= {x for x in names if f"if_not_exists({x}," in request["UpdateExpression"]}
        tested = sorted(names[x] for x in read if x in names)
        went = [
            outcome.get("error"),
            [_types(x.get(name)) for x in exchange.met for name in tested],
        ]
    else:
        went = min(len(outcome["items"]), 2)  # none, one or several
    return json.dumps([exchange.operation, _types(request), went], sort_keys=True)


def _types(value):
    if isinstance(value, list):
        return [_types(each) for each in value[:2]]
    if not isinstance(value, dict):
        return value
    if value.keys() & {"S", "N", "BOOL", "NULL"}:
        return next(iter(value))
    return {name: _types(each) for name, each in value.items()}
