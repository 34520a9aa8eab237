"""Keys and signatures, in the forms that people and stock programs give them."""

import hashlib
import hmac
import secrets
import time

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from harness.wire import WireNode


def new_key():
    return ec.generate_private_key(ec.SECP384R1())


def openssh(key):
    """The line that ssh-keygen writes to the .pub file, without a comment."""
    return key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def holder_of(key, wire):
    node = WireNode(wire)
    node.key = key
    node.public_key = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return node


class KeyFiles:
    def __init__(self, sandbox, name, key=None):
        key = key or new_key()
        self.private = sandbox.dir("keys") / name
        self.public = sandbox.dir("keys") / f"{name}.pub"
        self.private.write_bytes(
            key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        )
        self.public.write_text(f"{openssh(key)} {name}@example.org\n")


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def superexec_headers(secret, rpc, body, age=0):
    signed = {
        "method": f"/flwr.proto.{rpc}",
        "ts": str(int(time.time()) - age),
        "nonce": secrets.token_hex(16),
        "body_sha256": hashlib.sha256(body).hexdigest(),
    }
    text = "\n".join(f"{name}={value}" for name, value in signed.items())
    key = hmac.digest(secret, b"superexec-auth-v1", "sha256")
    return {
        "flwr-superexec-ts": signed["ts"],
        "flwr-superexec-nonce": signed["nonce"],
        "flwr-superexec-body-sha256": signed["body_sha256"],
        "flwr-superexec-signature": hmac.digest(key, text.encode(), "sha256").hex(),
    }
