"""A stand-in for the Hub, on this machine."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OLD, NEW = "a" * 40, "b" * 40


@contextlib.contextmanager
def small_hub(repositories):
    """Each repository is a dict from name to path. `troubles` has, by the end of an address, the next statuses."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.requests, hub.gated, hub.latest, hub.repositories, hub.troubles = [], set(), OLD, repositories, {}
        hub.address, hub.before_sending = f"http://127.0.0.1:{hub.server_port}", lambda: None
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if status := next(hub.troubles.get(path.rpartition("/")[2], iter(())), None):
            return self.answer(status, b"", {"Retry-After": 0})
        if path.startswith("/api/"):
            return self.describe(*path.split("/")[3:])
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.latest if revision == "main" else revision
        file = hub.repositories.get(repository, {}).get(name)
        status, code = 200, None
        if repository in hub.gated:
            status, code = 401, "GatedRepo"
        elif repository not in hub.repositories:
            status, code = 404, "RepoNotFound"
        elif commit not in (OLD, NEW):
            status, code = 404, "RevisionNotFound"
        elif file is None:
            status, code = 404, "EntryNotFound"
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit if code in (None, "EntryNotFound") else None}
        self.answer(status, b"" if code else file.read_bytes(), headers)

    do_HEAD = do_GET

    def describe(self, owner="", name="", *rest):
        files = self.server.repositories.get(f"{owner}/{name}", {})
        about = {"id": f"{owner}/{name}", "sha": self.server.latest, "siblings": [{"rfilename": n} for n in files]}
        tree = [{"type": "file", "path": n, "size": file.stat().st_size, "oid": OLD} for n, file in files.items()]
        self.answer(200, json.dumps(tree if "tree" in rest else about).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Content-Length": len(body)}
        ).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.before_sending()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass
