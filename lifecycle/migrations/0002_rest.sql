-- When a sandbox fell asleep, and whether it may be stopped unasked. Nothing is known of those that sleep already.
ALTER TABLE sandboxes ADD COLUMN asleep_since BIGINT;
ALTER TABLE sandboxes ADD COLUMN keeps_processes BOOLEAN NOT NULL DEFAULT TRUE;
UPDATE sandboxes SET asleep_since = updated_at WHERE depth IS NOT NULL;

CREATE INDEX sandboxes_by_class ON sandboxes (account, class, created_at, id);
