//! Which proxy a server is reached through, by the usual variables of the environment.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

const FOR_HTTP: [&str; 4] = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"];
const FOR_HTTPS: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];
const EXCEPTIONS: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// `variable` reads the environment.
pub(crate) fn choose(url: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<Proxy> {
    let is_https = url.scheme_str() == Some("https");
    let host = plain_host(url.host()?);
    let port = url.port_u16().unwrap_or(if is_https { 443 } else { 80 });
    let exceptions = Vec::from_iter(EXCEPTIONS.into_iter().filter_map(&variable)).join(",");
    if exceptions.split([',', ' ']).any(|exception| covers(exception.trim(), &host, port)) {
        return None;
    }
    let usable = |name| {
        let address = variable(name).filter(|address| !address.trim().is_empty())?;
        let speaks_http = |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        let proxy = Proxy::new(address.trim()).ok().filter(speaks_http);
        if proxy.is_none() {
            // The value may hold a password.
            tracing::warn!("{name} is ignored, because it is no http:// or https:// proxy");
        }
        proxy
    };
    if is_https { FOR_HTTPS } else { FOR_HTTP }.into_iter().find_map(usable)
}

/// An exception is `*`, an address, a network, or a name with all below it. An address or a name may have a port.
fn covers(exception: &str, host: &str, port: u16) -> bool {
    let address = host.parse::<IpAddr>().ok();
    if let Ok(network) = exception.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let is_bare_address = exception.parse::<IpAddr>().is_ok();
    let exception = exception.strip_suffix(&format!(":{port}")).filter(|_| !is_bare_address).unwrap_or(exception);
    if exception == "*" {
        return true;
    }
    if let Some(beginning) = exception.strip_suffix('*') {
        return host.starts_with(&beginning.to_ascii_lowercase());
    }
    let name = plain_host(exception.trim_start_matches(['*', '.']));
    match address {
        Some(address) => name.parse() == Ok(address),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

fn plain_host(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(url: &str, environment: &[(&str, &str)]) -> Option<String> {
        let variable = |name: &str| environment.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        choose(&url.parse().unwrap(), variable).map(|proxy| proxy.host().to_owned())
    }

    #[test]
    fn each_scheme_has_its_own_proxy_before_the_common_one() {
        let both = |environment| ["http://a.test/", "https://a.test/"].map(|url| proxy_for(url, environment));
        assert_eq!(both(&[("HTTPS_PROXY", "http://secure:3128")]), [None, Some("secure".into())]);
        assert_eq!(both(&[("http_proxy", "plain:3128")]), [Some("plain".into()), None]);
        let layered = [("ALL_PROXY", "http://any"), ("https_proxy", "http://secure"), ("http_proxy", "")];
        assert_eq!(both(&layered), [Some("any".into()), Some("secure".into())]);
        assert_eq!(both(&[("ALL_PROXY", "socks5://socks:1080")]), [None, None]);
    }

    #[test]
    fn no_proxy_names_hosts_domains_networks_and_ports() {
        for (exceptions, url, is_direct) in [
            ("*", "https://a.test/", true),
            ("b.test, Example.test", "https://chat.example.TEST/", true),
            (".example.test", "https://example.test./", true),
            ("*.example.test", "https://chat.example.test/", true),
            ("example.test", "https://badexample.test/", false),
            ("example.test:443", "https://example.test/", true),
            ("example.test:8443", "https://example.test/", false),
            ("192.0.2.0/24", "https://192.0.2.9:8443/", true),
            ("192.0.2.0/29", "https://192.0.2.9/", false),
            ("192.0.*", "https://192.0.2.9/", true),
            ("2.9", "https://192.0.2.9/", false),
            ("::1", "https://[::1]:1/", true),
            ("[::1]:8443", "https://[::1]:8443/", true),
            (",", "https://a.test/", false),
        ] {
            let proxy = proxy_for(url, &[("NO_PROXY", exceptions), ("ALL_PROXY", "http://any")]);
            assert_eq!(proxy.is_none(), is_direct, "{url} with {exceptions}");
        }
    }
}
