"""The programs of docs/recipes/search-index.md, as they are written there."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from claimcheck.testing import Stage
from tests.support.docs import block, commands, write_block
from tests.support.scenes import command
from tests.support.stage import shell


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Returns a function that queries the recipe's index."""
    monkeypatch.setenv("INDEX_PATH", str(tmp_path / "index.db"))

    def query(sql="SELECT key, body FROM documents"):
        with closing(sqlite3.connect(tmp_path / "index.db")) as connection:
            return sorted(connection.execute(sql))

    return query


@pytest.fixture
def handler(index):
    exec(block("docs/recipes/search-index.md", "functions/index/handler.py"), program := {})
    return program["handler"]


@pytest.fixture
def stage(handler):
    stage = Stage(retention_days=None)
    stage.add_consumer("index", handler, versions="mirror")
    return stage


def test_the_index_follows_an_overwrite_a_delete_an_undelete_and_a_rollback(stage, index):
    def settled():
        stage.settle()
        return index()

    stage.upload(b"red apples", key="a.txt")
    stage.upload(b"green \xff pears", key="b.txt")
    other = ("b.txt", "green \ufffd pears")
    assert settled() == [("a.txt", "red apples"), other]
    newer = stage.upload(b"ripe plums", key="a.txt")
    assert settled() == [("a.txt", "ripe plums"), other]
    marker = stage.delete("a.txt")
    assert settled() == [other]
    stage.delete("a.txt", marker)
    assert settled() == [("a.txt", "ripe plums"), other]
    stage.delete("a.txt", newer.version_id)
    assert settled() == [("a.txt", "red apples"), other]
    assert index("SELECT key FROM documents WHERE documents MATCH 'apples OR plums'") == [
        ("a.txt",)
    ]


def test_erasing_a_key_removes_it_from_both_tables(stage, index):
    stage.upload(b"private", key="claims/a.txt")
    stage.settle()
    command(stage, "erase", "claims/a.txt", "--yes")
    stage.settle()
    assert (index(), index("SELECT * FROM keys")) == ([], [])
    assert "done: deleted" in command(stage, "status", "claims/a.txt").out


def test_the_backfill_indexes_what_was_there_before(handler, index):
    stage = Stage(retention_days=None)
    stage.upload(b"old", key="a.txt")
    stage.upload(b"newer", key="a.txt")
    stage.upload(b"withdrawn", key="b.txt")
    marker = stage.delete("b.txt")
    stage.add_consumer("index", handler, versions="mirror")
    (words,) = commands(block("docs/recipes/search-index.md", "claimcheck reconcile"))
    command(stage, *words)
    assert index() == [("a.txt", "newer")]
    stage.delete("b.txt", marker)
    stage.settle()
    assert index() == [("a.txt", "newer"), ("b.txt", "withdrawn")]


def test_a_replay_rebuilds_an_index_that_was_lost(stage, index, tmp_path):
    stage.upload(b"red apples", key="a.txt")
    stage.settle()
    (tmp_path / "index.db").unlink()
    ran = command(stage, "replay", "--consumer", "index", "--since", "2000-01-01", "--wait")
    assert (ran.code, index()) == (0, [("a.txt", "red apples")])


@pytest.mark.slow
def test_the_pages_commands_add_a_file_and_remove_it(tmp_path, index):
    write_block("docs/recipes/search-index.md", "functions/index/handler.py", tmp_path)
    (tmp_path / "notes.txt").write_text("one two")
    adding, removing = commands(block("docs/recipes/search-index.md", "claimcheck run"))
    assert shell(*adding, cwd=tmp_path).json == {"words": 2}
    assert index() == [("claims/notes.txt", "one two")]
    assert (shell(*removing, cwd=tmp_path).code, index()) == (0, [])


@pytest.mark.slow
def test_the_pages_test_passes(tmp_path):
    write_block("docs/recipes/search-index.md", "functions/index/handler.py", tmp_path)
    write_block("docs/recipes/search-index.md", "test_index.py", tmp_path)
    (tmp_path / "functions" / "__init__.py").touch()  # or the worked case's package would win
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in ran.stdout, ran.stdout


@pytest.mark.slow
def test_the_stack_sends_deletes_to_a_worker_and_expires_no_current_version(tmp_path):
    from aws_cdk import App, Stack, assertions

    stack = Stack(App(outdir=str(tmp_path), context={"aws:cdk:bundling-stacks": []}), "Docs")
    exec(block("docs/recipes/search-index.md", "In your stack"), {"self": stack})
    template = assertions.Template.from_stack(stack)
    assert "Object Deleted" in str(template.find_resources("AWS::Events::Rule"))
    buckets = template.find_resources("AWS::S3::Bucket")
    (payloads,) = (each for id, each in buckets.items() if "Payloads" in id)
    assert "'ExpirationInDays'" not in str(payloads)
    assert not [id for id in template.find_resources("AWS::Lambda::Function") if "Index" in id]
