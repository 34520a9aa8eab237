"""The Control API without the checks that `flwr` makes before it calls."""

import hashlib
import io
import zipfile

from harness.apps import SCRIPTED


def fab_bytes(files=None):
    """A zip of texts by name; by default just enough of a FAB for a run that nobody executes."""
    if files is None:
        files = {"pyproject.toml": (SCRIPTED / "pyproject.toml").read_text()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


class WireControl:
    def __init__(self, wire):
        self.wire = wire

    def call(self, rpc, **fields):
        return self.wire.call(f"Control/{rpc}", **fields)

    def start_run(self, fab=None, **fields):
        """Return the id of the new run."""
        content = fab_bytes() if fab is None else fab
        fab = {"hash_str": hashlib.sha256(content).hexdigest(), "content": content}
        answer = self.call("StartRun", fab=fab, **fields)
        assert answer.HasField("run_id")
        return answer.run_id

    def runs(self):
        """By id."""
        fields = self.wire.schema.request("Control/ListRuns").DESCRIPTOR.fields_by_name
        # Releases that have a limit list only the newest 20 without one.
        everything = {"limit": 10_000} if "limit" in fields else {}
        return dict(self.call("ListRuns", **everything).run_dict)
