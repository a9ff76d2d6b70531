"""A consumer's runtime, architecture, layers, tracing and image, and which of its files ship."""

import json
import zipfile

import pytest

from claimcheck.bundling.bundles import bundle
from claimcheck.cdk.validation import require_prefix
from claimcheck.model.config import CODE_VERSION_FILE, CONFIG_VARIABLE, HANDLER_VARIABLE
from claimcheck.model.errors import SettingsError
from tests.stacks.test_bundles import READ, project  # noqa: F401
from tests.stacks.test_construct import CODE, host  # noqa: F401
from tests.support.projects import HANDLER, names, write

LOGIN = "--extra-index-url https://ci:hunter2@packages.example.com/simple\n"
KEY = f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n"
LAYER = "arn:aws:lambda:us-east-1:111122223333:layer:tools-x86_64:1"


def test_the_options_reach_the_function_and_pass_cdk_nag(host, tmp_path):  # noqa: F811
    aws = host.cdk.aws_lambda
    claims = host.add()
    layer = aws.LayerVersion.from_layer_version_arn(host.stack, "Tools", LAYER)
    claims.add_consumer(
        "old",
        code=CODE,
        runtime=aws.Runtime.PYTHON_3_12,
        architecture=aws.Architecture.X86_64,
        layers=[layer],
    )
    latest = aws.LayerVersion.from_layer_version_attributes(
        host.stack,
        "Latest",
        layer_version_arn=LAYER.replace("x86_64", "arm64"),
        compatible_runtimes=[aws.Runtime.PYTHON_3_14],
    )
    plain = claims.add_consumer("plain", code=CODE, layers=[latest])
    write(tmp_path / "image", {"Dockerfile": "FROM scratch\n"})
    image = aws.DockerImageCode.from_image_asset(str(tmp_path / "image"))
    boxed = claims.add_consumer("boxed", image=image, tracing=aws.Tracing.ACTIVE)
    (template,) = host.synth()

    old = template["ClaimsOldFunction"]
    assert (old["Runtime"], old["Architectures"]) == ("python3.12", ["x86_64"])
    assert old["Layers"] == [LAYER]
    assert "TracingConfig" not in old
    function = template["ClaimsBoxedFunction"]
    assert (function["PackageType"], function["Architectures"]) == ("Image", ["arm64"])
    assert function["ImageConfig"] == {"Command": ["claimcheck.runtime.start.handler"]}
    assert function["TracingConfig"] == {"Mode": "Active"}
    variables = function["Environment"]["Variables"]
    assert CONFIG_VARIABLE in variables
    assert HANDLER_VARIABLE not in variables
    assert (boxed.config.tracing, plain.config.tracing) == (True, False)
    tracing = template.id("ClaimsBoxedFunctionTracing")
    assert [id for id, x in template.resources.items() if "xray:" in json.dumps(x)] == [tracing]
    assert tracing in template.resources[template.id("ClaimsBoxedFunction")]["DependsOn"]

    def parts(name):
        return {id[len(name) : -8] for id in template.resources if id.startswith(name)}

    # So a consumer that moves from a zip to an image keeps its queues, ledger and log.
    assert parts("ClaimsBoxed") - {"FunctionTracing"} == parts("ClaimsPlain")


def test_what_cannot_go_together_is_refused(host):  # noqa: F811
    aws, stack = host.cdk.aws_lambda, host.stack
    claims = host.add()
    image = aws.DockerImageCode.from_image_asset(CODE)
    imported = aws.LayerVersion.from_layer_version_arn(stack, "Imported", LAYER)
    own = aws.LayerVersion(
        stack,
        "Own",
        code=aws.Code.from_asset(CODE),
        compatible_architectures=[aws.Architecture.X86_64],
        compatible_runtimes=[aws.Runtime.PYTHON_3_12],
    )
    for given, said in [
        ({"worker": True, "tracing": aws.Tracing.ACTIVE}, "no function, so leave out tracing"),
        ({"image": image, "layers": [own]}, "leave out code, layers"),
        ({"runtime": aws.Runtime.PYTHON_3_10}, "'python3.10', but must be Python 3.11 or later"),
        ({"runtime": aws.Runtime.NODEJS_22_X}, "must be Python 3.11 or later"),
        ({"runtime": "python3.12"}, "must be an aws_lambda.Runtime"),
        ({"tracing": True}, "must be an aws_lambda.Tracing"),
        ({"layers": [LAYER]}, "a list of at most five"),
        ({"layers": [imported]}, "must be x86_64, for the layer Host/Imported"),
        ({"layers": [own]}, "must be python3.12, for the layer Host/Own"),
        ({"layers": [own], "runtime": aws.Runtime.PYTHON_3_12}, "must be x86_64, for the layer"),
    ]:
        with pytest.raises(SettingsError, match=said):
            claims.add_consumer("read", code=CODE, **given)


def test_a_layer_excuses_only_imports_that_are_not_the_users(project):  # noqa: F811
    write(project, {READ: f"import from_layer.deep\n{HANDLER}", "functions/read/near.py": ""})
    assert READ in names(bundle("functions/read", local=True, layered=True))
    with pytest.raises(SettingsError, match="from_layer"):
        bundle("functions/read", local=True)
    for module in ("near", "functions.read.gone", "claimcheck.cdk"):
        write(project, {READ: f"import {module}\n{HANDLER}"})
        with pytest.raises(SettingsError, match="bundle lacks"):
            bundle("functions/read", local=True, layered=True)


def test_what_is_left_out_is_named_and_ships_by_name(project, capsys):  # noqa: F811
    named = ["functions/read/.models", "functions/read/requirements-a.txt"]
    kept = [
        ".models/a.bin",
        "requirements-a.txt",
        "policy_requirements.txt",
        "ca.pem",
        "secrets.py",
        "prod.env.example",
    ]
    dropped = [".env", ".dvc/config", ".py/pyvenv.cfg", "node_modules/a.js", "dev-requirements.txt"]
    write(project / "functions/read", dict.fromkeys([*kept, *dropped], ""))
    held = names(bundle("functions/read", named, local=True))
    assert [name for name in kept + dropped if f"functions/read/{name}" in held] == kept
    said = capsys.readouterr().err
    assert all(f"'functions/read/{name.split('/')[0]}'" in said for name in dropped)


@pytest.mark.parametrize(
    ("name", "text"),
    [("prod.env", ""), ("models/secrets.yaml", ""), ("a.pem", KEY), ("a.json", json.dumps(KEY))],
)
def test_a_secret_ships_only_by_name(project, name, text):  # noqa: F811
    write(project, {(path := f"functions/read/{name}"): text})
    with pytest.raises(SettingsError, match=f"{name}.*may hold secrets"):
        bundle("functions/read", local=True)
    assert path in names(bundle("functions/read", [path], local=True))


def test_no_file_ships_an_indexs_password(project):  # noqa: F811
    folder = project / "functions/read"
    files = dict.fromkeys(["a/uv.toml", "a/pip.conf", "a/Pipfile", ".netrc", "b.list"], "hunter2")
    files |= {"requirements.txt": "# hunter2", "a/requirements-dev.txt": "-r more\n"}
    write(folder, files | {"a/more": "-c ../b.list", "Dockerfile": f"RUN pip install {LOGIN}"})
    (folder / "wide.txt").write_text(LOGIN, encoding="utf-16")
    write(folder, {"ci_requirements.txt": "git+https://hunter2@example.com/a"})
    built = bundle(
        "functions/read", ["functions/read/.netrc", "functions/read/wide.txt"], local=True
    )
    with zipfile.ZipFile(built.path) as archive:
        own = [archive.read(name) for name in archive.namelist() if name.startswith("functions/")]
    assert own
    assert not any(b"hunter2" in each.replace(b"\0", b"") for each in own)


def test_a_prefix_holds_no_wildcard_of_iam():
    with pytest.raises(SettingsError, match="literal start"):
        require_prefix("claims/?/")


def test_a_code_version_goes_with_the_code_and_not_with_its_settings(host):  # noqa: F811
    claims = host.add()
    read = claims.add_consumer("read", code=CODE, code_version="chunker-2", max_concurrency=3)
    (template,) = host.synth()
    settings = json.dumps(template["ClaimsReadFunction"]["Environment"])
    assert "chunker-2" not in settings
    assert (read.description["code_version"], read.description["max_concurrency"]) == (
        "chunker-2",
        3,
    )
    built = [bundle(CODE, local=True, code_version=x).path for x in (None, "1", "chunker-2")]
    assert len(set(built)) == 3
    assert zipfile.ZipFile(built[2]).read(CODE_VERSION_FILE) == b"chunker-2"
    assert CODE_VERSION_FILE not in zipfile.ZipFile(built[0]).namelist()
