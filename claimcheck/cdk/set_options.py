"""What `folder`, `complete_when` and `each_output_of` may be, and what they cannot go with."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from claimcheck.cdk.validation import holds_token, matches, require
from claimcheck.model.config import FOLDER_MARKS
from claimcheck.model.errors import SettingsError

if TYPE_CHECKING:
    from claimcheck.cdk.options import ConsumerOptions
    from claimcheck.cdk.settings import StageSettings

_PATTERN = "a pattern of whole folders, such as 'drops/*/'"
_NOT_WITH_A_FOLDER = {
    "prefix": "the pattern says where the folders are",
    "types": "a folder takes files of any type. Give types to a consumer in its after",
    "versions": "a folder takes its files' current versions. Give versions to a consumer in after",
    "each_output_of": "a consumer runs either for folders or for parts. Add one for each",
}


def folder_pattern(given: object) -> str:
    """Validates a folder pattern, and returns it with the last slash that a user may leave out."""
    require(isinstance(given, str) and given, "folder", given, _PATTERN)
    text = str(given)
    require(not holds_token(text), "folder", given, f"{_PATTERN}, written out with no token")
    names = text.removesuffix("/").split("/")
    is_a_key = not ({"", ".", ".."} & set(names))
    require(is_a_key, "folder", given, f"{_PATTERN}, that starts as a key does, with no bucket")
    wanted = f"{_PATTERN}. Its only wildcard is a single *, which stands for text within one name"
    require(not re.search(r"\*\*|[?\[{]", text), "folder", given, wanted)
    could_mean_files = not text.endswith("/") and "." in names[-1]
    wanted = f"{_PATTERN}. End it with / if those are folders, or choose files with match"
    require(not could_mean_files, "folder", given, wanted)
    wanted = "in Latin-1 up to its first *, since an IAM policy can hold nothing else"
    require(matches(r"[ -\xff]*", text.partition("*")[0]), "folder", given, wanted)
    return "/".join(names) + "/"


def validate_folder(options: "ConsumerOptions", settings: "StageSettings") -> None:
    marker = options.complete_when
    if options.folder is None:
        wanted = "given with folder, or else left out. A step after a folder inherits both"
        require(marker is None, "complete_when", marker, wanted)
        return
    wanted = "the name of the file that completes a folder, such as '_SUCCESS', with no / or glob"
    is_a_name = matches(r"[^/*?\[]+", marker) and not str(marker).endswith(FOLDER_MARKS)
    require(is_a_name, "complete_when", marker, wanted)
    for name, why in _NOT_WITH_A_FOLDER.items():
        wanted = f"left out with folder, since {why}"
        require(not options.was_given(name), name, getattr(options, name), wanted)
    hours = settings.delete_after_done_hours
    wanted = "left out with folder, or files could be deleted before their folder is complete"
    require(hours is None, "the stage's delete_after_done_hours", hours, wanted)


def validate_parts(options: "ConsumerOptions") -> None:
    if (name := options.each_output_of) is None:
        return
    require(isinstance(name, str) and name, "each_output_of", name, "one consumer's name")
    wanted = f"left out with each_output_of, since parts come only after {name}. Give it to {name}"
    require(all(each == name for each in options.after), "after", options.after, wanted)
    for option in ("types", "prefix"):
        wanted = f"left out with each_output_of, since it is inherited from {name}"
        require(not options.was_given(option), option, getattr(options, option), wanted)


def require_splitter(upstream: "ConsumerOptions") -> None:
    """Refuses a consumer that `each_output_of` cannot name."""
    name = upstream.name
    if upstream.folder:
        why = "runs for folders, and only a file has parts. Name a consumer of files"
    elif upstream.each_output_of:
        why = f"runs for parts, which have no parts. Add a step after {name}, and name that"
    elif not upstream.output:
        why = f"has no outputs. Give {name} output=True"
    else:
        return
    raise SettingsError(f"each_output_of names {name}, which {why}")


def require_one_kind_of_member(upstreams: Sequence["ConsumerOptions"]) -> None:
    """Refuses upstreams of which only some are mirrors.

    A folder reads all its upstreams' rows for a file in one way: by key, or by version.
    """
    mirrors = " and ".join(each.name for each in upstreams if each.mirrors)
    others = " and ".join(each.name for each in upstreams if not each.mirrors)
    if mirrors and others:
        raise SettingsError(
            f"after names the mirror {mirrors} and also {others}, but a folder's upstreams must "
            f"all be mirrors, or none. Give versions='mirror' to {others} too, or take one kind "
            "out of after"
        )


def validate_step_of_folder(
    step: "ConsumerOptions", upstreams: Sequence["ConsumerOptions"]
) -> None:
    """Refuses options and upstreams that a step after a folder cannot have."""
    first = next(each for each in upstreams if each.folder)
    for name in ("folder", "match", "ignore", "since", "versions"):
        wanted = f"left out, since a step after {first.name} runs for each folder that it has run"
        require(not step.was_given(name), name, getattr(step, name), wanted)
    if others := " and ".join(each.name for each in upstreams if not each.folder):
        raise SettingsError(
            f"after names {first.name}, which runs for folders, so it can name no consumer of "
            f"files. Move {others} to the after of the consumer that has folder="
        )
    own = {x.name: (x.folder, x.complete_when) for x in upstreams}
    if others := " and ".join(name for name in own if own[name] != own[first.name]):
        raise SettingsError(
            f"after names {first.name} and {others}, which differ in folder or complete_when. "
            "Give them the same, or add a step after each"
        )
