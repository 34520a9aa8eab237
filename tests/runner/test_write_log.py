"""The preloaded library names the paths below a folder that a process changes."""

import json

from harness import RELEASES, SNIPPET, Server, Umbel

CODE = """
import sqlite3, subprocess
os.chdir({root!r})
Path("unlogged").touch()
os.environ.update(UMBEL_WRITE_ROOT={root!r}, UMBEL_WRITE_LOG={log!r})
Path("old").read_text(), Path("../outside").touch()
os.mkdir("made")
os.makedirs("made", exist_ok=True)
sqlite3.connect("made/../base.db")
os.truncate("old", 0)
os.rename("old", "new")
os.link("new", "hard")
os.unlink("unlogged")
subprocess.run("echo > child", shell=True)
del os.environ["UMBEL_WRITE_LOG"]
Path("late").touch()
"""


def test_each_change_below_the_root_is_logged_while_the_variables_are_set(sandbox):
    server = Server(sandbox, RELEASES[0]).start()
    root, log = sandbox.dir("root"), sandbox.path / "writes"
    (root / "old").write_text("old")
    code = json.dumps(CODE.format(root=str(root), log=str(log)))
    umbel = Umbel(sandbox, server.dir, RELEASES[0])
    umbel.call("run", SNIPPET, "--wait", "--run-config", f"code={code}").expect(0)
    names = ["made", "base.db", "old", "new", "hard", "unlogged", "child"]
    assert [*dict.fromkeys(log.read_text().split("\0"))] == [*(f"{root}/{n}" for n in names), ""]
