-- docs/searching.md describes these. Tables whose names begin with an underscore may change.
-- A column that is INTEGER equals '7' as well as 7, and one with the collation `moment` equals a time in any form.
-- `/* new */` marks a column that release 0.1 lacked. It is left out where it would make a statement ambiguous.

CREATE TABLE _records (
    id INTEGER PRIMARY KEY, node TEXT, generation INTEGER, block INTEGER, source TEXT, number INTEGER,
    time TEXT COLLATE moment, bytes BLOB
);
CREATE TABLE _receipts (
    generation INTEGER, auditor TEXT, first_block INTEGER, last_block INTEGER, time TEXT COLLATE moment, node TEXT
);
CREATE VIEW receipts AS SELECT generation, auditor, first_block, last_block, time, /* new */ node FROM _receipts;
CREATE TABLE _witnessed (
    node TEXT, generation INTEGER, block INTEGER, time TEXT, PRIMARY KEY (node, generation, block)
) WITHOUT ROWID;
-- What `verify` would say of each bundle of a case, if that needs saying.
CREATE TABLE _warnings (text TEXT, is_finding INTEGER);

CREATE VIEW _all_records AS
SELECT id, node, generation, block, source, number, time,
    (SELECT w.time FROM _witnessed w WHERE (w.node, w.generation, w.block) = (r.node, r.generation, r.block))
        COLLATE moment AS witnessed,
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
    time TEXT COLLATE moment, serial INTEGER, type TEXT, first INTEGER, main INTEGER, node TEXT,
    UNIQUE (node, micros, serial, host, source, generation, carrier)
);
CREATE TABLE _pieces (
    event INTEGER, position INTEGER, piece INTEGER, bytes BLOB, PRIMARY KEY (event, position, piece)
) WITHOUT ROWID;
CREATE INDEX _audit_by_event ON _audit (event);
CREATE TABLE _unparsed (record INTEGER PRIMARY KEY);
CREATE TABLE _doubtful (event INTEGER PRIMARY KEY);
-- Which path a folder's inode had at a record. A trail is the events of one node, generation, source, host and carrier.
CREATE TABLE _folders (
    trail TEXT, folder TEXT, record INTEGER, nametype TEXT, path TEXT, PRIMARY KEY (trail, folder, record)
) WITHOUT ROWID;

CREATE TABLE _paths (record INTEGER, event INTEGER, nametype TEXT, name TEXT, path TEXT, basis TEXT);
CREATE TABLE _sockets (record INTEGER PRIMARY KEY, event INTEGER, family TEXT, address TEXT, port INTEGER);
CREATE VIEW audit_paths AS SELECT p.*, /* new */ e.node FROM _paths p JOIN _events e ON e.id = p.event;
CREATE VIEW audit_sockets AS SELECT s.*, /* new */ e.node FROM _sockets s JOIN _events e ON e.id = s.event;

CREATE VIEW audit_unparsed AS SELECT r.* FROM _unparsed u JOIN records r ON r.id = u.record;

CREATE VIEW audit_records AS
SELECT a.record AS id, a.event, r.generation, r.source, r.number, e.time, e.serial, a.type, a.fields, r.text, /* new */ e.node
FROM _audit a JOIN records r ON r.id = a.record JOIN _events e ON e.id = a.event;

CREATE VIEW audit_fields AS
SELECT a.record, a.event, a.type, f.key AS name, f.value, /* new */ e.node
FROM _audit a JOIN _events e ON e.id = a.event, json_each(a.fields) f;

CREATE VIEW audit_arguments AS
SELECT event, position, CAST(group_concat(CAST(bytes AS TEXT), '' ORDER BY piece) AS TEXT) AS value, /* new */ e.node
FROM _pieces JOIN _events e ON e.id = event GROUP BY event, position;

CREATE VIEW audit_decisions AS
SELECT a.record, a.event, e.time, 'selinux' AS module, a.fields ->> 'seresult' AS decision,
    a.fields ->> 'permissive' AS permissive, a.fields ->> 'seperms' AS permissions, a.fields ->> 'scontext' AS subject,
    a.fields ->> 'tcontext' AS target, a.fields ->> 'tclass' AS class,
    coalesce(a.fields ->> 'path', a.fields ->> 'name') AS name, /* new */ e.node
FROM _audit a JOIN _events e ON e.id = a.event
WHERE a.type IN ('AVC', 'USER_AVC', 'SELINUX_ERR') AND decision NOT NULL
UNION ALL
-- AppArmor says ALLOWED of what a profile in complain mode would have denied.
SELECT a.record, a.event, e.time, 'apparmor', iif(a.said = 'AUDIT', 'granted', 'denied'), a.said = 'ALLOWED',
    coalesce(a.fields ->> 'denied_mask', a.fields ->> 'requested_mask', a.fields ->> 'mask', a.fields ->> 'capname'),
    coalesce(a.fields ->> 'profile', a.fields ->> 'label'),
    coalesce(a.fields ->> 'peer', a.fields ->> 'peer_label', a.fields ->> 'target'), a.fields ->> 'operation',
    a.fields ->> 'name', /* new */ e.node
FROM (
    SELECT record, event, fields, coalesce(fields ->> 'apparmor', replace(type, 'APPARMOR_', '')) AS said FROM _audit
    WHERE type IN ('AVC', 'USER_AVC') OR type GLOB 'APPARMOR*'
) a JOIN _events e ON e.id = a.event
WHERE a.said IN ('DENIED', 'ALLOWED', 'AUDIT', 'KILL', 'KILLED');

CREATE VIEW _audit_events AS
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
    m.fields, m.program AS system_program, e.carrier, e.node
FROM _events e JOIN _audit m ON m.record = e.main JOIN _records r ON r.id = e.first;
CREATE VIEW audit_events AS
SELECT id, generation, source, number, time, serial, type, host, auid, uid, euid, user, session, pid, ppid, exe, comm, key,
    syscall, success, cwd, command, fields, system_program, carrier, /* new */ node
FROM _audit_events;

-- The interpreted tables. They are the same for raw and enriched logs.
CREATE VIEW _calls AS
SELECT e.id, e.node, e.generation, e.source, e.number, e.time, e.pid, e.ppid, e.uid, e.auid, e.session, e.exe, e.command,
    syscall_name(e.fields ->> 'arch', e.fields ->> 'syscall', e.fields ->> 'a0') AS syscall, e.success, e.carrier, e.fields
FROM _audit_events e;

CREATE VIEW connections AS
SELECT c.node, c.generation, c.source, c.number, c.time, c.id AS event, c.syscall,
    CASE WHEN c.syscall IN ('connect', 'sendto', 'sendmsg', 'sendmmsg') THEN 'out'
        WHEN c.syscall IN ('accept', 'accept4', 'recvfrom', 'recvmsg', 'recvmmsg') THEN 'in'
        WHEN c.syscall = 'bind' THEN 'listen' END AS direction,
    s.family, s.address, s.port,
    -- A connect that does not wait gives EINPROGRESS, and may well go on to succeed.
    iif(c.syscall = 'connect' AND c.fields ->> 'exit' = -115, NULL, c.success) AS success,
    c.pid, c.uid, c.auid, c.session, c.exe, c.command, c.carrier
FROM _sockets s JOIN _calls c ON c.id = s.event WHERE direction NOT NULL;

CREATE VIEW files AS
SELECT c.node, c.generation, c.source, c.number, c.time, c.id AS event, c.syscall,
    file_action(c.syscall, p.nametype, c.fields ->> 'a1', c.fields ->> 'a2') AS action, p.path, p.name, p.basis,
    c.success, c.pid, c.uid, c.auid, c.session, c.exe, c.command, c.carrier
FROM _paths p JOIN _calls c ON c.id = p.event WHERE p.nametype IS NOT 'PARENT';
