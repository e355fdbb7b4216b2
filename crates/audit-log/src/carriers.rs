//! Records inside other lines: those of syslog, of the kernel's log and of the journal.
//!
//! A record counts only if it is the line's whole message. Otherwise a stranger could write one with a user name that
//! sshd logs, or a path that a web server does.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};
use regex::bytes::Regex;

use crate::record::split_at_type;
use crate::{Record, journal, split_at_byte, types};

/// Every line in which [`Record::find`] finds a record has one of these. A caller that searches lines for words of its
/// own can look for them in the same pass.
pub const RECORD_MARKS: [&str; 2] = ["audit(", "_AUDIT_ID="];

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const MAX_HEADER_BYTES: usize = 2048;

/// All that may stand before a record.
const HEADER_PATTERN: &str = r"(?x-u) ^
    (?: <\d{1,3}> )?
    (?:
        # RFC 5424: version, time, host, program, process, message id and structured data
        1 \x20 \S+ \x20 (?<host>\S+) (?: \x20 \S+ ){3} \x20 (?: - | (?: \[ (?: [^\]\\] | \\. )* \] )+ ) \x20+
        (?: \xef\xbb\xbf )?
    |   # RFC 3164, a syslog daemon's file, or journalctl: a time, a host, and a tag with or without its colon
        (?:
            (?: [A-Z][a-z]{2} \x20+ \d{1,2} \x20 (?: \d{4} \x20 )? | \d{4}-\d\d-\d\d [T\x20] ) \d\d:\d\d:\d\d \S*
        |   [A-Z][a-z]{2} \x20 \d{4}-\d\d-\d\d \x20 \d\d:\d\d:\d\d \x20 \S+
        |   \d+\.\d+
        |   \[ [\x20\d.]+ \]
        ) \x20+
        (?: (?<bsd_host> \S*[^\s:] ) \x20+ )?
        (?: [a-z\d]+\.[a-z]+ \x20 )?    # BusyBox adds the facility and the priority
        (?: [^\s:]+ (?: :\x20* | \x20+ ) )?
    |   [^\s:]+ :\x20*                  # a tag alone
    |   [a-z]+ \x20* : [a-z]+ \x20* :\x20   # dmesg --decode
    |   \d+,\d+,\d+,[^\s;]*;            # /dev/kmsg
    |   MESSAGE=                        # a line of an exported journal
    )?
    # What the kernel's log adds
    (?: kernel:\x20 )? (?: \[ [\w\x20.,:+-]+ \] ){0,2} \x20* (?: audit:\x20 )?
$";

static HEADER: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(HEADER_PATTERN).ok());
static AUDIT: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("audit"));

/// How a record came, which says who could have written it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Carrier {
    /// It is a line of its own, as auditd writes them.
    None,
    /// journald had it from the kernel's audit socket, and says so in a field that no program can set.
    Journal,
    /// It is the message of another log's line. Whoever may log there can write one.
    Text,
}

impl Carrier {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Journal => "journal",
            Self::Text => "text",
        }
    }
}

impl<'a> Record<'a> {
    /// Takes a line of auditd's, or a line or journal entry whose message is a record.
    #[inline]
    pub fn find(line: &'a [u8]) -> Option<Self> {
        Self::parse(line).or_else(|| Self::find_inside(line))
    }

    /// The host that wrote it, by its `node=` or else by the line that carries it. Empty if neither says.
    pub fn host(&self) -> &'a [u8] {
        if !self.node.is_empty() || self.carrier == Carrier::None {
            return self.node;
        }
        if journal::is_entry(self.envelope) {
            return journal::field(self.envelope, "_HOSTNAME").unwrap_or_default();
        }
        let header = HEADER.as_ref().and_then(|header| header.captures(self.envelope));
        let host = header.and_then(|header| header.name("host").or_else(|| header.name("bsd_host")));
        host.map(|host| host.as_bytes()).filter(|host| *host != b"-").unwrap_or_default()
    }

    /// Whether a further record has run into this one, as when a line's end is lost. Its fields then pass for ours.
    pub fn hides_another(&self) -> bool {
        let own_words = memmem::find(self.body, b" msg='").unwrap_or(self.body.len());
        let next_line = memchr::memchr(b'\n', self.body).unwrap_or(self.body.len());
        [&self.body[..own_words], &self.body[next_line..]].iter().any(|it| memmem::find(it, b" msg=audit(").is_some())
    }

    fn find_inside(line: &'a [u8]) -> Option<Self> {
        // Nearly all other text ends here.
        AUDIT.find(line)?;
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii_start();
        if !journal::is_entry(line) {
            return Self::parse(line).or_else(|| Self::after_header(line));
        }
        journal::record_of_kernel(line).or_else(|| {
            let record = Self::after_header(journal::field(line, "MESSAGE")?)?;
            Some(Self { envelope: line, ..record })
        })
    }

    fn after_header(line: &'a [u8]) -> Option<Self> {
        let near = &line[..line.len().min(MAX_HEADER_BYTES)];
        // A header's structured data may have such words of its own.
        let mut equals = memchr::memchr_iter(b'=', near);
        let (start, record) = equals.find_map(|at| {
            let start = at.checked_sub("type".len())?;
            Some((start, Self::parse(&line[start..])?))
        })?;
        let envelope = &line[..start];
        HEADER.as_ref()?.is_match(envelope).then_some(Self { carrier: Carrier::Text, envelope, ..record })
    }
}

/// Whether a line that [`Record::find`] refuses may still tell of an audit event: one that is damaged, wrapped in JSON,
/// rewritten by `ausearch -i`, printed by journalctl without its stamp, or in the middle of another message.
pub fn looks_like_audit(line: &[u8]) -> bool {
    let has = |text: &str| memmem::find(line, text.as_bytes()).is_some();
    let begins_as_record =
        split_at_type(line).and_then(|(_, typed)| split_at_byte(typed, b' ')).is_some_and(|(kind, _)| {
            kind.starts_with(b"UNKNOWN[")
                || str::from_utf8(kind).is_ok_and(|kind| types::is_known(types::name(kind).as_bytes()))
        });
    let goes_on_as_record = |at: usize| match &line[at + "audit".len()..] {
        [b'(', b'0'..=b'9', ..] => true,
        tagged @ [b':' | b'[', ..] => {
            tagged[..tagged.len().min(64)].split(|byte| *byte == b' ').nth(1).is_some_and(types::is_known)
        }
        _ => false,
    };
    begins_as_record
        || has("msg=audit(")
        || has("_AUDIT_TYPE=")
        || has("\"_AUDIT_TYPE\"")
        || AUDIT.find_iter(line).any(goes_on_as_record)
}
