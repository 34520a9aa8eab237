"""A real OpenID Connect provider, on loopback and over TLS, with its state in the sandbox."""

import contextlib
import secrets
import shutil
import sqlite3
import ssl
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from harness import PATIENCE, UMBEL
from harness.flower import is_listening

CLIENT_ID = "umbel"
# The account that glewlwyd's schema creates.
_ADMIN = ("admin", "password")
_SCOPE = "openid"


class Glewlwyd:
    def __init__(self, sandbox):
        program = shutil.which("glewlwyd")
        assert program, "the tests marked oidc need glewlwyd on the PATH; Debian packages it"
        self._sandbox = sandbox
        self._prefix = Path(program).resolve().parents[1]
        self._dir = sandbox.dir("glewlwyd")
        self._port = sandbox.reserve_port()
        self._api = f"https://127.0.0.1:{self._port}/api"
        self._password = secrets.token_hex()
        self.issuer = f"{self._api}/oidc"
        self.client_secret = secrets.token_hex()
        self.ca = self._dir / "tls/ca.pem"

        sandbox.run("umbel", [UMBEL, "init", "--host", "localhost", "--dir", self._dir]).expect(0)
        schema = self._prefix / "share/dbconfig-common/data/glewlwyd/install/sqlite3"
        with contextlib.closing(sqlite3.connect(self._dir / "db")) as database:
            database.executescript(f"BEGIN; {schema.read_text()} COMMIT;")
        (self._dir / "conf").write_text(self._settings())
        self.process = sandbox.start("glewlwyd", [program, "--config-file", self._dir / "conf"])
        self.process.wait_for(lambda: is_listening(f"127.0.0.1:{self._port}"), "its listener")
        self._admin = self._browser(*_ADMIN)
        self._add_provider()

    def add_user(self, name, display_name):
        """ID tokens have `display_name` in the claim `name`."""
        user = {"username": name, "name": display_name, "password": self._password}
        self._add("user", user | {"scope": [_SCOPE, "g_profile"], "enabled": True})

    def approve(self, url, user):
        """Do what `user` does in a browser with the URL that `flwr login` shows."""
        assert url.startswith(self.issuer), url
        browser = self._browser(user, self._password)
        browser.put(f"auth/grant/{CLIENT_ID}", json={"scope": _SCOPE}).raise_for_status()
        answer = browser.get(f"{url}&g_continue")
        assert "deviceComplete" in answer.headers["location"], answer.headers

    def _browser(self, user, password):
        trust = ssl.create_default_context(cafile=self.ca)
        client = httpx.Client(base_url=self._api, verify=trust, timeout=PATIENCE, trust_env=False)
        self._sandbox.closing(client)
        client.post("auth/", json={"username": user, "password": password}).raise_for_status()
        return client

    def _add(self, kind, description):
        answer = self._admin.post(f"{kind}/", json=description)
        assert answer.is_success, f"{answer} {answer.text}"

    def _add_provider(self):
        key = rsa.generate_private_key(65537, 2048)
        pem = serialization.Encoding.PEM
        private = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        parameters = {
            "iss": self.issuer,
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": private.decode(),
            "cert": public.decode(),
            "jwks-show": True,
            "access-token-duration": 3600,
            "refresh-token-duration": 3600,
            "code-duration": 600,
            "allow-non-oidc": True,
            "auth-type-device-enabled": True,
            "device-authorization-interval": 1,
            "device-authorization-expiration": 600,
            "name-claim": "mandatory",
            "claims": [
                {"name": "preferred_username", "user-property": "username", "mandatory": True}
            ],
        }
        self._add("mod/plugin", {"module": "oidc", "name": "oidc", "parameters": parameters})
        client = {
            "client_id": CLIENT_ID,
            "confidential": True,
            "client_secret": self.client_secret,
            "token_endpoint_auth_method": ["client_secret_basic"],
            "authorization_type": ["device_authorization"],
            "scope": [],
            "enabled": True,
        }
        self._add("client", client)

    def _settings(self):
        modules = self._prefix / "lib/glewlwyd"
        return f"""
            port = {self._port}
            bind_address = "127.0.0.1"
            external_url = "https://127.0.0.1:{self._port}"
            api_prefix = "api"
            login_url = "login.html"
            log_mode = "console"
            log_level = "INFO"
            use_secure_connection = true
            secure_connection_key_file = "{self._dir}/tls/server.key"
            secure_connection_pem_file = "{self._dir}/tls/server.pem"
            user_module_path = "{modules}/user"
            client_module_path = "{modules}/client"
            user_auth_scheme_module_path = "{modules}/scheme"
            plugin_module_path = "{modules}/plugin"
            database = {{ type = "sqlite3"; path = "{self._dir}/db"; }}
        """
