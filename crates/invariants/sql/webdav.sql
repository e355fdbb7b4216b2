-- Files in folders. It builds on states.sql. A scope is a folder's path with a slash at its end, and a value is a size,
-- or 'folder'. A server may show half an upload, so nothing is judged that overlaps a change.

-- == schema

-- Sealed before the server gets the request. With `is_tree`, all below the path may change too.
CREATE TABLE changes (time INTEGER, exchange INTEGER, folder TEXT, name TEXT, is_tree INTEGER);
CREATE TABLE windows (exchange INTEGER, folder TEXT, name TEXT, path TEXT, is_tree INTEGER, since INTEGER, done INTEGER);
CREATE INDEX windows_by_exchange ON windows (exchange);
CREATE INDEX windows_by_end ON windows (done);
CREATE TRIGGER on_change AFTER INSERT ON changes BEGIN
    INSERT INTO windows VALUES (NEW.exchange, NEW.folder, NEW.name, NEW.folder || NEW.name, NEW.is_tree, NEW.time, 1 << 62);
END;

-- A server may make the folders above a change, even again after another request has deleted them.
CREATE TRIGGER on_window_end AFTER UPDATE OF done ON windows BEGIN
    INSERT INTO allow_folder
    WITH RECURSIVE above (folder, name, rest) AS (
        SELECT '', '', substr(NEW.folder, 2)
        UNION ALL
        SELECT folder || name || '/', substr(rest, 1, instr(rest, '/') - 1), substr(rest, instr(rest, '/') + 1)
        FROM above WHERE instr(rest, '/'))
    SELECT NEW.done, folder, name FROM above WHERE name <> '';
END;

-- Unless the path is known to exist, being a folder becomes one more of its states.
CREATE VIEW allow_folder (time, folder, name) AS SELECT NULL, NULL, NULL;
CREATE TRIGGER on_allow_folder INSTEAD OF INSERT ON allow_folder
WHEN (SELECT min(ifnull(value, '') <> '') FROM live WHERE scope = NEW.folder AND key = NEW.name) IS NOT 1 BEGIN
    INSERT INTO presume VALUES (NEW.folder, NEW.name, NEW.time);
    UPDATE states SET until = NEW.time WHERE scope = NEW.folder AND key = NEW.name AND until IS NULL AND value = 'folder';
    INSERT INTO states (scope, key, value, record, since, done)
    VALUES (NEW.folder, NEW.name, 'folder', NEW.time, NEW.time, NEW.time);
END;

-- Passes a reading on, unless it is of a folder that a change below it may have made just now.
CREATE VIEW see (time, began, folder, name, value, hash) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TRIGGER on_see INSTEAD OF INSERT ON see
WHEN NEW.value IS NOT 'folder'
    OR NOT EXISTS (SELECT 1 FROM windows WHERE done > NEW.began AND instr(folder, NEW.folder || NEW.name || '/') = 1)
BEGIN
    INSERT INTO read VALUES (NEW.time, NEW.began, NEW.folder, NEW.name, NEW.value, NEW.hash);
END;

CREATE TABLE refusals (time INTEGER, exchange INTEGER, status INTEGER);
CREATE TRIGGER on_refusal AFTER INSERT ON refusals BEGIN
    DELETE FROM windows WHERE exchange = NEW.exchange;
END;

-- Replaces what is known of a path, with a value or with what is known of another path.
CREATE VIEW settle (time, folder, name, is_tree, value, hash, from_folder, from_name) AS
SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TRIGGER on_settle INSTEAD OF INSERT ON settle BEGIN
    UPDATE states SET until = NEW.time WHERE scope = NEW.folder AND key = NEW.name AND until IS NULL;
    UPDATE states SET until = NEW.time
    WHERE NEW.is_tree AND scope >= NEW.folder || NEW.name || '/' AND scope < NEW.folder || NEW.name || '0' AND until IS NULL;
    DELETE FROM closed WHERE NEW.is_tree AND scope >= NEW.folder || NEW.name || '/' AND scope < NEW.folder || NEW.name || '0';

    INSERT INTO states (scope, key, value, hash, record, since, done)
    SELECT NEW.folder, NEW.name, ifnull(NEW.value, nullif(source.value, '')), ifnull(NEW.hash, source.hash),
        ifnull(source.record, NEW.time), NEW.time, NEW.time
    FROM (SELECT 1) LEFT JOIN live source ON source.scope = NEW.from_folder AND source.key = NEW.from_name;
    INSERT INTO states (scope, key, value, hash, record, since, done)
    SELECT NEW.folder || NEW.name || substr(scope, length(NEW.from_folder || NEW.from_name) + 1), key, value, hash,
        record, NEW.time, NEW.time
    FROM live WHERE scope >= NEW.from_folder || NEW.from_name || '/' AND scope < NEW.from_folder || NEW.from_name || '0';
    INSERT INTO closed
    SELECT NEW.folder || NEW.name || substr(scope, length(NEW.from_folder || NEW.from_name) + 1), low, high, record
    FROM closed WHERE scope >= NEW.from_folder || NEW.from_name || '/' AND scope < NEW.from_folder || NEW.from_name || '0';
END;

-- What a request has done. If another change overlapped it, the outcome is not known.
CREATE TABLE effects (
    time INTEGER, exchange INTEGER, folder TEXT, name TEXT, is_tree INTEGER, value TEXT, hash TEXT,
    from_folder TEXT, from_name TEXT
);
CREATE TRIGGER on_effect AFTER INSERT ON effects BEGIN
    INSERT INTO settle
    SELECT NEW.time, NEW.folder, NEW.name, NEW.is_tree, iif(is_alone, NEW.value, NULL), iif(is_alone, NEW.hash, NULL),
        iif(is_alone, NEW.from_folder, NULL), NEW.from_name
    FROM (SELECT NOT EXISTS (
        SELECT 1 FROM windows mine CROSS JOIN windows other ON other.done > mine.since AND other.exchange <> mine.exchange
        WHERE mine.exchange = NEW.exchange AND (other.path = mine.path
            OR (other.is_tree AND instr(mine.path, other.path || '/') = 1)
            OR (mine.is_tree AND instr(other.path, mine.path || '/') = 1))) AS is_alone);
    UPDATE windows SET done = NEW.time WHERE exchange = NEW.exchange;
END;

-- What one path is. A page may be what the server shows for a folder, so it is only compared with a known file.
CREATE TABLE downloads (time INTEGER, began INTEGER, folder TEXT, name TEXT, value TEXT, hash TEXT, is_page INTEGER);
CREATE TRIGGER on_download AFTER INSERT ON downloads
WHEN NOT EXISTS (SELECT 1 FROM windows WHERE done > NEW.began
        AND (path = NEW.folder || NEW.name OR (is_tree AND instr(NEW.folder, path || '/') = 1)))
    AND (NOT NEW.is_page
        OR EXISTS (SELECT 1 FROM live WHERE scope = NEW.folder AND key = NEW.name AND value NOT IN ('', 'folder')))
BEGIN
    INSERT INTO see VALUES (NEW.time, NEW.began, NEW.folder, NEW.name, NEW.value, NEW.hash);
END;

-- `entries` is an object of names and values. It has all of the folder's from `low` up to `high`.
CREATE TABLE listings (time INTEGER, began INTEGER, folder TEXT, low TEXT, high TEXT, entries TEXT);
CREATE TRIGGER on_listing AFTER INSERT ON listings
WHEN NOT EXISTS (SELECT 1 FROM windows WHERE done > NEW.began AND is_tree AND instr(NEW.folder, path || '/') = 1) BEGIN
    INSERT INTO see
    SELECT NEW.time, NEW.began, NEW.folder, shown.key, shown.value, NULL
    FROM (
        SELECT key, value FROM json_each(NEW.entries)
        UNION ALL
        SELECT DISTINCT key, '' FROM states
        WHERE scope = NEW.folder AND key >= NEW.low AND key < NEW.high AND key NOT IN (SELECT key FROM json_each(NEW.entries))
    ) shown
    WHERE shown.key NOT IN (SELECT name FROM windows WHERE done > NEW.began AND folder = NEW.folder)
        AND (SELECT min(value NOT NULL AND value IS shown.value) FROM live WHERE scope = NEW.folder AND key = shown.key) IS NOT 1;
    -- A change that is then refused must not leave its path, or a folder above it, counting as absent.
    INSERT INTO presume
    SELECT NEW.folder, substr(rest, 1, instr(rest, '/') - 1), NEW.time
    FROM (SELECT substr(path, length(NEW.folder) + 1) || '/' AS rest FROM windows WHERE done > NEW.began AND instr(folder, NEW.folder) = 1);
    INSERT INTO close VALUES (NEW.folder, NEW.low, NEW.high, NEW.time);
END;

-- == invariants

-- a file's content is stale or altered
SELECT time, evidence, scope || key AS path, expected AS expected_size, shown AS shown_size, expected_hash, shown_hash
FROM unexplained WHERE shown IS NOT '' AND expected <> '';

-- a file has vanished
SELECT time, evidence, scope || key AS path FROM unexplained WHERE shown = '';

-- a file has appeared
SELECT time, evidence, scope || key AS path, shown AS size FROM unexplained WHERE expected = '';

-- == trimming

DELETE FROM changes;
DELETE FROM refusals;
DELETE FROM effects;
DELETE FROM downloads;
DELETE FROM listings;
-- No answer will come for these.
INSERT INTO settle SELECT now, folder, name, is_tree, NULL, NULL, NULL, NULL FROM windows, clock WHERE done > now AND since <= horizon;
UPDATE windows SET done = (SELECT now FROM clock) WHERE done = 1 << 62 AND since <= (SELECT horizon FROM clock);
DELETE FROM windows WHERE done <= (SELECT horizon FROM clock);
