//! The flags of `follow`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_evidence::delegation::NamePattern;
use custos_evidence::{Digest, Fleet, Name};
use custos_host::cli::text;
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use super::destinations::{Destination, Endpoint, Lines, OpenSearch, Otlp, Syslog, SyslogAddress};
use super::documents::Format;
use crate::access::ReaderOptions;
use crate::servers::TlsOptions;

const MAX_SHARDS: u32 = 1024;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("destination").args(["output", "syslog", "otlp", "opensearch"]))]
#[command(group = clap::ArgGroup::new("web").args(["otlp", "opensearch"]))]
pub(crate) struct Options {
    #[command(flatten)]
    pub(super) reader: ReaderOptions,
    /// A folder for remembering how far it has come. Each follower needs its own
    #[arg(long, value_name = "DIR")]
    pub(super) state: PathBuf,
    /// Only these nodes, such as 'web-*'. May be repeated [default: all]
    #[arg(long = "node", value_name = "PATTERN")]
    nodes: Vec<NamePattern>,
    /// Only this share of the nodes, such as 1/4 to 4/4
    #[arg(long, value_name = "I/N", value_parser = parse_shard)]
    shard: Option<Shard>,
    /// Pass on what there is now, and end
    #[arg(long)]
    pub(super) once: bool,
    /// With a new --state: leave out what has been logged so far
    #[arg(long)]
    pub(super) skip_history: bool,
    /// What each line or message holds
    #[arg(long, value_enum, ignore_case = true, default_value = "json")]
    pub(super) format: Format,
    /// Append to this file [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    /// Send to a syslog server: tcp://HOST:PORT or tls://HOST:PORT
    #[arg(long, value_name = "ADDRESS")]
    syslog: Option<SyslogAddress>,
    /// The longest message that the syslog server takes. A longer one is sent in parts [default: 8000]
    #[arg(long, value_name = "SIZE", requires = "syslog", value_parser = parse_limit)]
    syslog_limit: Option<usize>,
    /// Send to an OpenTelemetry collector, such as http://HOST:4318
    #[arg(long, value_name = "URL", value_parser = custos_web::parse_url)]
    otlp: Option<Uri>,
    /// Send to OpenSearch, such as https://HOST:9200
    #[arg(long, value_name = "URL", value_parser = custos_web::parse_url)]
    opensearch: Option<Uri>,
    /// The index or data stream. {date} and {month} stand for the record's own [default: custos-{month}]
    #[arg(long, value_name = "NAME", requires = "opensearch")]
    index: Option<String>,
    /// A file of HTTP headers to send, one `Name: value` a line, such as Authorization
    #[arg(long, value_name = "FILE", requires = "web")]
    headers: Option<PathBuf>,
    #[command(flatten)]
    tls: TlsOptions,
    /// Serve /metrics and /health here, such as 127.0.0.1:7481
    #[arg(long, value_name = "ADDRESS", value_parser = text::parse_listen)]
    pub(super) http: Option<SocketAddr>,
}

/// Whose logs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Selection {
    nodes: Vec<NamePattern>,
    shard: Option<Shard>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Shard {
    /// From 1.
    number: u32,
    count: u32,
}

impl Options {
    pub(super) fn selection(&self) -> Selection {
        Selection { nodes: self.nodes.clone(), shard: self.shard }
    }

    pub(super) fn destination(&self) -> Result<Box<dyn Destination>> {
        let url = self.otlp.as_ref().or(self.opensearch.as_ref());
        let uses_tls =
            url.is_some_and(|it| it.scheme_str() == Some("https")) || self.syslog.as_ref().is_some_and(|it| it.is_tls);
        ensure!(uses_tls || !self.tls.is_given(), "--ca and --client-cert go with a tls:// or https:// destination");
        let tls = self.tls.read()?;
        let headers = self.headers.as_deref().map(custos_web::read_headers).transpose()?.unwrap_or_default();
        Ok(match (&self.syslog, &self.otlp, &self.opensearch) {
            (Some(address), ..) => Box::new(Syslog::new(address.clone(), &tls, self.syslog_limit)?),
            (_, Some(url), _) => Box::new(Otlp::new(Endpoint::new("the OTLP receiver", url, &tls, headers))?),
            (_, _, Some(url)) => {
                Box::new(OpenSearch::new(Endpoint::new("OpenSearch", url, &tls, headers), self.index.as_deref())?)
            }
            _ => Box::new(Lines::open(self.output.as_deref())?),
        })
    }
}

impl Selection {
    pub(super) fn has(&self, node: &Name) -> bool {
        let is_in = |Shard { number, count }| {
            let Digest([a, b, c, d, ..]) = Digest::tagged("custos/shard", node.as_str().as_bytes());
            u32::from_be_bytes([a, b, c, d]) % count + 1 == number
        };
        (self.nodes.is_empty() || self.nodes.iter().any(|pattern| pattern.matches(node)))
            && self.shard.is_none_or(is_in)
    }

    /// It is no error, since such a node may join later.
    pub(super) fn warn_if_empty(&self, fleet: &Fleet) {
        for pattern in self.nodes.iter().filter(|pattern| !fleet.nodes().any(|node| pattern.matches(&node.name))) {
            tracing::warn!("no node that is in the fleet now matches {pattern}");
        }
    }
}

fn parse_shard(text: &str) -> Result<Shard> {
    let numbers = text.split_once('/').and_then(|(one, other)| one.trim().parse().ok().zip(other.trim().parse().ok()));
    let shard = numbers.map(|(number, count)| Shard { number, count });
    let shard = shard.filter(|shard| (1..=shard.count).contains(&shard.number) && shard.count <= MAX_SHARDS);
    shard.with_context(|| format!("write I/N with I from 1 to N, and N at most {MAX_SHARDS}, such as 1/4"))
}

fn parse_limit(text: &str) -> Result<usize> {
    let limit = text.trim().parse().ok().or_else(|| text::parse_size(text));
    Ok(limit.filter(|limit| (1024..=16 << 20).contains(limit)).context("write a size from 1KiB to 16MiB")? as usize)
}
