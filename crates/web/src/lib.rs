//! HTTP and TLS towards other people's servers: webhooks, search engines, object stores and time-stamp authorities.

mod proxy;
pub mod tls;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use custos_host::cli::text;
pub use tls::Tls;
use ureq::Agent;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

const CONNECT_WAIT: Duration = Duration::from_secs(10);

/// For requests to `url`'s server. An answer of any status counts as an answer.
pub fn agent(url: &Uri, tls: &Tls, patience: Duration) -> Agent {
    let config = Agent::config_builder()
        .tls_config(tls.for_http())
        .proxy(proxy::choose(url, |name| std::env::var(name).ok()))
        .timeout_connect(Some(CONNECT_WAIT))
        .timeout_global(Some(patience))
        // A redirect would turn a POST into a GET, and pass for a delivery.
        .max_redirects(0)
        .http_status_as_error(false);
    config.build().new_agent()
}

pub fn parse_url(url: &str) -> Result<Uri> {
    let is_web = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some();
    url.trim().parse().ok().filter(is_web).context("it must be an http:// or https:// address")
}

/// `base` with `path` at its end, where it may be already.
pub fn with_path(base: &Uri, path: &str) -> Result<Uri> {
    parse_url(&format!("{}{path}", base.to_string().trim_end_matches('/').trim_end_matches(path)))
}

pub fn parse_header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    name.trim().parse().ok().zip(value.trim().parse().ok())
}

/// A file with a `Name: value` on each line. No error quotes it, since it holds secrets.
pub fn read_headers(path: &Path) -> Result<HeaderMap> {
    let contents = text::read(path)?;
    let lines = contents.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let header = |(line, number): (&str, u32)| {
        let header = line.split_once(':').and_then(|(name, value)| parse_header(name, value));
        header.with_context(|| format!("line {number} of {} is no header; write it as `Name: value`", path.display()))
    };
    lines.map(header).collect()
}

/// `server` says whose it is. The address is left out, since it is often a secret.
pub fn explain(server: &str, error: &ureq::Error) -> anyhow::Error {
    let cure = if error.to_string().contains("certificate") {
        "; its certificate must come from a CA that this host trusts, or that SSL_CERT_FILE holds"
    } else {
        ""
    };
    anyhow!("{server} cannot be reached: {error}{cure}")
}
