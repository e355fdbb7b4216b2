//! Posting a notice, and what the answer says about trying again.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail};
use custos_web::Tls;
use ureq::http::header::CONTENT_TYPE;
use ureq::http::{HeaderMap, HeaderValue, StatusCode, Uri};

/// An answer that the same request would get again.
#[derive(Debug)]
pub(crate) struct Refusal(StatusCode);

impl Refusal {
    /// Such a refusal usually means a wrong token or address. Once that is mended, the notice is still wanted.
    pub(crate) fn may_hold_for_every_notice(&self) -> bool {
        use StatusCode as Status;
        matches!(
            self.0,
            Status::UNAUTHORIZED
                | Status::PAYMENT_REQUIRED
                | Status::FORBIDDEN
                | Status::NOT_FOUND
                | Status::METHOD_NOT_ALLOWED
                | Status::PROXY_AUTHENTICATION_REQUIRED
                | Status::GONE
        )
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the webhook answered {}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// The error may be a [`Refusal`].
pub(crate) fn post(url: &Uri, headers: &HeaderMap, json: &str, patience: Duration) -> Result<()> {
    let mut headers = headers.clone();
    let content_type = headers.get(CONTENT_TYPE).cloned().unwrap_or(HeaderValue::from_static("application/json"));
    headers.insert(CONTENT_TYPE, content_type);
    let request = custos_web::agent(url, &Tls::default(), patience).post(url);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(name, value));
    let status = request.send(json).map_err(|error| custos_web::explain("the webhook", &error))?.status();
    let asks_to_wait = matches!(
        status,
        StatusCode::REQUEST_TIMEOUT | StatusCode::LOCKED | StatusCode::TOO_EARLY | StatusCode::TOO_MANY_REQUESTS
    );
    match status {
        _ if status.is_success() => Ok(()),
        _ if status.is_client_error() && !asks_to_wait => Err(Refusal(status).into()),
        _ => bail!("the webhook answered {status}"),
    }
}
