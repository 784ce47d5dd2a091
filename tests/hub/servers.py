"""A Hub and a static file server on loopback."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class RefusalError(Exception):
    def __init__(self, status, code="", body=None):
        self.reply = (status, {"X-Error-Code": code} if code else {}, json.dumps(body or {"error": code}).encode())


class Server:
    def __init__(self):
        self.requests = []  # (method, path)
        self.authorizations = []
        self.busy = 0  # how many of the next requests get a 429
        self.busy_headers = {}
        self.replies = {}  # the ending of a path -> (status, headers, body)
        self.drips = None  # a reply whose path ends with this never ends
        self.stopped = threading.Event()
        self.cut_off = None  # a download whose path ends with this stops halfway
        self.lock = threading.Lock()
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.http.owner = self
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.http.shutdown()
        self.http.server_close()

    def downloads(self, ending):
        return [path for method, path in self.requests if method == "GET" and path.endswith(ending)]


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        server, parts = self.server.owner, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            if "agent-harnesses" not in parts.path:
                server.requests.append((self.command, unquote(parts.path)))
                server.authorizations.append(self.headers.get("Authorization"))
            try:
                if server.busy:
                    server.busy -= 1
                    reply = (429, server.busy_headers, b"{}")
                else:
                    fixed = (reply for ending, reply in server.replies.items() if parts.path.endswith(ending))
                    reply = next(fixed, None) or server.answer(
                        self.command, parts.path, parse_qs(parts.query), body, self.headers
                    )
            except RefusalError as refusal:
                reply = refusal.reply
        status, headers, data = reply if isinstance(reply, tuple) else (200, {}, json.dumps(reply).encode())
        self.send_response(status)
        if server.drips and parts.path.endswith(server.drips) and status == 200:
            return self.drip(server.stopped)
        for key, value in ({"Content-Type": "application/json", "Content-Length": len(data)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if server.cut_off and parts.path.endswith(server.cut_off) else data)

    def drip(self, stopped):
        self.end_headers()
        with contextlib.suppress(OSError):
            while not stopped.wait(0.02):
                self.wfile.write(b" ")

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *args):
        pass


class FileServer(Server):
    def __init__(self, folder):
        self.folder = folder
        super().__init__()

    def answer(self, method, path, query, body, headers):
        file = self.folder / unquote(path).lstrip("/")
        file = file / "index.html" if file.is_dir() else file
        if not file.is_file():
            raise RefusalError(404)
        return (
            200,
            {"Content-Type": "text/html" if file.suffix == ".html" else "binary/octet-stream"},
            file.read_bytes(),
        )


@dataclass
class Repo:
    private: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files.items()))).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision) or next((sha for sha in self.commits if sha.startswith(revision)), None)
        if sha is None:
            raise RefusalError(404, "RevisionNotFound")
        return sha

    def files(self, revision):
        return self.commits[self.resolve(revision)]


class Hub(Server):
    TOKEN = "hf_token_of_the_loopback_hub"

    def __init__(self):
        self.repos = {}  # (type, id) -> Repo
        self.trusted = set()
        self.approves_kernel_repos = True
        self.before_commit = None
        self.large_files = {}
        super().__init__()

    def create(self, repo_id, repo_type="kernel", private=False):
        self.repos[repo_type, repo_id] = repo = Repo(private)
        repo.commit("main", {})
        return repo

    def answer(self, method, path, query, body, headers):
        authorized = headers.get("Authorization") == f"Bearer {self.TOKEN}"
        if match := re.fullmatch(r"/upload/(\w+)", path):
            self.large_files[match[1]] = body
            return {}
        if match := re.fullmatch(r"/api/organizations/([^/]+)/overview", path):
            return {"name": match[1], "trustedKernelPublisher": match[1] in self.trusted}
        if path == "/api/validate-yaml":
            return {}
        if method == "POST" and not authorized:
            raise RefusalError(401)
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        match = re.fullmatch(
            r"(?:/api)?(?:/(kernel|model)s)?/([^/]+/[^/]+?)(?:\.git)?(?:/(\w+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        repo = self.repos.get((match[1] or "model", match[2])) if match else None
        if repo is None or (repo.private and not authorized):
            raise RefusalError(404 if authorized else 401, "RepoNotFound")
        revision, file = unquote(match[4] or "main"), unquote(match[5] or "")
        action = getattr(self, f"_{match[3] or 'revision'}")
        return action(repo=repo, repo_id=match[2], revision=revision, file=file, query=query, body=body)

    def _create(self, body):
        repo_type, repo_id = body.get("type") or "model", f"{body['organization']}/{body['name']}"
        reply = {"url": f"{self.url}/{'kernels/' if repo_type == 'kernel' else ''}{repo_id}"}
        if (repo_type, repo_id) in self.repos:
            raise RefusalError(409, body=reply)
        if repo_type == "kernel" and not self.approves_kernel_repos:
            raise RefusalError(403)
        self.create(repo_id, repo_type, body.get("visibility") == "private" or bool(body.get("private")))
        return reply

    def _revision(self, repo, repo_id, revision, **_):
        return {"id": repo_id, "sha": repo.resolve(revision), "private": repo.private}

    def _refs(self, repo, **_):
        branches = [
            {"name": name, "ref": f"refs/heads/{name}", "targetCommit": sha} for name, sha in repo.branches.items()
        ]
        return {"branches": branches, "tags": [], "converts": []}

    def _branch(self, repo, revision, **_):
        if revision in repo.branches:
            raise RefusalError(409)
        repo.branches[revision] = repo.branches["main"]
        return {}

    def _tree(self, repo, revision, file, query, **_):
        recursive, entries = query.get("recursive", [""])[0].lower() in ("true", "1"), {}
        start = f"{file}/" if file else ""
        for path, data in repo.files(revision).items():
            parts = path.removeprefix(start).split("/") if path.startswith(start) else []
            for depth in range(1, len(parts) + 1 if recursive else min(len(parts), 1) + 1):
                kind = {"type": "file", "size": len(data)} if depth == len(parts) else {"type": "directory"}
                name = start + "/".join(parts[:depth])
                entries[name] = kind | {"path": name, "oid": hashlib.sha1(data).hexdigest()}
        if file and not entries:
            raise RefusalError(404, "EntryNotFound")
        return list(entries.values())

    def _resolve(self, repo, revision, file, **_):
        if (data := repo.files(revision).get(file)) is None:
            raise RefusalError(404, "EntryNotFound")
        return 200, {"X-Repo-Commit": repo.resolve(revision), "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}, data

    def _preupload(self, body, **_):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if path.endswith((".whl", ".so", ".zip")) else "regular" for path in paths]
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)]
        }

    def _info(self, body, **_):  # the LFS batch endpoint
        objects = json.loads(body)["objects"]
        return {
            "objects": [one | {"actions": {"upload": {"href": f"{self.url}/upload/{one['oid']}"}}} for one in objects]
        }

    def _commit(self, repo, repo_id, revision, body, **_):
        if self.before_commit:
            self.before_commit()
        files = dict(repo.files(revision))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit") not in (None, repo.resolve(revision)):
                raise RefusalError(412)
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                large = kind == "lfsFile"
                files[value["path"]] = self.large_files[value["oid"]] if large else base64.b64decode(value["content"])
        sha = repo.commit(revision, files)
        return {"commitOid": sha, "commitUrl": f"{self.url}/{repo_id}/commit/{sha}"}
