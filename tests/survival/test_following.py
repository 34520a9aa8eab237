"""Commands that wait for a run find the next server, and print each line once."""

import pytest

from harness import Server, Umbel, wait_until
from harness.wire import Wire, WireApp, fab_bytes
from survival.props import HTTP_RELEASE


@pytest.mark.parametrize("end_server", [Server.kill, Server.stop], ids=["killed", "stopped"])
@pytest.mark.parametrize("moves", [False, True], ids=["same-port", "new-port"])
def test_no_line_is_lost_or_doubled(sandbox, end_server, moves):
    server = Server(sandbox, None, "--isolation", "process").start()
    umbel = Umbel(sandbox, server.dir)
    fab = sandbox.path / "app.fab"
    fab.write_bytes(fab_bytes())
    submitter = umbel.start("run", fab, "--wait")
    (run,) = wait_until(umbel.runs, "the run")
    app = WireApp(Wire(sandbox, HTTP_RELEASE, server.address), int(run))
    follower, waiter = umbel.start("logs", run, "-f"), umbel.start("wait", run)

    for outage in range(3):
        app.log(f"line {outage}a\n")
        for process in (submitter, follower):
            process.wait_for_output(f"line {outage}a")
        app.log(f"line {outage}b\n")
        end_server(server)
        if moves:
            server = Server(sandbox, None, "--isolation", "process")
        app.wire = Wire(sandbox, HTTP_RELEASE, server.start().address)
        app.log(f"line {outage}c\n")
    app.finish()

    waiter.expect(0)
    log = umbel.logs(run)
    own = [line for line in log.splitlines() if not line.startswith("umbel: ")]
    assert own == [f"line {outage}{part}" for outage in range(3) for part in "abc"]
    assert submitter.expect(0).stdout == follower.expect(0).stdout == log
