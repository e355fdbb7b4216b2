-- What the modules git and webdav share: keys in scopes, and the values that a service may show for them.
--
-- Times are record numbers. A request overlaps whatever was sealed after its `began` and before its `time`, and the
-- service may have taken those in any order. So a key can have several states at once.

-- == schema

-- `value` is '' if the key does not exist, and NULL if it may be anything. `record` tells of the state. It is possible
-- after `since`, has come about by `done` if at all, and is over for requests that began at `until` or later.
CREATE TABLE states (
    scope TEXT, key TEXT, value TEXT, hash TEXT, previous TEXT,
    record INTEGER, since INTEGER, done INTEGER, until INTEGER, exchange INTEGER
);
CREATE INDEX states_by_key ON states (scope, key);
CREATE INDEX states_over ON states (until) WHERE until NOT NULL;
CREATE INDEX states_open ON states (since) WHERE done IS NULL;
CREATE INDEX states_empty ON states (done) WHERE value IS NULL OR value = '';
CREATE VIEW live AS SELECT * FROM states WHERE until IS NULL;

-- Ranges of keys that were listed whole. A key there that has no state does not exist.
CREATE TABLE closed (scope TEXT, low TEXT, high TEXT, record INTEGER);
CREATE INDEX closed_by_scope ON closed (scope, low);

-- Inserting into the next three views is like calling a procedure.
CREATE VIEW close (scope, low, high, time) AS SELECT NULL, NULL, NULL, NULL;
CREATE TRIGGER on_close INSTEAD OF INSERT ON close BEGIN
    DELETE FROM closed WHERE scope = NEW.scope AND low >= NEW.low AND high <= NEW.high;
    INSERT INTO closed VALUES (NEW.scope, NEW.low, NEW.high, NEW.time);
END;

-- Gives a key that has no state the one that follows from `closed`.
CREATE VIEW presume (scope, key, time) AS SELECT NULL, NULL, NULL;
CREATE TRIGGER on_presume INSTEAD OF INSERT ON presume
WHEN NOT EXISTS (SELECT 1 FROM live WHERE scope = NEW.scope AND key = NEW.key) BEGIN
    INSERT INTO states (scope, key, value, record, since, done)
    SELECT NEW.scope, NEW.key, iif(listed IS NULL, NULL, ''), listed, NEW.time - 1, ifnull(listed, 0)
    FROM (SELECT max(record) AS listed FROM closed WHERE scope = NEW.scope AND NEW.key >= low AND NEW.key < high);
END;

-- What the service has shown. Here a NULL `value` is anything but ''.
CREATE TABLE readings (time INTEGER, began INTEGER, scope TEXT, key TEXT, value TEXT, hash TEXT);

-- If no change overlaps a reading, it is the key's state from then on. So what was there before the gateway is learnt,
-- and each violation is reported once.
CREATE VIEW read (time, began, scope, key, value, hash) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL;
CREATE TRIGGER on_read INSTEAD OF INSERT ON read BEGIN
    INSERT INTO presume VALUES (NEW.scope, NEW.key, NEW.time);
    INSERT INTO readings VALUES (NEW.time, NEW.began, NEW.scope, NEW.key, NEW.value, NEW.hash);
    UPDATE states SET until = NEW.time
    WHERE scope = NEW.scope AND key = NEW.key AND until IS NULL AND NEW.value NOT NULL
        AND rowid IS NOT (SELECT max(rowid) FROM states WHERE scope = NEW.scope AND key = NEW.key AND until IS NULL
            AND value IS NEW.value AND (NEW.hash IS NULL OR hash IS NEW.hash))
        AND NOT EXISTS (SELECT 1 FROM live WHERE scope = NEW.scope AND key = NEW.key AND (done IS NULL OR done > NEW.began));
    INSERT INTO states (scope, key, value, hash, record, since, done)
    SELECT NEW.scope, NEW.key, NEW.value, NEW.hash, NEW.time, NEW.time, NEW.time
    WHERE NOT EXISTS (SELECT 1 FROM live WHERE scope = NEW.scope AND key = NEW.key);
END;

-- Readings that fit no state which was possible then, each with the latest state that was.
CREATE VIEW unexplained AS
SELECT r.time, r.scope, r.key, r.value AS shown, r.hash AS shown_hash, s.value AS expected, s.hash AS expected_hash,
    s.previous, json_array(s.record, s.done) AS evidence
FROM readings r JOIN states s ON s.rowid = (
    SELECT rowid FROM states WHERE scope = r.scope AND key = r.key AND since < r.time AND (until IS NULL OR until > r.began)
    ORDER BY done < r.time DESC, since DESC LIMIT 1)
WHERE NOT EXISTS (
    SELECT 1 FROM states WHERE scope = r.scope AND key = r.key AND since < r.time AND (until IS NULL OR until > r.began)
        AND (value IS NULL OR value = r.value OR (r.value IS NULL AND value <> ''))
        AND (hash IS NULL OR r.hash IS NULL OR hash = r.hash));

-- == trimming

DELETE FROM readings;
DELETE FROM states WHERE until <= (SELECT horizon FROM clock);
-- A key's only state may go if `presume` would give it again. A deletion that no listing has confirmed is kept for a while.
DELETE FROM states WHERE rowid IN (
    SELECT s.rowid FROM states s, clock
    WHERE (s.value IS NULL OR s.value = '') AND s.done <= horizon AND s.until IS NULL
        AND NOT EXISTS (SELECT 1 FROM states other WHERE scope = s.scope AND key = s.key AND other.rowid <> s.rowid)
        AND CASE (SELECT max(record) >= s.done FROM closed WHERE scope = s.scope AND s.key >= low AND s.key < high)
            WHEN 1 THEN s.value IS ''
            WHEN 0 THEN 0
            ELSE s.value IS NULL OR s.done <= horizon - 100000 END);

-- == after a gap

DELETE FROM closed;
DELETE FROM states WHERE done NOT NULL;
UPDATE states SET value = NULL;
