"""A streaming stand-in for S3 on loopback, for sizes and faults that the emulator cannot stage.

The object `<n>` is n bytes long. `cut/<n>` promises as many, and closes the connection halfway.
`text/<n>` is ASCII. Uploads are read and thrown away.
"""

import base64
import functools
import hashlib
import os
import random
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlsplit

import botocore.session
from botocore.config import Config

from claimcheck.s3.clients import s3_client

BLOCK = random.Random(0).randbytes(2**20)


def blocks(size):
    for start in range(0, size, len(BLOCK)):
        yield memoryview(BLOCK)[: size - start]


@functools.cache
def digests(size):
    sha256, crc32 = hashlib.sha256(), 0
    for block in blocks(size):
        sha256.update(block)
        crc32 = zlib.crc32(block, crc32)
    return sha256.hexdigest(), base64.b64encode(crc32.to_bytes(4)).decode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        *_, folder, name = urlsplit(self.path).path.split("/")
        size, cut, text = int(name), folder == "cut", folder == "text"
        headers = {} if cut or text else {"x-amz-meta-sha256": digests(size)[0]}
        if self.headers.get("x-amz-checksum-mode") and headers:
            headers["x-amz-checksum-crc32"] = digests(size)[1]
        self._begin(size, headers)
        for block in blocks(size // 2 if cut else size):
            self.wfile.write(b"x" * len(block) if text else block)
        self.close_connection = cut

    def do_PUT(self):
        left = int(self.headers["Content-Length"])
        while left:
            left -= len(self.rfile.read(min(left, len(BLOCK))))
        body = b"<Result><UploadId>1</UploadId></Result>" if self.command == "POST" else b""
        self._begin(len(body), {"ETag": '"0"', "x-amz-version-id": "1"})
        self.wfile.write(body)

    do_POST = do_PUT

    def _begin(self, size, headers):
        self.send_response(200)
        for name, value in (headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class ObjectServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def client(self):
        with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=self.url):
            return s3_client(botocore.session.get_session(), Config())
