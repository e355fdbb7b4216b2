//! What a proxy changes in the heads that it passes on.

use std::net::IpAddr;

use hyper::header::{CONNECTION, COOKIE, HOST, HeaderName, HeaderValue};
use hyper::http::request;
use hyper::http::uri::{Authority, Scheme};
use hyper::{HeaderMap, Uri, Version};

use crate::modules::Refusal;

pub(super) const CHECK: HeaderName = HeaderName::from_static("custos-check");
pub(super) const CHECK_RESULT: HeaderName = HeaderName::from_static("custos-check-result");
pub(super) const RECORD: HeaderName = HeaderName::from_static("custos-record");
const CLIENT: HeaderName = HeaderName::from_static("custos-client");
const OF_ONE_HOP: [&str; 8] =
    ["connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect"];

#[derive(Clone)]
pub(super) struct Client {
    pub(super) address: IpAddr,
    /// The SHA-256 of its certificate.
    pub(super) certificate: Option<String>,
}

pub(super) fn address_to_service(
    head: &mut request::Parts,
    upstream: &Authority,
    client: &Client,
) -> Result<(), Refusal> {
    let headers = &mut head.headers;
    remove_what_is_not_passed_on(headers);
    // HTTP/2 has the host in its URL, and may send each cookie by itself.
    head.uri.authority().into_iter().for_each(|host| set(headers, HOST, host.as_str()));
    let cookies = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes));
    if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
        headers.insert(COOKIE, joined);
    }
    set(headers, HeaderName::from_static("x-forwarded-for"), &client.address.to_canonical().to_string());
    set(headers, HeaderName::from_static("x-forwarded-proto"), "https");
    client.certificate.iter().for_each(|certificate| set(headers, CLIENT, certificate));

    let path = head.uri.path_and_query().filter(|path| path.as_str().starts_with('/')).cloned();
    let url =
        path.map(|path| Uri::builder().scheme(Scheme::HTTP).authority(upstream.clone()).path_and_query(path).build());
    head.uri = url.and_then(Result::ok).ok_or_else(|| Refusal::of_request("the request has no path"))?;
    head.version = Version::HTTP_11;
    Ok(())
}

/// Neither a client nor the service may speak in the gateway's name.
pub(super) fn remove_what_is_not_passed_on(headers: &mut HeaderMap) {
    let listed =
        headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok()).flat_map(|names| names.split(','));
    let listed = Vec::from_iter(listed.map(|name| name.trim().to_owned()));
    listed.iter().map(String::as_str).chain(OF_ONE_HOP).for_each(|name| drop(headers.remove(name)));
    [CHECK, CHECK_RESULT, RECORD, CLIENT].into_iter().for_each(|name| drop(headers.remove(name)));
}

pub(super) fn set(headers: &mut HeaderMap, name: HeaderName, text: &str) {
    headers.extend(HeaderValue::from_str(text).ok().map(|value| (name, value)));
}
