"""--auth-list-public-keys, as people save it."""

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from harness import Server, Umbel
from harness.wire import Refused, Wire
from security.credentials import KeyFiles, holder_of, new_key, openssh
from security.server import OLDEST, activate

FORMS = {
    "one line": "{0},{1}\n",
    "no final newline": "{0},{1}",
    "spaces and a trailing comma": "{0}, {1},\n",
    "one per line": "{0}\n{1}\n",
    "a comma after each line": "{0},\n{1},\n",
    "CRLF and a BOM": "\ufeff{0}\r\n{1}\r\n",
    "blank lines and empty rows": "\n{0}\n\n,,\n  \n{1}\n\n",
    "the comments of ssh-keygen": "{0} user@north.example.org,{1} user@south.example.org\n",
    "comments of several words": "{0} North wing\n{1} Süd\n",
    "comment lines": "# The sites, so far\n{0}\n# Left in May: {2}\n#{2}\n{1}\n",
    "quoted by a spreadsheet": '"{0} north","{1}"\r\n',
    "semicolons from a spreadsheet": "{0};{1}\r\n",
    "tabs from a spreadsheet": "{0}\t{1}\r\n",
    "a key twice": "{0}\n{1}\n{0} again\n",
}


def admitted(sandbox, server, keys, release=OLDEST):
    def is_admitted(key):
        try:
            return bool(activate(holder_of(key, Wire(sandbox, release, server.address))))
        except Refused:
            return False

    return [is_admitted(key) for key in keys]


def server_with(sandbox, content):
    path = sandbox.path / "keys.csv"
    path.write_bytes(content)
    return Server(sandbox, None, "--auth-list-public-keys", path)


@pytest.mark.parametrize("form", FORMS)
def test_the_listed_keys_get_in_and_no_other(sandbox, form):
    keys = [new_key() for _ in range(3)]
    server = server_with(sandbox, FORMS[form].format(*map(openssh, keys)).encode()).start()
    assert admitted(sandbox, server, keys) == [True, True, False]


def test_each_curve_of_ssh_keygen_works(sandbox, release):
    curves = (ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1())
    keys = [ec.generate_private_key(curve) for curve in curves]
    server = server_with(sandbox, "\n".join(map(openssh, keys)).encode()).start()
    assert admitted(sandbox, server, keys, release) == [True] * 3


def test_a_key_that_leaves_the_list_is_out_after_a_restart(sandbox):
    keys = [new_key(), new_key()]
    server = server_with(sandbox, ",".join(map(openssh, keys)).encode()).start()
    assert admitted(sandbox, server, keys) == [True, True]
    ids = set(Umbel(sandbox, server.dir).nodes())
    server.stop()

    (sandbox.path / "keys.csv").write_text(openssh(keys[0]))
    server.start()
    assert admitted(sandbox, server, keys) == [True, False]
    assert str(activate(holder_of(keys[0], Wire(sandbox, OLDEST, server.address)))) in ids


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (lambda: openssh(new_key())[:-30], "line 2"),
        (lambda: openssh(ed25519.Ed25519PrivateKey.generate()), "ecdsa"),
        (lambda: "keys/north.pub", "line 2"),
        (lambda: f"{openssh(new_key())} North, room 4", "room 4"),
        (lambda: f"{openssh(new_key())} {openssh(new_key())}", "next key"),
    ],
    ids=["cut-off", "ed25519", "a-path", "comma-in-comment", "no-separator"],
)
def test_a_bad_entry_stops_the_server_and_is_named(sandbox, second_line, cause):
    process = server_with(sandbox, f"{openssh(new_key())}\n{second_line()}\n".encode()).spawn()
    assert process.wait() != 0
    assert "keys.csv" in process.stderr
    assert cause in process.stderr.lower()


def test_a_private_key_in_the_list_is_refused_and_not_repeated(sandbox):
    private = KeyFiles(sandbox, "mistake").private.read_text()
    process = server_with(sandbox, private.encode()).spawn()
    assert process.wait() != 0
    assert "public key" in process.stderr
    assert not any(line in process.stderr for line in private.splitlines()[1:-1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n", "no key"), (openssh(new_key()).encode("utf-16"), "UTF-8")],
    ids=["empty", "utf-16"],
)
def test_a_list_without_a_readable_key_stops_the_server(sandbox, content, cause):
    process = server_with(sandbox, content).spawn()
    assert process.wait() != 0
    assert cause in process.stderr
