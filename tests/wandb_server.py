"""A stand-in for W&B's server on loopback, with as much of its protocol as the real client needs for a run."""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)  # the variables of its upserts, such as project and groupName
    lines: dict = field(default_factory=dict)  # by file, then by line number
    exit_code: int | None = None

    def rows(self, file):
        return [json.loads(line) for _, line in sorted(self.lines.get(file, {}).items())]

    @property
    def history(self):
        return self.rows("wandb-history.jsonl")

    @property
    def summary(self):
        return (self.rows("wandb-summary.json") or [{}])[-1]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}


class Refusal(Exception):
    """An HTTP status, and a message."""


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.views = {}, set(), []
        self.requests, self.strays = [], []  # strays were meant for another host, and came here as to a proxy
        self.deleted_status, self.accepts_key = 410, True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def delete(self, name):
        del self.runs[name]
        self.deleted.add(name)

    def answer(self, operation, variables):
        if not self.accepts_key:
            raise Refusal(401, "user is not logged in")
        if operation == "UpsertBucket":
            return self._upsert(variables)
        if operation == "RunResumeStatus":
            return {"model": {"id": "p", "name": variables["project"], "bucket": self._status(variables["name"])}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "UpsertView2":
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "v", "name": variables["name"]}, "inserted": True}}
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _upsert(self, variables):
        name = variables["name"] or variables["id"]
        if name in self.deleted:
            raise Refusal(self.deleted_status, f"run {name} was previously created and deleted; try a new run id")
        if variables.get("entity") == "strangers":
            raise Refusal(403, "permission denied")
        run = self.runs.setdefault(name, StoredRun())
        run.fields |= {key: value for key, value in variables.items() if value}
        project = {"id": "p", "name": run.fields["project"], "entity": {"name": run.fields.get("entity", "me")}}
        bucket = {"id": name, "name": name, "displayName": run.fields.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}, "inserted": True}}

    def _status(self, name):
        if not (run := self.runs.get(name)):
            return None
        return {
            "id": name,
            "name": name,
            "config": run.fields["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "historyLineCount": len(run.history),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "wandbConfig": '{"t": {}}',
        }

    def stream(self, name, message):
        run = self.runs[name]
        for file, chunk in message.get("files", {}).items():
            run.lines.setdefault(file, {}).update(enumerate(chunk["content"], start=chunk["offset"]))
        run.exit_code = message.get("exitcode", run.exit_code)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        status, reply = 200, {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if not self.path.startswith("/"):
            self.server.strays.append(self.path)
            status = 403
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body))
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            try:
                reply = {"data": self.server.answer(operation, request.get("variables") or {})}
            except Refusal as refusal:
                status, reply = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_CONNECT = do_POST

    def log_message(self, *_):
        pass
