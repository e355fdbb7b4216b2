-- The indexes that the loading does not need. Sorting once at its end is faster than keeping them up.

CREATE INDEX _events_by_process ON _events (process);
CREATE INDEX _parts_by_event ON _parts (event);
CREATE INDEX _paths_by_event ON _paths (event);
CREATE INDEX _paths_changed ON _paths (trail, path, event) WHERE changes;
CREATE INDEX _paths_used ON _paths (trail, path, event) WHERE uses;
CREATE INDEX _sockets_by_event ON _sockets (event);
CREATE INDEX _processes_by_parent ON _processes (parent);
CREATE INDEX _processes_by_pid ON _processes (trail, pid);
CREATE INDEX _processes_by_session ON _processes (trail, boot, session);
CREATE INDEX _logins_by_session ON _logins (trail, boot, session) WHERE success;
CREATE INDEX _logins_by_time ON _logins (micros) WHERE success;
CREATE INDEX _logins_by_pid ON _logins (node, pid, rank, micros) WHERE success;
CREATE INDEX _logins_by_address ON _logins (node, address, micros);
CREATE INDEX _ssh_by_time ON _ssh (micros);
CREATE INDEX _ssh_by_address ON _ssh (address, micros);
