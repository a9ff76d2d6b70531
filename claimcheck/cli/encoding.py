"""Keys are Unicode, but a locale such as Latin-1 can spell only some of them."""

import codecs
import io
import os
import sys


def allow_every_key() -> None:
    """Makes arguments and output work for any key. Call it first: it may restart the program."""
    if any(map(_is_misread_utf8, sys.argv[1:])):
        # Python fixes the encoding of arguments and file names as it starts.
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper) and not _is_utf8(sys.stdout.encoding):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does already


def is_beyond_locale(error: Exception) -> bool:
    """Whether the error may be about a file's name that the locale cannot spell."""
    return isinstance(error, UnicodeEncodeError) and not _is_utf8(sys.getfilesystemencoding())


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"


def _is_misread_utf8(argument: str) -> bool:
    """Whether an argument was sent in UTF-8, as over SSH, and read a byte at a time.

    Accented text in Latin-1 is hardly ever valid UTF-8, so it keeps its meaning. Text in a locale
    with longer characters, such as GBK, can be, so it is left as the locale read it.
    """
    if argument.isascii() or _is_utf8(sys.getfilesystemencoding()):
        return False
    given = os.fsencode(argument)
    try:
        given.decode()
    except UnicodeDecodeError:
        return False
    return len(given) == len(argument)
