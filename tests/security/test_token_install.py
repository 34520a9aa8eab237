"""`umbel token install`, read back by the stock `flwr` of both releases."""

import stat
import zipfile

import pytest

from harness import SCRIPTED, UMBEL, Exit
from harness.flwr_cli import _CONNECTION
from security.server import NEWEST, OLDEST, SecureServer
from security.stock import SecureFlwr

TOKEN = "umbel_0123"
ADDRESS = ["--address", "127.0.0.1:1"]


@pytest.fixture
def server(sandbox):
    return SecureServer(sandbox, None, "--isolation", "process").start()


def install(sandbox, text, *flags):
    """Pipe `text` in, with the FLWR_HOME that `flwr` has."""
    source = sandbox.path / "stdin"
    source.write_text(text)
    redirect = ["sh", "-c", 'exec "$@" < "$0"', source]
    return sandbox.run("flwr", [*redirect, UMBEL, "token", "install", *flags])


def is_private(path):
    return stat.S_IMODE(path.stat().st_mode) == 0o600


def project(sandbox, federations):
    app = sandbox.dir("app")
    (app / "pyproject.toml").write_text(f"[tool.flwr.federations]\n{federations}")
    return app


def test_a_token_by_address_joins_those_that_flwr_has_saved(sandbox, server):
    by_name = f"localhost:{server.port}"
    SecureFlwr(sandbox, NEWEST, by_name, server.ca).log_in(server.umbel, "--account", "person")
    credentials = sandbox.flwr_home("flwr") / "credentials.yaml"
    credentials.chmod(0o644)

    for account in ("replaced", "script"):
        token = server.token(account)
        done = install(sandbox, f"{token}\n", "--address", server.address).expect(0)
        assert token not in done.output
    assert is_private(credentials)

    for address, owner in [(server.address, "script"), (by_name, "person")]:
        run = SecureFlwr(sandbox, NEWEST, address, server.ca).submit(SCRIPTED)
        assert server.umbel.runs()[run]["owner"] == owner


def test_a_token_in_an_app_is_sent_and_stays_out_of_its_fab(sandbox, server):
    flwr = SecureFlwr(sandbox, OLDEST, server.address, server.ca)
    app, token = flwr._project(SCRIPTED), server.token("script")
    token_file = sandbox.path / "token"
    token_file.write_text(f"{token}\n", encoding="utf-8-sig", newline="\r\n")

    flags = ["--app", app, "--federation", _CONNECTION, "--token-file", token_file]
    assert "warning" not in install(sandbox, "", *flags).expect(0).stderr
    assert is_private(app / f".flwr/.credentials/{_CONNECTION}.json")
    run = flwr.submit(SCRIPTED)
    assert server.umbel.runs()[run]["owner"] == "script"

    with zipfile.ZipFile(flwr.build(app)) as fab:
        assert "pyproject.toml" in fab.namelist()
        assert not [name for name in fab.namelist() if token.encode() in fab.read(name)]


def test_the_default_federation_gets_it_and_git_does_not(sandbox):
    app = project(sandbox, 'default = "lab"\nlab.address = "127.0.0.1:1"\n')
    other = sandbox.dir("app/.flwr/.credentials") / "other.json"
    other.write_text("{}")
    (app / ".flwr/.gitignore").write_text("cache")

    for _ in range(2):
        assert "enable-user-auth" in install(sandbox, TOKEN, "--app", app).expect(0).stderr
    assert TOKEN in other.with_name("lab.json").read_text()
    assert other.read_text() == "{}"
    assert (app / ".flwr/.gitignore").read_text().splitlines() == [".credentials", "cache"]


def test_mistakes_write_nothing(sandbox):
    app = project(sandbox, 'lab.address = "127.0.0.1:1"\n')
    for text, flags, cause in [
        ("", ADDRESS, "one token"),
        (f"{TOKEN}\n{TOKEN}\n", ADDRESS, "one token"),
        ("", [*ADDRESS, TOKEN], "unexpected argument"),
        (TOKEN, [], "--address"),
        (TOKEN, ["--app", app], "no default federation"),
        (TOKEN, ["--app", app, "--federation", "typo"], "no federation `typo`"),
    ]:
        assert cause in install(sandbox, text, *flags).expect(Exit.USAGE).stderr
    assert not list(sandbox.flwr_home("flwr").iterdir())
    assert not (app / ".flwr").exists()


def test_a_damaged_credential_file_is_left_alone(sandbox):
    credentials = sandbox.flwr_home("flwr") / "credentials.yaml"
    credentials.write_text("key: [")
    assert str(credentials) in install(sandbox, TOKEN, *ADDRESS).expect(Exit.FAILED).stderr
    assert credentials.read_text() == "key: ["

    credentials.write_text("")
    install(sandbox, TOKEN, *ADDRESS).expect(0)
    assert "127.0.0.1:1.oidc-access-token" in credentials.read_text()
