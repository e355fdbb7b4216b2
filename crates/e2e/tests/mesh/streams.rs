//! journald, auditd and syslog at their edges.
