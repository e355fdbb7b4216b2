-- LibSEAL's schema and invariants for Dropbox. They have met only the stand-in server of our tests.
-- A size of -1 is a deletion. `committed`, `listed` and `done` are ours, so that requests may overlap.

-- == schema

CREATE TABLE commit_batch (
    time INTEGER, file TEXT, blocks TEXT, account TEXT, host TEXT, size INTEGER, exchange INTEGER, done INTEGER, is_sure INTEGER
);
CREATE INDEX commits_by_file ON commit_batch (account, file);
CREATE INDEX commits_by_exchange ON commit_batch (exchange);
CREATE TABLE list (time INTEGER, file TEXT, blocks TEXT, account TEXT, host TEXT, size INTEGER, began INTEGER);
CREATE INDEX lists_by_file ON list (account, host, file);

-- One row for each answer to a commit, and one for each list, though it be empty.
CREATE TABLE committed (time INTEGER, exchange INTEGER);
CREATE TRIGGER on_committed AFTER INSERT ON committed BEGIN
    UPDATE commit_batch SET done = NEW.time, is_sure = 1 WHERE exchange = NEW.exchange;
END;
CREATE TABLE listed (time INTEGER, began INTEGER, account TEXT, host TEXT);

-- Each commit, with the time from which a later one has replaced it for certain.
CREATE VIEW versions AS
SELECT c.*, (SELECT min(done) FROM commit_batch WHERE account = c.account AND file = c.file AND is_sure AND time > c.done) AS replaced
FROM commit_batch c;

-- == invariants

-- a host was not told of a file's last change
SELECT l.time, c.time AS evidence, l.account, l.host, c.file
FROM listed l JOIN commit_batch c ON c.account = l.account AND c.host <> l.host AND c.is_sure AND c.done <= l.began
WHERE NOT EXISTS (SELECT 1 FROM commit_batch later WHERE account = c.account AND file = c.file AND later.rowid <> c.rowid
        AND later.time < l.time AND (later.done IS NULL OR later.done > c.time))
    AND NOT EXISTS (SELECT 1 FROM list WHERE account = l.account AND host = l.host AND file = c.file
        AND time > c.time AND began < l.time);

-- a file was listed with other blocks than were committed
SELECT l.time, (SELECT max(time) FROM commit_batch WHERE account = l.account AND file = l.file AND time < l.time) AS evidence,
    l.account, l.file, l.blocks
FROM list l
WHERE l.time > (SELECT checked FROM clock)
    AND EXISTS (SELECT 1 FROM commit_batch WHERE account = l.account AND file = l.file AND is_sure AND done <= l.began)
    AND NOT EXISTS (SELECT 1 FROM versions v WHERE v.account = l.account AND v.file = l.file AND v.time < l.time
        AND (v.replaced IS NULL OR v.replaced > l.began) AND v.size = l.size AND v.blocks IS l.blocks);

-- == trimming

DELETE FROM committed;
DELETE FROM listed;
DELETE FROM list WHERE time < (SELECT max(time) FROM list later WHERE account = list.account AND host = list.host AND file = list.file);
UPDATE commit_batch SET done = (SELECT now FROM clock) WHERE done IS NULL AND time <= (SELECT horizon FROM clock);
DELETE FROM commit_batch WHERE (account, file, time) IN (SELECT account, file, time FROM versions, clock WHERE replaced <= horizon);
