"""The names that transfer programs give a file until it is whole, and then rename."""

import re
from collections.abc import Collection

from claimcheck.model.globs import literal_parts

# The default of `ignore`. A consumer's coverage is dated by when this text last changed, and a
# check from before that date is no longer owed. So a new name goes in the pattern below, which
# also takes none of a function's 4 KB of environment.
UNFINISHED_FILES = ("*.filepart", "*._COPYING_", "_temporary/*", "*/_temporary/*")

# `march.csv.part` is on its way to being `march.csv`. But `bracket.part` may be a drawing, and
# `backup.tar.001.part` one piece of an archive, so a common suffix counts only after an extension.
_WITH_EXTENSION = r"[^/]+\.(?:[a-z][a-z0-9]{0,6}|7z)"
_FILES = (
    rf"{_WITH_EXTENSION}\.(?:part|partial|tmp|temp)",  # Firefox, KDE, and many SFTP scripts
    r"[^/]+\.ocTransferId\d+\.part",  # Nextcloud and ownCloud
    r"[^/]+\.[a-z0-9]{8}\.partial",  # rclone
    rf"\.{_WITH_EXTENSION}\.[a-z0-9]{{6}}",  # rsync
    r"[.~]syncthing[.~][^/]+\.tmp",
    r"\.in\.[^/]+",  # lftp and ProFTPD
    r"\.pureftpd-upload\.[^/]+",
    r"\.distcp\.tmp\.[^/]+",  # Hadoop
    r"\.azDownload-[^/]+",  # AzCopy
    r"[^/]+\.(?:crdownload|gstmp|!sync)",  # Chrome, gsutil and Resilio
    rf"{_WITH_EXTENSION}\.writing",  # Spring Integration
)
_FOLDERS = (
    r"\.~tmp~",  # rsync
    r"\.rsync-partial",
    r"\.aws-datasync",
    r"\.(?:spark|hive)-staging[^/]*",
)
_UNFINISHED = re.compile(
    rf"(?:^|/)(?:(?:{'|'.join(_FILES)})\Z|(?:{'|'.join(_FOLDERS)})/)", re.IGNORECASE
)


def is_left_as_unfinished(key: str, ignore: Collection[str]) -> bool:
    """Whether the key has a temporary name, for a consumer whose `ignore` holds the default."""
    return all(each in ignore for each in UNFINISHED_FILES) and bool(_UNFINISHED.search(key))


def fits_only_unfinished(glob: str, ignore: Collection[str]) -> bool:
    """Whether the glob's own text makes every key that it fits one that is left as unfinished.

    A wildcard before an extension is taken to stand for a name, so `*.csv.tmp` is such a glob
    although it also fits a file that is called just `.csv.tmp`.
    """
    first, *later = literal_parts(glob)
    # No temporary name depends on an `x`, so it stands for whatever a wildcard may end with.
    parts = [first, *(f"x{each}" for each in later)]
    in_folders = (f"{each.rpartition('/')[0]}/x" for each in parts)
    return any(is_left_as_unfinished(key, ignore) for key in (parts[-1], *in_folders))
