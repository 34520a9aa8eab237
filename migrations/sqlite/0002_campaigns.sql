ALTER TABLE runs ADD COLUMN placement TEXT; -- TOML
ALTER TABLE runs ADD COLUMN campaign TEXT; -- its name
ALTER TABLE runs ADD COLUMN needs_all_nodes BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN chdir BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN job TEXT;
ALTER TABLE runs ADD COLUMN client_error TEXT;
ALTER TABLE runs ADD COLUMN blame TEXT;
ALTER TABLE runs ADD COLUMN nodes BIGINT NOT NULL DEFAULT 0;

ALTER TABLE objects ADD COLUMN gist TEXT; -- TOML: what it adds to a reply's metrics

CREATE TABLE federations (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    description TEXT NOT NULL,
    owner TEXT,
    nodes TEXT NOT NULL, -- ids, separated by spaces
    archived BIGINT NOT NULL
);

CREATE TABLE campaigns (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    owner TEXT,
    app TEXT NOT NULL,
    version TEXT NOT NULL,
    fab TEXT NOT NULL,
    placement TEXT NOT NULL, -- TOML
    policy TEXT NOT NULL, -- TOML
    hosted BIGINT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    attempts BIGINT NOT NULL,
    failures BIGINT NOT NULL,
    most_nodes BIGINT NOT NULL
);

-- The configurations of a campaign.
CREATE TABLE points (
    campaign BIGINT NOT NULL,
    number BIGINT NOT NULL,
    config TEXT NOT NULL, -- TOML
    listed BIGINT NOT NULL,
    status TEXT NOT NULL,
    attempts TEXT NOT NULL, -- run ids, separated by spaces
    faults BIGINT NOT NULL,
    fab TEXT,
    reason TEXT NOT NULL,
    took_millis BIGINT,
    nodes BIGINT NOT NULL,
    changed_at BIGINT NOT NULL,
    PRIMARY KEY (campaign, number)
);

-- The numbers in the reply to a message.
CREATE TABLE metrics (
    run BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    node BIGINT NOT NULL,
    type TEXT NOT NULL,
    round BIGINT NOT NULL,
    numbers TEXT NOT NULL, -- TOML, since JSON has no NaN
    PRIMARY KEY (run, seq)
);
