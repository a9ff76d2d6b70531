"""The manual's upload page, in Chromium, against the bucket that `Storage` deploys."""

import base64
import hashlib
import json
import os
import random
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import boto3
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import expect, sync_playwright

from claimcheck.producer import Producer
from tests.emulator.site import serving

PAYLOAD = random.Random(1).randbytes(3_000_000)


@pytest.fixture(scope="module")
def chromium():
    if not (path := shutil.which("chromium")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium is not on PATH")
    return path


@pytest.fixture(scope="module")
def web(chromium, host, listed_site):
    """Two sites, of which the stage lists one, and a browser."""
    with host.as_aws():
        session = boto3.Session()
        producer, s3 = Producer(name="web", session=session), session.client("s3")
        described = session.client("ssm").get_parameter(Name="/claimcheck/web/dev/storage")
    with serving() as unlisted, browser_for(host, chromium) as browser:
        yield SimpleNamespace(
            listed=listed_site,
            unlisted=unlisted,
            browser=browser,
            producer=producer,
            s3=s3,
            bucket=json.loads(described["Parameter"]["Value"])["bucket"],
        )


@contextmanager
def browser_for(emulator, chromium):
    """It trusts the emulator's key, and can look up no name."""
    certificate = x509.load_pem_x509_certificate((emulator.folder / "server.pem").read_bytes())
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    pin = base64.b64encode(hashlib.sha256(key).digest()).decode()
    flags = [
        f"--ignore-certificate-errors-spki-list={pin}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--disable-gpu",
    ]
    sandbox = os.geteuid() != 0  # Chromium refuses to start one as root
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=flags, chromium_sandbox=sandbox)


def submit(web, site, form):
    """What the page says at the end, and how full its bar is."""
    site.form = form
    with web.browser.new_page() as page:
        page.goto(site.origin)
        file = {"name": 'Zoë "May".csv', "mimeType": "text/csv", "buffer": PAYLOAD}
        page.get_by_label("File").set_input_files(file)
        button = page.get_by_role("button", name="Upload")
        button.click()
        expect(button).to_be_enabled(timeout=60_000)
        bar = page.get_by_role("progressbar")
        return page.get_by_role("status").inner_text(), bar.evaluate("bar => bar.position")


def versions(web, id):
    return web.s3.list_object_versions(Bucket=web.bucket, Prefix=f"claims/{id}").get("Versions", [])


def test_a_listed_origin_uploads_and_sees_the_version(web):
    shown = submit(web, web.listed, web.producer.upload_url("may.csv", type="invoice"))
    (version,) = versions(web, "may.csv")
    assert shown == (f"Stored as version {version['VersionId']}", 1)
    address = {"Bucket": web.bucket, "Key": "claims/may.csv", "VersionId": version["VersionId"]}
    assert web.s3.get_object(**address)["Body"].read() == PAYLOAD
    tags = web.s3.get_object_tagging(**address)["TagSet"]
    assert tags == [{"Key": "claim-type", "Value": "invoice"}]


def test_an_origin_that_is_not_listed_is_refused_and_stores_nothing(web):
    form = web.producer.upload_url("june.csv", type="invoice")
    refusal = "Upload failed: no reply from S3. Is this site in upload_origins?"
    assert submit(web, web.unlisted, form) == (refusal, 0)
    assert versions(web, "june.csv") == []
    # The form was good: only the origin was wrong.
    assert submit(web, web.listed, form)[0].startswith("Stored as version")


def test_s3s_own_refusal_is_shown(web):
    form = web.producer.upload_url("large.csv", type="invoice", max_bytes=1000)
    refusal = "Upload failed: Your proposed upload exceeds the maximum allowed size"
    said, bar = submit(web, web.listed, form)
    assert (said.removesuffix("."), bar) == (refusal, 0)
    assert versions(web, "large.csv") == []


def test_a_server_that_gives_no_form_is_named(web):
    assert submit(web, web.listed, None) == ("Upload failed: the server gave no form (HTTP 403)", 0)
