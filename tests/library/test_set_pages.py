"""The programs of the recipes for a nightly drop and a knowledge base, as they are written."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest

from claimcheck import Reject
from claimcheck.testing import Stage
from tests.support.docs import block, commands, write_block
from tests.support.scenes import MINUTE, command

FOLDER, DOCUMENT = "drops/2026-12-29/", "handbook.txt"
GOOD = b"shop,cents\nYork,250\nHull,100\n"


@pytest.fixture
def app(tmp_path, monkeypatch):
    """A folder with both pages' handlers and tests."""
    write_block("docs/recipes/nightly-drop.md", "functions/validate/handler.py", tmp_path)
    write_block("docs/recipes/nightly-drop.md", "functions/load/handler.py", tmp_path)
    write_block("docs/recipes/nightly-drop.md", "test_load.py", tmp_path)
    write_block("docs/recipes/knowledge-base.md", "functions/split/handler.py", tmp_path)
    write_block("docs/recipes/knowledge-base.md", "functions/embed/handler.py", tmp_path)
    write_block("docs/recipes/knowledge-base.md", "functions/publish/handler.py", tmp_path)
    write_block("docs/recipes/knowledge-base.md", "test_knowledge_base.py", tmp_path)
    for name in ("functions/__init__.py", "service.py"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def in_memory(app, stack):
    """Runs the page's stack with a stage in memory in place of the construct."""

    def construct(scope, id, name, **settings):
        def add_consumer(name, code, shared=(), **options):
            exec((app / code / "handler.py").read_text(), program := {})
            stage.add_consumer(name, program["handler"], **options)

        stage = Stage(**settings)
        return SimpleNamespace(stage=stage, add_consumer=add_consumer)

    with mock.patch.dict(sys.modules["claimcheck.cdk"].__dict__, ClaimCheck=construct):
        exec(stack, program := {"self": None})
    return program["claims"].stage


@pytest.fixture
def sales(app):
    return in_memory(app, block("docs/recipes/nightly-drop.md", "In your stack"))


def drop(stage, **files):
    for name, data in files.items():
        stage.upload(data, key=FOLDER + (name if name == "_SUCCESS" else f"{name}.csv"))
    stage.settle(seconds=MINUTE)
    return stage.status(FOLDER)[0]


@pytest.mark.variations
@pytest.mark.parametrize("bad", [b"shop,cents\nYork,lots\n", b"a,b\n1,2\n", b"\xff\xfe\n"])
def test_a_bad_file_blocks_the_load_until_it_is_corrected(sales, app, bad):
    status, listing, get, replay = commands(
        block("docs/recipes/nightly-drop.md", "claimcheck status")
    )
    assert drop(sales, a=GOOD, b=bad, _SUCCESS=b"").state == "waiting"
    assert "1 of 2 done, 1 dead" in command(sales, *status).out
    assert f"{FOLDER}b.csv" in command(sales, *listing).out
    assert drop(sales, b=GOOD).result == {"rows": 4}
    assert command(sales, *get).code == 0
    with closing(sqlite3.connect(app / "sales.db")) as database:
        assert database.execute("SELECT sum(cents) FROM sales").fetchone() == (700,)
    assert command(sales, *replay).code == 0
    assert drop(sales).commits == 2


def test_the_load_waits_for_a_file_that_the_marker_lists(sales):
    found = drop(sales, a=GOOD, _SUCCESS=b"a.csv\nb.csv\n")
    assert (found.state, found.note) == ("deferred", {"missing": 1})
    assert drop(sales, b=GOOD).result == {"rows": 4}


@pytest.fixture
def service(monkeypatch):
    def upsert(document, chunk, text):
        if text in fake.refused:
            raise Reject("too long")
        fake.sent.append(text)
        fake.store[document, chunk] = text

    fake = SimpleNamespace(store={}, sent=[], refused=set(), upsert=upsert)
    fake.remove = lambda document, chunk: fake.store.pop((document, chunk), None)
    monkeypatch.setitem(sys.modules, "service", fake)
    return fake


@pytest.fixture
def docs(app, service):
    return in_memory(app, block("docs/recipes/knowledge-base.md", "In your stack"))


def write(stage, *paragraphs):
    stage.upload("\n\n".join(paragraphs).encode(), key=DOCUMENT)
    stage.settle()


def test_an_edit_sends_only_what_changed_and_a_delete_removes_everything(docs, service):
    write(docs, "one", "two words", "three")
    service.sent.clear()
    write(docs, "new", "one", "two words")
    assert (service.sent, set(service.store.values())) == (["new"], {"new", "one", "two words"})
    assert docs.status(DOCUMENT)[1].result == {"chunks": 3, "words": 4}
    docs.delete(DOCUMENT)
    docs.settle()
    assert (service.store, {each.state for each in docs.status(DOCUMENT)}) == ({}, {"done"})


def test_a_redrive_runs_the_dead_part_and_a_replay_runs_all(docs, service):
    status, redrive, replay = commands(block("docs/recipes/knowledge-base.md", "claimcheck status"))
    service.refused.add("bad")
    write(docs, "one", "bad")
    assert "1 of 2 done, 1 dead" in command(docs, *status).out
    service.refused.clear()
    for words, expected in ((redrive, ["bad"]), (replay, ["bad", "one"])):
        service.sent.clear()
        assert command(docs, *words).code == 0
        docs.settle()
        assert sorted(service.sent) == expected


@pytest.mark.slow
def test_the_pages_tests_pass(app):
    ran = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "2 passed" in ran.stdout, ran.stdout


@pytest.mark.slow
def test_the_construct_takes_both_stacks(app):
    from aws_cdk import App, Stack, assertions

    (app / "cdk.json").write_text("{}")
    root = App(outdir=str(app / "cdk.out"), context={"aws:cdk:bundling-stacks": []})
    sales, docs = Stack(root, "Sales"), Stack(root, "Docs")
    exec(block("docs/recipes/nightly-drop.md", "In your stack"), {"self": sales})
    exec(block("docs/recipes/knowledge-base.md", "In your stack"), {"self": docs})
    for stack, consumers in ((sales, 2), (docs, 3)):
        template = assertions.Template.from_stack(stack)
        template.resource_count_is("AWS::Lambda::EventSourceMapping", consumers)
