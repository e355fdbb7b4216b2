//! The demo's file server. It keeps files in memory, and its provider can put back an earlier version.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

/// Each file's versions, oldest first.
type Files = Arc<Mutex<HashMap<String, Vec<Bytes>>>>;

pub(super) struct Service {
    pub(super) address: SocketAddr,
    files: Files,
    _runtime: Runtime,
}

impl Service {
    pub(super) fn start() -> Result<Self> {
        let (runtime, files) = (Runtime::new()?, Files::default());
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (address, served) = (listener.local_addr()?, Arc::clone(&files));
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let files = Arc::clone(&served);
                let service = service_fn(move |request| answer(request, Arc::clone(&files)));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(Self { address, files, _runtime: runtime })
    }

    pub(super) fn roll_back(&self, path: &str) {
        self.files.lock().get_mut(path).and_then(Vec::pop);
    }
}

async fn answer(request: Request<Incoming>, files: Files) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let (upload, path) = (body.collect().await?.to_bytes(), head.uri.path());
    let mut files = files.lock();
    let (status, body) = match (head.method, files.get(path).and_then(|versions| versions.last())) {
        (Method::PUT, _) => {
            files.entry(path.into()).or_default().push(upload);
            (201, Bytes::new())
        }
        (_, Some(latest)) => (200, latest.clone()),
        (_, None) => (404, Bytes::new()),
    };
    Ok(Response::builder().status(status).body(body.into())?)
}
