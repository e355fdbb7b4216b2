-- docs/investigating.md describes these. Tables whose names begin with an underscore may change.

CREATE TABLE _records (
    id INTEGER PRIMARY KEY, node TEXT, generation INTEGER, block INTEGER, source TEXT, number INTEGER, time TEXT, bytes BLOB
);
CREATE TABLE receipts (generation INTEGER, auditor TEXT, first_block INTEGER, last_block INTEGER, time TEXT);
CREATE TABLE _witnessed (generation INTEGER, block INTEGER, time TEXT, PRIMARY KEY (generation, block)) WITHOUT ROWID;

CREATE VIEW _all_records AS
SELECT id, node, generation, block, source, number, time,
    (SELECT w.time FROM _witnessed w WHERE w.generation = r.generation AND w.block = r.block) AS witnessed,
    rtrim(CAST(bytes AS TEXT), char(10, 13)) AS text, bytes
FROM _records r;
CREATE VIEW records AS SELECT * FROM _all_records WHERE source <> 'custos';
CREATE VIEW node_events AS SELECT *, text ->> 'event' AS event FROM _all_records WHERE source = 'custos' AND json_valid(text);

CREATE TABLE _audit (record INTEGER PRIMARY KEY, event INTEGER, type TEXT, fields TEXT);
CREATE TABLE _events (
    id INTEGER PRIMARY KEY, generation INTEGER, source TEXT, host TEXT, stamp TEXT, time TEXT, serial INTEGER, type TEXT,
    first INTEGER, main INTEGER, UNIQUE (stamp, host, source, generation)
);
CREATE TABLE _pieces (
    event INTEGER, position INTEGER, piece INTEGER, bytes BLOB, PRIMARY KEY (event, position, piece)
) WITHOUT ROWID;
CREATE INDEX _audit_by_event ON _audit (event);

CREATE VIEW audit_records AS
SELECT a.record AS id, a.event, r.generation, r.source, r.number, e.time, e.serial, a.type, a.fields, r.text
FROM _audit a JOIN records r ON r.id = a.record JOIN _events e ON e.id = a.event;

CREATE VIEW audit_fields AS
SELECT a.record, a.event, a.type, f.key AS name, f.value FROM _audit a, json_each(a.fields) f;

CREATE VIEW audit_arguments AS
SELECT event, position, group_concat(CAST(bytes AS TEXT), '' ORDER BY piece) AS value FROM _pieces GROUP BY event, position;

CREATE VIEW audit_events AS
SELECT e.id, e.generation, e.source, r.number, e.time, e.serial, e.type, e.host,
    m.fields ->> 'auid' AS auid, m.fields ->> 'uid' AS uid, m.fields ->> 'euid' AS euid, m.fields ->> 'AUID' AS user,
    m.fields ->> 'ses' AS session, m.fields ->> 'pid' AS pid, m.fields ->> 'ppid' AS ppid,
    m.fields ->> 'exe' AS exe, m.fields ->> 'comm' AS comm, m.fields ->> 'key' AS key,
    coalesce(m.fields ->> 'SYSCALL', m.fields ->> 'syscall') AS syscall,
    coalesce(m.fields ->> 'success', m.fields ->> 'res') IN ('yes', 'success', 1) AS success,
    (SELECT a.fields ->> 'cwd' FROM _audit a WHERE a.event = e.id AND a.type = 'CWD') AS cwd,
    coalesce(
        (SELECT group_concat(iif(piece = 0 AND position > 0, ' ', '') || CAST(bytes AS TEXT), '' ORDER BY position, piece)
            FROM _pieces p WHERE p.event = e.id),
        (SELECT a.fields ->> 'proctitle' FROM _audit a WHERE a.event = e.id AND a.type = 'PROCTITLE'),
        m.fields ->> 'cmd'
    ) AS command,
    m.fields
FROM _events e JOIN _audit m ON m.record = e.main JOIN _records r ON r.id = e.first;
