"""Ten thousand nodes, each with its own key and connections."""

from collections.abc import Iterator

from bench import generator
from bench.figure import Figure, at_least, under
from bench.layout import Release
from bench.rows.messages import EVERY_CALL
from bench.servers import Stock, Umbel
from bench.workspace import Workspace

_NODES = 10_000


def idle(releases: list[Release]) -> Iterator[Figure]:
    """CPU and memory for 10,000 idle nodes with every signature checked (stock: 100)"""
    for release in releases:
        stock = generator.on_fresh(Stock, release, "idle", "--nodes", 100, "--window", "18s")
        scenario = ("idle", "--nodes", _NODES, "--window", "56s")
        umbel = generator.on_fresh(Umbel, release, *scenario, flags=EVERY_CALL)
        stock_held, umbel_held = (each["nodes"] / each["cores"] for each in (stock, umbel))
        ratio = umbel_held / stock_held
        yield Figure("Idle nodes per core", release.name, "", umbel_held, stock_held, ratio)
        yield under("CPU for 10,000 idle nodes", release.name, " cores", umbel["cores"], 0.5)
        yield under("Their peak RSS", release.name, " MB", umbel["peak_rss_mb"], 600)


def restart(releases: list[Release]) -> Iterator[Figure]:
    """kill -9 and restart in the middle of a round over 10,000 nodes"""
    for release in releases:
        with Workspace() as workspace:
            server = Umbel(workspace, release)
            process = generator.start(server, "restart", "--nodes", _NODES)
            stdin, stdout = process.popen.stdin, process.popen.stdout
            assert stdin is not None
            assert stdout is not None
            if stdout.readline() != "restart\n":
                raise process.failure("ended before the restart")
            server.process.kill()
            server.start()
            print("ready", file=stdin, flush=True)
            result = generator.result(process)
        back = result["nodes_back"]
        target = at_least(back, _NODES, "")
        yield Figure("Nodes back after kill -9 in mid-round", release.name, "", back, target=target)
        seconds = result["seconds_from_restart_to_last_reply"]
        yield Figure("From the restart to the round's last reply", release.name, " s", seconds)
