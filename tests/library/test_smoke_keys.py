"""`smoke` chooses keys that each consumer covers, and removes them however it ends."""

import json

import pytest

from claimcheck import Later, Reject, consumer
from claimcheck.ledger.codec import BOOKMARK
from claimcheck.ops import smoke
from claimcheck.stage.status import wait_for
from claimcheck.testing import Stage
from tests.support.rig import aws_error, s3_event
from tests.support.scenes import DAY, command


class Site:
    """A stage in memory, whose bucket sends events and whose consumers run while smoke waits."""

    def __init__(self, monkeypatch, **settings):
        self.stage = stage = Stage(**settings)
        self.seen, self.running = {}, True
        stage._s3.on_put = self._send_events
        monkeypatch.setattr(smoke, "wait_for", self.wait)
        monkeypatch.setattr(smoke, "_post", self._post)

    def add(self, name, error=None, **options):
        @consumer
        def handler(claim):
            self.seen.setdefault(name, []).append(claim.key)
            if error:
                raise error

        self.stage.add_consumer(name, handler, **options)

    def _send_events(self, stored):
        if stored.bucket != "payloads":
            return
        event = s3_event(stored.bucket, stored.key, stored.version_id, len(stored.body))
        event |= {"time": f"{stored.time:%Y-%m-%dT%H:%M:%SZ}"}
        for config in self.stage._deployment.configs.values():
            if not config.after and stored.key.startswith(config.prefix):
                self.stage._sqs.send_message(config.queue_url, json.dumps(event))

    def _post(self, s3, form, body):
        s3.put_object(Bucket="payloads", Key=form.fields["key"], Body=body)
        return 204

    def wait(self, deployment, identities, seconds):
        if self.running:
            self.stage.settle(seconds=min(max(seconds, 0), 5))
        else:
            self.stage._clock.sleep(max(seconds, 0))
        return wait_for(deployment, identities, 0)

    def smoke(self, *flags):
        return command(self.stage, "smoke", "--timeout=600", *flags)

    def assert_nothing_is_left(self):
        assert not self.stage._s3.buckets["payloads"]
        self.running, calls = True, sum(map(len, self.seen.values()))
        self.stage.settle(seconds=2 * DAY)
        assert sum(map(len, self.seen.values())) == calls
        assert not any(self.stage._sqs.queues.values())
        assert self.stage.sweep() == {}


@pytest.fixture
def site(monkeypatch):
    form = lambda s3, target, *_, **__: smoke.valet.UploadForm("", {"key": target.key})  # noqa: E731
    monkeypatch.setattr(smoke.valet, "upload_form", form)
    return Site(monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "first_key"),
    [
        ({}, "claims/{}.zip"),
        ({"prefix": "tenants/"}, "tenants/{}.zip"),
        ({"prefix": "In/[eu]-", "versions": "latest"}, "In/[eu]-{}.zip"),
        ({"match": "*.csv"}, "claims/{}.csv"),
        ({"prefix": "tenants/", "match": "tenants/*/in/*.csv"}, "tenants/x/in/{}.csv"),
        ({"match": "*/_SUCCESS"}, "claims/{}.x/_SUCCESS"),
        ({"ignore": ["*.zip", "claims/*"]}, "{}.x"),
    ],
)
def test_a_lone_consumer_is_sent_keys_that_it_covers(site, options, first_key):
    site.add("only", **options)
    ran = site.smoke("--purged")
    assert ran.code == 0, ran
    key = site.seen["only"][0]
    run = key[key.index("claimcheck-smoke-") :][:25]
    assert key == first_key.format(f"{run}-probe-0")
    assert any("a%2Bb" in each for each in site.seen["only"])
    site.assert_nothing_is_left()


@pytest.mark.slow
def test_every_consumer_and_step_is_reached(site):
    site.add("tenants", prefix="tenants/")
    site.add("sheets", after=["tenants"], match="*.csv")
    site.add("papers", after=["tenants"], match="*.pdf", ignore="*draft*")
    site.add("scans", prefix="scans/")
    assert [each["passed"] for each in site.smoke("--json").items] == [True] * 4
    assert sorted(site.seen) == ["papers", "scans", "sheets", "tenants"]
    site.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"match": "prices/today.csv"}, {"since": "2999-01-01"}])
def test_a_consumer_that_takes_no_marked_key_is_named_and_sent_nothing(site, options):
    site.add("fixed", **options)
    ran = site.smoke()
    assert (ran.code, "Not tested: fixed" in ran.out) == (1, True)
    site.add("other", prefix="other/")
    ran = site.smoke()
    assert (ran.code, "Not tested: fixed" in ran.out, list(site.seen)) == (0, True, ["other"])


@pytest.mark.variations
@pytest.mark.parametrize("error", [KeyError("x"), Later(3600), Reject("no"), None])
def test_a_failure_leaves_no_probe_and_no_letter_to_come(site, tmp_path, error):
    site.add("first", error, prefix="tenants/")
    site.add("second", after=["first"])
    site.running = error is not None
    (tmp_path / "a.csv").write_text("a")
    assert site.smoke("--payload", tmp_path / "a.csv").code == 1
    site.assert_nothing_is_left()


@pytest.mark.variations
@pytest.mark.parametrize(("error", "code"), [(KeyboardInterrupt(), 130), (aws_error("Oops"), 1)])
def test_an_interrupt_or_an_error_leaves_no_probe(site, monkeypatch, error, code):
    def wait(deployment, identities, seconds):
        if len(identities) == 20:
            raise error
        return site.wait(deployment, identities, seconds)

    site.add("only")
    monkeypatch.setattr(smoke, "wait_for", wait)
    assert site.smoke().code == code
    site.assert_nothing_is_left()


@pytest.mark.slow
def test_a_probe_that_cannot_be_deleted_fails_the_test_and_is_named(site, monkeypatch):
    def refuse(**request):
        raise aws_error("AccessDenied")

    site.add("only")
    monkeypatch.setattr(site.stage._s3, "delete_object", refuse)
    ran = site.smoke()
    assert ran.code == 1
    assert all(key in ran.out for key in site.seen["only"])
    assert "claimcheck erase" in ran.out


@pytest.fixture
def lasting(site, monkeypatch):
    """A site that can have mirrors."""
    return Site(monkeypatch, retention_days=None)


@pytest.mark.slow
@pytest.mark.parametrize("rejects", [False, True])
@pytest.mark.parametrize("alone", [False, True])
def test_every_test_claim_leaves_a_mirrors_store_again(lasting, rejects, alone):
    store, added = set(), []

    @consumer
    def index(claim):
        if claim.deleted:
            store.discard(claim.key)
            return
        store.add(claim.key)
        added.append(claim.key)
        if rejects:
            raise Reject("not a document")

    lasting.stage.add_consumer("index", index, versions="mirror")
    lasting.add("step", after=["index"])
    if not alone:
        lasting.add("plain")
    points = lasting.smoke("--purged", "--json").items
    assert [each for each in points if not each["passed"]] == []
    assert points[-1]["point"] == "a delete reaches every mirror"
    assert (bool(added), store) == (True, set())
    lasting.assert_nothing_is_left()


def test_a_mirror_that_cannot_take_a_delete_fails_smoke(lasting):
    lasting.stage.add_consumer("index", consumer(lambda x: x.path().name), versions="mirror")
    *others, last = lasting.smoke("--json").items
    assert all(each["passed"] for each in others)
    assert (last["point"], last["passed"]) == ("a delete reaches every mirror", False)
    assert "claim.deleted" in last["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["drops/*/", "*/", "claims/"])
def test_no_test_claim_is_put_in_a_folder(site, folder):
    site.add("validate", match="*.csv")
    site.add("load", after=["validate"], folder=folder, complete_when="_SUCCESS")
    site.add("tell", after=["load"])
    ran = site.smoke()
    assert ran.code == 0, ran.out
    assert "Not tested: load, tell. A test claim is never put in a folder" in ran.out
    assert list(site.seen) == ["validate"]
    site.assert_nothing_is_left()
    assert set(site.stage._tables.tables["load"]) <= {BOOKMARK}


@pytest.mark.slow
def test_a_consumer_that_covers_only_a_folders_files_is_left_untested(site):
    site.add("other", prefix="claims/")
    site.add("validate", prefix="inbox/")
    site.add("load", after=["validate"], folder="inbox/", complete_when="_SUCCESS")
    assert "Not tested: validate. " in site.smoke().out
    assert list(site.seen) == ["other"]


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, Reject("it is no chunk")])
def test_parts_may_take_or_reject_a_made_up_payload(site, error):
    @consumer
    def split(claim):
        claim.write_output("only", b"part")

    site.stage.add_consumer("split", split, output=True)
    site.add("embed", error, each_output_of="split")
    site.add("publish", after=["embed"])
    ran = site.smoke()
    assert ran.code == 0, ran.out
    assert list(site.seen) == (["embed"] if error else ["embed", "publish"])
    site.assert_nothing_is_left()


def test_info_says_what_folders_and_parts_take(site):
    site.add("split", output=True)
    site.add("embed", each_output_of="split")
    site.add("load", after=["split"], folder="drops/*/", complete_when="_SUCCESS")
    out = command(site.stage, "info").out
    assert "each output of split" in out
    assert "folders drops/*/ after split" in out
    assert "Folder: drops/*/, complete when it has _SUCCESS" in out
