-- docs/searching.md describes these. Tables whose names begin with an underscore may change.
-- A column that is INTEGER equals '7' as well as 7, and one with the collation `moment` equals a time in any form.
-- `/* new */` marks a column that release 0.1 lacked. It is left out where it would make a statement ambiguous.

CREATE TABLE _records (
    id INTEGER PRIMARY KEY, node TEXT, generation INTEGER, block INTEGER, source TEXT, number INTEGER,
    time TEXT COLLATE moment, bytes BLOB
);
-- Where to look for a source's record: its numbers in one block, and the ids of all that block's records.
CREATE TABLE _spans (
    node TEXT, source TEXT, generation INTEGER, last_number INTEGER, first_number INTEGER, first_id INTEGER, last_id INTEGER,
    PRIMARY KEY (node, source, generation, last_number)
) WITHOUT ROWID;
CREATE TABLE _addresses (node TEXT, address TEXT);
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

-- A trail is the events that came one way from one kernel.
CREATE TABLE _trails (
    id INTEGER PRIMARY KEY, node TEXT, generation INTEGER, source TEXT, host TEXT, carrier TEXT,
    -- Where one kernel's events came several ways, the lowest is the best.
    rank INTEGER AS (CASE carrier WHEN 'none' THEN 0 WHEN 'journal' THEN 1 ELSE 2 END),
    UNIQUE (node, generation, source, host, carrier)
);
-- The columns from `process` on are those of the main record: the SYSCALL, or else the first.
CREATE TABLE _events (
    id INTEGER PRIMARY KEY, trail INTEGER, micros INTEGER, time TEXT COLLATE moment, serial INTEGER, type TEXT, first INTEGER,
    main INTEGER, process INTEGER, call TEXT, syscall INTEGER, success INTEGER, exit INTEGER, pid INTEGER, ppid INTEGER,
    auid INTEGER, uid INTEGER, euid INTEGER, session INTEGER, exe, has_system_call INTEGER
);
CREATE INDEX _events_by_stamp ON _events (trail, micros, serial);
CREATE VIEW _placed_events AS
SELECT e.*, t.node, t.generation, t.source, t.host, t.carrier FROM _events e JOIN _trails t ON t.id = e.trail;
-- The records of each event.
CREATE TABLE _parts (record INTEGER PRIMARY KEY, event INTEGER, type TEXT);
CREATE VIEW _audit AS SELECT *, _fields((SELECT bytes FROM _records WHERE id = record)) AS fields FROM _parts;
CREATE TABLE _pieces (
    event INTEGER, position INTEGER, piece INTEGER, bytes BLOB, PRIMARY KEY (event, position, piece)
) WITHOUT ROWID;
CREATE TABLE _unparsed (record INTEGER PRIMARY KEY);
CREATE TABLE _doubtful (event INTEGER PRIMARY KEY);
-- Which path a folder's inode had at a record.
CREATE TABLE _folders (
    trail INTEGER, folder TEXT, record INTEGER, nametype TEXT, path TEXT, PRIMARY KEY (trail, folder, record)
) WITHOUT ROWID;

CREATE TABLE _paths (
    record INTEGER, event INTEGER, nametype TEXT, name TEXT, path TEXT, basis TEXT, trail INTEGER, action TEXT,
    -- Whether the action changes what is at the path, and whether it takes what is there. `action IN (…)` would do, but
    -- SQLite builds a table for such a list each time that a row is added.
    changes INTEGER, uses INTEGER
);
CREATE TABLE _sockets (record INTEGER PRIMARY KEY, event INTEGER, family TEXT, address TEXT, port INTEGER);
CREATE VIEW audit_paths AS
SELECT p.record, p.event, p.nametype, p.name, p.path, p.basis, /* new */ e.node FROM _paths p JOIN _trails e ON e.id = p.trail;
CREATE VIEW audit_sockets AS SELECT s.*, /* new */ e.node FROM _sockets s JOIN _placed_events e ON e.id = s.event;

CREATE VIEW audit_unparsed AS SELECT r.* FROM _unparsed u JOIN records r ON r.id = u.record;

CREATE VIEW audit_records AS
SELECT a.record AS id, a.event, r.generation, r.source, r.number, e.time, e.serial, a.type, a.fields, r.text, /* new */ e.node
FROM _audit a JOIN records r ON r.id = a.record JOIN _placed_events e ON e.id = a.event;

-- What custos-capture has taken of writes to logs.
CREATE VIEW log_writes AS
SELECT node, generation, source, number, time, fields ->> 'pid' AS pid, fields ->> 'uid' AS uid, fields ->> 'auid' AS auid,
    fields ->> 'exe' AS exe, fields ->> 'path' AS path, fields ->> 'data' AS text, ifnull(fields ->> 'unread', 0) AS unread,
    fields ->> 'container' AS container, fields ->> 'userns' NOT NULL AS userns
FROM audit_records WHERE type = 'TRUSTED_APP' AND fields ->> 'op' = 'log-write';

CREATE VIEW audit_fields AS
SELECT a.record, a.event, a.type, f.key AS name, f.value, /* new */ e.node
FROM _audit a JOIN _placed_events e ON e.id = a.event, json_each(a.fields) f;

CREATE VIEW audit_arguments AS
SELECT event, position, CAST(group_concat(CAST(bytes AS TEXT), '' ORDER BY piece) AS TEXT) AS value, /* new */ e.node
FROM _pieces JOIN _placed_events e ON e.id = event GROUP BY event, position;

CREATE VIEW audit_decisions AS
SELECT a.record, a.event, e.time, 'selinux' AS module, a.fields ->> 'seresult' AS decision,
    a.fields ->> 'permissive' AS permissive, a.fields ->> 'seperms' AS permissions, a.fields ->> 'scontext' AS subject,
    a.fields ->> 'tcontext' AS target, a.fields ->> 'tclass' AS class,
    coalesce(a.fields ->> 'path', a.fields ->> 'name') AS name, /* new */ e.node
FROM _audit a JOIN _placed_events e ON e.id = a.event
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
) a JOIN _placed_events e ON e.id = a.event
WHERE a.said IN ('DENIED', 'ALLOWED', 'AUDIT', 'KILL', 'KILLED');

CREATE VIEW _audit_events AS
SELECT e.id, e.generation, e.source, CAST((SELECT number FROM _records WHERE id = e.first) AS INTEGER) AS number,
    e.time, e.serial, e.type, e.host,
    e.auid, e.uid, e.euid, e.fields ->> 'AUID' AS user, e.session, e.pid, e.ppid,
    e.exe, e.fields ->> 'comm' AS comm, e.fields ->> 'key' AS key, e.syscall, e.success,
    (SELECT a.fields ->> 'cwd' FROM _audit a WHERE a.event = e.id AND a.type = 'CWD') AS cwd,
    coalesce(
        (SELECT group_concat(iif(piece = 0 AND position > 0, ' ', '') || CAST(bytes AS TEXT), '' ORDER BY position, piece)
            FROM _pieces p WHERE p.event = e.id),
        (SELECT a.fields ->> 'proctitle' FROM _audit a WHERE a.event = e.id AND a.type = 'PROCTITLE'),
        e.fields ->> 'cmd'
    ) AS command,
    e.fields, CAST(_program(e.exe) AS TEXT) AS system_program, e.carrier, e.node, e.call, e.exit, e.process
FROM (SELECT *, _fields((SELECT bytes FROM _records WHERE id = main)) AS fields FROM _placed_events) e;
CREATE VIEW audit_events AS
SELECT id, generation, source, number, time, serial, type, host, auid, uid, euid, user, session, pid, ppid, exe, comm, key,
    syscall, success, cwd, command, fields, system_program, carrier, /* new */ node
FROM _audit_events;

-- The interpreted tables. They are the same for raw and enriched logs.
CREATE VIEW connections AS
SELECT c.node, c.generation, c.source, c.number, c.time, c.id AS event, c.call AS syscall,
    CASE WHEN c.call IN ('connect', 'sendto', 'sendmsg', 'sendmmsg', 'write', 'writev') THEN 'out'
        WHEN c.call IN ('accept', 'accept4', 'recvfrom', 'recvmsg', 'recvmmsg', 'read', 'readv') THEN 'in'
        WHEN c.call = 'bind' THEN 'listen' END AS direction,
    s.family, s.address, s.port,
    -- A connect that does not wait gives EINPROGRESS, and may well go on to succeed.
    iif(c.call = 'connect' AND c.exit = -115, NULL, c.success) AS success,
    c.pid, c.uid, c.auid, c.session, c.exe, c.command, c.carrier, c.process
FROM _sockets s JOIN _audit_events c ON c.id = s.event WHERE direction NOT NULL;

CREATE VIEW files AS
SELECT c.node, c.generation, c.source, c.number, c.time, c.id AS event, c.call AS syscall, p.action, p.path, p.name, p.basis,
    c.success, c.pid, c.uid, c.auid, c.session, c.exe, c.command, c.carrier, c.process
FROM _paths p JOIN _audit_events c ON c.id = p.event WHERE p.action NOT NULL;

-- `event` and `micros` are those of its exec, or else of the first event that showed it.
CREATE TABLE _processes (
    id INTEGER PRIMARY KEY, trail INTEGER, boot INTEGER, event INTEGER, micros INTEGER, forked INTEGER, ended INTEGER,
    basis TEXT, pid INTEGER, ppid INTEGER, parent INTEGER, session INTEGER, exe TEXT, auid INTEGER, uid INTEGER,
    euid INTEGER, command TEXT, cwd TEXT
);
CREATE VIEW processes AS
SELECT p.id, p.parent, e.node, e.generation, e.source, r.number, e.time, p.event, p.boot + 1 AS boot, p.pid, p.ppid, p.uid,
    p.euid, p.auid, p.session, p.exe, p.command, p.cwd, p.basis, CAST(_time(p.ended) AS TEXT) COLLATE moment AS ended, e.carrier
FROM _processes p JOIN _placed_events e ON e.id = p.event JOIN _records r ON r.id = e.first;

-- Only an audit record gives the columns from `ended` on.
CREATE TABLE _logins (
    record INTEGER PRIMARY KEY, node TEXT, micros INTEGER, told_by TEXT, carrier TEXT, pid INTEGER, success INTEGER,
    service TEXT, user TEXT, address TEXT, port INTEGER, method TEXT, terminal TEXT,
    ended INTEGER, event INTEGER, process INTEGER, trail INTEGER, boot INTEGER, session INTEGER,
    -- Where several logs tell of one login, the lowest is the best.
    rank INTEGER AS (iif(carrier = 'text', 4, 0) + iif(told_by = 'audit', carrier <> 'none', 2))
);
CREATE INDEX _logins_by_process ON _logins (process) WHERE success;
CREATE VIEW logins AS
SELECT l.node, r.generation, r.source, r.number, CAST(_time(l.micros) AS TEXT) COLLATE moment AS time, l.told_by, l.success,
    l.service, l.user, l.address, l.port, l.method, l.terminal, l.pid, e.auid, l.session,
    CAST(_time(l.ended) AS TEXT) COLLATE moment AS ended, l.event, l.process, l.carrier
FROM _logins l JOIN _records r ON r.id = l.record LEFT JOIN _events e ON e.id = l.event;

-- The connections that may have ended in a login.
CREATE TABLE _ssh (event INTEGER PRIMARY KEY, process INTEGER, address TEXT, port INTEGER, micros INTEGER);
CREATE INDEX _ssh_by_process ON _ssh (process, address, port, micros);
