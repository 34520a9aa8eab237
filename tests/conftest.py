import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness import RELEASES, Cluster, Release, Sandbox  # noqa: E402
from harness.network import loopback_only  # noqa: E402
from harness.postgres import fresh_database  # noqa: E402
from harness.s3 import Bucket  # noqa: E402

# Each is a marker, and an option that includes the tests which bear it.
OPTIONAL_SUITES = (
    "browser",
    "docker",
    "full",
    "kubernetes",
    "nginx",
    "oidc",
    "postgres",
    "prometheus",
    "root",
    "s3",
    "slow",
    "slurm",
    "systemd",
)


# These modules start many Flower processes. To keep CI short, each needs --slow for one release.
OLDEST, NEWEST = RELEASES
SLOW_RELEASE = {
    "test_alone": NEWEST,
    "test_example": NEWEST,
    "test_files": NEWEST,
    "test_holding": OLDEST,
    "test_launch": OLDEST,
    "test_native": OLDEST,
    "test_server_apps": OLDEST,
    "test_server_killed": NEWEST,
    "test_stock_clients": NEWEST,
    "test_supervised": OLDEST,
    "test_umbel_cli": NEWEST,
    "test_umbel_node": OLDEST,
}
# These spend their time in Flower's own processes, and need --full. So does every case whose runner
# is `stock`.
STOCK_MODULES = {
    "test_alone",
    "test_holding",
    "test_mixtures",
    "test_operator",
    "test_releases",
    "test_stock_clients",
    "test_supervised",
    "test_umbel_node",
    "test_without_the_runner",
}


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=["fresh", "stock"])
def runner(request):
    """For tests of what must hold whoever calls the app."""
    return request.param


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def shared_sandbox(tmp_path_factory, release):
    """Lasts for one module's tests of one release."""
    with Sandbox(tmp_path_factory.mktemp(f"shared-{release}-")) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def cluster(request, shared_sandbox, release):
    """Two nodes, shared within a module: a test leaves them working and its runs ended.

    With --postgres the gRPC release runs on Postgres, so each test meets both databases. Nothing
    below the dialects knows the release.
    """
    if release.speaks_http or not request.config.getoption("postgres"):
        yield Cluster(shared_sandbox, release)
    else:
        with fresh_database() as url:
            yield Cluster(shared_sandbox, release, "--database", url)


@pytest.fixture
def with_ray(request):
    """A release that can simulate. Ray calls cloud metadata addresses, so it gets only loopback."""
    release = Release(f"{getattr(request, 'param', NEWEST)}+simulation").installed()
    with loopback_only():
        yield release


@pytest.fixture
def postgres_url():
    with fresh_database() as url:
        yield url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database_flags(request):
    """Flags for `umbel serve` that choose each kind of database in turn."""
    if request.param == "sqlite":
        return []
    return ["--database", request.getfixturevalue("postgres_url")]


@pytest.fixture
def bucket(sandbox):
    return Bucket(sandbox)


def pytest_addoption(parser):
    for suite in OPTIONAL_SUITES:
        parser.addoption(f"--{suite}", action="store_true", help=f"include tests marked {suite}")


def pytest_configure():
    # Sandboxes are cleaned up after an interrupt, but not after a plain SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def suites_left_out(config):
    implied = {"full"} if config.getoption("slow") else set()
    return [
        suite for suite in OPTIONAL_SUITES if not config.getoption(suite) and suite not in implied
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        release, module = params.get("release"), item.path.stem
        if release and release == SLOW_RELEASE.get(module):
            item.add_marker(pytest.mark.slow)
        is_repeat = (
            release == NEWEST and module not in SLOW_RELEASE and "cluster" in item.fixturenames
        )
        if is_repeat or module in STOCK_MODULES or params.get("runner") == "stock":
            item.add_marker(pytest.mark.full)
        if "with_ray" in item.fixturenames:
            item.add_marker(pytest.mark.root)

    unwanted = [
        item for item in items if any(map(item.get_closest_marker, suites_left_out(config)))
    ]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = [item for item in items if item not in unwanted]

    # Tests that share processes go to one worker, so that those start only once.
    for item in items:
        if "shared_sandbox" in item.fixturenames:
            group = f"{item.path.stem}-{item.callspec.params['release']}"
            item.add_marker(pytest.mark.xdist_group(group))
        elif "study" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("study"))


def pytest_terminal_summary(terminalreporter, config):
    for suite in suites_left_out(config):
        terminalreporter.write_line(f"Left out: the tests marked {suite} (add --{suite})")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for sandbox in Sandbox.open:
            report.sections += sandbox.logs()
    return report
