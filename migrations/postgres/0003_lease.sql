-- The lease of the replica that owns the present generation. A single server holds none.
ALTER TABLE umbel
    ADD COLUMN holder TEXT,
    ADD COLUMN lease_millis BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN renewals BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN contact TEXT; -- JSON: how the other replicas reach it, once it serves
