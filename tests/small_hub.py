"""A stand-in for the Hub, on this machine."""

import hashlib
from http.server import BaseHTTPRequestHandler

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        repository, _, rest = self.path[1:].partition("/resolve/")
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
        body = b"" if code else file.read_bytes()
        self.send_response(status)
        headers = {"X-Error-Code": code, "ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Content-Length": len(body)}
        for key, value in (headers | {"X-Repo-Commit": commit if code in (None, "EntryNotFound") else None}).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
