"""A model hub of one folder, for those who have the token."""

import contextlib
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_a_secret_for_the_hub"


def cached(model, cache):
    """Put `model` where a download would have."""
    return shutil.copytree(model, cache / "models--team--tiny" / "snapshots" / COMMIT)


@contextlib.contextmanager
def server(folder, address="127.0.0.1"):
    """Yields the endpoint."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = Path(folder, self.path.removeprefix(f"/team/tiny/resolve/{COMMIT}/").lstrip("/"))
            allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" and file.is_file()
            content = file.read_bytes() if allowed else b""
            self.send_response(200 if allowed else 401)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{address}:{serving.server_port}"
        finally:
            serving.shutdown()
