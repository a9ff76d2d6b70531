"""Warning of a consumer that may write keys whose upload would start it again. A mirror is
also started by a delete or a change of tags.

Lambda's recursion guard is off for consumers, so nothing else would stop such a loop.
"""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from aws_cdk import Annotations, Stack
from aws_cdk import aws_s3 as s3

from claimcheck.cdk.consumer import Consumer
from claimcheck.cdk.held_policies import Held, HeldPolicies, Statement, listed, seen_from
from claimcheck.cdk.permissions import spelled
from claimcheck.model.config import ConsumerConfig
from claimcheck.model.globs import TooIntricate, find_key, glob_of


@dataclass(frozen=True)
class _Writing:
    """A statement about writing to the stage's bucket, with its patterns for keys."""

    stack: Stack
    allows: bool
    is_conditional: bool
    keys: list[str]
    not_keys: list[str]


def warn_of_loops(consumers: Mapping[str, Consumer], buckets: Sequence[s3.IBucket]) -> None:
    """Warns of each consumer whose own writes could start it again.

    `buckets` are the stage's one bucket, as its storage and its consumers refer to it.
    """
    if not consumers:
        return
    policies = HeldPolicies(next(iter(consumers.values())))
    actions = {action for each in consumers.values() for action in each.options.unit.actions}
    writes: dict[str, dict[str, str]] = {}  # by writer, then by reader: a key that shows it
    for name, writer in consumers.items():
        held = [x for each in writer.runs_as for x in policies.of(each)]
        writing = {action: list(_writing(held, action, buckets)) for action in actions}
        writes[name] = {
            reader.options.name: key
            for reader in consumers.values()
            for action in reader.options.unit.actions
            if (key := _key_for(reader, writing[action]))
        }
    starts = {
        name: {*writes[name], *(k for k, x in consumers.items() if name in x.options.after)}
        for name in consumers
    }
    for name, written in writes.items():
        if readers := [each for each in written if name in _reached(each, starts)]:
            reader = name if name in readers else readers[0]
            covers = "it covers" if reader == name else f"start {reader}, and so itself"
            mirrors = consumers[reader].options.mirrors
            verb = "write, tag or delete" if mirrors else "write"
            effect = "Each change is a new run" if mirrors else "Each is a new claim"
            choices = "prefix, match and ignore"
            if consumers[reader].options.folder:
                effect, choices = "Each reopens its folder", "folder, match and ignore"
            Annotations.of(consumers[name]).add_warning_v2(
                "claimcheck:writes-where-it-reads",
                f"The consumer {name} may {verb} keys that {covers}, such as {written[reader]!r}. "
                f"{effect}, so it could run for ever, and Lambda's loop guard is off. "
                "Use output=True and claim.write_output, or keep what its role may write apart "
                f"from what the {choices} of {reader} let through.",
            )


def _reached(first: str, starts: Mapping[str, set[str]]) -> set[str]:
    reached, new = set[str](), {first}
    while new:
        reached |= new
        new = {x for each in new for x in starts[each]} - reached
    return reached


def _key_for(reader: Consumer, writing: Sequence[_Writing]) -> str | None:
    """A key that may be written, and whose change would start the reader.

    A condition may always hold or never, so an `Allow` with one counts and a `Deny` does not.
    """
    config = reader.config
    allowing = [each for each in writing if each.allows]
    if config.after or not allowing:  # no upload starts a step
        return None
    prefix = spelled(reader, config.prefix)

    def globs(stack: Stack, patterns: Sequence[str]) -> list[str]:
        ends = _after(patterns, spelled(stack, config.prefix))
        return [glob.escape(prefix) + each.replace("[", "[[]") for each in ends]

    denials = [x for x in writing if not (x.allows or x.is_conditional)]
    denied = [x for each in denials for x in globs(each.stack, each.keys)]
    for each, (match, ignore) in product(allowing, _starters(config)):
        allowed, spared = globs(each.stack, each.keys), globs(each.stack, each.not_keys)
        try:
            if key := find_key(prefix, [allowed, *match], [*ignore, *denied, *spared]):
                return key
        except TooIntricate:
            return prefix + "..."
    return None


def _starters(config: ConsumerConfig) -> list[tuple[list[list[str]], list[str]]]:
    """Returns the match and ignore of each kind of key that starts the consumer.

    A folder's marker starts the consumer whatever its `match` and `ignore` say.
    """
    if not config.folder:
        return [(config.match, config.ignore)]
    folders = glob_of(config.folder)
    marker = [[folders + glob.escape(str(config.complete_when))]]
    return [(marker, []), ([[f"{folders}*"], *config.match], config.ignore)]


def _writing(
    held: Iterable[Held], action: str, buckets: Sequence[s3.IBucket]
) -> Iterator[_Writing]:
    for stack, statement in (each for each in held if _is_about(action, each[1])):
        allows = statement["Effect"] == "Allow"
        if keys := _keys_among(statement.get("Resource", ["*"] * allows), stack, buckets):
            not_keys = _keys_among(statement.get("NotResource"), stack, buckets)
            yield _Writing(stack, allows, "Condition" in statement, keys, not_keys)


def _keys_among(resources: Any, stack: Stack, buckets: Sequence[s3.IBucket]) -> list[str]:
    # A stack that never names the bucket can still reach it by a wildcard.
    arns = {seen_from(stack, x, x.bucket_arn) or "arn:aws:s3:::<unnamed>" for x in buckets}
    patterns = [_from_service(spelled(stack, each)) for each in listed(resources)]
    return [x for arn in sorted(arns) for x in _after(patterns, f"{_from_service(arn)}/")]


def _after(patterns: Sequence[str], start: str) -> list[str]:
    """What IAM's patterns still ask of a name that has this start. IAM minds the letter case."""
    ends = []
    for pattern in patterns:
        for cut in range(len(pattern) + 1):
            used, rest = pattern[:cut], pattern[cut:]
            if fnmatchcase(start, used.replace("[", "[[]")):
                ends.append(f"*{rest}" if used.endswith("*") else rest)
    return list(dict.fromkeys(ends))


def _from_service(arn: str) -> str:
    """Returns the ARN without its partition, which policies spell in different ways."""
    return arn.replace("<AWS::Partition>", "aws").split(":", 2)[-1]


def _is_about(action: str, statement: Statement) -> bool:
    actions = listed(statement.get("Action", statement.get("NotAction")))
    is_named = any(fnmatchcase(action.lower(), str(each).lower()) for each in actions)
    return is_named != ("NotAction" in statement)
