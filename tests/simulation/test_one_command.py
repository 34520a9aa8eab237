"""`umbel run --simulate`, with no server and without Ray."""

import os
import shutil

import pytest

from harness import (
    RELEASES,
    SEEDED,
    UMBEL,
    Exit,
    Release,
    Umbel,
    model_digest,
    report_in,
    write_app,
)
from runner.test_same_seed import LEGACY, MESSAGES, REPORTING, TRAINING
from seeded.model import expected_digest
from simulation.apps import column, describing
from storage.props import pulled

OLD, NEW = RELEASES


def simulate(sandbox, app, *words, release=OLD, env=None, before=()):
    command = [*before, UMBEL, "run", app, "--simulate", *words]
    return sandbox.run("umbel", command, release=release, env=env)


@pytest.mark.parametrize("release", [Release("1.18.0"), NEW], ids=str)
def test_each_node_has_its_own_id_partition_and_state(sandbox, release):
    process = simulate(sandbox, describing(sandbox), 150, "--node-cpus=1", release=release)
    facts = report_in(process.expect(0).stdout)
    for count, answers in enumerate(facts["rounds"], 1):
        assert column(answers, "partition") == list(range(150))
        assert column(answers, "id") == column(answers, "addressed") == facts["ids"]
        assert {(answer["count"], answer["partitions"]) for answer in answers} == {(count, 150)}
    workers = len({answer["pid"] for answers in facts["rounds"] for answer in answers})
    assert f"has 150 virtual nodes on {workers} warm worker" in process.stdout


def test_the_grid_describes_the_run_and_its_nodes(sandbox):
    server = """
        @server.main()
        def main(grid, context):
            run, (_, node) = grid.run, grid.get_nodes()
            owner = [node.owner_aid, node.owner_name] == [run.flwr_aid, run.account_name]
            filled = [run.account_name, node.registered_at, node.heartbeat_interval, owner]
            report(kind=run.primary_task_type, name=node.name, is_filled=all(filled))
    """
    log = simulate(sandbox, write_app(sandbox, server=server), 2, release=NEW).expect(0).stdout
    assert report_in(log) == {"kind": "flwr-simulation", "name": "virtual:1", "is_filled": True}


def test_a_worker_has_no_more_threads_than_its_host_has_cores(sandbox):
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    process = simulate(sandbox, describing(sandbox), 1, "--node-cpus=64", before=one_core)
    assert column(report_in(process.expect(0).stdout)["last"], "threads") == ["1"]
    assert "asks for 64 cores, and gets the 1 that" in process.stdout


def test_fresh_gives_each_message_a_process(sandbox):
    facts = report_in(simulate(sandbox, describing(sandbox), 4, "--runner=fresh").expect(0).stdout)
    assert len({answer["pid"] for answers in facts["rounds"] for answer in answers}) == 12
    assert column(facts["last"], "count") == [3] * 4


@pytest.mark.parametrize("parts", [MESSAGES, LEGACY], ids=["messages", "legacy"])
def test_the_model_is_the_same_with_one_worker_and_with_several(sandbox, parts):
    app = write_app(sandbox, TRAINING + parts[0], REPORTING + parts[1])
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    alone = simulate(sandbox, app, 8, "--node-cpus=1", before=one_core).expect(0).stdout
    several = simulate(sandbox, app, 8, "--node-cpus=1").expect(0).stdout
    assert "on 1 warm worker" in alone
    assert "warm workers" in several
    assert model_digest(alone) == model_digest(several)


def test_a_large_model_is_trained_exactly_and_has_metrics_for_each_node(sandbox):
    size = 1_500_000
    process = simulate(sandbox, SEEDED, 2, "--node-cpus=1", "-c", f"size={size} rounds=3")
    assert model_digest(process.expect(0).stdout) == expected_digest(rounds=3, size=size)
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    (run,) = umbel.runs()
    replies = [row for row in umbel.json("metrics", run) if row["node"]]
    assert sorted(
        (row["round"], row["name"], row["values"]["num-examples"]) for row in replies
    ) == [
        (number, f"virtual:{partition}", 10 + partition)
        for number in (1, 2, 3)
        for partition in (0, 1)
    ]


def test_quick_replies_of_any_size_all_arrive(sandbox):
    client = """
        @client.query()
        def query(message, context):
            size = message.content["config"]["size"]
            own = np.full(size, context.node_config["partition-id"], np.uint8)
            return Message(RecordDict({"own": ArrayRecord([own])}), reply_to=message)
    """
    server = """
        @server.main()
        def main(grid, context):
            for size in (1, 100_000, 600_000, 1_048_000, 1_100_000):
                questions = [question(node, size=size) for node in grid.get_node_ids()]
                for partition, reply in enumerate(grid.send_and_receive(questions)):
                    (own,) = reply.content["own"].to_numpy_ndarrays()
                    assert own.tobytes() == bytes([partition]) * size
            report(replies=partition + 1)
    """
    process = simulate(sandbox, write_app(sandbox, client, server), 30)
    assert report_in(process.expect(0).stdout) == {"replies": 30}


def test_the_apps_federation_gives_defaults_and_flags_win(sandbox):
    app = sandbox.path / "app"
    shutil.unpack_archive(describing(sandbox), app, "zip")
    with (app / "pyproject.toml").open("a") as project:
        project.write('[tool.flwr.federations]\ndefault = "here"\n')
        project.write("here.options.num-supernodes = 5\n")
        project.write("here.options.backend.client-resources = {num-cpus = 1, num-gpus = 1.0}\n")
    gpus = {"CUDA_VISIBLE_DEVICES": "3,5"}

    last = report_in(simulate(sandbox, app, env=gpus).expect(0).stdout)["last"]
    assert (len(last), set(column(last, "gpus"))) == (5, {"3", "5"})
    last = report_in(simulate(sandbox, app, 3, "--node-gpus=0", env=gpus).expect(0).stdout)["last"]
    assert column(last, "gpus") == [""] * 3
    real = sandbox.run("umbel", [UMBEL, "run", app, "--local", 2], release=OLD, env=gpus)
    assert column(report_in(real.expect(0).stdout)["last"], "gpus") == ["3,5"] * 2


def test_federations_are_found_after_flwr_has_moved_them_and_are_never_guessed(sandbox):
    app, env = sandbox.path / "app", {"FLWR_HOME": str(sandbox.dir("moved"))}
    shutil.unpack_archive(describing(sandbox), app, "zip")
    with (app / "pyproject.toml").open("a") as project:
        project.write("[tool.flwr.federations]\n")
        project.write("few.options.num-supernodes = 3\nmany.options.num-supernodes = 5\n")
    refused = simulate(sandbox, app, env=env).expect(Exit.USAGE)
    assert "choose one with --federation: few, many" in refused.stderr

    with (app / "pyproject.toml").open("a") as project:
        project.write('default = "many"\n')
    sandbox.run("flwr", [NEW.bin / "flwr", "ls", app], release=NEW, env=env)
    assert "# many.options" in (app / "pyproject.toml").read_text()
    for flags, count in [([], 5), (["--federation=few"], 3)]:
        process = simulate(sandbox, app, *flags, env=env).expect(0)
        assert len(report_in(process.stdout)["last"]) == count
        assert "moved/config.toml" in process.stderr
    unknown = simulate(sandbox, app, "--federation=most", env=env).expect(Exit.USAGE)
    assert "have few, many" in unknown.stderr


def test_gpus_that_are_not_there_fail_the_run(sandbox):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    process = simulate(sandbox, describing(sandbox), 2, "--node-gpus=0.5", env=env)
    assert "asks for 0.5 GPUs, and 0 are there" in process.expect(Exit.FAILED).stderr


def test_local_nodes_are_pinned_to_their_gpus_and_cores(sandbox):
    command, env = (
        [UMBEL, "run", describing(sandbox), "--node-gpus"],
        {"CUDA_VISIBLE_DEVICES": "3,5"},
    )
    process = sandbox.run("umbel", [*command, 1, "--local", 2], release=OLD, env=env)
    first, second = report_in(process.expect(0).stdout)["last"]
    assert (first["gpus"], second["gpus"]) == ("3", "5")
    assert first["cores"] + second["cores"] == sorted(os.sched_getaffinity(0))
    refused = sandbox.run("umbel", [*command, 0.5, "--local", 5], release=OLD, env=env)
    assert "do not fit on the 2 GPUs" in refused.expect(Exit.USAGE).stderr


def test_what_nodes_write_is_among_the_outputs(sandbox):
    client = """
        left_open = []

        @client.query()
        def query(message, context):
            if (partition := context.node_config["partition-id"]) != 1:
                left_open.append(open(Path(os.environ["UMBEL_RUN_DIR"], "own"), "w"))
                left_open[-1].write(str(partition))
            return answer(message)
    """
    server = """
        @server.main()
        def main(grid, context):
            ask(grid)
    """
    simulate(sandbox, write_app(sandbox, client, server), 3).expect(0)
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    (run,) = umbel.runs()
    assert pulled(sandbox, umbel, run) == {"nodes/0/own": b"0", "nodes/2/own": b"2"}
