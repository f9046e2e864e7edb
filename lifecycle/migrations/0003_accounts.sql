CREATE TABLE accounts (
    name TEXT PRIMARY KEY,
    created_at BIGINT NOT NULL
);
INSERT INTO accounts (name, created_at) VALUES ('admin', 0);

CREATE TABLE projects (
    id BIGINT PRIMARY KEY,
    account TEXT NOT NULL REFERENCES accounts (name),
    name TEXT NOT NULL,
    repository TEXT,
    revision TEXT,
    -- Encrypted with the server secret, as is every column named login.
    login TEXT,
    created_at BIGINT NOT NULL,
    UNIQUE (account, name)
);

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    account TEXT NOT NULL REFERENCES accounts (name),
    project BIGINT REFERENCES projects (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    -- Separated by spaces.
    scopes TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);

CREATE TABLE registries (
    account TEXT NOT NULL REFERENCES accounts (name),
    -- 0 for the whole account.
    project BIGINT NOT NULL,
    host TEXT NOT NULL,
    login TEXT NOT NULL,
    PRIMARY KEY (account, project, host)
);

ALTER TABLE sandboxes ADD COLUMN project BIGINT;
ALTER TABLE sandboxes ADD COLUMN labels_revision BIGINT NOT NULL DEFAULT 0;
-- JSON.
ALTER TABLE sandboxes ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN recipe TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN undo TEXT NOT NULL DEFAULT 'null';
-- What no second sandbox of the account may have: its name, if it asked for that, and its Idempotency-Key.
ALTER TABLE sandboxes ADD COLUMN name_claim TEXT;
ALTER TABLE sandboxes ADD COLUMN retry_claim TEXT;
CREATE UNIQUE INDEX sandboxes_by_name_claim ON sandboxes (account, name_claim) WHERE name_claim IS NOT NULL;
CREATE UNIQUE INDEX sandboxes_by_retry_claim ON sandboxes (account, retry_claim) WHERE retry_claim IS NOT NULL;
CREATE INDEX sandboxes_by_name ON sandboxes (account, name);
-- Lists come from memory.
DROP INDEX sandboxes_by_age;
DROP INDEX sandboxes_by_class;

CREATE TABLE jobs (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    id TEXT NOT NULL,
    boot TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    -- JSON.
    ending TEXT,
    output_bytes BIGINT NOT NULL,
    -- Encrypted, since both may hold secrets.
    command TEXT NOT NULL,
    output TEXT,
    PRIMARY KEY (sandbox, id)
);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    -- JSON.
    snapshot TEXT NOT NULL
);
CREATE INDEX snapshots_by_account ON snapshots (account);

CREATE TABLE deletions (
    sandbox TEXT PRIMARY KEY,
    finished_at BIGINT,
    -- JSON.
    receipt TEXT NOT NULL
);

CREATE TABLE events (
    account TEXT NOT NULL,
    number BIGINT NOT NULL,
    project BIGINT,
    sandbox TEXT NOT NULL,
    kind TEXT NOT NULL,
    -- JSON.
    detail TEXT NOT NULL,
    happened_at BIGINT NOT NULL,
    PRIMARY KEY (account, number)
);
CREATE INDEX events_by_sandbox ON events (sandbox, number);
