import os
import time
from pathlib import Path


def pass_by(config, place):
    """Say that this process has come to the place, and wait while the test holds it there."""
    if config["desk"]:
        desk = Path(config["desk"])
        (desk / f"{os.getpid()}").write_text(str(os.getpid()))
        (desk / f"{os.getpid()}").replace(desk / f"reached-{place}")
        while (desk / f"hold-{place}").exists():
            time.sleep(0.02)
