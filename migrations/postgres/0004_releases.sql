ALTER TABLE nodes ADD COLUMN flwr TEXT; -- its release, as far as that is known

ALTER TABLE runs ADD COLUMN execution TEXT; -- TOML: what was asked for
ALTER TABLE runs ADD COLUMN app_env TEXT; -- the environment that was used
ALTER TABLE runs ADD COLUMN flwr TEXT; -- the release in it

ALTER TABLE campaigns ADD COLUMN execution TEXT; -- TOML
ALTER TABLE federations ADD COLUMN simulation TEXT; -- TOML
ALTER TABLE messages ADD COLUMN replied_at BIGINT;

-- A node's history, without the two events that every message brings about.
CREATE INDEX events_of_note ON events (node, id)
    WHERE subject = 'node' AND cause <> 'it delivered its reply'
    AND (kind <> 'busy' OR substr(cause, 1, 12) <> 'it took the ');
