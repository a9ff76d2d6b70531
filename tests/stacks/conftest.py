import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
    """Synthesizes app.py, cdk-nag included, and remembers each result."""
    from aws_cdk import App

    import app as definition

    base = json.loads((ROOT / "cdk.json").read_text())["context"]
    scratch = tmp_path_factory.mktemp("assemblies")
    done = {}

    def synthesize(*, context=None, consumers=None, **settings):
        key = json.dumps([context, settings], sort_keys=True), consumers
        if key not in done:
            folder = scratch / str(len(done))
            given = base | {"stages": {"dev": settings}} | (context or {})
            app = App(outdir=str(folder), context=given)
            with pytest.MonkeyPatch.context() as patch:
                if consumers:
                    usual = definition.consumers
                    patch.setattr(definition, "consumers", lambda given: consumers(usual(given)))
                definition.build(app)
            app.synth()
            done[key] = Assembly(folder)
        return done[key]

    yield synthesize
    shutil.rmtree(scratch)
