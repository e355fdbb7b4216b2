-- Git's refs. It builds on states.sql, with a repository as the scope.

-- == schema

-- Of a push, sealed before the server gets it. `old` and `new` are '' for no commit.
CREATE TABLE updates (time INTEGER, exchange INTEGER, repo TEXT, ref TEXT, old TEXT, new TEXT);
CREATE TRIGGER on_update AFTER INSERT ON updates BEGIN
    INSERT INTO presume VALUES (NEW.repo, NEW.ref, NEW.time);
    INSERT INTO states (scope, key, value, previous, record, since, exchange)
    VALUES (NEW.repo, NEW.ref, NEW.new, NEW.old, NEW.time, NEW.time, NEW.exchange);
END;

-- The server's answer for each ref. An update with none may or may not have happened.
CREATE TABLE results (time INTEGER, exchange INTEGER, repo TEXT, ref TEXT, ok INTEGER);
CREATE TRIGGER on_result AFTER INSERT ON results BEGIN
    UPDATE states SET until = NEW.time
    WHERE NEW.ok AND scope = NEW.repo AND key = NEW.ref AND until IS NULL
        AND done <= (SELECT min(since) FROM live WHERE scope = NEW.repo AND key = NEW.ref AND exchange = NEW.exchange);
    UPDATE states SET done = NEW.time, until = iif(NEW.ok, NULL, NEW.time)
    WHERE scope = NEW.repo AND key = NEW.ref AND exchange = NEW.exchange AND done IS NULL;
END;

-- `refs` is an object of names and commits. It has every ref from `low` up to `high`, and may have others.
CREATE TABLE listings (time INTEGER, began INTEGER, repo TEXT, low TEXT, high TEXT, closes INTEGER, refs TEXT);
CREATE TRIGGER on_listing AFTER INSERT ON listings BEGIN
    INSERT INTO read
    SELECT NEW.time, NEW.began, NEW.repo, shown.key, shown.value, NULL
    FROM (
        SELECT key, value FROM json_each(NEW.refs)
        UNION ALL
        SELECT DISTINCT key, '' FROM states
        WHERE scope = NEW.repo AND key >= NEW.low AND key < NEW.high AND key NOT IN (SELECT key FROM json_each(NEW.refs))
    ) shown
    -- Most are as they must be.
    WHERE (SELECT count(*) = 1 AND min(value IS shown.value) FROM live WHERE scope = NEW.repo AND key = shown.key) IS NOT 1;
    INSERT INTO close SELECT NEW.repo, NEW.low, NEW.high, NEW.time WHERE NEW.closes;
END;

-- == invariants

-- a ref was rolled back
SELECT time, evidence, scope AS repo, key AS ref, expected, shown FROM unexplained
WHERE shown <> '' AND expected <> '' AND shown IS previous;

-- a ref was moved without a push
SELECT time, evidence, scope AS repo, key AS ref, expected, shown FROM unexplained
WHERE shown <> '' AND expected <> '' AND shown IS NOT previous;

-- a ref was deleted without a push
SELECT time, evidence, scope AS repo, key AS ref, expected FROM unexplained WHERE shown = '';

-- a ref appeared without a push
SELECT time, evidence, scope AS repo, key AS ref, shown FROM unexplained WHERE expected = '';

-- == trimming

DELETE FROM updates;
DELETE FROM results;
DELETE FROM listings;
-- No answer will come for these.
UPDATE states SET done = (SELECT now FROM clock) WHERE done IS NULL AND since <= (SELECT horizon FROM clock);
