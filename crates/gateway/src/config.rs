//! `gateway.toml`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_host::cli::text;
use custos_sources::gateway::DEFAULT_SOCKET;
use hyper::http::uri::Authority;
use serde::Deserialize;

use crate::modules::{Git, Json, Module, RouteTable, Webdav};
use crate::proxy::TlsFiles;
use crate::sealing;

pub(crate) struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) upstream: Authority,
    pub(crate) tls: TlsFiles,
    pub(crate) module: Option<Box<dyn Module>>,
    pub(crate) sealing: sealing::Settings,
    /// For the service's answer, and between two pieces of a body.
    pub(crate) timeout: Duration,
    pub(crate) max_connections: usize,
    pub(crate) http: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Table {
    #[serde(rename = "version", default, deserialize_with = "text::version_one")]
    _version: u32,
    listen: String,
    upstream: String,
    certificate: String,
    key: String,
    client_ca: Option<String>,
    client_certificates: Option<String>,
    module: String,
    hidden_refs: Option<Vec<String>>,
    folder: Option<String>,
    sql: Option<String>,
    routes: Option<Vec<RouteTable>>,
    node_socket: Option<String>,
    state_dir: Option<String>,
    when_node_is_down: Option<String>,
    check_every: Option<String>,
    settle: Option<String>,
    timeout: Option<String>,
    max_connections: Option<usize>,
    http: Option<String>,
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (table, dir): (Table, _) = (text::read_toml(path)?, path.parent().unwrap_or(Path::new("")));
        table.into_config(dir).with_context(|| format!("{} is not valid", path.display()))
    }
}

impl Table {
    /// A relative path begins at `dir`.
    fn into_config(mut self, dir: &Path) -> Result<Config> {
        let path = |typed: &str| -> PathBuf { dir.join(typed.trim()) };
        let module = self.take_module(dir)?;
        ensure!(
            self.client_ca.is_some() || self.client_certificates.is_none(),
            "`client-certificates` needs `client-ca`"
        );
        let tls = TlsFiles {
            certificate: path(&self.certificate),
            key: path(&self.key),
            client_authorities: self.client_ca.as_deref().map(path),
            is_client_optional: is_second("client-certificates", &self.client_certificates, ["required", "optional"])?,
        };
        let sealing = sealing::Settings {
            socket: path(self.node_socket.as_deref().unwrap_or(DEFAULT_SOCKET)),
            dir: path(self.state_dir.as_deref().unwrap_or("/var/lib/custos-gateway")),
            passes_unsealed: is_second("when-node-is-down", &self.when_node_is_down, ["refuse", "pass"])?,
            check_every: duration("check-every", &self.check_every, "10s")?,
            settle: duration("settle", &self.settle, "5m")?,
        };
        let max_connections = self.max_connections.unwrap_or(1024);
        ensure!((1..=100_000).contains(&max_connections), "`max-connections` is from 1 to 100,000");
        let http = self.http.as_deref().filter(|typed| !typed.trim().eq_ignore_ascii_case("off"));
        let http = http.map(text::parse_listen).transpose().context("`http`")?;
        let (listen, upstream) = (text::parse_listen(&self.listen).context("`listen`")?, upstream(&self.upstream)?);
        ensure!(
            upstream.as_str().parse() != Ok(listen),
            "`upstream` is the gateway itself; give the service's address"
        );
        ensure!(http != Some(listen), "`http` is the same as `listen`; give it another port");
        let timeout = duration("timeout", &self.timeout, "5m")?;
        Ok(Config { listen, upstream, tls, module, sealing, timeout, max_connections, http })
    }

    fn take_module(&mut self, dir: &Path) -> Result<Option<Box<dyn Module>>> {
        let name = self.module.trim().to_lowercase();
        let module: Option<Box<dyn Module>> = match name.as_str() {
            "git" => Some(Box::new(Git::new(&self.hidden_refs.take().unwrap_or_default())?)),
            "webdav" => Some(Box::new(Webdav::new(self.folder.take().as_deref().unwrap_or("/"))?)),
            "json" => {
                let sql =
                    self.sql.take().context("the module json needs `sql`, a file with its schema and invariants")?;
                Some(Box::new(Json::new(&dir.join(sql.trim()), self.routes.take().unwrap_or_default())?))
            }
            "none" => None,
            _ => bail!("{:?} is no module; write git, webdav, json or none", self.module),
        };
        let left = [
            ("hidden-refs", self.hidden_refs.is_some()),
            ("folder", self.folder.is_some()),
            ("sql", self.sql.is_some()),
            ("routes", self.routes.is_some()),
        ];
        match left.iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => bail!("the module {name} has no key `{key}`; remove it"),
            None => Ok(module),
        }
    }
}

fn upstream(typed: &str) -> Result<Authority> {
    let url = custos_web::parse_url(typed).ok().filter(|url| url.scheme_str() == Some("http"));
    let is_bare = |url: &hyper::Uri| url.path() == "/" && url.query().is_none();
    let authority = url.filter(is_bare).and_then(|url| url.into_parts().authority);
    authority
        .filter(|it| !it.as_str().contains('@'))
        .context("`upstream` must be plain HTTP with no path, such as \"http://127.0.0.1:8080\"")
}

/// The first choice is the default.
fn is_second(key: &str, typed: &Option<String>, [first, second]: [&str; 2]) -> Result<bool> {
    let typed = typed.as_deref().unwrap_or(first).trim().to_lowercase();
    ensure!(typed == first || typed == second, "`{key}` is {first:?} or {second:?}, not {typed:?}");
    Ok(typed == second)
}

fn duration(key: &str, typed: &Option<String>, default: &str) -> Result<Duration> {
    let duration = text::parse_duration(typed.as_deref().unwrap_or(default)).with_context(|| format!("`{key}`"))?;
    ensure!((100..=86_400_000).contains(&duration.as_millis()), "`{key}` is from 100ms to 24h");
    Ok(duration)
}
