-- Only SQL that both SQLite and PostgreSQL take. A released migration is never edited: its checksum is stored.

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    -- Every update names the version that it replaces.
    version BIGINT NOT NULL,
    name TEXT NOT NULL,
    class TEXT NOT NULL,
    backend TEXT NOT NULL,
    image TEXT,
    idle_timeout_ms BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    -- JSON.
    limits TEXT NOT NULL,
    provision TEXT NOT NULL,
    -- Encrypted with the server secret.
    env TEXT NOT NULL,

    state TEXT NOT NULL,
    depth TEXT,
    wakes BIGINT NOT NULL,
    awake_until BIGINT,
    -- JSON.
    ports TEXT NOT NULL,
    links TEXT NOT NULL,
    rules TEXT NOT NULL,
    access TEXT NOT NULL,
    password_hash TEXT,
    password_hint TEXT,
    updated_at BIGINT NOT NULL
);

CREATE INDEX sandboxes_by_age ON sandboxes (account, created_at, id);
