//! The `[sources]` tables of `config.toml`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use custos_evidence::Name;
use custos_host::cli::text;
use serde::{Deserialize, Serialize};

use crate::auditd::DEFAULT_SPOOL_BYTES;
use crate::capture::wire::DEFAULT_SOCKET;
use crate::gateway;

const MAX_SOURCES: usize = 32;
const MAX_PATTERNS: usize = 256;
const MIN_SPOOL_BYTES: u64 = 1 << 20;
/// What `sockaddr_un` holds.
const MAX_SOCKET_PATH_BYTES: usize = 107;

/// All of a node's sources, checked against each other.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Source>")]
pub struct Settings {
    pub sources: BTreeMap<Name, Vec<Input>>,
    spool_bytes: Option<u64>,
}

/// One thing to read. A syslog source has one for each socket, and every other source has one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Input {
    Auditd,
    Capture {
        socket: PathBuf,
    },
    #[serde(rename = "file")]
    Files(FileSettings),
    Gateway {
        socket: PathBuf,
        user: String,
    },
    Journald(JournalSettings),
    Syslog(Endpoint),
    Vm(VmSettings),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct VmSettings {
    pub(crate) memory: PathBuf,
    pub(crate) poll_us: u64,
    pub(crate) bytes_per_second: u64,
    /// Whether `custos-capture` has to be running in the guest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) capture: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FileSettings {
    pub(crate) paths: Vec<String>,
    pub(crate) exclude: Vec<String>,
    pub(crate) rotated_dir: Option<PathBuf>,
    pub(crate) from: Start,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct JournalSettings {
    pub(crate) directory: Option<PathBuf>,
    pub(crate) from: Start,
}

/// Where a source begins the first time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Start {
    Beginning,
    Now,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Endpoint {
    Udp(SocketAddr),
    Tcp(SocketAddr),
    Unix(PathBuf),
    UnixStream(PathBuf),
}

impl Settings {
    /// The source that would listen where the daemon itself does.
    pub fn rival_of(&self, listen: SocketAddr) -> Option<&Name> {
        let collides = |input: &Input| matches!(input, Input::Syslog(it) if it.collides_with(&Endpoint::Tcp(listen)));
        self.sources.iter().find(|(_, inputs)| inputs.iter().any(collides)).map(|(name, _)| name)
    }

    pub fn spool_bytes(&self) -> u64 {
        self.spool_bytes.unwrap_or(DEFAULT_SPOOL_BYTES)
    }
}

impl Input {
    /// The places in the file system that it names.
    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Self::Files(settings) => settings.paths.iter().map(Path::new).collect(),
            Self::Journald(settings) => settings.directory.as_deref().into_iter().collect(),
            Self::Syslog(Endpoint::Unix(path) | Endpoint::UnixStream(path)) => vec![path],
            Self::Capture { socket } | Self::Gateway { socket, .. } => vec![socket],
            Self::Vm(settings) => vec![&settings.memory],
            Self::Auditd | Self::Syslog(_) => Vec::new(),
        }
    }

    /// Whether its records tell of this host, and not of a VM or a sender on the network.
    pub fn is_of_this_host(&self) -> bool {
        !matches!(self, Self::Vm(_) | Self::Gateway { .. } | Self::Syslog(Endpoint::Udp(_) | Endpoint::Tcp(_)))
    }

    /// Whether what it gave can be read again after a crash.
    pub fn is_replayable(&self) -> bool {
        !matches!(self, Self::Syslog(_) | Self::Gateway { .. })
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auditd => f.write_str("auditd"),
            Self::Capture { socket } => write!(f, "custos-capture on {}", socket.display()),
            Self::Files(settings) => write!(f, "file {}", custos_host::cli::terminal::list(&settings.paths, 3)),
            Self::Gateway { socket, .. } => write!(f, "custos-gateway on {}", socket.display()),
            Self::Journald(JournalSettings { directory: Some(dir), .. }) => write!(f, "journald in {}", dir.display()),
            Self::Journald(_) => f.write_str("journald"),
            Self::Vm(settings) => write!(f, "a VM through {}", settings.memory.display()),
            Self::Syslog(endpoint) => write!(f, "syslog on {endpoint}"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(address) => write!(f, "UDP {address}"),
            Self::Tcp(address) => write!(f, "TCP {address}"),
            Self::Unix(path) | Self::UnixStream(path) => write!(f, "{}", path.display()),
        }
    }
}

impl Endpoint {
    fn collides_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Udp(one), Self::Udp(other)) | (Self::Tcp(one), Self::Tcp(other)) => {
                let covers =
                    |wide: &SocketAddr, it: &SocketAddr| wide.ip().is_unspecified() && (wide.is_ipv6() || it.is_ipv4());
                one.port() == other.port() && (one == other || covers(one, other) || covers(other, one))
            }
            (Self::Unix(one) | Self::UnixStream(one), Self::Unix(other) | Self::UnixStream(other)) => one == other,
            _ => false,
        }
    }
}

/// One table as it is written. With every key in one struct, the parser can point at the line that is wrong.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table such as [sources.audit]")]
struct Table {
    kind: String,
    spool_limit: Option<String>,
    paths: Option<Patterns>,
    exclude: Option<Patterns>,
    rotated_dir: Option<String>,
    directory: Option<String>,
    from: Option<String>,
    udp: Option<Listen>,
    tcp: Option<Listen>,
    unix: Option<String>,
    unix_stream: Option<String>,
    memory: Option<String>,
    poll: Option<String>,
    rate: Option<String>,
    capture: Option<bool>,
    socket: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "write a list of patterns, such as [\"/var/log/auth.log\"]")]
enum Patterns {
    List(Vec<String>),
    One(String),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "write an address and a port in quotes, such as \"127.0.0.1:5514\"")]
enum Listen {
    Text(String),
}

impl Patterns {
    fn into_list(self) -> Vec<String> {
        match self {
            Self::List(patterns) => patterns,
            Self::One(pattern) => vec![pattern],
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Table")]
struct Source {
    inputs: Vec<Input>,
    spool_bytes: Option<u64>,
}

impl TryFrom<Table> for Source {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        table.into_source().map_err(|error| format!("{error:#}"))
    }
}

impl Table {
    fn into_source(mut self) -> Result<Source> {
        let (kind, mut spool_bytes) = (self.kind.trim().to_lowercase(), None);
        let inputs = match kind.as_str() {
            "auditd" => {
                spool_bytes = self.spool_limit.take().as_deref().map(parse_spool_limit).transpose()?;
                vec![Input::Auditd]
            }
            "capture" => {
                let socket = self.socket.take().unwrap_or(DEFAULT_SOCKET.into());
                vec![Input::Capture { socket: socket_path("socket", socket)? }]
            }
            "file" => vec![Input::Files(self.take_files()?)],
            "gateway" => {
                let socket = socket_path("socket", self.socket.take().unwrap_or(gateway::DEFAULT_SOCKET.into()))?;
                let user = self.user.take().as_deref().unwrap_or(gateway::DEFAULT_USER).trim().into();
                vec![Input::Gateway { socket, user }]
            }
            "journald" => {
                let directory = self.directory.take().map(|dir| absolute("directory", &dir)).transpose()?;
                vec![Input::Journald(JournalSettings { directory, from: self.take_start()? })]
            }
            "syslog" => self.take_endpoints()?.into_iter().map(Input::Syslog).collect(),
            "vm" => vec![Input::Vm(self.take_vm()?)],
            _ => bail!(
                "{:?} is no kind of source; write auditd, capture, file, gateway, journald, syslog or vm",
                self.kind
            ),
        };
        let unused = [
            ("spool-limit", self.spool_limit.is_some()),
            ("paths", self.paths.is_some()),
            ("exclude", self.exclude.is_some()),
            ("rotated-dir", self.rotated_dir.is_some()),
            ("directory", self.directory.is_some()),
            ("from", self.from.is_some()),
            ("udp", self.udp.is_some()),
            ("tcp", self.tcp.is_some()),
            ("unix", self.unix.is_some()),
            ("unix-stream", self.unix_stream.is_some()),
            ("memory", self.memory.is_some()),
            ("poll", self.poll.is_some()),
            ("rate", self.rate.is_some()),
            ("capture", self.capture.is_some()),
            ("socket", self.socket.is_some()),
            ("user", self.user.is_some()),
        ];
        match unused.iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => {
                bail!("a source of kind {kind} has no key `{key}`; remove it, or give it a source of its own")
            }
            None => Ok(Source { inputs, spool_bytes }),
        }
    }

    fn take_files(&mut self) -> Result<FileSettings> {
        let paths = self.paths.take().map(Patterns::into_list).filter(|paths| !paths.is_empty());
        let paths = paths.context("a file source needs `paths`, such as paths = [\"/var/log/auth.log\"]")?;
        let exclude = self.exclude.take().map(Patterns::into_list).unwrap_or_default();
        ensure!(paths.len().max(exclude.len()) <= MAX_PATTERNS, "a list has at most {MAX_PATTERNS} patterns; use `*`");
        let paths = paths.iter().map(|path| parse_pattern(&absolute("paths", path)?.to_string_lossy()));
        Ok(FileSettings {
            paths: paths.collect::<Result<_>>()?,
            exclude: exclude.iter().map(|pattern| parse_pattern(pattern.trim())).collect::<Result<_>>()?,
            rotated_dir: self.rotated_dir.take().map(|dir| dir.trim().into()),
            from: self.take_start()?,
        })
    }

    fn take_vm(&mut self) -> Result<VmSettings> {
        let memory =
            self.memory.take().context("a vm source needs `memory`, the file behind the VM's ivshmem device")?;
        let poll_us = text::parse_duration(self.poll.take().as_deref().unwrap_or("1ms"))?.as_micros();
        ensure!((100..=1_000_000).contains(&poll_us), "`poll` is from 100us to 1s");
        let capture = self.capture.take().unwrap_or(false);
        let rate = self.rate.take().unwrap_or(if capture { "64MiB" } else { "4MiB" }.into());
        let rate = text::parse_size(rate.trim().trim_end_matches("/s")).filter(|rate| *rate >= 1 << 10);
        let bytes_per_second = rate.context("`rate` is the most in a second, from 1KiB, such as \"4MiB\"")?;
        Ok(VmSettings { memory: absolute("memory", &memory)?, poll_us: poll_us as u64, bytes_per_second, capture })
    }

    fn take_start(&mut self) -> Result<Start> {
        match self.from.take().map(|from| from.trim().to_lowercase()).as_deref() {
            None | Some("beginning") => Ok(Start::Beginning),
            Some("now") => Ok(Start::Now),
            Some(other) => bail!("`from` is \"beginning\" or \"now\", not {other:?}"),
        }
    }

    fn take_endpoints(&mut self) -> Result<Vec<Endpoint>> {
        let endpoints = [
            self.udp.take().map(|Listen::Text(address)| text::parse_listen(&address).map(Endpoint::Udp)),
            self.tcp.take().map(|Listen::Text(address)| text::parse_listen(&address).map(Endpoint::Tcp)),
            self.unix.take().map(|path| socket_path("unix", path).map(Endpoint::Unix)),
            self.unix_stream.take().map(|path| socket_path("unix-stream", path).map(Endpoint::UnixStream)),
        ];
        let endpoints = endpoints.into_iter().flatten().collect::<Result<Vec<_>>>()?;
        ensure!(!endpoints.is_empty(), "a syslog source needs `udp`, `tcp`, `unix` or `unix-stream`");
        Ok(endpoints)
    }
}

impl TryFrom<BTreeMap<String, Source>> for Settings {
    type Error = anyhow::Error;

    fn try_from(tables: BTreeMap<String, Source>) -> Result<Self> {
        ensure!(tables.len() <= MAX_SOURCES, "there are more than {MAX_SOURCES} sources; let one follow several paths");
        let (mut settings, mut taken) = (Self::default(), Vec::<(Name, Input)>::new());
        for (typed, Source { inputs, spool_bytes }) in tables {
            let name: Name = typed.parse()?;
            ensure!(!name.is_own_source(), "the source {name} is kept for the node's own events; choose another name");
            for input in &inputs {
                let rival = taken.iter().find(|(_, other)| match (input, other) {
                    (Input::Syslog(one), Input::Syslog(other)) => one.collides_with(other),
                    (Input::Vm(one), Input::Vm(other)) => one.memory == other.memory,
                    (Input::Gateway { socket: one, .. }, Input::Gateway { socket: other, .. }) => one == other,
                    _ => input == other,
                });
                if let Some((other, _)) = rival {
                    ensure!(
                        *other != name,
                        "the source {name} names one socket twice; give `unix` and `unix-stream` a path each"
                    );
                    bail!("the sources {other} and {name} both read {input}; remove one");
                }
                taken.push((name.clone(), input.clone()));
            }
            settings.spool_bytes = settings.spool_bytes.or(spool_bytes);
            let is_new = settings.sources.insert(name.clone(), inputs).is_none();
            ensure!(is_new, "two sources are called {name}, since letter case does not count; rename one");
        }
        Ok(settings)
    }
}

fn parse_spool_limit(text: &str) -> Result<u64> {
    let bytes = text::parse_size(text)
        .with_context(|| format!("`spool-limit` is a size with a unit, such as \"256MiB\", not {text:?}"))?;
    ensure!(bytes >= MIN_SPOOL_BYTES, "`spool-limit` must be at least 1MiB");
    Ok(bytes)
}

fn parse_pattern(pattern: &str) -> Result<String> {
    ensure!(!pattern.contains("**"), "{pattern:?} has `**`, which could search a whole disk; write `*` for each level");
    glob::Pattern::new(pattern)
        .map_err(|error| anyhow!("{pattern:?} is not a valid pattern: {}; write `[[]` for a plain `[`", error.msg))?;
    Ok(pattern.into())
}

/// One spelling for each path, since a file's position is kept under it.
fn absolute(key: &str, typed: &str) -> Result<PathBuf> {
    let path = Path::new(typed.trim());
    let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
    ensure!(is_plain, "{typed:?} in `{key}` must be a full path, which begins with / and has no `..`");
    Ok(path.components().collect())
}

fn socket_path(key: &str, typed: String) -> Result<PathBuf> {
    let path = absolute(key, &typed)?;
    let fits = path.as_os_str().len() <= MAX_SOCKET_PATH_BYTES;
    ensure!(fits, "`{key}` is over the {MAX_SOCKET_PATH_BYTES} bytes that a socket's path may have");
    Ok(path)
}
