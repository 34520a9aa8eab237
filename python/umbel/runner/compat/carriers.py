"""Stand-ins for flwr's messages and records, in releases before 1.18.

Only scripts run on those. The runner moves these around as it does the real ones, and the script
never sees them: `legacy_calls.py` and `drivers.py` translate at both ends.
"""

from __future__ import annotations

import dataclasses
import time
import types
from typing import Any

DEFAULT_TTL = 43200.0


@dataclasses.dataclass(eq=False)
class Array:
    dtype: str
    shape: list[int]
    stype: str
    data: bytes


class ArrayRecord(dict[str, Any]):
    pass


class ConfigRecord(dict[str, Any]):
    pass


class MetricRecord(dict[str, Any]):
    pass


class RecordDict(dict[str, Any]):
    @property
    def config_records(self) -> dict[str, Any]:
        return {name: it for name, it in self.items() if isinstance(it, ConfigRecord)}


@dataclasses.dataclass
class Error:
    code: int
    reason: str | None = None


class Metadata:
    """Has its fields under the private names that `set_metadata` writes to."""

    def __init__(self, **fields: object) -> None:
        vars(self).update({f"_{name}": value for name, value in fields.items()})

    def __getattr__(self, name: str) -> Any:
        if f"_{name}" not in vars(self):
            raise AttributeError(name)
        return vars(self)[f"_{name}"]


class Message:
    def __init__(
        self,
        content: RecordDict | Error | None = None,
        dst_node_id: int = 0,
        message_type: str = "",
        *,
        ttl: float | None = None,
        group_id: str = "",
        reply_to: Message | None = None,
        metadata: Metadata | None = None,
        error: Error | None = None,
    ) -> None:
        self.error = content if isinstance(content, Error) else error
        self.content = None if self.error else content
        asked = reply_to.metadata if reply_to else None
        self.metadata: Metadata = metadata or Metadata(
            run_id=asked.run_id if asked else 0,
            message_id="",
            src_node_id=asked.dst_node_id if asked else 0,
            dst_node_id=asked.src_node_id if asked else dst_node_id,
            reply_to_message_id=asked.message_id if asked else "",
            group_id=asked.group_id if asked else group_id,
            message_type=asked.message_type if asked else message_type,
            created_at=time.time(),
            ttl=ttl or DEFAULT_TTL,
        )

    def has_content(self) -> bool:
        return self.content is not None

    def has_error(self) -> bool:
        return self.error is not None


@dataclasses.dataclass
class Context:
    run_id: int
    node_id: int
    node_config: dict[str, Any]
    state: RecordDict
    run_config: dict[str, Any]


class Grid:
    pass


class Run(types.SimpleNamespace):
    @classmethod
    def create_empty(cls, run_id: int) -> Run:
        status = types.SimpleNamespace(status="")
        names = dict.fromkeys(("fab_id", "fab_version", "fab_hash"), "")
        return cls(run_id=run_id, status=status, override_config={}, **names)
