import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A synthesis takes seconds, so tests share these where they can.
ALL_ON = {"kms": True, "alarm_email": "ops@example.com", "model_id": "us.amazon.nova-pro-v1:0"}
ALL_OFF = {"access_logs": False, "point_in_time_recovery": False, "ephemeral": True}
MIXED = ALL_OFF | {"kms": True, "model_id": "amazon.nova-lite-v1:0", "ephemeral": False}
OTHER_STAGE = {"context": {"stage": "qa", "stages": {"qa": MIXED}}}
OTHER_APP = {"context": {"name": "other"}, "queue_retention_days": 6}


class Template:
    def __init__(self, path):
        self.path = path
        self.json = json.loads(path.read_text())
        self.resources = self.json["Resources"]

    def of_type(self, type):
        return {id: each for id, each in self.resources.items() if each["Type"] == f"AWS::{type}"}

    def id(self, name):
        """The logical id that is this name and CDK's hash."""
        (found,) = [id for id in self.resources if id[:-8] == name]
        return found

    def __getitem__(self, name):
        return self.resources[self.id(name)]["Properties"]

    def arn(self, name):
        return {"Fn::GetAtt": [self.id(name), "Arn"]}


class Assembly:
    def __init__(self, folder):
        self.folder = folder
        (storage,), (consumers,) = (
            folder.glob(f"*-{p}.template.json") for p in ("storage", "consumers")
        )
        self.storage, self.consumers = Template(storage), Template(consumers)
        self.templates = [self.storage, self.consumers]

    def bundle(self, function):
        return self.folder / f"asset.{self.consumers[function]['Code']['S3Key']}"


@pytest.fixture(scope="session")
def synth(tmp_path_factory):
    """Synthesizes app.py, cdk-nag included, and remembers each result.

    `only` keeps one of its consumers, and `then` is given its `ClaimCheck`.
    """
    from aws_cdk import App

    import app as definition
    from claimcheck.cdk import ClaimCheck

    base = json.loads((ROOT / "cdk.json").read_text())["context"]
    scratch = tmp_path_factory.mktemp("assemblies")
    done = {}
    add = ClaimCheck.add_consumer

    def synthesize(*, context=None, only=None, then=None, **settings):
        def add_if_kept(claims, name, **options):
            return add(claims, name, **options) if name == only else None

        key = json.dumps([context, only, settings], sort_keys=True), then
        if key not in done:
            folder = scratch / str(len(done))
            given = base | {"stages": {"dev": settings}} | (context or {})
            app = App(outdir=str(folder), context=given)
            with pytest.MonkeyPatch.context() as patch:
                if only:
                    patch.setattr(ClaimCheck, "add_consumer", add_if_kept)
                claims = definition.build(app)
            if then:
                then(claims)
            app.synth()
            done[key] = Assembly(folder)
        return done[key]

    yield synthesize
    shutil.rmtree(scratch)
