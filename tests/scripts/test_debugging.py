"""Breakpoints on a terminal, `--debug`, and `why --stacks`."""

import os
import re
import sys

import pytest

from harness import RELEASES, UMBEL, Umbel, report_in, write_app
from simulation.test_one_command import simulate

# Runs a command on a terminal, and answers each prompt with the next of its lines. Before the
# first, it lets the app's timeout pass.
TYPIST = """
import os, pty, sys, time
lines, (pid, terminal) = sys.argv[1].split(";"), pty.fork()
if not pid:
    os.execv(sys.argv[2], sys.argv[2:])
seen, typed = b"", 0
try:
    while data := os.read(terminal, 4096):
        seen += data
        os.write(1, data)
        if seen.count(b"(Pdb) ") > typed:
            time.sleep(0 if typed else 4)
            os.write(terminal, lines[typed].encode() + b"\\n")
            typed += 1
except OSError:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
CLIENT = """
@client.query()
def query(message, context):
    value = context.node_config["partition-id"]
    if value == 1 and message.content["config"]["stop"]:
        breakpoint()
    return answer(message, value=value, drawn=random.random(), pid=os.getpid())
"""


@pytest.mark.parametrize("where", ["--simulate=2", "--local=2"])
def test_a_breakpoint_gives_a_prompt_and_no_deadline_runs_meanwhile(sandbox, where):
    server = """
        @server.main()
        def main(grid, context):
            ask(grid, stop=False)
            questions = [question(node, stop=True) for node in grid.get_node_ids()]
            values = [facts(it)["value"] for it in grid.send_and_receive(questions, timeout=3)]
            breakpoint()
            report(values=sorted(values))
    """
    command = [UMBEL, "run", write_app(sandbox, CLIENT, server), where, "--runner=warm"]
    typist = [sys.executable, "-c", TYPIST, "value = 41;c;values.append(99);c", *command]
    output = sandbox.run("typist", typist, release=RELEASES[0]).expect(0).stdout
    assert report_in(output) == {"values": [0, 41, 99]}
    assert "in the ServerApp" in output


def test_debug_has_one_process_and_the_same_numbers(sandbox):
    server = """
        @server.main()
        def main(grid, context):
            answers = ask(grid, stop=False) + ask(grid, stop=False)
            drawn = [it["drawn"] for it in answers] + [random.random()]
            report(drawn=drawn, others=len({it["pid"] for it in answers} - {os.getpid()}))
    """
    app, profile = write_app(sandbox, CLIENT, server), sandbox.dir("profiles") / "run"
    usual = report_in(simulate(sandbox, app, 3, "--seed=1").expect(0).stdout)
    debugged = simulate(sandbox, app, 3, "--seed=1", f"--debug=-m cProfile -o {profile}")
    assert usual["others"] > 0
    assert report_in(debugged.expect(0).stdout) == {"drawn": usual["drawn"], "others": 0}
    assert b"query" in profile.read_bytes()


def test_why_prints_where_each_process_is(sandbox):
    client = """
        def stuck_here():
            print("stuck", flush=True)
            Path(os.environ["STUCK"]).touch()
            time.sleep(600)

        @client.query()
        def query(message, context):
            stuck_here()
    """
    app = write_app(sandbox, client, "server.main()(lambda grid, context: ask(grid))")
    mark = sandbox.dir("marks") / "stuck"
    command, env = [UMBEL, "run", app, "--simulate=1"], {"STUCK": os.fspath(mark)}
    running = sandbox.start("umbel", command, release=RELEASES[0], env=env, cwd=sandbox.dir("cwd"))
    run = running.wait_for_output(r"run (\d+) submitted")[1]
    running.wait_for(mark.exists, "the ClientApp to be stuck")
    stacks = Umbel(sandbox, sandbox.path / "cwd/.umbel").call("why", run, "--stacks").expect(0)
    assert re.search(r"the ServerApp, process \d+:\n(.+\n)*.*server.py.* in ask", stacks.stdout)
    assert re.search(r"worker, process \d+:\n(.+\n)*.*client.py.* in stuck_here", stacks.stdout)
    assert running.status is None
