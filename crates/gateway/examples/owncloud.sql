-- LibSEAL's schema and invariants for ownCloud Documents. They have met only the stand-in server of our tests.
-- The server is member 0. As in the paper, it must take a document's requests in the order in which they were sealed,
-- and answer each.

-- == schema

CREATE TABLE owncloud (time INTEGER, docid TEXT, sessionid TEXT, sndr INTEGER, rcvr INTEGER, upd TEXT, file_hash TEXT);
CREATE INDEX by_document ON owncloud (docid, sessionid, rcvr);

-- The updates that each member, and the server, has got in a session, numbered from the first.
CREATE VIEW received AS
SELECT time, docid, sessionid, rcvr, upd, row_number() OVER (PARTITION BY docid, sessionid, rcvr ORDER BY rowid) AS place
FROM owncloud WHERE upd NOT NULL;

-- == invariants

-- a member got a snapshot that is not the latest
SELECT served.time, saved.time AS evidence, served.docid, served.rcvr
FROM owncloud served JOIN owncloud saved ON saved.rowid = (
    SELECT max(rowid) FROM owncloud WHERE docid = served.docid AND rcvr = 0 AND file_hash NOT NULL AND time < served.time)
WHERE served.sndr = 0 AND served.file_hash <> saved.file_hash;

-- a member's updates are no beginning of the document's history
SELECT sent.time, history.time AS evidence, sent.docid, sent.sessionid, sent.rcvr, sent.place
FROM received sent LEFT JOIN received history
    ON (history.docid, history.sessionid, history.rcvr, history.place) = (sent.docid, sent.sessionid, 0, sent.place)
WHERE sent.rcvr <> 0 AND sent.upd IS NOT history.upd;

-- == trimming

-- Only a document's latest session and its latest snapshot are needed.
DELETE FROM owncloud WHERE upd NOT NULL
    AND sessionid <> (SELECT sessionid FROM owncloud latest WHERE docid = owncloud.docid AND upd NOT NULL ORDER BY rowid DESC LIMIT 1);
DELETE FROM owncloud WHERE upd IS NULL
    AND rowid IS NOT (SELECT max(rowid) FROM owncloud saved WHERE docid = owncloud.docid AND rcvr = 0 AND file_hash NOT NULL);
