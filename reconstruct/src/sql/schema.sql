-- docs/searching.md describes these. Tables whose names begin with an underscore may change.
-- A column that is INTEGER equals '7' as well as 7, and one with the collation `moment` equals a time in any form.

CREATE TABLE _records (
    id INTEGER PRIMARY KEY, node TEXT, generation INTEGER, block INTEGER, source TEXT, number INTEGER,
    time TEXT COLLATE moment, bytes BLOB
);
CREATE TABLE receipts (generation INTEGER, auditor TEXT, first_block INTEGER, last_block INTEGER, time TEXT COLLATE moment);
CREATE TABLE _witnessed (generation INTEGER, block INTEGER, time TEXT, PRIMARY KEY (generation, block)) WITHOUT ROWID;

CREATE VIEW _all_records AS
SELECT id, node, generation, block, source, number, time,
    (SELECT w.time FROM _witnessed w WHERE w.generation = r.generation AND w.block = r.block) COLLATE moment AS witnessed,
    rtrim(CAST(bytes AS TEXT), char(10, 13)) AS text, bytes
FROM _records r;
CREATE VIEW records AS SELECT * FROM _all_records WHERE source <> 'custos';
CREATE VIEW node_events AS SELECT *, text ->> 'event' AS event FROM _all_records WHERE source = 'custos' AND json_valid(text);

CREATE TABLE _audit (
    record INTEGER PRIMARY KEY, event INTEGER, type TEXT, success INTEGER, program TEXT, fields TEXT,
    auid INTEGER AS (fields ->> 'auid'), uid INTEGER AS (fields ->> 'uid'), euid INTEGER AS (fields ->> 'euid'),
    session INTEGER AS (fields ->> 'ses'), pid INTEGER AS (fields ->> 'pid'), ppid INTEGER AS (fields ->> 'ppid'),
    syscall INTEGER AS (coalesce(fields ->> 'SYSCALL', fields ->> 'syscall'))
);
CREATE TABLE _events (
    id INTEGER PRIMARY KEY, generation INTEGER, source TEXT, host TEXT, carrier TEXT, micros INTEGER,
    time TEXT COLLATE moment, serial INTEGER, type TEXT, first INTEGER, main INTEGER,
    UNIQUE (micros, serial, host, source, generation, carrier)
);
CREATE TABLE _pieces (
    event INTEGER, position INTEGER, piece INTEGER, bytes BLOB, PRIMARY KEY (event, position, piece)
) WITHOUT ROWID;
CREATE INDEX _audit_by_event ON _audit (event);
CREATE TABLE _unparsed (record INTEGER PRIMARY KEY);
CREATE TABLE _doubtful (event INTEGER PRIMARY KEY);
-- Which path a folder's inode had at a record. A trail is the events of one generation, source, host and carrier.
CREATE TABLE _folders (
    trail TEXT, folder TEXT, record INTEGER, nametype TEXT, path TEXT, PRIMARY KEY (trail, folder, record)
) WITHOUT ROWID;

CREATE TABLE audit_paths (record INTEGER, event INTEGER, nametype TEXT, name TEXT, path TEXT, basis TEXT);
CREATE TABLE audit_sockets (record INTEGER PRIMARY KEY, event INTEGER, family TEXT, address TEXT, port INTEGER);

CREATE VIEW audit_unparsed AS SELECT r.* FROM _unparsed u JOIN records r ON r.id = u.record;

CREATE VIEW audit_records AS
SELECT a.record AS id, a.event, r.generation, r.source, r.number, e.time, e.serial, a.type, a.fields, r.text
FROM _audit a JOIN records r ON r.id = a.record JOIN _events e ON e.id = a.event;

CREATE VIEW audit_fields AS
SELECT a.record, a.event, a.type, f.key AS name, f.value FROM _audit a, json_each(a.fields) f;

CREATE VIEW audit_arguments AS
SELECT event, position, CAST(group_concat(CAST(bytes AS TEXT), '' ORDER BY piece) AS TEXT) AS value
FROM _pieces GROUP BY event, position;

CREATE VIEW audit_decisions AS
SELECT a.record, a.event, e.time, 'selinux' AS module, a.fields ->> 'seresult' AS decision,
    a.fields ->> 'permissive' AS permissive, a.fields ->> 'seperms' AS permissions, a.fields ->> 'scontext' AS subject,
    a.fields ->> 'tcontext' AS target, a.fields ->> 'tclass' AS class,
    coalesce(a.fields ->> 'path', a.fields ->> 'name') AS name
FROM _audit a JOIN _events e ON e.id = a.event
WHERE a.type IN ('AVC', 'USER_AVC', 'SELINUX_ERR') AND decision NOT NULL
UNION ALL
-- AppArmor says ALLOWED of what a profile in complain mode would have denied.
SELECT a.record, a.event, e.time, 'apparmor', iif(a.said = 'AUDIT', 'granted', 'denied'), a.said = 'ALLOWED',
    coalesce(a.fields ->> 'denied_mask', a.fields ->> 'requested_mask', a.fields ->> 'mask', a.fields ->> 'capname'),
    coalesce(a.fields ->> 'profile', a.fields ->> 'label'),
    coalesce(a.fields ->> 'peer', a.fields ->> 'peer_label', a.fields ->> 'target'), a.fields ->> 'operation',
    a.fields ->> 'name'
FROM (
    SELECT record, event, fields, coalesce(fields ->> 'apparmor', replace(type, 'APPARMOR_', '')) AS said FROM _audit
    WHERE type IN ('AVC', 'USER_AVC') OR type GLOB 'APPARMOR*'
) a JOIN _events e ON e.id = a.event
WHERE a.said IN ('DENIED', 'ALLOWED', 'AUDIT', 'KILL', 'KILLED');

CREATE VIEW audit_events AS
SELECT e.id, e.generation, e.source, r.number, e.time, e.serial, e.type, e.host,
    m.auid, m.uid, m.euid, m.fields ->> 'AUID' AS user, m.session, m.pid, m.ppid,
    m.fields ->> 'exe' AS exe, m.fields ->> 'comm' AS comm, m.fields ->> 'key' AS key, m.syscall, m.success,
    (SELECT a.fields ->> 'cwd' FROM _audit a WHERE a.event = e.id AND a.type = 'CWD') AS cwd,
    coalesce(
        (SELECT group_concat(iif(piece = 0 AND position > 0, ' ', '') || CAST(bytes AS TEXT), '' ORDER BY position, piece)
            FROM _pieces p WHERE p.event = e.id),
        (SELECT a.fields ->> 'proctitle' FROM _audit a WHERE a.event = e.id AND a.type = 'PROCTITLE'),
        m.fields ->> 'cmd'
    ) AS command,
    m.fields, m.program AS system_program, e.carrier
FROM _events e JOIN _audit m ON m.record = e.main JOIN _records r ON r.id = e.first;
