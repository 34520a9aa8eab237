"""Drives the real umbel binary and stock Flower programs, all on loopback.

A `Sandbox` owns every process, file and port of a test. A `Cluster` is the usual way in: an Umbel
`Server`, nodes with the flwr of one `Release`, and both command lines. `harness.wire` speaks the
protocol directly, for what no stock client would send.
"""

from harness.apps import (
    BROKEN,
    DIGITS,
    LEGACY,
    SCRIPTED,
    SEEDED,
    SNIPPET,
    Gate,
    model_digest,
    report_in,
)
from harness.cluster import Cluster
from harness.flower import StockSuperLink, start_superexec, start_supernode, supernode_command
from harness.flwr_cli import Flwr
from harness.layout import RELEASES, ROOT, UMBEL, Release
from harness.process import Process, is_alive
from harness.runner import start_executor, start_node, write_app
from harness.sandbox import Sandbox
from harness.server import Server
from harness.umbel_cli import Exit, Umbel
from harness.waiting import PATIENCE, wait_until

__all__ = [
    "BROKEN",
    "DIGITS",
    "LEGACY",
    "PATIENCE",
    "RELEASES",
    "ROOT",
    "SCRIPTED",
    "SEEDED",
    "SNIPPET",
    "UMBEL",
    "Cluster",
    "Exit",
    "Flwr",
    "Gate",
    "Process",
    "Release",
    "Sandbox",
    "Server",
    "StockSuperLink",
    "Umbel",
    "is_alive",
    "model_digest",
    "report_in",
    "start_executor",
    "start_node",
    "start_superexec",
    "start_supernode",
    "supernode_command",
    "wait_until",
    "write_app",
]
