"""Tables keyed as the ledgers are, with DynamoDB's expressions as far as the ledger uses them."""

import bisect
import functools
import itertools
import operator
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, cast

from claimcheck.testing.stand_ins.services import Reply, refusal

Value = dict[str, Any]
Item = dict[str, Value]
Condition = Callable[[Item, dict[str, str], Item], bool]
_PARTITION_READ_BYTES = 2**20
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TERM = re.compile(
    r"attribute_(?P<absent>not_)?exists\((?P<tested>#?\w+)\)"
    r"|(?P<name>#?\w+) (?:IN \((?P<among>[^)]*)\)|(?P<sign><>|<=|>=|[=<>]) (?P<value>[:#]\w+))"
    r"|(?P<word>AND|OR|NOT)|(?P<other>[^ ()])"
)
_SET = re.compile(r"(#?\w+) = (?:if_not_exists\((#?\w+), (:\w+)\)(?: \+ )?)?(:\w+)?(?:, |$)")


class DynamoDB:
    def __init__(self, page: int = 1000) -> None:
        self.tables: dict[str, dict[tuple[str, str], Item]] = defaultdict(dict)
        self.on_write: Callable[[str, Item, Item], None] = lambda table, old, new: None
        # As DynamoDB bills them: an absent key of a batch counts, and so does a filtered item.
        self.on_read: Callable[[int], None] = lambda items: None
        self.made_at: dict[str, float] = defaultdict(float)
        self._page = page
        # By table and key, and sorted, so that a query's page does not walk a key's 100,000 parts.
        self._versions: dict[tuple[str, str], list[str]] = defaultdict(list)

    def drop(self, name: str) -> None:
        self.tables.pop(name, None)
        self.made_at.pop(name, None)

    def put_item(self, TableName: str, Item: Item) -> Reply:
        self._store(TableName, Item)
        return {}

    def update_item(
        self,
        TableName: str,
        Key: Item,
        UpdateExpression: str,
        ExpressionAttributeValues: Item | None = None,
        ExpressionAttributeNames: dict[str, str] | None = None,
        ConditionExpression: str = "",
        ReturnValues: str = "NONE",
        ReturnValuesOnConditionCheckFailure: str = "NONE",
    ) -> Reply:
        names, values = ExpressionAttributeNames or {}, ExpressionAttributeValues or {}
        if _placeholders(UpdateExpression, ConditionExpression) != names.keys() | values.keys():
            raise refusal("ValidationException")
        old = self.tables[TableName].get(_identity(Key), {})
        if ConditionExpression and not _condition(ConditionExpression)(old, names, values):
            shown = old and ReturnValuesOnConditionCheckFailure == "ALL_OLD"
            raise refusal("ConditionalCheckFailedException", **({"Item": old} if shown else {}))
        self._store(TableName, new := _updated(old or Key, UpdateExpression, names, values))
        return {"Attributes": new} if ReturnValues == "ALL_NEW" else {}

    def delete_item(self, TableName: str, Key: Item) -> Reply:
        self.tables[TableName].pop(_identity(Key), None)
        return {}

    def batch_get_item(self, RequestItems: dict[str, Any]) -> Reply:
        """As DynamoDB does, it stops once it has read 1 MB from one partition, whatever the
        projection, and hands back the other keys. Each table here is one partition."""
        found, skipped = {}, {}
        for name, asked in RequestItems.items():
            keys, items, size = list(asked["Keys"]), [], 0
            while keys and size < _PARTITION_READ_BYTES:
                if item := self.tables[name].get(_identity(keys.pop(0))):
                    items.append(item)
                    size += _size(item) if keys else 0
            self.on_read(len(asked["Keys"]) - len(keys))
            found[name] = _shown(items, asked)
            if keys:
                skipped[name] = asked | {"Keys": keys}
        return {"Responses": found, "UnprocessedKeys": skipped}

    def describe_table(self, TableName: str) -> Reply:
        return {"Table": {"CreationDateTime": datetime.fromtimestamp(self.made_at[TableName], UTC)}}

    def query(self, TableName: str, KeyConditionExpression: str, **more: Any) -> Reply:
        if "IndexName" in more:  # The index is sparse, and holds no large attribute.
            names, values = (more.get(f"ExpressionAttribute{x}", {}) for x in ("Names", "Values"))
            wanted, table = _condition(KeyConditionExpression), self.tables[TableName]
            held = [k for k, x in table.items() if "reason" in x and wanted(x, names, values)]
            index = {"ProjectionExpression": "key version_id state reason"}
            return self._read(TableName, sorted(held), more | index)
        operands = re.findall(r":\w+", KeyConditionExpression)  # a key, and perhaps BETWEEN's two
        key, *bounds = (more["ExpressionAttributeValues"][each]["S"] for each in operands)
        own = self._versions[TableName, key]
        first = bisect.bisect_left(own, bounds[0]) if bounds else 0
        end = bisect.bisect_right(own, bounds[1]) if bounds else len(own)
        if start := more.get("ExclusiveStartKey"):
            first = max(first, bisect.bisect_right(own, _identity(start)[1]))
        return self._read(TableName, ((key, own[index]) for index in range(first, end)), more)

    def scan(self, TableName: str, Segment: int = 0, TotalSegments: int = 1, **more: Any) -> Reply:
        """As in DynamoDB, a segment is a range of the keys' hashes."""
        own = [x for x in self.tables[TableName] if _segment(x[0], TotalSegments) == Segment]
        return self._read(TableName, sorted(own), more)

    def _read(self, name: str, identities: Iterable[tuple[str, str]], request: Reply) -> Reply:
        """Gives one page of those items, which come in order."""
        table, start = self.tables[name], request.get("ExclusiveStartKey")
        after = _identity(start) if start else ()
        rest = (each for each in identities if each > after and each in table)
        read = [table[each] for each in itertools.islice(rest, request.get("Limit", self._page))]
        self.on_read(len(read))
        reply: Reply = {"Items": _shown(read, request)}
        if next(rest, None):
            reply["LastEvaluatedKey"] = {name: read[-1][name] for name in ("key", "version_id")}
        return reply

    def _store(self, name: str, item: Item) -> None:
        key, version_id = identity = _identity(item)
        old, self.tables[name][identity] = self.tables[name].get(identity, {}), item
        own = self._versions[name, key]
        place = bisect.bisect_left(own, version_id)
        if own[place : place + 1] != [version_id]:
            own.insert(place, version_id)
        self.on_write(name, old, item)


def _identity(key: Item) -> tuple[str, str]:
    return key["key"]["S"], key["version_id"]["S"]


def _segment(key: str, segments: int) -> int:
    return zlib.crc32(key.encode()) * segments >> 32


def _size(item: Item) -> int:
    """Estimates an item's size. A value that is not text counts as a few bytes."""
    return sum(len(name) + len(value.get("S", "").encode()) + 3 for name, value in item.items())


def _shown(items: list[Item], request: Reply) -> list[Item]:
    names, values = (request.get(f"ExpressionAttribute{x}", {}) for x in ("Names", "Values"))
    if text := request.get("FilterExpression"):
        items = [item for item in items if _condition(text)(item, names, values)]
    if text := request.get("ProjectionExpression"):
        wanted = [names.get(word, word) for word in text.replace(",", " ").split()]
        items = [{name: item[name] for name in wanted if name in item} for item in items]
    return items


def _compare(stored: Value | None, sign: str, given: Value | None) -> bool:
    if stored is None or given is None or stored.keys() != given.keys():
        return sign == "<>"
    if sign in ("=", "<>"):
        same = float(stored["N"]) == float(given["N"]) if "N" in given else stored == given
        return same == (sign == "=")
    return bool(_ORDERS[sign](float(stored["N"]), float(given["N"])))


def _name(word: str) -> str:
    return f"names[{word!r}]" if word.startswith("#") else repr(word)


@functools.cache
def _condition(text: str) -> Condition:
    """Compiles a condition. AND, OR and NOT bind as in Python, so only the terms are translated."""

    def translate(term: re.Match[str]) -> str:
        if term["other"]:
            raise NotImplementedError(text)
        if term["word"]:
            return term["word"].lower()
        if term["tested"]:
            return f"({_name(term['tested'])} {'not in' if term['absent'] else 'in'} item)"
        stored = f"item.get({_name(term['name'])})"
        if term["among"]:
            return f"({stored} in [values[x] for x in {term['among'].split(', ')!r}])"
        other = term["value"]
        given = f"values[{other!r}]" if other.startswith(":") else f"item.get({_name(other)})"
        return f"compare({stored}, {term['sign']!r}, {given})"

    source = f"lambda item, names, values: {_TERM.sub(translate, text)}"
    return cast(Condition, eval(source, {"compare": _compare}))


@functools.cache
def _placeholders(*texts: str) -> frozenset[str]:
    return frozenset(re.findall(r"[#:]\w+", " ".join(texts)))


@functools.cache
def _update(text: str) -> tuple[list[tuple[str, ...]], list[str]]:
    sets, _, removed = f" {text}".removeprefix(" SET ").partition(" REMOVE ")
    if _SET.sub("", sets):
        raise NotImplementedError(text)
    return _SET.findall(sets), removed.split(", ") if removed else []


def _updated(item: Item, text: str, names: dict[str, str], values: Item) -> Item:
    sets, removed = _update(text)
    new = dict(item)
    for name, source, default, value in sets:
        stored = item.get(names.get(source, source), values[default]) if source else values[value]
        if source and value:
            stored = {"N": str(Decimal(stored["N"]) + Decimal(values[value]["N"]))}
        new[names.get(name, name)] = stored
    for name in removed:
        new.pop(names.get(name, name), None)
    return new
