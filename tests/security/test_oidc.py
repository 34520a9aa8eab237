"""`flwr login` through a real OpenID Connect provider."""

import pytest

from harness import SCRIPTED, UMBEL, Exit, Server, wait_until
from harness.flwr_cli import _CONNECTION
from harness.wire import Wire, WireControl
from security.connection import NO_CREDENTIAL, NOT_ALLOWED, refused
from security.glewlwyd import CLIENT_ID, Glewlwyd
from security.server import NEWEST, SecureServer
from security.stock import SecureFlwr

CONFLICT = "FAILED_PRECONDITION"
RULES = """
[[allow]]
claim = "name"
value = "Lab member"
role = "submitter"

[[allow]]
claim = "preferred_username"
value = "guest"
role = "viewer"
"""


@pytest.fixture
def provider(sandbox):
    return Glewlwyd(sandbox)


def write_config(sandbox, **settings):
    """Saved as Notepad does it."""
    settings = {"client-id": CLIENT_ID, "name-claim": "preferred_username"} | settings
    lines = [f'{key.replace("_", "-")} = "{value}"\n' for key, value in settings.items() if value]
    path = sandbox.dir("settings") / "oidc.toml"
    path.write_text("".join(lines) + RULES, encoding="utf-8-sig", newline="\r\n")
    return path


def start_server(sandbox, provider, secret=None, **changes):
    (sandbox.dir("settings") / "secret").write_text(f"{secret or provider.client_secret}\n")
    settings = {"issuer": provider.issuer, "root_certificates": provider.ca} | changes
    config = write_config(sandbox, client_secret_file="secret", **settings)
    return SecureServer(sandbox, None, "--isolation", "process", "--oidc-config", config).start()


class ProviderFlwr(SecureFlwr):
    def log_in_at(self, provider, user):
        """Return the process of `flwr login`, once `user` has done their part."""
        project = [] if self._release.speaks_http else [self._project(SCRIPTED)]
        command = ["flwr", "login", *project, _CONNECTION]
        env = {"BROWSER": "true", "PYTHONUNBUFFERED": "1"}
        login = self._sandbox.start(self._name, command, release=self._release, env=env)
        provider.approve(login.wait_for_output(r"(https://\S+\?code=\S+)\s")[1], user)
        return login


class Login:
    """The calls that `flwr login` makes."""

    def __init__(self, server):
        self._control = WireControl(server.wire(NEWEST))
        self._details = self._control.call("GetLoginDetails")
        self.url = self._details.verification_uri_complete

    def poll(self):
        code = self._details.device_code
        return self._control.call("GetAuthTokens", device_code=code).access_token


@pytest.mark.oidc
def test_flwr_logs_in_only_those_whom_a_rule_admits(sandbox, release, provider):
    server = start_server(sandbox, provider)
    flwr = ProviderFlwr(sandbox, release, server.address, server.ca)
    provider.add_user("visitor", "Someone else")
    provider.add_user("researcher", "Lab member")

    assert "oidc:visitor has logged in, but" in flwr.log_in_at(provider, "visitor").expect(1).output
    assert server.umbel.json("token", "list") == []

    assert "Login successful" in flwr.log_in_at(provider, "researcher").expect(0).stdout
    run = flwr.submit(SCRIPTED)
    assert server.umbel.runs()[run]["owner"] == "oidc:researcher"
    (token,) = server.umbel.json("token", "list")
    assert (token["name"], token["role"]) == ("oidc:researcher", "submitter")
    assert token["expires_at"]
    assert provider.client_secret not in server.log

    with refused(NOT_ALLOWED, "not yours"):
        server.control(release, server.token("researcher")).call("StopRun", run_id=int(run))
    server.umbel.call("token", "create", "oidc:researcher").expect(Exit.USAGE)


@pytest.mark.oidc
def test_a_login_gives_one_token_with_the_role_of_its_rule(sandbox, provider):
    server = start_server(sandbox, provider)
    provider.add_user("guest", "Someone else")
    login, other = Login(server), Login(server)
    assert not login.poll()

    provider.approve(login.url, "guest")
    token = wait_until(login.poll, "a token")
    assert not other.poll()
    with refused(CONFLICT, "no login with that code"):
        login.poll()

    # Else a user whom the provider has dropped could renew their own token for ever.
    approval = server.umbel_with(token, "login", "approve", other.url.rsplit("=", 1)[1])
    assert "identity provider" in approval.expect(Exit.USAGE).stderr

    provider.process.kill()
    viewer = server.control(NEWEST, token)
    assert not viewer.runs()
    with refused(NOT_ALLOWED):
        viewer.start_run()


@pytest.mark.oidc
def test_an_outage_refuses_new_logins_and_keeps_others_waiting(sandbox, provider):
    server = start_server(sandbox, provider)
    login = Login(server)
    provider.process.kill()
    assert not login.poll()
    assert "a login has to wait" in server.log
    with refused(CONFLICT, "Connection refused"):
        Login(server)


@pytest.mark.oidc
def test_settings_that_do_not_suit_the_provider_are_explained(sandbox, provider):
    for mistake, code, cause in [
        ({"secret": "wrong"}, NOT_ALLOWED, "unauthorized_client"),
        ({"root_certificates": None}, CONFLICT, "invalid peer certificate"),
        ({"issuer": f"{provider.issuer}/"}, CONFLICT, f'calls itself "{provider.issuer}"'),
        ({"issuer": f"{provider.issuer}/absent"}, CONFLICT, "404 Not Found"),
    ]:
        server = start_server(sandbox, provider, **mistake)
        with refused(code, cause):
            Login(server)
        server.stop()


def test_the_flag_turns_accounts_on_even_while_the_provider_is_down(sandbox):
    config = write_config(sandbox, issuer=f"https://127.0.0.1:{sandbox.reserve_port()}")
    server = Server(sandbox, None, "--isolation", "process", "--oidc-config", config).start()
    with refused(NO_CREDENTIAL):
        WireControl(Wire(sandbox, NEWEST, server.address)).runs()


def test_a_mistake_in_the_file_stops_the_server_and_names_its_line(sandbox):
    config = write_config(sandbox, issuer="https://127.0.0.1", client_secret="typed-in")
    command = [UMBEL, "serve", "--insecure", "--port", "0", "--oidc-config", config]
    error = sandbox.run("server", command).expect(Exit.USAGE).stderr
    assert f"{config}, line 4: unknown field `client-secret`" in error
    assert "typed-in" not in error
