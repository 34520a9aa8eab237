"""The fields of each frame. A frame is a JSON object with one key, which names its kind.

Each type has the name of its twin in Rust, which describes the fields. JSON has no tuples, so what
is written here as a tuple arrives as a list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypedDict, Union


class Nothing(TypedDict):
    pass


# Messages and runs: `crates/runner/src/frames.rs`.

# An offset and a length in a payload.
Span = Sequence[int]
# The 64 bits of a float, which are exact and can be NaN.
Bits = int
# Its one key names the type, such as `int` or `float_list`.
Value = dict[str, Union[int, str, Span, Sequence[Union[int, str, Span]]]]
Values = list[tuple[str, Value]]


class Array(TypedDict):
    dtype: str
    shape: list[int]
    stype: str
    data: list[Span]


class Record(TypedDict, total=False):
    """Has exactly one of these."""

    arrays: list[tuple[str, Array]]
    metrics: Values
    config: Values
    # Only in a simulated node's context, which Rust does not read.
    pickled: Span


Content = list[tuple[str, Record]]


class Metadata(TypedDict):
    run_id: int
    message_id: str
    src_node_id: int
    dst_node_id: int
    reply_to_message_id: str
    group_id: str
    message_type: str
    created_at: Bits
    ttl: Bits


class Body(TypedDict, total=False):
    """Has exactly one of these."""

    # A place among the batch's contents.
    content: int
    # A code and a reason.
    error: tuple[int, str]


class StateNote(TypedDict, total=False):
    """As in `runner.proto`. Rust sends all fields, and takes a missing one for empty."""

    version: str
    lineage: int
    epoch: int
    kept: list[str]
    is_probe: bool
    has_no_checkpoints: bool
    needs_new_noise: bool
    wants_object_ids: bool
    process: int
    count: int
    is_warm: bool
    trouble: str | None
    has_state_in_globals: bool


# The run's seed, and the message's number.
Seed = tuple[str, int]


class _BareMessage(TypedDict):
    metadata: Metadata
    body: Body


class Message(_BareMessage, total=False):
    """Rust sends all fields. Python may leave these out."""

    note: StateNote | None
    arrays_id: str
    seed: Seed | None
    program: str
    clock: int | None
    bytes: int


class Batch(TypedDict):
    contents: list[Content]
    messages: list[Message]


class Project(TypedDict):
    folder: str
    environments: str | None


class Run(TypedDict):
    run_id: int
    fab_id: str
    fab_version: str
    fab_hash: str
    federation: str
    flwr_aid: str
    overrides: Values


# A ServerApp's calls and their answers: `crates/runner/src/exchange/calls.rs`, and `runner.proto`.

# A path, as its bytes.
PathBytes = list[int]


class Attempt(TypedDict):
    lineage: int
    number: int
    earlier_obstacle: str | None
    starts_over: bool
    checkpoints: PathBytes
    is_copy: bool
    mirror: PathBytes | None
    shared: list[PathBytes]


class Simulation(TypedDict):
    nodes: int
    first_id: int
    name_prefix: str
    memory: int
    threads: int
    fills_gpus: bool
    is_inline: bool
    has_devices: bool
    has_availability: bool


class RunFacts(TypedDict):
    pending_at: str
    starting_at: str
    running_at: str
    status: str
    primary_task_type: str
    account_name: str


class NodeFacts(TypedDict):
    node_id: int
    name: str | None
    status: str
    owner_aid: str
    owner_name: str
    registered_at: str
    last_activated_at: str | None
    last_deactivated_at: str | None
    heartbeat_interval: float


class Begun(TypedDict):
    run: Run
    facts: RunFacts
    project: Project
    attempt: Attempt | None
    simulation: Simulation | None
    seed: int | None
    has_own_nodes: bool
    pause_after: int | None


# Ids and names.
Nodes = list[tuple[int, Union[str, None]]]
# The ids of the messages, those of their arrays, and their bytes in all.
Sent = tuple[list[str], list[str], int]


class Collect(TypedDict):
    ids: list[str]
    seconds: float | None
    now: int | None


class Wish(TypedDict):
    nodes: int
    cpus: int
    gpus: float
    most_cpus: int | None
    most_gpus: int | None
    visible_gpus: str | None


# Partitions, each with the time until which its device is busy.
Backlog = list[tuple[int, int]]


class StartClock(TypedDict):
    seed: str
    backlog: Backlog


class InlineReply(TypedDict):
    seq: int
    seconds: float
    batch: Batch


class InlineTask(TypedDict):
    seq: int
    partition: int
    batch: Batch


class PoolRequest(TypedDict, total=False):
    """Has exactly one of these."""

    simulate: Wish
    end_simulation: Nothing
    start_clock: StartClock
    online: int
    backlog: Nothing
    reply: InlineReply


class Waited(TypedDict):
    now: int
    quiet_until: list[tuple[str, int]]
    unanswered: list[tuple[str, StateNote | None]]


class Finish(TypedDict):
    failure: str | None


class Resumption(TypedDict):
    run: int
    training: int
    round: int
    losses: str


class Comparison(TypedDict):
    messages: bool | None
    replies: bool | None


class Reached(TypedDict):
    round: int
    progress: int
    training: int


class News(TypedDict, total=False):
    """Has exactly one of these."""

    entered_loop: bool
    obstacle: str
    started_over: str
    resumed: Resumption
    compared: Comparison
    loss: str
    warning: str
    halt: str
    checkpoint: Reached
    refusal: str
    resumes_by_itself: bool
    pause: int


class Gathered(TypedDict):
    has_other_nodes: bool
    lack: str | None


class Assessment(TypedDict):
    losses: str | None
    report_offset: int


# Requests to a fork server and their answers: `crates/runner/src/workers/fork_server.rs`.

Lifetime = Literal["fresh", "warm"]
# A module's name with any that are imported from it, the variables that were new when it was
# imported, and whether the app was still being loaded then.
Import = tuple[str, dict[str, str], bool]


class Open(TypedDict):
    project: Project
    preloads: bool
    wants_platform: bool


class Fork(TypedDict):
    lifetime: Lifetime


class Preload(TypedDict):
    imports: list[Import]
    first_of: Literal["clientapp", "serverapp"] | None


class Ready(TypedDict):
    platform: str | None


class Forked(TypedDict):
    pid: int


class Preloaded(TypedDict):
    obstacle: str | None
    first_left: str | None
    is_spoilt: bool


ForkServerAnswer = Union[
    tuple[Literal["ready"], Ready],
    tuple[Literal["stale"], Nothing],
    tuple[Literal["forked"], Forked],
    tuple[Literal["preloaded"], Preloaded],
    tuple[Literal["failed"], str],
]


# A worker's tasks and replies: `crates/runner/src/workers/worker.rs`.


class Undoing(TypedDict):
    writes: str | None
    tries: str | None
    left_out: list[str]
    replaced: str
    process: int


class TrialFiles(TypedDict):
    records: str
    is_repeat: bool


class Task(TypedDict):
    run: Run
    node_id: int
    partition: int | None
    simulation_memory: int | None
    node_config: Values
    working_dir: str | None
    run_dir: str
    scope: str | None
    app_variables: dict[str, str]
    batch: Batch
    is_successor: bool
    needs_new_noise: bool
    undoing: Undoing
    trial: TrialFiles | None


class Globals(TypedDict, total=False):
    filled: dict[str, int]
    contents: dict[str, int]
    assigned: dict[str, int]
    personal: str
    node_state: str
    shared: str
    binds_worker: bool
    seeds_once: bool


class GpuMemory(TypedDict):
    total: int
    free: int
    reserved: int
    peak: int


class SharedWrite(TypedDict):
    path: str
    is_appended: bool


class GpuUse(TypedDict, total=False):
    failure: str | None
    memory: GpuMemory
    allocations: int
    has_run_out: bool
    lasting_write: str | None
    shared_write: SharedWrite | None


class Reply(TypedDict):
    batch: Batch
    imports: list[Import]
    uses: list[str]
    traceback: str
    globals: Globals
    gpu: GpuUse


# All that Rust sends: the frame's kind, its fields, and the descriptors of its files.
Received = Union[
    tuple[Literal["begun"], Begun, list[int]],
    tuple[Literal["nodes"], Nodes, list[int]],
    tuple[Literal["node_facts"], list[NodeFacts], list[int]],
    tuple[Literal["sent"], Sent, list[int]],
    tuple[Literal["gathered"], Gathered, list[int]],
    tuple[Literal["assessed"], Assessment, list[int]],
    tuple[Literal["replies"], list[Batch], list[int]],
    tuple[Literal["done", "exit", "release", "start"], Nothing, list[int]],
    tuple[Literal["over", "failed"], str, list[int]],
    tuple[Literal["open"], Open, list[int]],
    tuple[Literal["fork"], Fork, list[int]],
    tuple[Literal["preload"], Preload, list[int]],
    tuple[Literal["task"], Task, list[int]],
    tuple[Literal["simulation"], Simulation, list[int]],
    tuple[Literal["waited"], Waited, list[int]],
]
