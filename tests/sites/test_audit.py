"""A site can show what has reached it and what has left it."""

import hashlib

from harness import Exit, report_in, write_app
from sites.hospital import Site

CLIENT = """
    @client.train()
    def train(message, context):
        print("a line for the server")
        Path(os.environ["UMBEL_RUN_DIR"], "curve.csv").write_text("1,2")
        model = ArrayRecord([each.numpy() + 1 for each in message.content["model"].values()])
        return Message(RecordDict({"update": model, "m": MetricRecord({"n": 3})}), reply_to=message)

    @client.evaluate()
    def evaluate(message, context):
        raise ValueError("row 5\\x1b[2J")
"""
SERVER = """
    def ids(message):
        return {name: record.object_id for name, record in message.content.items()}

    @server.main()
    def main(grid, context):
        (node,) = grid.get_node_ids()
        zeros = np.zeros((context.run_config["size"], 1), "f4")
        model = ArrayRecord({"größe 😀\\x7f": Array(zeros)})
        content = RecordDict({"model": model, "config": ConfigRecord({"server-round": 4})})
        sent = Message(content, node, "train")
        (reply,) = grid.send_and_receive([sent])
        report(sent=ids(sent), got=ids(reply))
        grid.send_and_receive([Message(RecordDict(), node, "evaluate", group_id="5")])
"""


def hashes(entry):
    return {record["name"]: record["hash"] for record in entry["records"]}


def test_each_run_message_and_reply_is_recorded_with_flowers_own_hashes(sandbox, federation):
    site = Site(federation, "north").start("--share-output")
    app = write_app(sandbox, CLIENT, SERVER, config={"size": 1, "rate": 0.5})
    for size in (10, 3_000_000):
        run = federation.admin.submit(app, size=size)
        federation.admin.call("wait", run)
        seen = report_in(federation.admin.logs(run))
        entries = site.call("audit", "--run", run, "--format", "json").json()
        begun, message, reply, second, failure = (
            entry for entry in entries if entry["event"] not in ("text", "file")
        )
        assert begun | {"time": None} == {
            "time": None,
            "event": "run",
            "run": run,
            "submitter": "admin",
            "app": "umbel/written",
            "version": "1.0.0",
            "hash": hashlib.sha256(app.read_bytes()).hexdigest(),
            "config": {"size": size, "rate": 0.5},
            "approval": "not required",
            "servers_word": ["run", "submitter"],
        }
        assert (hashes(message), hashes(reply)) == (seen["sent"], seen["got"])
        for entry in (message, reply):
            assert (entry["type"], entry["round"]) == ("train", 4)
            assert entry["servers_word"] == ["run", "type", "round"]
            # NumPy's header has 128 bytes.
            assert entry["records"][0]["size"] == 4 * size + 128
        assert (second["type"], second["round"], second["records"]) == ("evaluate", 5, [])
        assert "row 5" in failure["error"]
        (file,) = (entry for entry in entries if entry["event"] == "file")
        assert (file["name"], file["hash"]) == ("curve.csv", hashlib.sha256(b"1,2").hexdigest())
        assert sum(entry["size"] for entry in entries if entry["event"] == "text") > 100

    printed = site.call("audit").stdout
    assert f"run {run}*  begins, submitted by admin*" in printed
    assert f"update (arrays, 12.0 MB) {seen['got']['update']}" in printed
    assert "row 5\\u{1b}[2J" in printed
    assert "* is the server's word" in printed
    assert 'which the server says is from "admin"' in site.node.stderr


def test_half_a_line_costs_no_other_entry_and_is_reported(federation):
    site = Site(federation, "north").start()
    site.own("audit.jsonl").write_text('{"time": "20')
    federation.attempt(site, {"sum": "1 + 1"})
    shown = site.call("audit", status=Exit.FAILED)
    assert "north.audit.jsonl:1 is damaged" in shown.stderr
    assert "begins, submitted by lab-a*" in shown.stdout


def test_nothing_leaves_while_the_audit_cannot_be_written(federation):
    site = Site(federation, "north").start()
    waiting = "[time.sleep(0.05) for _ in iter(Path('go').exists, True)], 'private'"
    run = federation.submit(site, {"slow": waiting})
    site.node.wait_for(lambda: site.audit("message"), "the message")
    site.own("audit.jsonl").unlink()
    site.own("audit.jsonl").symlink_to("/dev/full")
    (site.folder / "go").touch()
    assert "reason" in federation.outcomes(run)["slow"]
    assert "cannot write the audit" in site.node.stderr
