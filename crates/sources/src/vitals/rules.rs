//! The `[vital-signs]` table of `config.toml`.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use custos_audit_log::RECORD_MARKS;
use custos_host::cli::text;
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::Symptom;

const MAX_ENTRIES: usize = 256;
const MAX_COMPILED_BYTES: usize = 4 << 20;
const MAX_FAILURES: usize = 1000;
const MAX_WINDOW: Duration = Duration::from_secs(86_400);
/// A peer takes no more invitations than this from one node.
const MAX_PER_SECOND: u32 = 10;

/// What the kernel, PAM and sshd write to syslog and the journal. One failed login gives one of these lines.
const TEXTS: [(&str, Option<Sign>); 9] = [
    ("loading out-of-tree module", Some(Sign::ModuleLoad)),
    ("module verification failed", Some(Sign::ModuleLoad)),
    ("(su:session): session opened for user root", Some(Sign::RootGain)),
    ("(su-l:session): session opened for user root", Some(Sign::RootGain)),
    ("(sudo:session): session opened for user root", Some(Sign::RootGain)),
    ("(sudo-i:session): session opened for user root", Some(Sign::RootGain)),
    ("(sshd:session): session opened for user root", Some(Sign::RootGain)),
    ("(login:session): session opened for user root", Some(Sign::RootGain)),
    (":auth): authentication failure;", None),
];

static ANY_TEXT: LazyLock<Option<Regex>> = LazyLock::new(|| any_of(TEXTS.map(|(text, _)| text)));
static ANY_TEXT_OR_RECORD: LazyLock<Option<Regex>> =
    LazyLock::new(|| any_of(TEXTS.map(|(text, _)| text).into_iter().chain(RECORD_MARKS)));

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
pub enum Sign {
    AuditConfig,
    ModuleLoad,
    RootGain,
    FailedLogins,
    /// One of the operator's audit keys.
    Key,
    /// One of the operator's patterns.
    Pattern,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Table")]
pub struct Rules {
    /// How often each sign may have peers invited.
    pub per_second: u32,
    signs: BTreeSet<Sign>,
    pub(super) keys: BTreeSet<Vec<u8>>,
    patterns: Option<Regex>,
    pub(super) failures: usize,
    pub(super) failures_within: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table, [vital-signs]")]
struct Table {
    signs: Option<BTreeSet<Sign>>,
    #[serde(default)]
    keys: Vec<String>,
    #[serde(default)]
    patterns: Vec<String>,
    failed_logins: Option<usize>,
    failed_logins_within: Option<String>,
    per_second: Option<u32>,
}

impl Sign {
    pub const ALL: [Self; 6] =
        [Self::AuditConfig, Self::ModuleLoad, Self::RootGain, Self::FailedLogins, Self::Key, Self::Pattern];

    pub fn name(self) -> &'static str {
        match self {
            Self::AuditConfig => "audit-config",
            Self::ModuleLoad => "module-load",
            Self::RootGain => "root-gain",
            Self::FailedLogins => "failed-logins",
            Self::Key => "key",
            Self::Pattern => "pattern",
        }
    }
}

impl From<Sign> for &str {
    fn from(sign: Sign) -> Self {
        sign.name()
    }
}

impl TryFrom<String> for Sign {
    type Error = String;

    fn try_from(typed: String) -> Result<Self, String> {
        let sign = Self::ALL.into_iter().find(|sign| sign.name().eq_ignore_ascii_case(typed.trim()));
        sign.ok_or_else(|| format!("{typed:?} is no vital sign; there are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Rules {
    /// Those that can be sighted.
    pub fn signs(&self) -> impl Iterator<Item = Sign> {
        self.signs.iter().copied()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.signs.is_empty()
    }

    pub(super) fn has(&self, sign: Sign) -> bool {
        self.signs.contains(&sign)
    }

    pub(super) fn matches(&self, record: &[u8]) -> bool {
        self.patterns.as_ref().is_some_and(|patterns| patterns.is_match(record.strip_suffix(b"\n").unwrap_or(record)))
    }

    pub(super) fn text_symptom(&self, record: &[u8]) -> Option<Symptom> {
        let found = ANY_TEXT.as_ref()?.find(record)?.as_bytes();
        let (_, sign) = TEXTS.iter().find(|(text, _)| text.as_bytes() == found)?;
        Some(sign.map_or(Symptom::FailedLogin, Symptom::Sign))
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            per_second: 4,
            signs: [Sign::AuditConfig, Sign::ModuleLoad, Sign::RootGain, Sign::FailedLogins].into(),
            keys: BTreeSet::new(),
            patterns: None,
            failures: 5,
            failures_within: Duration::from_secs(60),
        }
    }
}

impl TryFrom<Table> for Rules {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        table.into_rules().map_err(|error| format!("{error:#}"))
    }
}

impl Table {
    fn into_rules(self) -> Result<Rules> {
        let usual = Rules::default();
        ensure!(
            self.keys.len().max(self.patterns.len()) <= MAX_ENTRIES,
            "there may be {MAX_ENTRIES} keys and as many patterns; join some patterns with `|`"
        );
        let keys = BTreeSet::from_iter(self.keys.iter().map(|key| key.trim().as_bytes().to_vec()));
        let is_word = |key: &Vec<u8>| !key.is_empty() && !key.iter().any(u8::is_ascii_whitespace);
        ensure!(
            keys.iter().all(is_word),
            "a key is empty or has a space; write only what follows -k, each in quotes of its own"
        );
        let mut signs = self.signs.unwrap_or(usual.signs);
        for (sign, is_given) in [(Sign::Key, !keys.is_empty()), (Sign::Pattern, !self.patterns.is_empty())] {
            let _ = if is_given { signs.insert(sign) } else { signs.remove(&sign) };
        }
        let within = self.failed_logins_within.as_deref().map(text::parse_duration).transpose();
        let rules = Rules {
            per_second: self.per_second.unwrap_or(usual.per_second),
            signs,
            keys,
            patterns: (!self.patterns.is_empty()).then(|| join(&self.patterns)).transpose()?,
            failures: self.failed_logins.unwrap_or(usual.failures),
            failures_within: within.context("`failed-logins-within`")?.unwrap_or(usual.failures_within),
        };
        ensure!((1..=MAX_PER_SECOND).contains(&rules.per_second), "`per-second` is from 1 to {MAX_PER_SECOND}");
        ensure!((1..=MAX_FAILURES).contains(&rules.failures), "`failed-logins` is from 1 to {MAX_FAILURES}");
        ensure!(rules.failures_within <= MAX_WINDOW, "`failed-logins-within` is at most 24h");
        Ok(rules)
    }
}

/// One pass over a line rules out both the texts and an audit record inside it.
pub(super) fn may_show_a_sign(line: &[u8]) -> bool {
    ANY_TEXT_OR_RECORD.as_ref().is_some_and(|words| words.is_match(line))
}

fn any_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Option<Regex> {
    Regex::new(&Vec::from_iter(texts.into_iter().map(regex::escape)).join("|")).ok()
}

fn join(patterns: &[String]) -> Result<Regex> {
    for pattern in patterns {
        ensure!(
            !pattern.contains('\x08'),
            "in double quotes, \\b is a backspace; put the pattern {pattern:?} in single quotes"
        );
        let alone = compile(pattern).with_context(|| format!("the pattern {pattern:?} is not valid"))?;
        ensure!(!alone.is_match(b""), "the pattern {pattern:?} matches the empty text, and so nearly every record");
    }
    compile(&Vec::from_iter(patterns.iter().map(|pattern| format!("(?:{pattern})"))).join("|"))
}

/// Records are bytes, and a journal entry has many lines.
fn compile(pattern: &str) -> Result<Regex> {
    let mut builder = RegexBuilder::new(pattern);
    builder.unicode(false).multi_line(true).crlf(true).size_limit(MAX_COMPILED_BYTES).build().map_err(|error| {
        match error {
            regex::Error::CompiledTooBig(_) => anyhow!("the patterns are too large; use smaller counts in {{…}}"),
            error => {
                let reason = error.to_string();
                let reason = reason.lines().last().unwrap_or_default().trim_start_matches("error: ");
                anyhow!("{reason}; it is a regular expression, in which a plain ( [ * + or ? needs a \\ before it")
            }
        }
    })
}
