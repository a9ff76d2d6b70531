"""Finding a consumer's handler in this folder, and what surrounds it when it runs here."""

import ast
import codecs
import difflib
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

from claimcheck.bundling.project import import_top, imported_by, is_scratch, project_root
from claimcheck.model.errors import UsageError
from claimcheck.model.text import plain


def locate(name: str, code: Path | None, deployed: str | None) -> tuple[Path, str]:
    """The folder that goes on sys.path, and the handler as module.function."""
    root = project_root(code or "")
    if code is not None:
        return _imported_from(_given(code), root)
    if deployed is not None:
        return _top_of_deployed(name, deployed, root), deployed
    return _imported_from(_found(name, root), root)


def upstreams_of(name: str) -> list[str] | None:
    """The consumer's `after`. None unless the app's sources spell all of it out."""
    declarations = [given for called, given in _calls(project_root()) if called == name]
    names: list[str] = []
    for given in declarations:
        if None in given and "after" not in given:  # a `**` argument may hold `after`
            return None
        try:
            names += map(str, ast.literal_eval(given.get("after", "[]")))
        except (ValueError, TypeError):
            return None
    return list(dict.fromkeys(names)) if declarations else None


def is_declared_mirror(name: str) -> bool:
    """Whether the app's sources spell out `versions="mirror"` for the consumer."""
    modes = (given.get("versions") for called, given in _calls(project_root()) if called == name)
    return any(isinstance(each, ast.Constant) and each.value == "mirror" for each in modes)


def declares(name: str, option: str) -> bool:
    """Whether the app's sources spell out that option for the consumer, as anything but None."""
    values = (given.get(option) for called, given in _calls(project_root()) if called == name)
    return any(each and ast.unparse(each) != "None" for each in values)


def shared_by(name: str, root: Path) -> list[Path]:
    """The consumer's `shared`, as far as the app's sources spell it out."""
    lists = (given.get("shared") for called, given in _calls(root) if called == name)
    items = (x for each in lists if isinstance(each, ast.List | ast.Tuple) for x in each.elts)
    return [_absolute(root / str(x.value)) for x in items if isinstance(x, ast.Constant)]


def aws_variables(region: str | None, profile: str | None = None) -> dict[str, str]:
    """With these, a handler's own clients reach what --region and --profile chose."""
    variables = {"AWS_REGION": region, "AWS_DEFAULT_REGION": region} if region else {}
    if profile:  # Access keys in the shell would win over the profile.
        variables |= {"AWS_PROFILE": profile, "AWS_ACCESS_KEY_ID": ""}
    return variables


@contextmanager
def only_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.clear()
    try:
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def printing_as_text() -> Iterator[None]:
    """Sends what this process and its children print to standard error, escaping control codes."""
    reading, writing = os.pipe()
    # Marks the end of the output, since a child that outlives the handler keeps the pipe open.
    end = os.urandom(16)
    sys.stdout.flush()
    with ExitStack() as undo:
        undo.callback(os.close, reading)
        undo.callback(os.close, writing)
        shown = sys.stderr
        if shown is sys.__stderr__:
            shown = undo.enter_context(_text_to(os.dup(2), sys.stderr.encoding, closefd=True))
        relay = threading.Thread(target=_relay, args=(reading, end, shown), daemon=True)
        relay.start()
        undo.callback(relay.join)
        undo.callback(os.write, writing, end)
        for number in (1, 2):
            undo.callback(os.close, saved := os.dup(number))
            undo.callback(os.dup2, saved, number)
            os.dup2(writing, number)
        undo.callback(sys.stdout.flush)
        piped = _text_to(2, "utf-8", closefd=False)  # left open, since a handler's logger keeps it
        undo.callback(lambda: piped.closed or piped.flush())
        with redirect_stdout(piped), redirect_stderr(piped):
            yield


def _text_to(number: int, encoding: str, *, closefd: bool) -> TextIO:
    return open(number, "w", 1, encoding, "backslashreplace", closefd=closefd)


def _relay(reading: int, end: bytes, shown: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    ended = b""
    while not ended:
        # Read more than a pipe holds, so that `end` is never cut in two.
        data, ended, _ = os.read(reading, 2**20).partition(end)
        text = re.sub(r"[^\n\t]+", lambda x: plain(x[0]), decoder.decode(data, bool(ended)))
        with suppress(OSError):  # the handler must not block because a reader has left
            print(text, end="", file=shown, flush=True)


def _has_handler(folder: Path) -> bool:
    return (folder / "handler.py").is_file()


def _given(code: Path) -> Path:
    if _has_handler(code):
        return code
    hint = f" Did you mean {code.parent}?" if code.is_file() else ""
    raise UsageError(f"--code must be a folder with a handler.py, and {code} is not.{hint}")


def _top_of_deployed(name: str, deployed: str, root: Path) -> Path:
    file = Path(*deployed.split(".")[:-1]).with_suffix(".py")
    for top in (root, root / "src"):
        if (top / file).is_file():
            return top
    for folder in _declared(root).get(name, []):  # code from another folder or project
        top, handler = _imported_from(folder, root)
        if handler == deployed and _has_handler(folder):
            return top
    raise UsageError(
        f"{name} was deployed from {file}, which is not in {root}. "
        "Go to the app's folder, or name the handler's folder with --code"
    )


def _found(name: str, root: Path) -> Path:
    if _has_handler(Path(name)):
        return Path(name)
    declared = _declared(root)
    folders = [each for each in dict.fromkeys(declared.get(name, [])) if _has_handler(each)]
    if folders[1:]:
        raise UsageError(f"{name} could be {' or '.join(map(str, folders))}: choose with --code")
    if folders:
        return folders[0]
    if _has_handler(usual := root / "functions" / name.replace("-", "_")):
        return usual
    known = {path.parent.name.replace("_", "-") for path in root.glob("functions/*/handler.py")}
    close = difflib.get_close_matches(name.lower(), (known | set(declared)) - {name}, n=1)
    hint = f"Did you mean {close[0]!r}? If not, name" if close else "Name"
    raise UsageError(f"no handler for {name!r} was found in {root}. {hint} its folder with --code")


def _declared(root: Path) -> dict[str, list[Path]]:
    """The folders that the app's sources spell out, by consumer."""
    found: dict[str, list[Path]] = {}
    for name, given in _calls(root):
        match given.get("code"):
            case ast.Constant(str(code)):
                found.setdefault(name, []).append(_absolute(root / code))
    return found


def _calls(root: Path) -> Iterator[tuple[str, dict[str | None, ast.expr]]]:
    """The name and keywords of each `add_consumer(...)`. Nothing is run."""
    # Without cdk.json this could be any folder, however large.
    for path in modules_in(root) if (root / "cdk.json").is_file() else root.glob("*.py"):
        try:
            source = path.read_bytes()
            if b"add_consumer(" not in source:
                continue
            tree = ast.parse(source)
        except (SyntaxError, ValueError, OSError):
            continue
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            given = {each.arg: each.value for each in call.keywords}
            match call.func, next(iter(call.args), given.get("name")):
                case ast.Attribute(attr="add_consumer"), ast.Constant(str(name)):
                    yield name, given


def modules_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(x for x in folders if x != "tests" and not is_scratch(Path(parent, x)))
        yield from (Path(parent, x) for x in sorted(files) if x.endswith(".py") and x[0] != ".")


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))  # a linked folder keeps the link's name


def _imported_from(folder: Path, root: Path) -> tuple[Path, str]:
    folder = _absolute(folder)
    top = import_top(folder, root, set(imported_by(modules_in(folder))))
    parts = folder.relative_to(top).parts
    if bad := [part for part in parts if "." in part]:
        raise UsageError(f"Python cannot import from {bad[0]!r}: rename that folder, without dots")
    return top, ".".join([*parts, "handler", "handler"])
