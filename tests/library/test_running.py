"""`claimcheck run`, and finding a handler."""

import hashlib
import io
import json
import os
import runpy
import subprocess
import sys
import zipfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

from claimcheck import Later, consumer, testing
from claimcheck.cli import installing, working
from claimcheck.cli.handlers import locate
from claimcheck.cli.main import COMMANDS, GROUPS
from claimcheck.local.environment import NOWHERE
from claimcheck.model.errors import UsageError
from claimcheck.s3.files import zip_folder
from tests.support.docs import ROOT
from tests.support.fast_moto import shared_session
from tests.support.projects import wheel
from tests.support.stage import CLAIMCHECK, invoke, shell

FIND = "from importlib.util import find_spec"


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    folder = tmp_path / "app"
    folder.mkdir()
    (folder / "cdk.json").write_text("{}")
    (folder / "in.txt").write_text("one two")
    monkeypatch.chdir(folder)
    return folder


def write(folder, *lines, top=""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    head = f"import sys\nfrom claimcheck import *\n{top}\n@consumer\ndef handler(claim):\n"
    Path(folder, "handler.py").write_text(head + "".join(f"    {line}\n" for line in lines))


@contextmanager
def own_imports():
    """The app's `functions` package takes the place of the worked case's, as in a new process."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] == "functions"]
        return {name: sys.modules.pop(name) for name in names}

    ours = take_out()
    try:
        with mock.patch.object(sys, "path", [x for x in sys.path if Path(x) != ROOT]):
            yield
    finally:
        take_out()
        sys.modules.update(ours)


def run(*arguments):
    with own_imports():
        return invoke("run", *arguments)


def run_apart(*arguments):
    return shell("run", *arguments, cwd=Path.cwd())


@pytest.mark.slow
def test_the_handler_sees_what_an_upload_would_give_and_its_prints_stay_out_of_the_json():
    seen = "[claim.open().read().decode(), claim.key, claim.type, claim.tags, claim.metadata]"
    write("functions/word_count", "print('hello')", f"return {seen}")
    labels = ["--type", "Auto", "--tag", "a=b", "--metadata", "Who=Zoë"]
    ran = run_apart("word-count", "in.txt", *labels, "--json", "--stage", "prod", "--name", "x")
    metadata = {"who": "Zoë", "sha256": hashlib.sha256(b"one two").hexdigest()}
    tags = {"claim-type": "auto", "a": "b"}
    assert ran.json["result"] == ["one two", "claims/in.txt", "auto", tags, metadata]
    assert (ran.code, ran.err) == (0, "hello\n")


@pytest.mark.slow
def test_it_loads_neither_botocore_nor_rich():
    write("functions/a", "return sorted({'botocore', 'rich', 'typer'} & set(sys.modules))")
    assert json.loads(run_apart("a", "in.txt").out) == ["typer"]


@pytest.mark.slow
def test_a_folder_is_zipped_as_for_an_upload_and_stdin_is_read():
    write("functions/a", "claim.copy_to_output('copy')")
    zipped = io.BytesIO()
    Path("photos").mkdir()
    Path("photos/a.jpg").write_text("a")
    zip_folder(Path("photos"), zipped)
    assert run("a", "photos", "-o", "out").code == 0
    assert Path("out/copy").read_bytes() == zipped.getvalue()
    assert zipfile.ZipFile("out/copy").namelist() == ["a.jpg"]
    subprocess.run([*CLAIMCHECK, "run", "a", "-", "-o", "out"], input=b"\xff\0", check=True)
    assert Path("out/copy").read_bytes() == b"\xff\0"


@pytest.mark.slow
def test_a_large_file_is_never_held_in_memory():
    write(
        "functions/a",
        "tracemalloc.start()",
        "claim.write_output('a', claim.open()), claim.copy_to_output('b')",
        "return tracemalloc.get_traced_memory()[1]",
        top="import tracemalloc",
    )
    Path("large").write_bytes(bytes(20 * 2**20))
    assert run_apart("a", "large", "--json").json["result"] < 2**21


def test_no_output_escapes_the_folder_or_replaces_another(app):
    names = ["a/b.txt", "a", "../up", "..", str(app / "abs"), "x\0y", "link/in", "file", "c//d"]
    write("functions/a", f"[claim.write_output(name, name) for name in {names!r}]")
    Path("out").mkdir()
    Path("out/link").symlink_to(app)
    Path("out/file").symlink_to(app / "cdk.json")
    saved = run("a", "in.txt", "-o", "out", "--json").json["outputs"]
    assert [Path(each["path"]).read_text() for each in saved] == names
    assert all(Path(each["path"]).resolve().is_relative_to(app / "out") for each in saved)
    assert Path("out/a/b.txt").is_file()
    assert Path("cdk.json").read_text() == "{}"


def test_an_output_never_replaces_the_input():
    write("functions/a", "claim.write_output('in.txt', 'other')")
    assert "would replace the input" in run("a", "in.txt", "-o", ".").err
    assert Path("in.txt").read_text() == "one two"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("raise ValueError('bad \\x1b[2J')", ['handler.py", line 6', "ValueError: bad \\x1b[2J"]),
        ("raise Reject('no photos')", ["Rejected: no photos"]),
        ("return {1}", ["Rejected: the handler's result is not JSON"]),
        ("sys.exit(0)", ["SystemExit"]),
        ("return (", ["SyntaxError"]),
        ("claim.upstream['a']", ["a is its own upstream"]),
        ("claim.upstream['absent']", ["no handler for 'absent'"]),
    ],
)
def test_a_failure_is_shown_whole(line, shown):
    write("functions/a", line)
    ran = run("a", "in.txt")
    assert (ran.code, ran.out) == (1, "")
    assert [each for each in shown if each not in ran.err] == []


def test_an_upstream_runs_once_on_the_same_file():
    write("functions/a", "print('ran')", "claim.copy_to_output('o')", "return 1")
    write("functions/b", "return claim.upstream['a'].open('o').read().decode()")
    write("functions/c", "return {name: each.result for name, each in claim.upstream.items()}")
    Path("app.py").write_text("claims.add_consumer('c', after=['a', 'b'])")
    ran = run("c", "in.txt", "--json")
    assert (ran.json["result"], ran.json["outputs"]) == ({"a": 1, "b": "one two"}, [])
    assert ran.err == "ran\n"


@pytest.mark.parametrize(
    ("options", "found"),
    [("", False), ("after=['other']", False), ("after=[UP]", True), ("**options", True)],
)
def test_a_consumer_is_no_upstream_if_the_declaration_leaves_it_out(options, found):
    write("functions/up", "return 1")
    write("functions/b", "return 'up' in claim.upstream")
    Path("app.py").write_text(f"claims.add_consumer('b', {options})")
    assert run("b", "in.txt", "--json").json["result"] is found


def test_a_handler_cannot_swallow_its_upstreams_failure():
    write("functions/a", "raise Reject('no')")
    write("functions/b", "try: claim.upstream['a']", "except Exception: return 1")
    ran = run("b", "in.txt", "--json")
    assert (ran.code, ran.json["error"]) == (1, "the upstream a: no")


def test_the_sources_are_read_and_never_run_from_any_folder_of_the_app(app, monkeypatch):
    write("steps/one", "pass")
    write("functions/a", "pass")
    Path("app.py").write_text("raise SystemExit\nclaims.add_consumer('a', code='steps/one')")
    monkeypatch.chdir("steps")
    assert locate("a", None, None) == (app, "steps.one.handler.handler")
    assert locate("one", None, None) == (app, "steps.one.handler.handler")
    assert locate("a", Path("../functions/a"), "x.y") == (app, "functions.a.handler.handler")
    monkeypatch.chdir(app.parent)
    assert locate("a", app / "functions/a", None) == (app, "functions.a.handler.handler")


def test_src_is_dropped_unless_it_is_imported_as_a_package(app):
    write("src/a", "pass")
    assert locate("a", Path("src/a"), None) == (app / "src", "a.handler.handler")
    assert locate("a", None, "a.handler.handler") == (app / "src", "a.handler.handler")
    write("src/a", "pass", top='"""\nfrom src.a import other\n"""')
    assert locate("a", Path("src/a"), None) == (app / "src", "a.handler.handler")
    for spelling in ("from src.a import other", "import os, src.a"):
        write("src/a", "pass", top=spelling)
        assert locate("a", Path("src/a"), None) == (app, "src.a.handler.handler")


def test_a_handler_that_is_not_found_names_the_near_miss_and_the_flag():
    write("functions/word_count", "pass")
    with pytest.raises(UsageError, match=r"Did you mean 'word-count'.*--code"):
        locate("wordcount", None, None)
    with pytest.raises(UsageError, match=r"deployed from gone/handler\.py.*--code"):
        locate("a", None, "gone.handler.handler")


def test_help_lists_every_command_and_a_misspelling_gets_a_suggestion():
    words = invoke("--help").out.split()
    assert [name for name in [*COMMANDS, *GROUPS] if name not in words] == []
    assert "'status'" in invoke("statsu").err


def test_a_test_and_the_command_give_a_handler_the_same_claim():
    names = ["key", "type", "size", "tags", "metadata"]
    seen = ", ".join([*(f"claim.{name}" for name in names), "claim.open().read().decode()"])
    write("functions/a", f"return [{seen}, claim.verify(), claim.write_output('o', 'text')[:14]]")
    labels = {"tags": {"a": "b"}, "metadata": {"Who": "Zoë"}}
    handler = runpy.run_path("functions/a/handler.py")["handler"]
    tested = testing.run(handler, b"one two", " Auto", key="claims/in.txt", **labels).result
    ran = run("a", "in.txt", "--type= Auto", "--tag=a=b", "--metadata=Who=Zoë", "--json")
    assert tested == ran.json["result"]
    assert tested[4] == {"who": "Zoë", "sha256": hashlib.sha256(b"one two").hexdigest()}


def test_a_skip_is_shown_with_its_reason_and_is_no_failure():
    write("functions/a", "raise Skip('no rows')")
    ran = run("a", "in.txt", "--json")
    assert (ran.code, ran.json["outcome"], ran.json["error"]) == (0, "skipped", "no rows")
    shown = run("a", "in.txt")
    assert (shown.code, "no rows" in shown.out + shown.err) == (0, True)


def test_a_later_is_a_plain_line_with_its_note():
    write("functions/ask", "raise Later(90, note={'job': 7})")
    ran = run("ask", "in.txt")
    line = 'Deferred: the handler asks to be called again in 90 s, with the note {"job":7}\n'
    assert (ran.code, ran.err) == (0, line)
    report = run("ask", "in.txt", "--json").json
    assert (report["outcome"], report["traceback"]) == ("deferred", None)


def test_a_note_that_could_not_be_stored_is_a_rejection():
    write("functions/ask", "raise Later(90, note=object())")
    ran = run("ask", "in.txt", "--json")
    assert (ran.code, ran.json["outcome"]) == (1, "rejected")


def test_a_deployed_claim_brings_its_note_and_its_answer(rig):
    tokens = []

    @consumer
    def asking(claim):
        tokens.append(claim.token)
        raise Later(60, note="job")

    rig.publish()
    rig.deliver(asking, rig.put())
    rig.cli("wake", tokens[0], "--answer=7")
    write("functions/reader", "return [claim.note, claim.answer]")
    with own_imports():
        ran = rig.cli("run", "reader", "--claim", "a", "--code", "functions/reader")
    assert json.loads(ran.out) == ["job", 7]


def needs_rates(folder, version):
    wheel("wheels", f"RATE={version}", version)
    Path(folder, "requirements.txt").write_text(
        f"--find-links ../../wheels\nmadeuprates=={version}"
    )


@pytest.mark.slow
def test_each_handler_runs_on_its_own_packages():
    write("functions/a", "print('ran é')", "return madeuprates.RATE", top="import madeuprates")
    write(
        "functions/b",
        "return [claim.upstream['a'].result, bool(find_spec('madeuprates'))]",
        top=FIND,
    )
    upstreams = "claim.upstream['b'].result, claim.upstream['a'].result"
    lines = ("claim.copy_to_output('o')", f"return [madeuprates.RATE, {upstreams}]")
    write("functions/c", *lines, top="import madeuprates")
    needs_rates("functions/a", "1")
    needs_rates("functions/c", "2")
    ran = run_apart("c", "in.txt", "--json", "-o", "out")
    assert ran.json["result"] == [2, [1, False], 1]
    assert ran.err.count("ran é\n") == 1
    assert Path("out/o").read_text() == "one two"
    assert "No module named 'madeuprates'" in run("a", "in.txt", "--no-install").err


@pytest.mark.slow
def test_a_pin_wins_over_what_the_command_has_imported_for_a_deployed_claim(rig):
    rig.publish()
    rig.put()
    seen = "[jmespath.__version__, boto3.client('s3').meta.endpoint_url, claim.key]"
    write("functions/reader", f"return {seen}", top="import boto3, jmespath")
    Path("lib").mkdir()
    Path("lib/requirements.txt").write_text("jmespath==1.0.1")
    Path("app.py").write_text("claims.add_consumer('reader', shared=['lib'])")
    ran = rig.cli("run", "reader", "--claim", "a", "--code", "functions/reader")
    assert json.loads(ran.out) == ["1.0.1", NOWHERE, "claims/a.zip"]


@pytest.mark.slow
def test_a_handler_with_its_own_packages_fails_as_any_other():
    write("functions/a", "pass")
    needs_rates("functions/a", "1")
    for line, outcome, error in [
        ("raise Reject('no')", "rejected", "no"),
        ("raise type('Odd', (Exception,), {})('x')", "failed", "Odd: x"),
        ("os._exit(3)", "failed", "the handler's process ended with the status 3"),
    ]:
        write("functions/a", line, top="import os")
        ran = run("a", "in.txt", "--json")
        assert (ran.code, ran.json["outcome"], ran.json["error"]) == (1, outcome, error)


@pytest.mark.slow
def test_packages_that_cannot_be_installed_name_the_way_around():
    write("functions/a", "return 1")
    Path("functions/a/requirements.txt").write_text("--no-index\nmadeuprates")
    ran = run("a", "in.txt")
    assert (ran.code, "uv cannot install" in ran.err, "--no-install" in ran.err) == (1, True, True)
    assert run("a", "in.txt", "--no-install").out == "1\n"


def test_without_the_installer_a_handler_runs_on_what_is_installed(monkeypatch):
    monkeypatch.setattr(installing, "find_spec", lambda _: None)
    write("functions/a", "return 1")
    Path("functions/a/requirements.txt").write_text("madeuprates")
    ran = run("a", "in.txt")
    assert (ran.out, "add the extra `cdk`" in ran.err) == ("1\n", True)


@pytest.fixture
def rates_seen(rig, monkeypatch):
    """The wheel's version that a child of each supervisor of `work` or `dev` would import."""
    seen = []

    def supervisor(_, program, latest):
        assert latest().environment == program.environment
        code = f"{FIND}; print(find_spec('madeuprates') and __import__('madeuprates').RATE)"
        variables = os.environ | program.environment
        seen.append(subprocess.check_output([sys.executable, "-c", code], env=variables).strip())
        return mock.Mock()

    monkeypatch.setattr(working, "_supervisor", supervisor)
    monkeypatch.setattr(working.Deployment, "environment_of", lambda *_: {})
    monkeypatch.setattr(working, "_paused", lambda *_: nullcontext())
    monkeypatch.setattr(working.signal, "signal", lambda *_: None)
    write("functions/reader", "pass")
    needs_rates("functions/reader", "1")
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "flags", "expected"),
    [("reader", [], b"1"), ("reader", ["--no-install"], b"None"), (None, [], b"None")],
)
def test_work_installs_only_in_a_functions_place(rig, rates_seen, function, flags, expected):
    rig.publish()
    ssm, name = shared_session().client("ssm"), "/claimcheck/app/test/consumers/reader"
    described = json.loads(ssm.get_parameter(Name=name)["Parameter"]["Value"])
    value = json.dumps(described | {"function": function})
    ssm.put_parameter(Name=name, Value=value, Type="String", Overwrite=True)
    rig.cli("work", "reader", *flags)
    assert rates_seen == [expected]


@pytest.mark.slow
def test_dev_installs_again_after_an_edit_and_outlasts_a_bad_one(rig, rates_seen, monkeypatch):
    listed = Path("functions/reader/requirements.txt").absolute()

    def edits(*_, watch_filter, **__):
        yield set()
        assert watch_filter(1, str(listed))
        listed.write_text("--no-index\nmadeuprates")
        yield {listed}
        needs_rates("functions/reader", "2")
        yield {listed}

    monkeypatch.setattr("watchfiles.watch", edits)
    rig.publish()
    assert "No check is taken until the next edit" in rig.cli("dev", "reader", "--yes").err
    assert rates_seen == [b"1", b"2"]
