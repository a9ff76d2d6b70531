"""The commands under a locale that is not UTF-8, and what `--help` shows."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from claimcheck.cli.main import COMMANDS, GROUPS
from tests.support.stage import invoke

EVERY_COMMAND = [[], *([x] for x in (*COMMANDS, *GROUPS))]
EVERY_COMMAND += [[group, x] for group, (_, own) in GROUPS.items() for x in own]
HANDLER = """
from claimcheck import consumer


@consumer
def handler(claim):
    print("printed", claim.key, "\\u0141", ascii(claim.key))
"""
# The program's own entry, on a stage in memory.
WITH_A_STAGE = """
from unittest import mock

from claimcheck import consumer
from claimcheck.cli.main import main
from claimcheck.testing import Stage

stage = Stage()
stage.add_consumer("count", consumer(lambda claim: None))
stage.wait(stage.upload(b"a", id="\\u0141\\xf3d\\u017a.csv"))
with mock.patch("claimcheck.stage.deployment.Deployment", return_value=stage._deployment):
    main()
"""


@pytest.fixture(scope="module")
def latin_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locales")
    command = ["localedef", "-i", "en_US", "-f", "ISO-8859-1", folder / "latin"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs localedef and the locales' sources")
    others = {k: v for k, v in os.environ.items() if k not in ("PYTHONUTF8", "PYTHONIOENCODING")}
    return others | {"LOCPATH": str(folder), "LC_ALL": "latin"}


@pytest.fixture
def output_of(latin_1, tmp_path):
    (code := tmp_path / "functions" / "count").mkdir(parents=True)
    (code / "handler.py").write_text(HANDLER)
    (tmp_path / "program.py").write_text(WITH_A_STAGE)

    def output_of(*words):
        command = [sys.executable, "program.py", *words]
        ran = subprocess.run(command, cwd=tmp_path, env=latin_1, capture_output=True, input=b"a")
        assert ran.returncode == 0, ran
        return ran.stdout + ran.stderr

    return output_of


@pytest.mark.slow
def test_what_the_locale_cannot_spell_is_printed_as_an_escape(output_of):
    assert b"claims/\\u0141\xf3d\\u017a.csv" in output_of("list", "--state=done")


@pytest.mark.slow
def test_an_argument_in_utf8_names_its_key_and_its_file(output_of, tmp_path):
    assert "claims/Łódź.csv".encode() in output_of("status", "Łódź.csv".encode())
    output_of("get", "Łódź.csv".encode())
    assert "printed claims/Łódź.csv".encode() in output_of("run", "count", "Łódź.csv".encode())


@pytest.mark.slow
def test_an_argument_in_the_locales_own_encoding_keeps_its_meaning(output_of):
    out = output_of("run", "count", "-", b"--key=claims/caf\xe9.csv")
    assert rb"'claims/caf\xe9.csv'" in out


@pytest.mark.variations
@pytest.mark.parametrize("words", EVERY_COMMAND, ids=" ".join)
def test_help_shows_a_switch_with_no_value_and_each_mark_once(words):
    shown = invoke(*words, "--help").out
    assert "--help" in shown
    assert not re.search(r"<bool>|\[\[|\.\.\.[]}]\.\.\.", shown)
