//! One request and its response, from the client to the service and back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use custos_invariants::Stage;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HOST, LOCATION};
use hyper::http::uri::Authority;
use hyper::http::{request, response};
use hyper::{Request, Response, StatusCode};
use hyper_util::client::legacy::Client as Pool;
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::sync::oneshot;

use super::bodies::{self, Body, PIECE_BYTES, Reading};
use super::headers::{self, Client};
use crate::modules::{Answer, Content, Module, Need, Refusal, Watch, is_same_resource};
use crate::sealing::{Sealer, Ticket};

pub(crate) struct Proxy {
    pub(super) upstream: Authority,
    pub(super) pool: Pool<HttpConnector, Body>,
    pub(super) timeout: Duration,
    pub(super) module: Option<Box<dyn Module>>,
    pub(crate) sealer: Option<Sealer>,
    pub(crate) requests: AtomicU64,
    pub(crate) refusals: AtomicU64,
}

impl Proxy {
    pub(super) async fn answer(self: Arc<Self>, request: Request<Incoming>, client: Client) -> Response<Body> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let asks_for_check = request.headers().contains_key(headers::CHECK);
        let mut response = self.forward(request, client).await.unwrap_or_else(|refusal| self.refuse(&refusal));
        if let Some(sealer) = self.sealer.as_ref().filter(|_| asks_for_check) {
            let result = sealer.check().await;
            headers::set(response.headers_mut(), headers::CHECK_RESULT, &result);
        }
        response
    }

    async fn forward(&self, request: Request<Incoming>, client: Client) -> Result<Response<Body>, Refusal> {
        let (mut head, body) = request.into_parts();
        let body = Reading::new(body, self.timeout, StatusCode::BAD_REQUEST);
        headers::address_to_service(&mut head, &self.upstream, &client)?;
        self.sealer.as_ref().map(Sealer::admit).transpose()?;
        let watch = self.module.as_ref().map(|module| module.watch(&head)).transpose()?.flatten();
        let Some((watch, sealer)) = watch.zip(self.sealer.as_ref()) else {
            let (head, body) = self.ask_service(head, body.pass_on()).await?;
            return Ok(Response::from_parts(head, body.pass_on()));
        };
        self.forward_sealed(head, body, watch, sealer, client).await
    }

    async fn forward_sealed(
        &self,
        mut head: request::Parts,
        mut body: Reading,
        mut watch: Box<dyn Watch>,
        sealer: &Sealer,
        client: Client,
    ) -> Result<Response<Body>, Refusal> {
        let rows = loop {
            match watch.on_request(&body.kept, body.is_whole())? {
                Some(rows) => break rows,
                None if body.is_whole() => return Err(Refusal::of_request("the body is cut short")),
                // The module reads it from its beginning each time.
                None => body.keep(2 * body.kept.len() + 1).await?,
            }
        };
        let mut ticket = sealer.begin(client.certificate)?;
        let intent = ticket.seal(Stage::Request, rows).await?;

        headers::set(&mut head.headers, ACCEPT_ENCODING, "identity");
        let (hashed, mut upload) = oneshot::channel();
        let body = match watch.hashes_upload() {
            true if body.is_whole() => {
                let _ = hashed.send(bodies::content_of(&body.kept));
                body.pass_on()
            }
            true => body.pass_on_hashed(async move |content| {
                let _ = hashed.send(content);
                true
            }),
            false => body.pass_on(),
        };
        let (asked, host) = (head.uri.clone(), head.headers.get(HOST).cloned());
        let (head, body) = self.ask_service(head, body).await?;
        if let Some(location) =
            head.headers.get(LOCATION).filter(|_| head.status.is_redirection() && !watch.allows_redirect())
        {
            let host = host.as_ref().and_then(|host| host.to_str().ok());
            if !location.to_str().is_ok_and(|location| is_same_resource(&asked, host, location)) {
                return Err(Refusal::of_response("the service redirects to where its answer would not be judged"));
            }
        }
        let (mut response, record) = seal_response(head, body, upload.try_recv().ok(), watch, ticket).await?;
        if let Some(record) = record.or(intent) {
            headers::set(response.headers_mut(), headers::RECORD, &record);
        }
        Ok(response)
    }

    async fn ask_service(&self, head: request::Parts, body: Body) -> Result<(response::Parts, Reading), Refusal> {
        // The body is dropped when it has been sent, and this with it.
        let (while_sending, is_sent) = oneshot::channel::<()>();
        let body = body.map_err(move |error| {
            let _alive = &while_sending;
            error
        });
        // An upload may take as long as it likes, while it moves.
        let out_of_time = async {
            let _ = is_sent.await;
            tokio::time::sleep(self.timeout).await;
        };
        let response = tokio::select! {
            response = self.pool.request(Request::from_parts(head, body.boxed())) => response,
            () = out_of_time => return Err(Refusal::new(StatusCode::GATEWAY_TIMEOUT, "the service does not answer")),
        };
        let (mut head, body) = response
            .map_err(|error| {
                Refusal::of_response(format!("the service has not answered: {:#}", anyhow::Error::new(error)))
            })?
            .into_parts();
        headers::remove_what_is_not_passed_on(&mut head.headers);
        head.version = hyper::Version::HTTP_11;
        Ok((head, Reading::new(body, self.timeout, StatusCode::BAD_GATEWAY)))
    }

    fn refuse(&self, Refusal { status, reason }: &Refusal) -> Response<Body> {
        self.refusals.fetch_add(1, Ordering::Relaxed);
        tracing::debug!("refused a request with {status}: {reason}");
        let mut response = Response::new(bodies::whole(format!("custos-gateway: {reason}\n")));
        *response.status_mut() = *status;
        headers::set(response.headers_mut(), CONTENT_TYPE, "text/plain; charset=utf-8");
        response
    }
}

/// Gives the response, and the record that it is to name.
async fn seal_response(
    head: response::Parts,
    mut body: Reading,
    upload: Option<Content>,
    mut watch: Box<dyn Watch>,
    mut ticket: Ticket,
) -> Result<(Response<Body>, Option<String>), Refusal> {
    let need = watch.need(&head);
    if need != Need::Nothing && head.headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
        return Err(Refusal::of_response("the service has compressed its answer, though it was asked not to"));
    }
    match need {
        Need::Nothing => {}
        Need::Hash => body.keep(PIECE_BYTES).await?,
        Need::Whole => body.keep(usize::MAX).await?,
    }
    if need == Need::Hash && !body.is_whole() {
        let (record, seen) = (ticket.announce().await?, head.clone());
        let body = body.pass_on_hashed(async move |download| {
            let Ok(rows) = watch.on_response(&Answer { head: &seen, body: &[], download: Some(download), upload })
            else {
                return false;
            };
            ticket.seal(Stage::Response, rows).await.is_ok()
        });
        return Ok((Response::from_parts(head, body), record));
    }
    let download = (need == Need::Hash).then(|| bodies::content_of(&body.kept));
    let rows = watch.on_response(&Answer { head: &head, body: &body.kept, download, upload })?;
    let record = ticket.seal(Stage::Response, rows).await?;
    Ok((Response::from_parts(head, body.pass_on()), record))
}
