"""What a consumer takes from the consumers that it comes after."""

from collections.abc import Mapping
from dataclasses import replace

from aws_cdk import Stack
from constructs import Construct

from claimcheck.cdk.consumer import Consumer
from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.validation import one_of
from claimcheck.core.errors import SettingsError


def upstreams_of(
    options: ConsumerOptions, added: Mapping[str, Consumer], *, scope: Construct, stage: Construct
) -> list[Consumer]:
    for name in options.after:
        if name not in added:
            choices = f", {one_of(name, added)}" if added else ""
            raise SettingsError(
                f"after names the unknown consumer {name!r}. It must name one that was added "
                f"earlier{choices}. That order also rules out a cycle"
            )
        if Stack.of(scope) is Stack.of(stage) and Stack.of(added[name]) is not Stack.of(stage):
            raise SettingsError(
                f"it comes after {name}, which is in another stack, so give it that scope too: "
                "the stage's stack cannot refer to that one"
            )
    return [added[name] for name in dict.fromkeys(options.after)]


def inheriting(options: ConsumerOptions, upstreams: list[Consumer]) -> ConsumerOptions:
    """It takes only what all of its upstreams take."""
    if not upstreams:
        return options
    prefix = max((each.options.prefix for each in upstreams), key=len)
    wanted = [set(each.options.types) for each in upstreams if each.options.types is not None]
    types = sorted(set.intersection(*wanted)) if wanted else None
    if types == [] or not all(prefix.startswith(each.options.prefix) for each in upstreams):
        raise SettingsError("its upstreams have no type or prefix in common, so it could never run")
    return replace(options, prefix=prefix, types=types)
