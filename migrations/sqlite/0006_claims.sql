-- The signed claims that a server has accepted, until their timestamps are too old to be accepted again.
CREATE TABLE used_claims (
    hash TEXT PRIMARY KEY,
    expires_at BIGINT NOT NULL
);

-- Whether a training starts from the model that the one before it ended with.
ALTER TABLE trainings ADD COLUMN continues BIGINT NOT NULL DEFAULT 0;
