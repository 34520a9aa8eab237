"""What the server's own log says, by the variables that select it."""

import json

from harness import Exit, Server, Umbel, wait_until


def test_rust_log_names_the_call_that_a_line_belongs_to(sandbox):
    env = {"RUST_LOG": "umbel=debug", "FLWR_LOG_LEVEL": "ERROR"}
    server = Server(sandbox, None, "--log-format", "json", env=env).start()
    Umbel(sandbox, server.dir).call("logs", "7").expect(Exit.USAGE)

    def refusals():
        lines = [line for line in server.log.splitlines() if "there is no run 7" in line]
        return [json.loads(line) for line in lines]

    (line,) = wait_until(refusals, "the refusal")
    assert (line["span"]["service"], line["span"]["call"]) == ("Operator", "ReadLog")


def test_a_filter_that_cannot_be_read_is_refused(sandbox):
    server = Server(sandbox, None, env={"RUST_LOG": "umbel=loud"})
    assert "RUST_LOG" in server.spawn().expect(Exit.USAGE).stderr
