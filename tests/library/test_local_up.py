"""What `local up` does before it needs the emulator, with stand-ins for the CDK app."""

import json
import sys
from pathlib import Path

import pytest

from claimcheck import ClaimCheckError
from claimcheck.cli.local import up_context
from claimcheck.cli.new import packaged_app
from claimcheck.local.deploy import cdk_version, stack_regions, synthesize
from claimcheck.local.environment import CDK_CLI_VERSION, REGION_FILE, client_variables
from claimcheck.model.errors import StepFailed

RECORDER = """
import json, os, pathlib, sys
out = pathlib.Path(os.environ["CDK_OUTDIR"])
out.mkdir()
(out / "manifest.json").write_text(json.dumps({**os.environ, "python": sys.executable}))
"""


def write(path, value):
    path.write_text(json.dumps(value))


def test_synthesis_runs_the_app_that_cdk_json_names(tmp_path):
    (tmp_path / "infra").mkdir()
    (tmp_path / "infra/main.py").write_text(RECORDER)
    write(
        tmp_path / "cdk.json", {"app": "cd infra && python3 main.py", "context": {"b": 2, "c": 2}}
    )
    write(tmp_path / "cdk.context.json", {"a": 1, "b": 1})
    synthesize(tmp_path, {"c": 3}, tmp_path / "out")
    seen = json.loads((tmp_path / "out/manifest.json").read_text())
    assert Path(seen["python"]).parent == Path(sys.executable).parent
    assert json.loads(seen["CDK_CONTEXT_JSON"]).items() >= {"a": 1, "b": 2, "c": 3}.items()
    assert seen["CDK_DEFAULT_ACCOUNT"] == "000000000000"
    assert seen["CDK_DEFAULT_REGION"] == "us-east-1"
    assert seen["CLAIMCHECK_BUNDLE_FOR"] == "this-machine"


@pytest.mark.parametrize(("settings", "said"), [({}, "names no"), ({"app": "true"}, "app.synth")])
def test_an_app_that_makes_nothing_is_explained(tmp_path, settings, said):
    write(tmp_path / "cdk.json", settings)
    with pytest.raises(ClaimCheckError, match=said):
        synthesize(tmp_path, {}, tmp_path / "out")


def test_every_finding_is_shown_without_the_traceback(tmp_path):
    findings = [f"ERROR finding {n}" for n in range(50)]
    after = ["jsii.errors.JavaScriptError: ", "Traceback", "RuntimeError: ValidationFailed: ..."]
    (tmp_path / "said").write_text("\n".join(["b'!! Node 20 !!'", *findings, *after]))
    write(tmp_path / "cdk.json", {"app": "cat said; false"})
    with pytest.raises(StepFailed) as failure:
        synthesize(tmp_path, {}, tmp_path / "out")
    assert failure.value.lines == findings


def test_any_region_is_taken_but_only_the_emulators_account(tmp_path):
    def regions(*environments):
        kind = {"type": "aws:cloudformation:stack"}
        stacks = {each: kind | {"environment": f"aws://{each}"} for each in environments}
        write(tmp_path / "manifest.json", {"artifacts": stacks | {"Tree": {"type": "cdk:tree"}}})
        return stack_regions(tmp_path)

    found = regions("000000000000/eu-west-2", "unknown-account/unknown-region")
    assert found == ["eu-west-2", "us-east-1"]
    with pytest.raises(ClaimCheckError, match=r"111111111111.*CDK_DEFAULT_ACCOUNT"):
        regions("111111111111/eu-west-2")


def test_local_env_points_at_the_deployed_region(tmp_path):
    assert client_variables(tmp_path, 1)["AWS_REGION"] == "us-east-1"
    (tmp_path / REGION_FILE).write_text("eu-west-2")
    variables = client_variables(tmp_path, 1)
    assert variables["AWS_REGION"] == variables["AWS_DEFAULT_REGION"] == "eu-west-2"


def test_only_an_exact_pin_chooses_the_cdk_cli(tmp_path):
    assert cdk_version(tmp_path) == cdk_version(packaged_app()) == CDK_CLI_VERSION
    for listed, chosen in (("^2.1.0", CDK_CLI_VERSION), ("2.1.0", "2.1.0")):
        write(tmp_path / "package.json", {"devDependencies": {"aws-cdk": listed}})
        assert cdk_version(tmp_path) == chosen


def test_flags_are_settings_with_context_stages_and_plain_context_without(tmp_path):
    flags = ["kms=true", "types=a, b"]
    plain = {"kms": "true", "types": "a, b", "claimcheck:local": {}}
    assert up_context(tmp_path, flags, None, None) == plain
    assert up_context(tmp_path, flags, "qa", "n") == plain | {"stage": "qa", "name": "n"}
    write(tmp_path / "cdk.json", {"context": {"stages": {"dev": {}}}})
    settings = {"claimcheck:local": {"kms": True, "types": ["a", "b"]}}
    assert up_context(tmp_path, flags, None, None) == settings | {"stage": "dev"}
    assert up_context(tmp_path, [*flags, "stage=qa"], None, None) == settings | {"stage": "qa"}
