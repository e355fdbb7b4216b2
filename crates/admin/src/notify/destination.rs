//! The ways in which a notice leaves the collector.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::net::{TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::Address;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use ureq::http::{HeaderMap, Uri};

use crate::notify::notice::Notice;
use crate::notify::webhook;

const PATIENCE: Duration = Duration::from_secs(30);
const ALERTMANAGER_PATH: &str = "/api/v2/alerts";
/// The facility `authpriv`, with the severity `warning` or `notice`.
const PRIORITIES: [u8; 2] = [10 * 8 + 4, 10 * 8 + 5];

#[derive(Deserialize)]
#[serde(try_from = "Table")]
pub(crate) enum Destination {
    Webhook(Uri, HeaderMap),
    Alertmanager(Uri, HeaderMap),
    LocalSyslog(PathBuf),
    UdpSyslog(Address),
    TcpSyslog(Address),
    Command(String, Vec<String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [notify.chat]")]
struct Table {
    webhook: Option<String>,
    alertmanager: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    syslog: Option<String>,
    command: Option<Vec<String>>,
}

impl TryFrom<Table> for Destination {
    type Error = anyhow::Error;

    fn try_from(Table { webhook, alertmanager, headers, syslog, command }: Table) -> Result<Self> {
        let is_posted = webhook.is_some() || alertmanager.is_some();
        ensure!(headers.is_empty() || is_posted, "`headers` goes with `webhook` or `alertmanager` only");
        match (webhook, alertmanager, syslog, command) {
            (Some(url), None, None, None) => Ok(Self::Webhook(parse_url("webhook", &url)?, parse_headers(&headers)?)),
            (None, Some(url), None, None) => {
                let url = custos_web::with_path(&parse_url("alertmanager", &url)?, ALERTMANAGER_PATH)?;
                Ok(Self::Alertmanager(url, parse_headers(&headers)?))
            }
            (None, None, Some(to), None) => match to.trim().split_once("://") {
                Some((scheme, address)) if scheme.eq_ignore_ascii_case("udp") => Ok(Self::UdpSyslog(address.parse()?)),
                Some((scheme, address)) if scheme.eq_ignore_ascii_case("tcp") => Ok(Self::TcpSyslog(address.parse()?)),
                None if to.trim().starts_with('/') => Ok(Self::LocalSyslog(to.trim().into())),
                _ => bail!("`syslog` is a socket such as \"/dev/log\", \"tcp://host:514\" or \"udp://host:514\""),
            },
            (None, None, None, Some(mut words)) if !words.is_empty() => Ok(Self::Command(words.remove(0), words)),
            _ => bail!(
                "give exactly one of `webhook`, `alertmanager`, `syslog` and `command`, the last as a list such as [\"/usr/local/bin/page\"]"
            ),
        }
    }
}

fn parse_url(key: &str, url: &str) -> Result<Uri> {
    custos_web::parse_url(url).ok().with_context(|| format!("`{key}` must be an http:// or https:// address"))
}

fn parse_headers(headers: &BTreeMap<String, String>) -> Result<HeaderMap> {
    let header = |(name, value): (&String, &String)| {
        custos_web::parse_header(name, value).with_context(|| format!("{name:?} is no valid header"))
    };
    headers.iter().map(header).collect()
}

impl Destination {
    /// Alertmanager forgets its alerts when it restarts, and expects them to be sent again and again.
    pub(crate) fn wants_reminders(&self) -> bool {
        matches!(self, Self::Alertmanager(..))
    }

    pub(crate) fn remind_of(&self, open: &[Notice]) -> Result<()> {
        let Self::Alertmanager(url, headers) = self else { return Ok(()) };
        let alerts = serde_json::Value::from_iter(open.iter().map(Notice::for_alertmanager));
        webhook::post(url, headers, &alerts.to_string(), PATIENCE)
    }

    /// No error names a webhook's address, which is often a secret.
    pub(crate) fn send(&self, notice: &Notice) -> Result<()> {
        let (json, priority) = (&notice.line(), PRIORITIES[usize::from(!notice.is_raised())]);
        let for_the_network = || {
            let (time, host) =
                (custos_host::cli::terminal::time(custos_host::now()), custos_host::cli::text::host_name());
            format!("<{priority}>1 {time} {host} custos - alert - {json}\n")
        };
        match self {
            Self::Webhook(url, headers) => webhook::post(url, headers, json, PATIENCE),
            Self::Alertmanager(..) => self.remind_of(std::slice::from_ref(notice)),
            Self::LocalSyslog(path) => {
                let socket = UnixDatagram::unbound()?;
                socket.set_write_timeout(Some(PATIENCE))?;
                let sent = socket.send_to(format!("<{priority}>custos: {json}").as_bytes(), path);
                sent.map(drop).with_context(|| format!("cannot write to {}", path.display()))
            }
            Self::UdpSyslog(address) => {
                let to = address.as_str().to_socket_addrs()?.next().context("its name has no address")?;
                let socket = UdpSocket::bind(if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
                Ok(socket.send_to(for_the_network().as_bytes(), to).map(drop)?)
            }
            Self::TcpSyslog(address) => {
                let mut tries = address.as_str().to_socket_addrs()?.map(|to| TcpStream::connect_timeout(&to, PATIENCE));
                let mut stream = tries.find_map(Result::ok).with_context(|| format!("cannot connect to {address}"))?;
                stream.set_write_timeout(Some(PATIENCE))?;
                Ok(stream.write_all(for_the_network().as_bytes())?)
            }
            Self::Command(program, arguments) => {
                run(Command::new(program).args(arguments), json).context(program.clone())
            }
        }
    }
}

fn run(command: &mut Command, json: &str) -> Result<()> {
    // Unlike a pipe, this cannot block on a command that does not read. Unlike a file, it needs no room on the disk.
    let mut input = std::fs::File::from(rustix::fs::memfd_create("notice", rustix::fs::MemfdFlags::CLOEXEC)?);
    writeln!(input, "{json}").and_then(|()| input.rewind())?;
    let mut child = command.env_remove("NOTIFY_SOCKET").stdin(input).stdout(Stdio::null()).process_group(0).spawn()?;
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => bail!("it ended with {status}"),
            None => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    child.wait()?;
    bail!("it did not end within {PATIENCE:?}")
}
