"""A round that is done again is compared with the first time, and gets no noise twice."""

import json

import numpy as np
import pytest

from harness import RELEASES, Exit, report_in
from resuming.props import resumed
from resuming.written import killed

NOISY = "weights += np.random.normal(0, 0.01, len(weights))"
PRIVATE = "strategy = DifferentialPrivacyServerSideFixedClipping(strategy, 200.0, 1.0, 2)"
# The C library's generator is out of any checkpoint's sight.
FORGETFUL = """
    class Forgetful(FedAvg):
        def aggregate_train(self, number, replies):
            import ctypes
            _, metrics = super().aggregate_train(number, replies)
            return ArrayRecord([np.full(1, float(ctypes.CDLL(None).rand()))]), metrics
"""


@pytest.fixture(scope="module", params=RELEASES[:1], ids=str)
def release(request):
    return request.param


def releasing(path):
    """Writes down each model that the app evaluates."""
    return f"print(json.dumps([number, weights.tolist()]), file=open('{path}', 'a'))"


def released(path, number):
    rows = map(json.loads, path.read_text().splitlines())
    return [np.array(weights) for at, weights in rows if at == number]


@pytest.mark.parametrize(
    "noise",
    [
        PRIVATE,
        f"np.random.seed(0); {PRIVATE}",
        """
        own, aggregate = np.random.default_rng(0), strategy.aggregate_train
        def add_noise(*given):
            arrays, metrics = aggregate(*given)
            return ArrayRecord([arrays["0"].numpy() + own.normal(0, 100, 1000)]), metrics
        strategy.aggregate_train = add_noise
        """,
    ],
    ids=["unseeded", "seeded", "own generator"],
)
def test_other_replies_get_other_noise_and_the_result_names_their_rounds(cluster, tmp_path, noise):
    during = releasing(path := tmp_path / "models")
    last = resumed(
        cluster.umbel, killed(cluster, train=NOISY, before=noise, during=during, size=1000)
    )
    first, second = released(path, 4)
    # Two draws of deviation 100 differ by 141.
    assert np.std(first - second) > 120
    assert (last["resumed"]["messages_matched"], last["resumed"]["replies_matched"]) == (
        True,
        False,
    )
    assert last["details"].startswith("round 4 had to be done again, and their replies differed")
    assert "privacy accountant" in last["details"]


def test_a_metric_that_differs_is_other_data_too(cluster, tmp_path):
    during, train = (
        releasing(path := tmp_path / "models"),
        "weights += 1; metrics['loss'] = random.random()",
    )
    last = resumed(cluster.umbel, killed(cluster, train=train, before=PRIVATE, during=during))
    first, second = released(path, 4)
    assert first != second
    assert "privacy accountant" in last["details"]


def test_so_they_do_after_starting_over(cluster, tmp_path):
    during, before = releasing(path := tmp_path / "models"), f"np.random.seed(0); {PRIVATE}"
    run = killed(cluster, train=NOISY, before=before, during=during, size=1000)
    last = resumed(cluster.umbel, run, Exit.COMPLETED, "--start-over")
    first, second = released(path, 1)
    assert np.std(first - second) > 120
    assert "rounds 1 to 4 had to be done again" in last["details"]


def test_noise_is_new_on_other_data_also_where_each_message_gives_a_seed(cluster, tmp_path):
    client = "from flwr.common.differential_privacy import add_gaussian_noise_inplace as add"
    train = f"""
        np.random.seed(number); data, noise = np.random.normal(), np.zeros(1); add([noise], 1.0)
        print(number, data, noise[0], file=open(f'{tmp_path}/{{place}}', 'a'))
        weights += random.random()
        if (number, place) == (5, 0) and Path('{tmp_path}/pid').exists():
            pid = int(Path('{tmp_path}/pid').read_text()); Path('{tmp_path}/pid').unlink()
            os.kill(pid, 9)
    """
    before = f"is_first and Path('{tmp_path}/pid').write_text(str(os.getpid())); is_first = False"
    resumed(cluster.umbel, killed(cluster, client=client, train=train, before=before))
    rows = [line.split() for line in (tmp_path / "0").read_text().splitlines()]
    fourth, fifth = ([row[1:] for row in rows if row[0] == number] for number in "45")
    # Round 4 got the same model both times, and round 5 did not.
    assert fourth[0] == fourth[1]
    assert [a == b for a, b in zip(*fifth, strict=True)] == [True, False]


def test_the_same_replies_get_the_same_noise(cluster, tmp_path):
    during = releasing(path := tmp_path / "models")
    last = resumed(cluster.umbel, killed(cluster, before=PRIVATE, during=during, size=9))
    first, second = released(path, 4)
    assert (first.tolist(), last["details"]) == (second.tolist(), "")


def test_a_simulation_seeded_at_import_repeats_noise_only_in_a_repeated_round(cluster, tmp_path):
    train = f"print(number, np.random.normal(), file=open(f'{tmp_path}/{{place}}', 'a'))"
    run = killed(cluster, "--simulate", 2, client="np.random.seed(0)", train=train)
    assert resumed(cluster.umbel, run)["details"] == ""
    draws = [line.split() for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    assert len(draws) > len({noise for _, noise in draws}) == 2 * len({n for n, _ in draws})


@pytest.mark.parametrize(
    ("client", "train", "is_cache"),
    [
        (
            "import functools; np.random.seed(0)\n"
            "@functools.lru_cache(1)\ndef own(place): return np.random.rand(1)",
            "weights += own(place) + np.random.rand()",
            True,
        ),
        ("kept = {}", "kept[place] = kept.get(place, 0) + 1; weights += kept[place]", False),
        (
            "import functools\n@functools.lru_cache(9)\ndef kept(place): return []",
            "kept(place).append(1); weights += len(kept(place))",
            False,
        ),
    ],
    ids=["cache", "counter", "list-in-a-cache"],
)
def test_a_simulation_is_not_resumed_without_the_state_in_its_globals(
    cluster, client, train, is_cache
):
    run = killed(cluster, "--simulate", 2, client=client, train=train)
    last = resumed(cluster.umbel, run)
    assert (bool(last["resumed"]), last["details"]) == (is_cache, "")
    if not is_cache:
        assert "its state in the global variable written.client.kept" in last["started_over"]
        assert report_in(cluster.umbel.logs(last["id"]))["model"] == [21.0]


def test_an_attempt_fails_if_the_same_replies_lead_to_other_arrays(cluster):
    before = "strategy = Forgetful(fraction_evaluate=0)"
    run = killed(cluster, server=FORGETFUL, before=before)
    refused = resumed(cluster.umbel, run, Exit.FAILED)
    assert refused["cannot_resume"].startswith("the same replies led to other arrays in round 4")
    assert report_in(cluster.umbel.logs(refused["id"])) is None
    assert resumed(cluster.umbel, run, Exit.COMPLETED, "--start-over")["started_over"]


def test_a_kill_while_clients_work_still_leaves_a_whole_round_to_compare(cluster, tmp_path):
    before = f"""
        strategy, is_first = Forgetful(fraction_evaluate=0), False
        Path('{tmp_path}/pid').exists() or Path('{tmp_path}/pid').write_text(str(os.getpid()))
    """
    train = f"""
        if (number, place) == (5, 0):
            os.kill(int(Path('{tmp_path}/pid').read_text()), 9)
    """
    run = killed(cluster, server=FORGETFUL, before=before, train=train)
    assert "other arrays in round 4" in resumed(cluster.umbel, run, Exit.FAILED)["cannot_resume"]


def test_an_app_that_draws_entropy_in_each_round_goes_on_with_a_warning(cluster):
    server = FORGETFUL.replace("ctypes.CDLL(None).rand()", "np.random.default_rng().random()")
    run = killed(cluster, server=server, before="strategy = Forgetful(fraction_evaluate=0)")
    assert "it draws entropy in each round" in resumed(cluster.umbel, run)["details"]


def test_a_path_or_a_time_is_no_mismatch(cluster):
    before = "config.update(folder=os.environ['UMBEL_RUN_DIR'], run=str(context.run_id))"
    during = "config.update(sent=time.time(), label=time.strftime('%c') + str(time.time()))"
    train = "metrics.update(delay=time.time() % 1, train_ms=time.time_ns() % 1000)"
    last = resumed(cluster.umbel, killed(cluster, before=before, during=during, train=train))
    assert (last["resumed"]["messages_matched"], last["resumed"]["replies_matched"]) == (True, True)
    assert last["details"] == ""


def test_the_code_before_the_training_draws_the_same_numbers_again(cluster, tmp_path):
    before = f"""
        drawn = random.random(), np.random.rand(), np.random.default_rng().random()
        print(*drawn, random.Random().random(), file=open('{tmp_path}/drawn', 'a'))
    """
    resumed(cluster.umbel, killed(cluster, before=before))
    killed(cluster, before=before)
    first, again, of_another_run = (tmp_path / "drawn").read_text().splitlines()
    assert first == again
    assert not set(first.split()) & set(of_another_run.split())


def test_rounds_in_which_every_client_failed_are_done_again(cluster, tmp_path):
    train = f"weights += 1 if number < 3 else int(Path('{tmp_path}/data').read_text())"
    run = killed(cluster, train=train)
    assert run["checkpoint"] == 2
    (tmp_path / "data").write_text("1")
    last = resumed(cluster.umbel, run)
    assert report_in(cluster.umbel.logs(last["id"])) == {"model": [6]}
    assert (last["details"], last["error_replies"]) == ("", 0)
