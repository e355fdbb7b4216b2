//! What a program says in a line of syslog or an entry of the journal, and the logins among that.

use std::sync::LazyLock;

use anyhow::Result;
use custos_audit_log::logins::{Login, MESSAGE_MARKS};
use custos_audit_log::{Carrier, journal};
use custos_evidence::{Name, Timestamp};
use memchr::memmem::Finder;
use rusqlite::{Connection, params};

use crate::diff::syslog::Message;

static MARKS: LazyLock<[Finder<'static>; 3]> = LazyLock::new(|| MESSAGE_MARKS.map(Finder::new));

pub(crate) struct Speech {
    program: String,
    pub(crate) pid: Option<u32>,
    text: String,
    /// `None` if the line has no year or no zone.
    pub(crate) time: Option<Timestamp>,
    /// `Journal` where journald vouches for the program.
    carrier: Carrier,
}

pub(super) struct LoginRow {
    pub(super) record: i64,
    pub(super) node: Name,
    pub(super) time: Timestamp,
    /// `audit`, `journal` or `syslog`.
    pub(super) told_by: &'static str,
    pub(super) carrier: Carrier,
    pub(super) pid: Option<u32>,
    pub(super) login: Login,
}

impl Speech {
    pub(crate) fn read(line: &[u8]) -> Option<Self> {
        if journal::is_entry(line) { Self::in_entry(line) } else { Self::in_syslog(line) }
    }

    fn in_entry(entry: &[u8]) -> Option<Self> {
        let field = |name| journal::field(entry, name).map(String::from_utf8_lossy);
        let program = field("SYSLOG_IDENTIFIER").or_else(|| field("_COMM")).unwrap_or_default();
        let is_vouched_for = field("_UID").as_deref() == Some("0") && field("_COMM").as_ref() == Some(&program);
        Some(Self {
            pid: field("_PID").and_then(|pid| pid.parse().ok()),
            text: field("MESSAGE")?.into(),
            time: field("__REALTIME_TIMESTAMP").and_then(|micros| micros.parse().ok()).map(Timestamp),
            carrier: if is_vouched_for { Carrier::Journal } else { Carrier::Text },
            program: program.into(),
        })
    }

    fn in_syslog(line: &[u8]) -> Option<Self> {
        let message = Message::parse(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))?;
        let body = String::from_utf8_lossy(&message.body()).into_owned();
        let (tag, text) = body.split_once(' ')?;
        let tag = tag.trim_end_matches(':');
        let (program, pid) = tag.strip_suffix(']').and_then(|tag| tag.split_once('[')).unwrap_or((tag, ""));
        let time = message.time().and_then(|time| time.as_microsecond().try_into().ok()).map(Timestamp);
        Some(Self { program: program.into(), pid: pid.parse().ok(), text: text.into(), time, carrier: Carrier::Text })
    }
}

impl LoginRow {
    pub(super) fn in_line(record: i64, node: &Name, line: &[u8], arrival: Timestamp) -> Option<Self> {
        MARKS.iter().find_map(|mark| mark.find(line))?;
        let Speech { program, pid, text, time, carrier } = Speech::read(line)?;
        let (login, time) = (Login::in_message(&program, &text)?, time.unwrap_or(arrival));
        let told_by = if journal::is_entry(line) { "journal" } else { "syslog" };
        Some(Self { record, node: node.clone(), time, told_by, carrier, pid, login })
    }

    pub(super) fn insert(&self, database: &Connection) -> Result<()> {
        let Self { record, node, time, told_by, carrier, pid, login } = self;
        let Login { success, service, user, address, port, method, terminal } = login;
        let mut insert = database.prepare_cached(
            "INSERT INTO _logins VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL, NULL, NULL, NULL)",
        )?;
        let (node, time, carrier) = (node.as_str(), time.0.cast_signed(), carrier.name());
        let values =
            params![record, node, time, told_by, carrier, pid, success, service, user, address, port, method, terminal];
        Ok(insert.execute(values).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(line: &str) -> Option<String> {
        let row = LoginRow::in_line(1, &"n1".parse().unwrap(), line.as_bytes(), Timestamp(7))?;
        Some(format!("{} {} {:?} {} {}", row.told_by, row.carrier.name(), row.pid?, row.time.0, row.login.user?))
    }

    #[test]
    fn a_login_is_read_in_each_form_and_only_the_journal_vouches_for_one() {
        let message = "Accepted password for eve from 192.0.2.9 port 50 ssh2";
        assert_eq!(told(&format!("Jan  2 06:22:09 web-1 sshd[603]: {message}\r\n")).unwrap(), "syslog text 603 7 eve");
        assert_eq!(
            told(&format!("1970-01-01T01:00:02+01:00 web-1 sshd[603]: {message}")).unwrap(),
            "syslog text 603 2000000 eve"
        );
        assert_eq!(told(&format!("<38>1 - web-1 sshd-session 603 - - {message}")).unwrap(), "syslog text 603 7 eve");
        assert_eq!(told(&format!("Jan  2 06:22:09 web-1 nginx[5]: GET /sshd[603]: {message}")), None);
        let entry = |sender| {
            format!("__REALTIME_TIMESTAMP=9\nSYSLOG_IDENTIFIER=sshd\n_PID=603\n{sender}\nMESSAGE={message}\n\n")
        };
        assert_eq!(told(&entry("_UID=0\n_COMM=sshd")).unwrap(), "journal journal 603 9 eve");
        assert_eq!(told(&entry("_UID=1000\n_COMM=sshd")).unwrap(), "journal text 603 9 eve");
    }
}
