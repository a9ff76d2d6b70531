"""Refusing a consumer whose prefix, match and ignore let no file through."""

from collections.abc import Sequence
from glob import escape

from claimcheck.cdk.validation import covers_nothing, holds_token
from claimcheck.model.errors import SettingsError
from claimcheck.model.unfinished import fits_only_unfinished


def require_some_key(
    prefix: str, match: list[list[str]], ignore: list[str], upstreams: Sequence[str]
) -> None:
    """Refuses options that let no key through. `match` and `ignore` include all ancestors'."""
    # Ignoring everything is deliberate: it retires a consumer, and keeps its ledger and outputs.
    if "*" in ignore:
        return
    if not covers_nothing(prefix, match, ignore):
        _require_some_finished_key(prefix, match, ignore, upstreams)
        return
    needs = [f"starts with {prefix!r}"] if prefix else []
    needs += [f"matches {' or '.join(map(repr, each))}" for each in match]
    needs += [f"escapes ignore={ignore}"] if ignore else []
    why = f". A step takes only keys that {' and '.join(upstreams)} took" if upstreams else ""
    raise SettingsError(
        f"no file's key {' and '.join(needs)}, so it could never run{why}. Change match or ignore"
    )


def _require_some_finished_key(
    prefix: str, match: list[list[str]], ignore: list[str], upstreams: Sequence[str]
) -> None:
    def is_temporary(glob: str) -> bool:
        return not holds_token(glob) and fits_only_unfinished(glob, ignore)

    if is_temporary(f"{escape(prefix)}*"):
        what = f"prefix={prefix!r}"
    else:
        temporary = [glob for globs in match for glob in globs if is_temporary(glob)]
        rest = [[glob for glob in globs if glob not in temporary] for globs in match]
        if not temporary or not covers_nothing(prefix, rest, ignore):
            return
        what = f"match={temporary}"
    whom = f" to it and to {' and '.join(upstreams)}" if upstreams else ""
    raise SettingsError(
        f"{what} takes only temporary names, which the default of ignore leaves, so it could "
        f"never run. To take such files, give ignore=[]{whom}"
    )
