-- The signed claims that a server has accepted, until their timestamps are too old to be accepted again.
CREATE TABLE used_claims (
    hash TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);

-- Whether a training starts from the model that the one before it ended with.
ALTER TABLE trainings ADD COLUMN continues BIGINT NOT NULL DEFAULT 0;

-- What a point's latest lineage has used, and where a campaign's inputs are.
ALTER TABLE points ADD COLUMN usage TEXT NOT NULL DEFAULT '{}'; -- JSON
ALTER TABLE campaigns ADD COLUMN inputs TEXT NOT NULL DEFAULT '{}'; -- JSON

-- A simulation's nodes have no records any more. Those of one that was running become history.
DELETE FROM participants WHERE node IN (SELECT id FROM nodes WHERE only_run IS NOT NULL);
UPDATE nodes SET state = 'unregistered', presence = 'unregistered' WHERE only_run IS NOT NULL;
ALTER TABLE nodes DROP COLUMN only_run;

-- What a node's site has decided, whether a run waits for that, and its submitter's signature.
ALTER TABLE nodes ADD COLUMN site TEXT NOT NULL DEFAULT '{}'; -- JSON
ALTER TABLE runs ADD COLUMN site_wait TEXT NOT NULL DEFAULT 'null'; -- JSON
ALTER TABLE runs ADD COLUMN signature TEXT;
ALTER TABLE campaigns ADD COLUMN signature TEXT;

-- A campaign's search, and how each of its runs has fared in that.
ALTER TABLE campaigns ADD COLUMN search TEXT NOT NULL DEFAULT 'null'; -- JSON
ALTER TABLE points ADD COLUMN standing TEXT NOT NULL DEFAULT '{}'; -- JSON

-- What a round has cost.
ALTER TABLE messages ADD COLUMN given_up_at BIGINT;
ALTER TABLE messages ADD COLUMN sent_bytes BIGINT;
ALTER TABLE messages ADD COLUMN reply_bytes BIGINT;

-- Of a script that has ended by itself.
ALTER TABLE runs ADD COLUMN exit_status BIGINT;
