//! The three ways in which a notice leaves the collector.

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
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use crate::notify::webhook;

const PATIENCE: Duration = Duration::from_secs(30);
/// The facility `authpriv`, with the severity `warning` or `notice`.
const PRIORITIES: [u8; 2] = [10 * 8 + 4, 10 * 8 + 5];

#[derive(Deserialize)]
#[serde(try_from = "Table")]
pub(crate) enum Destination {
    Webhook(Uri, HeaderMap),
    LocalSyslog(PathBuf),
    UdpSyslog(Address),
    TcpSyslog(Address),
    Command(String, Vec<String>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [notify.chat]")]
struct Table {
    webhook: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    syslog: Option<String>,
    command: Option<Vec<String>>,
}

impl TryFrom<Table> for Destination {
    type Error = anyhow::Error;

    fn try_from(Table { webhook, headers, syslog, command }: Table) -> Result<Self> {
        ensure!(headers.is_empty() || webhook.is_some(), "`headers` goes with `webhook` only");
        match (webhook, syslog, command) {
            (Some(url), None, None) => {
                let is_web = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some();
                let url = url
                    .trim()
                    .parse()
                    .ok()
                    .filter(is_web)
                    .context("`webhook` must be an http:// or https:// address")?;
                let header = |(name, value): (&String, &String)| {
                    name.trim()
                        .parse::<HeaderName>()
                        .ok()
                        .zip(value.trim().parse::<HeaderValue>().ok())
                        .with_context(|| format!("{name:?} is no valid header"))
                };
                let headers = headers.iter().map(header).collect::<Result<HeaderMap>>()?;
                Ok(Self::Webhook(url, headers))
            }
            (None, Some(to), None) => match to.trim().split_once("://") {
                Some((scheme, address)) if scheme.eq_ignore_ascii_case("udp") => Ok(Self::UdpSyslog(address.parse()?)),
                Some((scheme, address)) if scheme.eq_ignore_ascii_case("tcp") => Ok(Self::TcpSyslog(address.parse()?)),
                None if to.trim().starts_with('/') => Ok(Self::LocalSyslog(to.trim().into())),
                _ => bail!("`syslog` is a socket such as \"/dev/log\", \"tcp://host:514\" or \"udp://host:514\""),
            },
            (None, None, Some(mut words)) if !words.is_empty() => Ok(Self::Command(words.remove(0), words)),
            _ => bail!(
                "give exactly one of `webhook`, `syslog` and `command`, the last as a list such as [\"/usr/local/bin/page\"]"
            ),
        }
    }
}

impl Destination {
    /// `json` is one line. No error names the webhook's address, which is often a secret.
    pub(crate) fn send(&self, json: &str, is_raised: bool) -> Result<()> {
        let priority = PRIORITIES[usize::from(!is_raised)];
        let for_the_network = || {
            let (time, host) =
                (custos_host::cli::terminal::time(custos_host::now()), custos_host::cli::text::host_name());
            format!("<{priority}>1 {time} {host} custos - alert - {json}\n")
        };
        match self {
            Self::Webhook(url, headers) => webhook::post(url, headers, json, PATIENCE),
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
