-- Times are microseconds since the Unix epoch. Node and run ids are unsigned on the wire and are
-- stored with the same 64 bits, so half of them read as negative here.

CREATE TABLE nodes (
    id BIGINT PRIMARY KEY,
    key TEXT NOT NULL,
    name TEXT,
    labels TEXT NOT NULL, -- JSON
    supervision TEXT NOT NULL,
    enrolled BIGINT NOT NULL,
    address TEXT NOT NULL,
    heartbeat_seconds BIGINT NOT NULL,
    registered_at BIGINT NOT NULL,
    presence TEXT NOT NULL,
    drained TEXT,
    held_run BIGINT,
    held_message TEXT,
    held_type TEXT,
    held_since BIGINT,
    held_phase TEXT,
    used BIGINT NOT NULL,
    state TEXT NOT NULL,
    since BIGINT NOT NULL,
    reason TEXT NOT NULL
);

CREATE TABLE fabs (
    hash TEXT PRIMARY KEY,
    content BLOB NOT NULL
);

CREATE TABLE runs (
    id BIGINT PRIMARY KEY,
    app TEXT NOT NULL,
    version TEXT NOT NULL,
    fab TEXT NOT NULL,
    config TEXT NOT NULL, -- TOML
    owner TEXT,
    status TEXT NOT NULL,
    details TEXT NOT NULL,
    short TEXT,
    submitted_at BIGINT NOT NULL,
    claimed_at BIGINT,
    started_at BIGINT,
    ended_at BIGINT,
    claimed_by TEXT,
    token_hashes TEXT NOT NULL, -- separated by spaces
    called_in BIGINT NOT NULL,
    tokenless BIGINT NOT NULL,
    messages BIGINT NOT NULL,
    batches TEXT NOT NULL, -- JSON
    logged_at BIGINT NOT NULL,
    log_bytes BIGINT NOT NULL,
    retired BIGINT NOT NULL
);
CREATE INDEX runs_by_time ON runs (submitted_at, id);
CREATE INDEX runs_live ON runs (id) WHERE retired = 0;

CREATE TABLE messages (
    run BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    id TEXT NOT NULL,
    node BIGINT NOT NULL,
    type TEXT NOT NULL,
    group_id TEXT NOT NULL,
    round BIGINT NOT NULL,
    batch BIGINT NOT NULL,
    stage TEXT NOT NULL,
    error_code TEXT, -- set when Umbel answered in the node's place
    error TEXT,
    offers BIGINT NOT NULL,
    sent_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    offered_at BIGINT,
    confirmed_at BIGINT,
    settled_at BIGINT,
    collected BIGINT NOT NULL,
    closed BIGINT NOT NULL,
    PRIMARY KEY (run, seq)
);

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    subject TEXT NOT NULL,
    run BIGINT,
    node BIGINT,
    kind TEXT NOT NULL,
    cause TEXT NOT NULL,
    actor TEXT NOT NULL,
    account TEXT
);
CREATE INDEX events_by_run ON events (run, id) WHERE run IS NOT NULL;
CREATE INDEX events_by_node ON events (node, id) WHERE node IS NOT NULL;

CREATE TABLE logs (
    run BIGINT NOT NULL,
    at BIGINT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (run, at)
);

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY, -- SHA-256; the token itself is never stored
    name TEXT NOT NULL,
    kind TEXT NOT NULL, -- a role, or 'join'
    labels TEXT NOT NULL, -- JSON
    uses_left BIGINT,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);

-- The tables below hold rows only while their run is unfinished.

-- The nodes that a run has been shown.
CREATE TABLE seats (
    run BIGINT NOT NULL,
    node BIGINT NOT NULL,
    seat TEXT NOT NULL,
    PRIMARY KEY (run, node)
);

-- The envelope and object tree of a message, or of its reply.
CREATE TABLE parcels (
    run BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    role TEXT NOT NULL,
    envelope BLOB NOT NULL,
    tree BLOB NOT NULL, -- in preorder: 32 bytes of id, then 4 of child count, big-endian
    PRIMARY KEY (run, seq, role)
);

-- Each has either content or the name of a blob.
CREATE TABLE objects (
    run BIGINT NOT NULL,
    id TEXT NOT NULL,
    size BIGINT NOT NULL,
    round BIGINT,
    blob TEXT,
    content BLOB,
    PRIMARY KEY (run, id)
);

-- Error replies that Umbel made up and a ServerApp has yet to confirm.
CREATE TABLE notices (
    run BIGINT NOT NULL,
    id TEXT NOT NULL,
    answers TEXT,
    content BLOB NOT NULL,
    PRIMARY KEY (run, id)
);
