//! `capture.toml`.

mod calls;
mod filters;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(crate) use calls::{Calls, number_of};
use custos_host::cli::text;
use custos_sources::capture::wire::DEFAULT_SOCKET;
use filters::FilterTable;
pub(crate) use filters::{Filter, Pattern, RULE_BYTES};
use serde::Deserialize;

const DEFAULT_FILE: &str = "/etc/custos/capture.toml";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Config {
    pub(crate) calls: Calls,
    /// `calls` are among them.
    pub(crate) calls_after_a_sign: Option<Calls>,
    pub(crate) quiet: Duration,
    pub(crate) logs: Vec<Pattern>,
    pub(crate) network: bool,
    pub(crate) ignore: Filter,
    pub(crate) only: Filter,
    pub(crate) buffer_bytes: u32,
    /// How long events may gather on a busy host.
    pub(crate) gather: Duration,
    pub(crate) destination: Destination,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Node { socket: PathBuf, user: String },
    Host { memory: PathBuf },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Table {
    #[serde(rename = "version", deserialize_with = "text::version_one")]
    _version: u32,
    calls: Option<List>,
    calls_after_a_sign: Option<List>,
    quiet: Option<String>,
    logs: List,
    network: Option<bool>,
    buffer: Option<String>,
    gather: Option<String>,
    socket: Option<String>,
    node_user: Option<String>,
    vm_memory: Option<String>,
    ignore: FilterTable,
    only: FilterTable,
}

#[derive(Default, Deserialize)]
#[serde(from = "TypedList")]
struct List(Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "write a list in brackets, with each entry in quotes")]
enum TypedList {
    Several(Vec<Entry>),
    One(Entry),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Entry {
    Text(String),
    Number(u32),
}

impl From<TypedList> for List {
    fn from(typed: TypedList) -> Self {
        let entries = match typed {
            TypedList::Several(entries) => entries,
            TypedList::One(entry) => vec![entry],
        };
        let as_text = |entry| match entry {
            Entry::Text(text) => text,
            Entry::Number(number) => number.to_string(),
        };
        Self(entries.into_iter().map(as_text).collect())
    }
}

impl Config {
    pub(crate) fn read(chosen: Option<&Path>) -> Result<Self> {
        let path = chosen.unwrap_or(Path::new(DEFAULT_FILE));
        let is_absent = chosen.is_none() && path.try_exists().is_ok_and(|exists| !exists);
        let table: Table = if is_absent { Table::default() } else { text::read_toml(path)? };
        table.into_config().with_context(|| format!("{} is not valid", path.display()))
    }
}

impl Table {
    fn into_config(self) -> Result<Config> {
        let calls = Calls::parse(&self.calls.map_or(vec!["paper".into()], |list| list.0))?;
        let added = self.calls_after_a_sign.map(|list| Calls::parse(&list.0)).transpose()?;
        let quiet = text::parse_duration(self.quiet.as_deref().unwrap_or("5m")).context("`quiet`")?;
        ensure!((1..=86_400).contains(&quiet.as_secs()), "`quiet` is from 1s to 24h");
        let gather = text::parse_duration(self.gather.as_deref().unwrap_or("250us")).context("`gather`")?;
        ensure!((50..=100_000).contains(&gather.as_micros()), "`gather` is from 50us to 100ms");
        let buffer = text::parse_size(self.buffer.as_deref().unwrap_or("16MiB"));
        let buffer = buffer.filter(|bytes| bytes.is_power_of_two() && (4 << 20..=1 << 30).contains(bytes));
        let buffer = buffer.context("`buffer` is a power of two from 4MiB to 1GiB, such as \"64MiB\"")?;
        let (ignore, only) = (self.ignore.into_filter("ignore")?, self.only.into_filter("only")?);
        ensure!(ignore.users.is_empty() || only.users.is_empty(), "give `users` under [ignore] or [only], not both");
        for (ignored, wanted) in [(&ignore.paths, &only.paths), (&ignore.cgroups, &only.cgroups)] {
            if let Some(both) = ignored.iter().find(|pattern| wanted.contains(pattern)) {
                anyhow::bail!("{both} is under both [ignore] and [only]; keep one");
            }
        }
        let destination = match self.vm_memory {
            Some(memory) => {
                let needs_node = self.socket.is_some() || self.node_user.is_some() || added.is_some();
                ensure!(
                    !needs_node,
                    "`socket`, `node-user` and `calls-after-a-sign` need a node here; remove them, or `vm-memory`"
                );
                Destination::Host { memory: memory.trim().into() }
            }
            None => Destination::Node {
                socket: self.socket.as_deref().unwrap_or(DEFAULT_SOCKET).trim().into(),
                user: self.node_user.as_deref().unwrap_or("custos").trim().into(),
            },
        };
        Ok(Config {
            calls_after_a_sign: added.map(|added| added.joined_with(&calls)),
            calls,
            quiet,
            logs: Pattern::parse_all("logs", &self.logs.0)?,
            network: self.network.unwrap_or(true),
            ignore,
            only,
            buffer_bytes: buffer as u32,
            gather,
            destination,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Config> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Config::read(Some(file.path()))
    }

    #[test]
    fn a_file_as_people_type_it_gives_the_same_settings() {
        let clean = "calls = ['trace']\nlogs = ['/var/log/app']\n[ignore]\nusers = ['root']\ncgroups = ['/a.slice']\n";
        let typed = "\u{feff}calls = ' TRACE '\r\nlogs = '/var//log/app/ '\r\n[ignore]\r\nusers = [0]\r\n\
                     cgroups = '/sys/fs/cgroup/a.slice'";
        assert_eq!(read(typed).unwrap(), read(clean).unwrap());
        assert_eq!(read(include_str!("../../../../deploy/capture.toml")).unwrap(), read("").unwrap());
    }

    #[test]
    fn each_mistake_is_named_with_its_cure() {
        for (text, words) in [
            ("version = 2", "upgrade Custos"),
            ("logs = ['var/log']", "begins with /"),
            ("logs = ['/var/log/*.log']", "only wildcard"),
            (&format!("logs = ['/{}']", "x".repeat(300)), "shorter than 256"),
            ("buffer = '10MiB'", "power of two"),
            ("gather = '1s'", "from 50us"),
            ("[only]\nusers = ['nobody-has-this-name']", "write the number"),
            ("[only]\npaths = ['/a']\n[ignore]\npaths = ['/a/']", "keep one"),
            ("[only]\nusers = [1]\n[ignore]\nusers = [2]", "not both"),
            ("version = 1\n[only]\nlogs = ['/a']", "above the first [table]"),
            ("vm-memory = '/a'\ncalls-after-a-sign = ['full']", "need a node here"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(words), "{text}: {error}");
        }
    }

    #[test]
    fn a_pattern_takes_what_lies_below_it_and_not_its_namesakes() {
        let logs = read("logs = ['/var/log/app', '/srv/a.log*', '/']").unwrap().logs;
        let prefixes = Vec::from_iter(logs.iter().map(Pattern::prefixes));
        assert_eq!(prefixes, [&["/var/log/app\0", "/var/log/app/"][..], &["/srv/a.log"], &["/"]]);
    }
}
