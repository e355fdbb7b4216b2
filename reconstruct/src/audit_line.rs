//! What `diff` needs to know of a line of auditd's.

use custos_audit_log::Record;
use custos_evidence::Timestamp;

pub(crate) struct AuditLine<'a> {
    pub(crate) kind: &'a str,
    pub(crate) time: Timestamp,
    pub(crate) serial: u32,
    record: Record<'a>,
}

impl<'a> AuditLine<'a> {
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        let record = Record::parse(line)?;
        Some(Self { kind: record.kind, time: Timestamp(record.stamp.micros), serial: record.stamp.serial, record })
    }

    pub(crate) fn is_end_of_event(&self) -> bool {
        self.record.is_end_of_event()
    }
}
