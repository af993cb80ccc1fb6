"""`endstop batch` in a folder, as a process that a test can kill."""

import json
import subprocess
import sys

from tests.api.caller import record
from tests.forking import Forked
from tests.processes import wait_until
from tests.servers import START_SECONDS, environment

# A row's text has one word with a digit, so its right output is known whatever the model.
SCHEMA = record(code={"type": "string", "x-quote": True, "pattern": r"^w\d+$"})


class BatchRun:
    def __init__(self, folder, rows, *where):
        self.input, self.schema = folder / "in.csv", folder / "schema.json"
        self.output, self.log, self.rows = folder / "out.jsonl", folder / "log", rows
        self.input.write_text("key,text\n" + "".join(f"k{at},see w{at}\n" for at in range(rows)))
        self.schema.write_text(json.dumps(SCHEMA))
        self.where = where
        self.flags = ("--schema", self.schema, "--prompt", "Code: {text}", "--id", "key")

    def start(self, *flags, before=None):
        """With `before`, it is a new interpreter, which first calls that."""
        words = ("batch", self.input, "--output", self.output, *self.flags, *self.where, *flags)
        self.log.write_text("")
        if not before:
            return Forked(list(map(str, words)), environment(), str(self.log))
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "endstop", *map(str, words)]
            return subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=before)

    def run(self, *flags, status=0, before=None):
        """Returns what it said."""
        assert self.start(*flags, before=before).wait(START_SECONDS) == status, self.said()
        return self.said()

    def said(self):
        return self.log.read_text()

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def wait_for(self, rows, process):
        wait_until(lambda: self.written() >= rows or process.poll() is not None, START_SECONDS)
        assert process.poll() is None, self.said()

    def lines(self):
        lines = map(json.loads, self.output.read_text().splitlines())
        return sorted(lines, key=lambda line: line.get("row", line.get("id")))

    def check_whole(self):
        found = [(line["row"], line["id"], line.get("output")) for line in self.lines()]
        assert found == [(at, f"k{at}", {"code": f"w{at}"}) for at in range(self.rows)]
