"""A web site that serves the manual's upload page."""

import json
import threading
from contextlib import contextmanager
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.docs import block


class Site(BaseHTTPRequestHandler):
    """The user's own server: the page, and the form that a test has given it."""

    def do_GET(self):
        self.reply(200, "text/html", block("docs/recipes/upload-from-a-browser.md", "upload.html"))

    def do_POST(self):
        if self.path == "/upload-form" and self.server.form:
            self.reply(200, "application/json", json.dumps(asdict(self.server.form)))
        else:
            self.reply(403, "text/plain", "Sign in first")

    def reply(self, status, type, text):
        self.send_response(status)
        self.send_header("Content-Type", type)
        self.end_headers()
        self.wfile.write(text.encode())


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.origin = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
