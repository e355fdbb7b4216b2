-- The invariants that `custos-reconstruct check` runs by default. Each query lists what breaks one, and the last
-- comment line before it is its name. Some rest on audit rules such as baseline.rules; without them they find nothing.
-- An auid of 4294967295 is a process that no login began. One event excuses another only if it came the same way, since
-- whoever may write to syslog can forge one whose carrier is 'text'.

-- auditing was switched off
SELECT time, source, number AS record, auid, exe, 'audit_enabled=0' AS detail, node FROM audit_events
WHERE id IN (SELECT event FROM audit_records
    WHERE type = 'CONFIG_CHANGE' AND fields ->> 'audit_enabled' = 0 AND fields ->> 'old' IS NOT 0);

-- auditd stopped outside a shutdown
SELECT time, source, number AS record, auid, exe, type AS detail, node FROM audit_events stop
WHERE type IN ('DAEMON_END', 'DAEMON_ABORT') AND NOT EXISTS (SELECT 1 FROM audit_events shutdown
    WHERE shutdown.id BETWEEN stop.id - 2000 AND stop.id + 200 AND shutdown.type = 'SYSTEM_SHUTDOWN'
        AND (shutdown.node, shutdown.source, shutdown.host, shutdown.carrier)
            = (stop.node, stop.source, stop.host, stop.carrier));

-- a login user removed an audit rule
SELECT time, source, number AS record, auid, exe, command AS detail, node FROM audit_events
WHERE auid <> 4294967295 AND id IN (SELECT event FROM audit_records
    WHERE type = 'CONFIG_CHANGE' AND fields ->> 'op' IN ('remove_rule', 'remove rule'));

-- a login user gained root outside sudo and su
WITH logins AS MATERIALIZED (
    -- Session numbers begin anew at each boot. After a sudo or su, the rest of that session may be root.
    SELECT id, json_array(node, generation, source, host, carrier, auid, session,
        sum(type = 'SYSTEM_BOOT') OVER (PARTITION BY node, generation, source, host, carrier ORDER BY id)) AS login
    FROM audit_events
), root AS MATERIALIZED (
    SELECT id, login, node, time, source, number, auid, pid, exe, command,
        -- Programs that are meant to give root, or that run as root on a user's behalf. Add your own.
        coalesce(system_program, '') IN ('sudo', 'su', 'doas', 'pkexec', 'sshd', 'login', 'cron', 'passwd', 'mount', 'umount',
            'unix_chkpwd', 'systemd') AS is_meant
    FROM logins JOIN audit_events USING (id) WHERE euid = 0 AND auid NOT IN (0, 4294967295) AND exe NOT NULL
), granted AS MATERIALIZED (
    SELECT login, min(id) AS since FROM logins JOIN audit_events USING (id)
    WHERE success AND type IN ('USER_START', 'USER_CMD', 'CRED_ACQ', 'CRED_REFR')
        AND system_program IN ('sudo', 'su', 'doas', 'pkexec')
    GROUP BY login
), opened AS MATERIALIZED (
    -- Before it opens a session, PAM may run scripts as root, such as those for the message of the day.
    SELECT login, min(id) AS opening FROM logins JOIN audit_events USING (id)
    WHERE success AND type = 'USER_START' AND system_program IN ('sshd', 'login') GROUP BY login
)
SELECT min(time) AS time, source, number AS record, auid, exe, command AS detail, node
FROM root LEFT JOIN granted USING (login) LEFT JOIN opened USING (login)
WHERE NOT is_meant AND (since IS NULL OR id < since) AND (opening IS NULL OR id > opening)
GROUP BY login, pid, exe ORDER BY time;

-- a login user loaded a kernel module
SELECT time, source, number AS record, auid, exe, command AS detail, node FROM audit_events
WHERE auid <> 4294967295 AND id IN (SELECT event FROM audit_records WHERE type = 'KERN_MODULE');

-- a login user deleted or replaced a log
SELECT time, source, number AS record, auid, exe, command AS detail, node FROM audit_events
WHERE auid <> 4294967295 AND success AND id IN (SELECT event FROM audit_paths
    WHERE nametype = 'DELETE' AND (path = '/var/log' OR path GLOB '/var/log/*'))
    AND coalesce(system_program, '') NOT IN ('logrotate', 'auditd');

-- ten or more logins failed from one address in an hour
SELECT min(time) AS time, source, number AS record, auid, exe,
    count(*) || ' failures from ' || coalesce(fields ->> 'addr', 'this host') AS detail, node
FROM audit_events WHERE type = 'USER_AUTH' AND NOT success
GROUP BY node, source, carrier, fields ->> 'addr', substr(time, 1, 13) HAVING count(*) >= 10;

-- a source was removed from the node's configuration
SELECT time, source, number AS record, NULL AS auid, NULL AS exe, text ->> 'source' AS detail, node FROM node_events
WHERE event = 'source' AND json_array_length(text, '$.inputs') = 0;
