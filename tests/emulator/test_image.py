"""The manual's image, without Docker: its entry point under AWS's own runtime client."""

import json
import queue
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from claimcheck.model.config import CONFIG_VARIABLE
from tests.support.bare import BareStage
from tests.support.docs import block
from tests.support.rig import sqs_record

pytestmark = pytest.mark.xdist_group("bare")
HANDLER = """
import subprocess
from claimcheck import consumer

@consumer
def handler(claim):
    return int(subprocess.check_output(["wc", "-w"], input=claim.open().read()))
"""


class RuntimeApi(BaseHTTPRequestHandler):
    def do_GET(self):
        if (event := self.server.events.get()) is None:
            return
        body = json.dumps(event).encode()
        self.send_response(200)
        self.send_header("Lambda-Runtime-Aws-Request-Id", "one")
        self.send_header("Lambda-Runtime-Deadline-Ms", int(time.time() + 60) * 1000)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(202)
        self.end_headers()
        self.server.replies.put((self.path, json.loads(body)))


def test_the_images_entry_point_processes_a_claim(emulator, tmp_path):
    lines = dict(
        x.split(" ", 1)
        for x in block("docs/recipes/run-from-an-image.md", "ocr/Dockerfile").splitlines()
    )
    python, *arguments = json.loads(lines["ENTRYPOINT"]) + json.loads(lines["CMD"])
    assert python == "python"
    (tmp_path / "handler.py").write_text(HANDLER)
    stage = BareStage(emulator, tmp_path)
    check = stage.put("one two three")
    with ThreadingHTTPServer(("127.0.0.1", 0), RuntimeApi) as api:
        api.events, api.replies = queue.Queue(), queue.Queue()
        api.events.put({"Records": [sqs_record(check.to_body())]})
        threading.Thread(target=api.serve_forever, daemon=True).start()
        variables = emulator.environment | dict([lines["ENV"].split("=")])
        variables["AWS_LAMBDA_RUNTIME_API"] = f"127.0.0.1:{api.server_port}"
        variables[CONFIG_VARIABLE] = json.dumps(asdict(stage.config))
        with subprocess.Popen([sys.executable, *arguments], cwd=tmp_path, env=variables) as client:
            try:
                reply = api.replies.get(timeout=60)
            finally:
                client.kill()
                api.events.put(None)
                api.shutdown()
    assert reply == ("/2018-06-01/runtime/invocation/one/response", {"batchItemFailures": []})
    assert (stage.row(check).state, stage.row(check).result) == ("done", 3)
