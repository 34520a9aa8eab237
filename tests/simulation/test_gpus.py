"""Finding GPUs and filling them, with stand-ins for NVML and PyTorch."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import UMBEL, Exit, Release, Umbel, report_in, write_app
from simulation.apps import column, describing
from simulation.test_one_command import OLD, simulate
from storage.props import pulled


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("nvml-"), Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def gpu(sandbox):
    """The variables of a host with PyTorch and one GPU."""
    packages = sandbox.dir("site-packages")
    shutil.copy(Path(__file__).with_name("fake_torch.py"), packages / "torch.py")
    folder = str(sandbox.dir("gpu"))
    return {"PYTHONPATH": str(packages), "CUDA_VISIBLE_DEVICES": "0", "FAKE_GPU": folder}


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({"FAKE_CARDS": "gg"}, '["0","1"]'),
        ({"FAKE_CARDS": "xxgx"}, '["0"]'),
        ({"FAKE_CARDS": "gm"}, '["GPU-1","MIG-102","MIG-302"]'),
        ({"FAKE_CARDS": "gg", "CUDA_VISIBLE_DEVICES": "GPU-2"}, '["GPU-2"]'),
        ({"FAKE_CARDS": "gg", "CUDA_VISIBLE_DEVICES": ""}, "[]"),
        ({"FAKE_CARDS": "g", "HIP_VISIBLE_DEVICES": "4,5"}, '["0"]'),
        ({"FAKE_CARDS": "", "HIP_VISIBLE_DEVICES": "4", "CUDA_VISIBLE_DEVICES": "0,1"}, '["4"]'),
        ({"FAKE_CARDS": "", "ROCR_VISIBLE_DEVICES": "6,GPU-ab"}, '["0","1"]'),
    ],
)
def test_a_host_has_the_gpus_that_it_may_use(sandbox, nvml, variables, found):
    said = sandbox.run("umbel", [UMBEL, "capacity"], env=nvml | variables).expect(0).stdout
    assert f'"gpus":{found}' in said


def test_workers_get_their_amd_gpus_or_none_and_idle_gpus_are_mentioned(sandbox, nvml):
    env = nvml | {"FAKE_CARDS": "", "HIP_VISIBLE_DEVICES": "2,3"}
    for share, seen, mentions in [(1, {("2", "2"), ("3", "3")}, 0), (0, {("", "-1")}, 1)]:
        flags = "--node-cpus=1", f"--node-gpus={share}"
        log = simulate(sandbox, describing(sandbox), 2, *flags, env=env).expect(0).stdout
        answers = report_in(log)["rounds"][0]
        assert set(zip(column(answers, "gpus"), column(answers, "hip"), strict=True)) == seen
        assert log.count("get none of the GPUs") == mentions


FALLING_BACK = """
    import torch

    @client.query()
    def query(message, context):
        return answer(message, device="cpu")
"""
ASKING = """
    @server.main()
    def main(grid, context):
        report(answers=ask(grid))
"""


def test_a_worker_that_cannot_use_its_gpu_is_a_failure_with_a_cause(sandbox, gpu):
    app = write_app(sandbox, FALLING_BACK, ASKING)
    simulate(sandbox, app, 1, "--node-gpus=1", env=gpu).expect(0)
    del gpu["FAKE_GPU"]
    cause = "was given GPU 0, but torch cannot use it: Found no NVIDIA driver"
    assert cause in simulate(sandbox, app, 1, "--node-gpus=1", env=gpu).expect(Exit.FAILED).stderr
    command = [UMBEL, "run", app, "--local=1", "--node-gpus=1"]
    (answer,) = report_in(sandbox.run("umbel", command, release=OLD, env=gpu).stdout)["answers"]
    assert cause in answer["reason"]


# Each answer follows from the node's seeds, its state and its files.
TRAINING = """
    import torch

    random.seed(1)
    cache = None

    def is_crowded():
        return len(torch.cuda.contexts()) > 1

    @client.query()
    def query(message, context):
        global cache
        if cache is None:
            cache = np.arange(9)
        partition = context.node_config["partition-id"]
        count = context.state.get("seen", {"count": 0})["count"] + 1
        context.state["seen"] = ConfigRecord({"count": count})
        own = Path(os.environ["UMBEL_RUN_DIR"], "own")
        own.write_text((own.read_text() if own.exists() else "") + f"{random.random()} ")
        facts = {"count": count, "own": own.read_text()}
        torch.cuda.allocate(context.run_config["gib"])
        time.sleep(context.run_config["pause"])
        HABIT
        return answer(message, **facts)
"""
ROUNDS = """
    @server.main()
    def main(grid, context):
        report(rounds=[ask(grid, round=number) for number in range(4)])
"""


def training(sandbox, habit="pass", gib=1, start="", files=None):
    client = f"    {start}" + TRAINING.replace("HABIT", habit.replace("\n", "\n" + " " * 8))
    return write_app(sandbox, client, ROUNDS, config={"pause": 0.03, "gib": gib}, files=files)


def fill(sandbox, gpu, app, *flags):
    return simulate(sandbox, app, 6, "--node-cpus=1", "--node-gpus=auto", *flags, env=gpu)


def choices(log):
    return re.findall(r"--node-gpus auto gives \S+ (.*)", log)


SHORT_BESIDE_OTHERS = "if is_crowded(): torch.cuda.allocate(98)"


@pytest.mark.parametrize(
    ("habit", "runner", "cause"),
    [
        (SHORT_BESIDE_OTHERS, "warm", "has run out of memory with 2"),
        (SHORT_BESIDE_OTHERS, "fresh", "has run out of memory with 2"),
        (
            f"try:\n    {SHORT_BESIDE_OTHERS}\nexcept RuntimeError:\n    facts['batch'] = 'half'",
            "warm",
            "has run out of memory with 2",
        ),
        ("if is_crowded(): os.kill(os.getpid(), 9)", "warm", "has failed with 2"),
    ],
    ids=["raised", "fresh", "caught", "killed"],
)
def test_a_message_that_fails_beside_others_is_done_again_to_the_same_end(
    sandbox, gpu, habit, runner, cause
):
    app, runner = training(sandbox, habit), f"--runner={runner}"
    alone = simulate(
        sandbox, app, 6, "--node-cpus=2", "--node-gpus=1", runner, "-c", "pause=0.0", env=gpu
    )
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    (first,) = umbel.runs()
    log = fill(sandbox, gpu, app, runner).expect(0).stdout
    assert "is done again" in log
    assert cause in choices(log)[-1]
    assert report_in(log) == report_in(alone.expect(0).stdout)
    (second,) = set(umbel.runs()) - {first}
    assert pulled(sandbox, umbel, second) == pulled(sandbox, umbel, first)
    assert not umbel.runs()[second]["details"]


def test_a_campaign_fills_the_gpu_with_workers_that_cache_each_nodes_data(sandbox, gpu):
    habit = """if partition not in loaded:
    loaded[partition] = np.arange(partition)
facts["pid"] = os.getpid()"""
    app = training(sandbox, habit, start="loaded = {}")
    settings = 'num-supernodes = 6\nclient-resources-num-gpus = "auto"'
    (sandbox.path / "c.toml").write_text(f'name = "c"\napp = "{app}"\n[simulation]\n{settings}')
    command = [UMBEL, "campaign", "run", "c.toml", "--local=1", "--node-cpus=1"]
    sandbox.run("umbel", command, release=OLD, env=gpu).expect(0)
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    (row,) = umbel.json("campaign", "results", "c")
    log = umbel.logs(row["run"])
    assert choices(log)[0] == "2 workers on each GPU, to see whether that is faster"
    assert "is done again" not in log
    assert len({pid for each in report_in(log)["rounds"] for pid in column(each, "pid")}) > 1


@pytest.mark.parametrize("start", ["from . import data", ""], ids=["at-import", "in-a-message"])
def test_a_cache_for_each_node_in_another_module_is_no_state(sandbox, gpu, start):
    data = """
import random, numpy as np
CACHE = {}
def load(own):
    if own not in CACHE: CACHE[own] = random.random(), np.arange(own)
"""
    habit = "from . import data; data.load(partition)"
    app = training(sandbox, habit, start=start, files={"written/data.py": data})
    log = fill(sandbox, gpu, app).expect(0).stdout
    assert choices(log)[0].startswith("2 workers on each GPU")
    assert "keep state" not in log


@pytest.mark.parametrize(
    ("habit", "gib", "cause"),
    [
        ("pass", 50, "as each takes up to 52224 MiB there"),
        ("cache[0] += 1", 1, "as messages may keep state in the variable written.client.cache"),
    ],
    ids=["large", "stateful"],
)
def test_one_worker_stays_alone_if_it_must(sandbox, gpu, habit, gib, cause):
    app = training(sandbox, f"{habit}\nassert not is_crowded()", gib)
    log = fill(sandbox, gpu, app).expect(0).stdout
    assert choices(log)[-1].startswith(f"1 worker on each GPU, {cause}")
    assert "AssertionError" not in log


def test_a_cache_or_an_import_takes_none_of_its_messages_numbers_from_the_gpu(sandbox, gpu):
    client = """
        random.seed(1)
        table, splits = None, {}

        @client.query()
        def query(message, context):
            global table
            from written.late import torch
            own = context.node_config["partition-id"]
            if table is None:
                table = torch.cuda.draw()
            first = torch.cuda.draw()
            if own not in splits:
                splits[own] = torch.cuda.draw()
            return answer(message, cached=[table, splits[own]], draws=[first, torch.cuda.draw()])
    """
    server = "    random.seed(2)" + ROUNDS
    app = write_app(sandbox, client, server, files={"written/late.py": "import torch"})
    one, two = (
        report_in(simulate(sandbox, app, 4, "--node-cpus=1", share, env=gpu).expect(0).stdout)
        for share in ("--node-gpus=1", "--node-gpus=0.5")
    )
    assert one == two
    draws = [list(map(json.loads, it["draws"])) for answers in one["rounds"] for it in answers]
    assert {(first[1], second[1]) for first, second in draws} == {(1, 2)}
    assert len({first[0] for first, _ in draws}) == 4 * 4


def remembering(sandbox, habit):
    habit = f'number = message.content["config"]["round"]\n{habit}'
    return training(sandbox, habit, start="kept = {}")


@pytest.mark.parametrize("draw", ["np.random.rand()", "torch.cuda.draw()"])
def test_an_entry_that_takes_numbers_from_the_apps_own_seed_is_state(sandbox, gpu, draw):
    habit = f"""np.random.seed(number)
if partition not in kept:
    kept[partition] = {draw}
assert not is_crowded()"""
    log = fill(sandbox, gpu, remembering(sandbox, habit)).expect(0).stdout
    (choice,) = choices(log)
    assert choice.startswith("1 worker on each GPU, as messages may keep state in the variable")


def test_a_variable_that_a_later_worker_would_fill_otherwise_keeps_the_first_alone(sandbox, gpu):
    habit = """if "first" not in kept:
    kept["first"] = 10 * number + partition
facts["first"] = kept["first"]"""
    log = fill(sandbox, gpu, remembering(sandbox, habit)).expect(0).stdout
    assert {it for answers in report_in(log)["rounds"] for it in column(answers, "first")} == {0}
    assert "state in the variable written.client.kept" in choices(log)[-1]


def test_a_nodes_entry_from_its_first_message_is_never_replaced_in_silence(sandbox, gpu):
    # Extra workers end in the last round, so that the first one gets their nodes.
    habit = f"""if partition not in kept:
    kept[partition] = np.full(3, number)
facts["first"] = int(kept[partition][0])
if number == 3:
    {SHORT_BESIDE_OTHERS}"""
    process = fill(sandbox, gpu, remembering(sandbox, habit))
    if "had different values in the variable written.client.kept" in process.stderr:
        process.expect(Exit.FAILED)
    else:
        rounds = report_in(process.expect(0).stdout)["rounds"]
        assert {it for answers in rounds for it in column(answers, "first")} == {0}
        assert "state in the variable written.client.kept" in choices(process.stdout)[-1]


def test_a_variable_that_only_the_first_round_sets_is_never_missed_in_silence(sandbox, gpu):
    habit = """if number == 0:
    kept["rate"] = 5
facts["rate"] = kept.get("rate", 1)"""
    log = fill(sandbox, gpu, remembering(sandbox, habit)).expect(0).stdout
    assert {it for answers in report_in(log)["rounds"] for it in column(answers, "rate")} == {5}


def writing_app(sandbox, habit):
    return training(sandbox, habit, start="sys.kept = open('all.csv', 'a')")


APPENDING, THROUGH_OPEN = (
    "with open('all.csv', 'a') as file: file.write('1')",
    "sys.kept.write('1')",
)


@pytest.mark.parametrize(
    ("writing", "cause"),
    [
        (APPENDING, "several nodes write to"),
        ("Path('all.csv').write_text(str(partition))", "several nodes write to"),
        (THROUGH_OPEN, "all.csv open, and writes to it"),
    ],
    ids=["appended", "replaced", "open"],
)
def test_nodes_that_share_a_file_take_turns(sandbox, gpu, writing, cause):
    app = writing_app(sandbox, f"{writing}\nassert not is_crowded()")
    log = fill(sandbox, gpu, app).expect(0).stdout
    assert cause in choices(log)[-1]
    assert "AssertionError" not in log


@pytest.mark.parametrize(
    ("writing", "cause"),
    [(APPENDING, "all.csv, as other nodes do"), (THROUGH_OPEN, "all.csv, which was open before")],
    ids=["shared", "open"],
)
def test_a_try_whose_writes_cannot_be_undone_fails_the_run(sandbox, gpu, writing, cause):
    # Both workers write before either runs out of memory.
    habit = f"""if is_crowded():
    {writing}
    Path(os.environ["FAKE_GPU"] + f"-{{os.getpid()}}").touch()
    while len(list(Path(os.environ["FAKE_GPU"]).parent.glob("gpu-*"))) < 2:
        time.sleep(0.01)
    torch.cuda.allocate(98)"""
    assert cause in fill(sandbox, gpu, writing_app(sandbox, habit)).expect(Exit.FAILED).stderr


def test_a_nodes_file_in_the_temporary_folder_is_set_back_too(sandbox, gpu):
    habit = f"""kept = Path(os.environ["TMPDIR"], f"count-{{partition}}")
kept.write_text((kept.read_text() if kept.exists() else "") + "x")
facts["kept"] = kept.read_text()
{SHORT_BESIDE_OTHERS}"""
    gpu["TMPDIR"] = str(sandbox.dir("temporary"))
    log = fill(sandbox, gpu, training(sandbox, habit)).expect(0).stdout
    assert "is done again" in log
    assert column(report_in(log)["rounds"][-1], "kept") == ["xxxx"] * 6


@pytest.mark.full
def test_a_caught_error_of_a_cuda_library_counts_as_a_shortage(sandbox, gpu):
    habit = """try:
    if is_crowded(): raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")
except RuntimeError:
    facts["batch"] = "half\""""
    flags = "--node-cpus=1", "--node-gpus=auto"
    release = Release("1.42.0+py3.15").installed()
    process = simulate(sandbox, training(sandbox, habit), 6, *flags, env=gpu, release=release)
    log = process.expect(0).stdout
    assert "has run out of memory with 2" in choices(log)[-1]
    assert not any("batch" in it for answers in report_in(log)["rounds"] for it in answers)


def test_a_server_app_that_was_short_of_the_gpus_memory_fails(sandbox, gpu):
    server = """
        import contextlib, torch

        @server.main()
        def main(grid, context):
            with contextlib.suppress(RuntimeError):
                torch.cuda.allocate(101)
    """
    app = write_app(sandbox, FALLING_BACK, server)
    assert "it has run out of GPU memory" in fill(sandbox, gpu, app).expect(Exit.FAILED).stderr
    simulate(sandbox, app, 1, "--node-gpus=1", env=gpu).expect(0)


def test_no_worker_joins_one_that_sleeps_on_a_whole_gpu(sandbox, gpu):
    habit = "time.sleep(0.5 * (count == 1))\nfacts['is_crowded'] = is_crowded()"
    flags = "--node-cpus=1", "--node-gpus=1"
    log = simulate(sandbox, training(sandbox, habit), 3, *flags, env=gpu).expect(0).stdout
    assert not any(it["is_crowded"] for answers in report_in(log)["rounds"] for it in answers)


@pytest.mark.parametrize("flags", [["--local=2"], ["--simulate=2", "--engine=ray"]])
def test_only_umbels_own_simulations_take_auto(sandbox, flags):
    command = [UMBEL, "run", describing(sandbox), "--node-gpus=auto", *flags]
    assert "auto" in sandbox.run("umbel", command, release=OLD).expect(Exit.USAGE).stderr
