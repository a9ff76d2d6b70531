"""What `run` and `local env` let reach an account, and `run` on a deployed claim."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from claimcheck import consumer
from claimcheck.local.environment import client_variables
from claimcheck.stage.deployment import Deployment
from tests.library.test_running import app, own_imports, run, run_apart, write  # noqa: F401
from tests.support.chain import Chain
from tests.support.stage import CLAIMCHECK

# These look at credentials and endpoints, and send nothing.
LOOK = (
    "import botocore.session; s = botocore.session.Session(); c = s.get_credentials(); "
    "print(c and c.access_key, s.create_client('sqs').meta.endpoint_url)"
)


@pytest.fixture
def signed_in(tmp_path, monkeypatch):
    keys = "aws_access_key_id = mine\naws_secret_access_key = mine\n"
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(f"[default]\n{keys}")
    (tmp_path / ".boto").write_text(f"[Credentials]\n{keys}")
    monkeypatch.delenv("BOTO_CONFIG", raising=False)
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE", raising=False)
    for name, value in {
        "HOME": str(tmp_path),
        "AWS_ACCESS_KEY_ID": "mine",
        "AWS_SECRET_ACCESS_KEY": "mine",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "eu-west-2",
        "AWS_ENDPOINT_URL_SQS": "https://127.0.0.1:2",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_with_no_emulator_the_eval_fails_and_the_shell_has_no_account(signed_in):
    look = shlex.join([sys.executable, "-c", LOOK])
    script = f'eval "$({shlex.join(CLAIMCHECK)} local env)"; echo $?; {look}'
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "test", "https://127.0.0.1:1"]
    assert "local up" in done.stderr


def test_a_shell_on_the_emulator_still_bundles_for_lambda(tmp_path):
    assert "CLAIMCHECK_BUNDLE_FOR" not in client_variables(tmp_path, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "seen"), [([], "None https://127.0.0.1:1"), (["--aws"], "mine https://127.0.0.1:2")]
)
def test_a_handler_and_its_children_reach_aws_only_when_asked(signed_in, flags, seen):
    child = f"subprocess.run([sys.executable, '-c', {LOOK!r}])"
    write("functions/a", LOOK, child, top="import subprocess")
    assert run_apart("a", "in.txt", *flags).err.splitlines() == [seen, seen]


def test_only_a_failure_that_may_come_of_that_names_the_flag():
    write("functions/a", "raise NoCredentialsError", top="from botocore.exceptions import *")
    write("functions/b", "1 / 0")
    write("functions/c", "raise Reject('no credentials field')", top="from claimcheck import *")
    assert run("c", "in.txt").err == "Rejected: no credentials field\n"
    before = dict(os.environ)
    assert "--aws" in run("a", "in.txt").err
    assert "--aws" not in run("a", "in.txt", "--aws").err + run("b", "in.txt").err
    assert os.environ == before


@pytest.mark.slow
def test_whatever_a_handler_prints_is_text_on_standard_error():
    write(
        "functions/a",
        r"print('\x1b[1m\té')",
        r"print('\x1b[2m', file=sys.stderr)",
        r"os.write(1, b'\x1b[3m\xff\n')",
        r"os.system('printf \\\\033c')",
        top="import os",
    )
    ran = run_apart("a", "in.txt", "--json")
    assert ran.json["outcome"] == "done"
    assert ran.err == "\\x1b[1m\té\n\\x1b[2m\n\\x1b[3m\\xff\n\\x1bc"


def test_a_deployed_claim_looks_as_it_does_to_the_deployed_handler(rig, monkeypatch):
    seen = (
        "[claim.open().read().decode(), claim.bucket, claim.key, claim.version_id, claim.type, "
        "claim.tags, claim.metadata, claim.idempotency_key, claim.run, str(claim.uploaded_at)]"
    )
    rig.publish()
    event = rig.put(b"old", tags="claim-type=auto&a=b", Metadata={"who": "me"})
    rig.deliver(consumer(eval(f"lambda claim: {seen}")), event)
    rig.put(b"new")
    monkeypatch.setenv("TABLE", "the shell's")
    variables = {"TABLE": "its own", "AWS_ACCESS_KEY_ID": "its own"}
    monkeypatch.setattr(Deployment, "environment_of", lambda *_: variables)
    found = "os.environ['TABLE'], os.getenv('AWS_ACCESS_KEY_ID')"
    write("functions/reader", f"return {seen}, {found}", top="import os")
    version = rig.check(event).version_id
    with own_imports():
        ran = rig.cli("run", "reader", "--claim", "a", "--version-id", version)
    assert json.loads(ran.out) == [rig.row(event).result, "its own", None]


def test_a_deployed_step_gets_what_its_upstreams_committed(rig):
    chain = Chain(rig, first=[], second=["first"])
    up = "claim.upstream['first']"
    write("functions/second", f"claim.write_output('x', {up}.open('out'))", f"return {up}.result")
    chain.use("first")
    event = rig.put()
    with own_imports():
        assert "first is not done" in rig.cli("run", "second", "--claim", "a", expect=1).err
        rig.deliver(chain.handlers["first"], event)
        ran = rig.cli("run", "second", "--claim", "a", "-o", "out", "--json")
    assert ran.json["result"] == Path("out/x").read_text() == "first1()"
    assert "Contents" not in rig.s3.list_objects_v2(Bucket="outputs-second")


@pytest.mark.parametrize(
    "words", ["", "in.txt --claim a", "--claim a --type auto", "in.txt --version-id 1"]
)
def test_it_takes_a_file_or_a_claim(words):
    ran = run("a", *words.split())
    assert ran.code == 2
    assert "--claim" in ran.err


@pytest.mark.slow
def test_any_exception_of_a_handler_is_a_failure_shown_as_text():
    write("functions/a", r"raise BaseException('\x1b[1m')")
    ran = run_apart("a", "in.txt")
    assert (ran.code, ran.err.splitlines()[-1]) == (1, r"Failed: BaseException: \x1b[1m")
