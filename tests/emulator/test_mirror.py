"""The manual's search index follows a bucket that rclone writes to, on a worker and on Lambda."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.docs import write_block
from tests.support.projects import write
from tests.support.stage import CLAIMCHECK, Stage, deployed, eventually

pytestmark = pytest.mark.xdist_group("mirror")

APP = """
import aws_cdk as cdk
from claimcheck.cdk import ClaimCheck

app = cdk.App()
stack = cdk.Stack(app, "Docs")
own = ClaimCheck(stack, "Own", name="own", retention_days=None)
own.add_consumer("index", worker=True, code="functions/index", versions="mirror")
own.grant_work(cdk.aws_iam.User(stack, "Machine", user_name="machine"))

bucket = cdk.aws_s3.Bucket(stack, "Theirs", versioned=True)
bucket.node.default_child.add_property_override(
    "NotificationConfiguration.EventBridgeConfiguration.EventBridgeEnabled", True
)
ClaimCheck(stack, "Existing", name="existing", bucket=bucket).add_consumer(
    "index",
    code="functions/index",
    prefix="docs/",
    versions="mirror",
    max_concurrency=2,
    environment={"INDEX_PATH": app.node.get_context("index")},  # functions run on this machine
)
app.synth()
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    if not shutil.which("rclone"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("rclone is not on PATH")
    folder = tmp_path_factory.mktemp("mirror")
    settings = {"app": "python3 infra.py", "context": {"index": str(folder / "existing.db")}}
    write(folder, {"infra.py": APP, "cdk.json": json.dumps(settings)})
    write_block("docs/recipes/search-index.md", "functions/index/handler.py", folder)
    write(folder, {"functions/index/aws-services.txt": "s3"})  # unpacks faster
    return folder


@pytest.fixture(scope="module")
def stages(app):
    with deployed(app) as emulator, (app / "worker.log").open("w") as log:
        stages = {name: Stage(emulator, name) for name in ("own", "existing")}
        variables = stages["own"].keys_of("machine") | {"INDEX_PATH": str(app / "own.db")}
        command, env = (
            [*CLAIMCHECK, "work", "index", "--name=own"],
            emulator.environment | variables,
        )
        with subprocess.Popen(command, cwd=app, env=env, stdout=log, stderr=log) as worker:
            try:
                yield stages
            finally:
                worker.terminate()


class Mirror:
    def __init__(self, stage, index):
        self.stage, self._index = stage, index

    def sync(self, folder, *flags):
        env = dict(self.stage.emulator.environment)
        authority = env.pop("AWS_CA_BUNDLE")  # which rclone takes only as a flag
        subprocess.run(
            [
                *("rclone", "sync", folder, f":s3:{self.stage.bucket}/docs", *flags),
                *(f"--config={os.devnull}", f"--ca-cert={authority}", "--s3-provider=Other"),
                *(f"--s3-endpoint={env['AWS_ENDPOINT_URL']}", "--s3-env-auth"),
            ],
            env=env,
            check=True,
        )

    def stored(self):
        s3, bucket = self.stage.s3, self.stage.bucket
        keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return [(x, s3.get_object(Bucket=bucket, Key=x)["Body"].read().decode()) for x in keys]

    def indexed(self):
        with closing(sqlite3.connect(self._index, timeout=30)) as index:
            return sorted(index.execute("SELECT key, body FROM documents"))

    def statuses(self):
        return {each["key"]: each for each in self.stage.cli("list", "--json", expect=None).items}

    def settled(self):
        """The index's documents by name, once the stage says that it has caught up."""
        eventually(lambda: all(each["settled"] for each in self.statuses().values()))
        eventually(lambda: not self.stage.depth(self.stage.config("index").queue_url))
        assert self.indexed() == self.stored()
        return {key.removeprefix("docs/"): body for key, body in self.indexed()}

    def commits(self):
        return {key: each["commits"] for key, each in self.statuses().items()}

    def history(self, name):
        return self.stage.s3.list_object_versions(Bucket=self.stage.bucket, Prefix=f"docs/{name}")

    def remove(self, entry):
        address = {name: entry[name] for name in ("Key", "VersionId")}
        self.stage.s3.delete_object(Bucket=self.stage.bucket, **address)


@pytest.mark.parametrize("name", ["own", "existing"])
def test_the_index_ends_equal_to_the_bucket(app, stages, name, tmp_path):
    mirror = Mirror(stages[name], app / f"{name}.db")
    files = {
        "edited.txt": "draft",
        "gone.txt": "old news",
        "a+b c.txt": "moves",
        "same.txt": "stays",
    }
    write(tmp_path, files)
    mirror.sync(tmp_path)
    assert mirror.settled() == files

    write(tmp_path, {"edited.txt": "final text"})
    (tmp_path / "gone.txt").unlink()
    (tmp_path / "a+b c.txt").rename(tmp_path / "renamed.txt")
    mirror.sync(tmp_path, "--track-renames")
    files = {"edited.txt": "final text", "renamed.txt": "moves", "same.txt": "stays"}
    assert mirror.settled() == files

    commits = mirror.commits()
    for _ in range(2):
        mirror.sync(tmp_path, "--ignore-times", "--include=same.txt")
    assert len(mirror.history("same.txt")["Versions"]) == 3
    assert (mirror.settled(), mirror.commits()) == (files, commits)

    mirror.remove(*mirror.history("gone.txt")["DeleteMarkers"])  # an undelete
    mirror.remove(mirror.history("edited.txt")["Versions"][0])  # a rollback
    files |= {"gone.txt": "old news", "edited.txt": "draft"}
    assert mirror.settled() == files
    assert mirror.stage.sweep()["unfinished"] == {}  # which reads tags under its own role
    assert mirror.stage.letters() == []


def test_a_change_of_tags_runs_the_handler(app, stages):
    mirror = Mirror(stage := stages["existing"], app / "existing.db")
    address = {"Bucket": stage.bucket, "Key": "docs/tagged.txt"}

    def has_commits(count):
        return eventually(lambda: mirror.commits()["docs/tagged.txt"] == count)

    stage.s3.put_object(**address, Body=b"tagged")
    assert has_commits(1)
    stage.s3.put_object_tagging(**address, Tagging={"TagSet": [{"Key": "a", "Value": "b"}]})
    assert has_commits(2)
    stage.s3.delete_object_tagging(**address)
    assert has_commits(3)
    stage.s3.delete_object(**address)
    assert "tagged.txt" not in mirror.settled()


def test_smoke_passes_and_leaves_nothing_in_the_index(app, stages):
    points = stages["own"].cli("smoke", "--json", "--timeout=120", expect=None).items
    failed = [each["point"] for each in points if not each["passed"]]
    assert failed == ["the alarms reach somebody"]
    assert "a delete reaches every mirror" in [each["point"] for each in points]
    assert [
        key for key, _ in Mirror(stages["own"], app / "own.db").indexed() if "smoke" in key
    ] == []
