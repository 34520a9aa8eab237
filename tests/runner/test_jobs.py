"""The ClientApps of a campaign under --local work in their run's folder."""

import json

from harness import RELEASES, UMBEL, Exit, Umbel, write_app
from storage.props import pulled

CLIENT = """
    @client.query()
    def query(message, context):
        partition, seed = context.node_config["partition-id"], context.run_config["seed"]
        text = open("from_server").read() + open("data.txt").read()
        Path(f"client_{partition}.pt").write_text(text)
        Path(os.environ["UMBEL_RUN_DIR"], "own").write_text(f"{partition} {seed}")
        return answer(message)
"""
SERVER = """
    @server.main()
    def main(grid, context):
        Path("from_server").write_text(str(context.run_config["seed"]))
        ask(grid)
"""


def test_each_run_keeps_what_its_client_apps_wrote(sandbox):
    app, folder = write_app(sandbox, CLIENT, SERVER, config={"seed": 0}), sandbox.dir("submit")
    (folder / "data.txt").write_text("!")
    (folder / "c.toml").write_text(f'name = "c"\napp = {json.dumps(str(app))}\nsweep.seed = [1, 2]')
    command = [UMBEL, "campaign", "run", "c.toml", "--local", 2]

    sandbox.run("umbel", command, release=RELEASES[0], cwd=folder).expect(0)

    umbel = Umbel(sandbox, folder / ".umbel")
    for seed, row in enumerate(umbel.json("campaign", "results", "c"), 1):
        assert pulled(sandbox, umbel, row["run"]) == {
            "from_server": b"%d" % seed,
            **{f"client_{n}.pt": b"%d!" % seed for n in range(2)},
            **{f"nodes/local-{n}/own": b"%d %d" % (n, seed) for n in range(2)},
        }
    assert sorted(path.name for path in folder.iterdir()) == [".umbel", "c.toml", "data.txt"]

    # Globals and seeds carry on in a warm worker, so its results may differ.
    warm = sandbox.run("umbel", [*command, "--runner=warm"], release=RELEASES[0], cwd=folder)
    assert "--runner (not warm, now warm)" in warm.expect(Exit.USAGE).stderr
