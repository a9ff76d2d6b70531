"""Which folder may import which."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest

import claimcheck

PACKAGE = Path(claimcheck.__file__).parent
FOLDERS = sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
# Each folder, with all that it may import. `cli` sits on top, and may import any but `cdk`.
BELOW = {
    "model": "",
    "ledger": "model",
    "s3": "model",
    "bundling": "model",
    "cdk": "model ledger bundling",
    "sets": "model ledger s3",
    "runtime": "model ledger s3 sets",
    "stage": "model ledger s3 sets",
    "messages": "model s3",
    "producer": "model s3 stage",
    "client": "model s3 stage ops",
    # Of cdk, it takes the settings alone.
    "testing": "model ledger s3 runtime stage producer sweep client cdk",
    "ops": "model ledger s3 runtime stage producer",
    "sweep": "model ledger s3 sets stage ops",
    "functions": "model ledger s3 runtime stage messages sweep",
    "local": "model bundling stage",
    "cli": " ".join(set(FOLDERS) - {"cdk"}),
}


def imports(folder):
    found = set()
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                found.add(node.module)
    return found


@pytest.mark.variations
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_what_is_below_it(folder):
    ours = {x.split(".")[1] for x in imports(folder) if x.startswith("claimcheck.")}
    assert ours <= {folder, *BELOW[folder].split()}


@pytest.mark.slow
def test_only_the_constructs_import_the_cdk():
    assert [x for x in FOLDERS if any(m.startswith("aws_cdk") for m in imports(x))] == ["cdk"]


def test_the_library_knows_nothing_of_insurance():
    words = re.compile("insurance|bedrock|model_id|damage.assessment|adjuster", re.I)
    assert [path.name for path in PACKAGE.rglob("*.py") if words.search(path.read_text())] == []


@pytest.mark.slow
def test_the_typed_keywords_are_the_settings_and_options_themselves():
    from claimcheck.cdk import options, settings

    for keywords, kind, apart in (
        (settings.SettingKeywords, settings.StageSettings, ()),
        (options.OptionKeywords, options.ConsumerOptions, ("name",)),
    ):
        declared = {each.name: each.type for each in fields(kind) if each.name not in apart}
        assert keywords.__annotations__ == declared
