//! Logins, as audit records tell of them, and as sshd and `login` do in their own words.

use std::net::IpAddr;
use std::sync::LazyLock;

use regex::Regex;

use crate::event::Value;
use crate::{Record, program};

/// They open a PAM session too, but for someone who has logged in already.
const CHANGERS_OF_USER: [&str; 6] = ["sudo", "su", "doas", "pkexec", "runuser", "ksu"];
const MAX_MESSAGE_BYTES: usize = 4096;

/// A stranger chooses the name that fails, so there the last address counts. After a good name comes a certificate's
/// id, which a stranger may have chosen too, so there the first one does.
const MESSAGE_PATTERNS: [&str; 3] = [
    r"^Accepted (?<method>\S+) for (?<user>\S+) from (?<address>\S+) port (?<port>\d+)(?: |$)",
    r"^(?<failed>Failed) (?<method>\S+) for (?:invalid user )?(?<user>.*) from (?<address>\S+) port (?<port>\d+)(?: |$)",
    r"^pam_unix\(login:session\): session opened for user (?<user>[^\s(]+)",
];
static MESSAGES: LazyLock<Vec<Regex>> =
    LazyLock::new(|| MESSAGE_PATTERNS.iter().filter_map(|pattern| Regex::new(pattern).ok()).collect());

/// Every line in which [`Login::in_message`] finds a login has one of these.
pub const MESSAGE_MARKS: [&str; 3] = ["Accepted ", "Failed ", "(login:session)"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub success: bool,
    /// The program that let the user in, such as `sshd`, `login` or `cron`.
    pub service: Option<String>,
    pub user: Option<String>,
    pub address: Option<String>,
    pub port: Option<u16>,
    /// Such as `password` or `publickey`.
    pub method: Option<String>,
    pub terminal: Option<String>,
}

/// What a program tells the audit log of a session.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    /// One that succeeds may be told twice: by PAM, and then by the program if it gives a terminal.
    Login(Box<Login>),
    Logout,
}

impl Notice {
    pub(crate) fn read(record: &Record<'_>) -> Option<Self> {
        if !matches!(record.kind, "USER_START" | "USER_LOGIN" | "USER_END") {
            return None;
        }
        let text = |name| Some(String::from_utf8_lossy(&record.field(name)?.text()?).into_owned());
        let exe = record.field("exe").map(|field| Value::of(&field)).unwrap_or_default();
        let service = exe.text().map(|exe| program(exe.as_bytes()).unwrap_or(exe));
        let success = record.succeeded() == Some(true);
        match record.kind {
            _ if service.is_some_and(|service| CHANGERS_OF_USER.contains(&service)) => None,
            "USER_END" => Some(Self::Logout),
            _ => Some(Self::Login(Box::new(Login {
                success,
                service: service.map(Into::into),
                user: text("acct").or_else(|| text("ID")),
                address: text("addr").map(|address| usual_address(&address)),
                terminal: text("terminal"),
                ..Login::default()
            }))),
        }
    }
}

impl Login {
    /// `program` is who logged the message, by the line's tag or the journal's word.
    pub fn in_message(program: &str, message: &str) -> Option<Self> {
        let (service, patterns) = match program {
            _ if message.len() > MAX_MESSAGE_BYTES => return None,
            "sshd" | "sshd-session" | "sshd-auth" => ("sshd", MESSAGES.get(..2)?),
            "login" => ("login", MESSAGES.get(2..)?),
            _ => return None,
        };
        let found = patterns.iter().find_map(|pattern| pattern.captures(message.trim_end()))?;
        let text = |name| found.name(name).map(|it| it.as_str());
        Some(Self {
            success: text("failed").is_none(),
            service: Some(service.into()),
            user: text("user").map(Into::into),
            address: text("address").map(usual_address),
            port: text("port").and_then(|port| port.parse().ok()),
            method: text("method").map(Into::into),
            terminal: None,
        })
    }
}

/// An IPv4 address is the same inside an IPv6 one.
pub fn usual_address(address: &str) -> String {
    address.parse::<IpAddr>().map_or(address.into(), |address| address.to_canonical().to_string())
}
