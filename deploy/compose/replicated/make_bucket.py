"""Usage: make_bucket.py BUCKET KEY_ID

Gives Garage a layout, a bucket and a key to it, where it lacks them.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

SECRETS = Path("/run/secrets")
PATIENCE_SECONDS = 120


def call(operation: str, **fields: object) -> Any:
    headers = {"Authorization": f"Bearer {(SECRETS / 'garage.token').read_text()}"}
    body = json.dumps(fields).encode() if fields else None
    try:
        with urlopen(Request(f"http://garage:3903/v2/{operation}", body, headers), timeout=30) as r:
            return json.load(r)
    except HTTPError as refusal:
        sys.exit(f"Garage refused {operation}: {refusal.read().decode()}")


def status_once_up() -> Any:
    for _ in range(PATIENCE_SECONDS):
        try:
            return call("GetClusterStatus")
        except OSError:
            time.sleep(1)
    return call("GetClusterStatus")


def main(bucket: str, key: str) -> None:
    status = status_once_up()
    if status["layoutVersion"] == 0:
        # The capacity only weighs one node against others.
        role = {"id": status["nodes"][0]["id"], "zone": "local", "capacity": 10**12, "tags": []}
        call("UpdateClusterLayout", roles=[role])
        call("ApplyClusterLayout", version=1)
    if not any(known["id"] == key for known in call("ListKeys")):
        call("ImportKey", accessKeyId=key, secretAccessKey=(SECRETS / "s3.key").read_text())
    if not any(bucket in known["globalAliases"] for known in call("ListBuckets")):
        call("CreateBucket", globalAlias=bucket)
    call(
        "AllowBucketKey",
        bucketId=call(f"GetBucketInfo?globalAlias={bucket}")["id"],
        accessKeyId=key,
        permissions={"read": True, "write": True},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
