//! `custos-gateway run`: the listener and its connections.

mod bodies;
mod exchange;
mod headers;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_host::monitoring::http;
use custos_host::os::{listen, process, service};
pub(crate) use exchange::Proxy;
use headers::Client;
use hyper::service::service_fn;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use rustls::ServerConfig;
pub(crate) use tls::TlsFiles;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::config::Config;
use crate::monitoring::Monitor;
use crate::sealing::Sealer;

/// For a connection to the service, a handshake, and at a stop for the requests under way.
const PATIENCE: Duration = Duration::from_secs(10);
/// For a request's head, and so for an idle connection.
const IDLE_TIME: Duration = Duration::from_secs(60);
/// Shorter than servers keep an idle connection, so that none is closed under a request.
const POOL_TIME: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 64;

pub(crate) fn run(config: Config) -> Result<()> {
    let Config { listen, upstream, tls, module, sealing, timeout, max_connections, http } = config;
    process::allow_many_files();
    let certificates = tls.follow()?;
    let listener = listen::tcp(listen).with_context(|| format!("cannot listen on {listen}; change `listen`"))?;
    let page = http::bind(http)?;
    let sealer = module.as_ref().map(|module| Sealer::start(sealing, module.definition())).transpose()?;

    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(PATIENCE));
    let mut pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let pool = pool.pool_timer(TokioTimer::new()).pool_idle_timeout(POOL_TIME).build(connector);
    let (requests, refusals) = (AtomicU64::new(0), AtomicU64::new(0));
    let proxy = Arc::new(Proxy { upstream, pool, timeout, module, sealer, requests, refusals });
    page.into_iter().for_each(|page| http::serve(page, Monitor(Arc::clone(&proxy))));

    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let served = runtime
        .block_on(async { serve(TcpListener::from_std(listener)?, &certificates, &proxy, max_connections).await });
    runtime.shutdown_background();
    served
}

async fn serve(
    listener: TcpListener,
    certificates: &watch::Receiver<Arc<ServerConfig>>,
    proxy: &Arc<Proxy>,
    max_connections: usize,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (places, shutdown) = (Arc::new(Semaphore::new(max_connections)), GracefulShutdown::new());
    tracing::info!("serving https://{} for http://{}", listener.local_addr()?, proxy.upstream);
    service::ready(|| ());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        };
        let Ok((stream, address)) = accepted else {
            // Out of descriptors, most likely. Trying again at once would spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(place) = Arc::clone(&places).try_acquire_owned() else { continue };
        let acceptor = TlsAcceptor::from(Arc::clone(&certificates.borrow()));
        let connection = converse(stream, address, acceptor, Arc::clone(proxy), shutdown.watcher());
        tokio::spawn(async move {
            connection.await.unwrap_or_else(|error| tracing::debug!("a connection from {address} ended: {error:#}"));
            drop(place);
        });
    }
    service::stopping();
    drop(listener);
    let _ = timeout(PATIENCE, shutdown.shutdown()).await;
    Ok(())
}

async fn converse(
    stream: TcpStream,
    address: SocketAddr,
    acceptor: TlsAcceptor,
    proxy: Arc<Proxy>,
    shutdown: Watcher,
) -> Result<()> {
    stream.set_nodelay(true)?;
    let stream = timeout(PATIENCE, acceptor.accept(stream)).await??;
    let session = stream.get_ref().1;
    let certificate = session.peer_certificates().and_then(<[_]>::first).map(|der| bodies::content_of(der).hash);
    let client = Client { address: address.ip(), certificate };

    let builder = auto::Builder::new(TokioExecutor::new());
    let mut builder = if session.alpn_protocol() == Some(b"h2") { builder.http2_only() } else { builder.http1_only() };
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIME).max_buf_size(4 * MAX_HEAD_BYTES);
    let mut http2 = builder.http2();
    http2.timer(TokioTimer::new()).keep_alive_interval(IDLE_TIME).max_concurrent_streams(MAX_STREAMS);
    http2.max_header_list_size(MAX_HEAD_BYTES as u32);

    // In a task of its own, an exchange learns its outcome even if the client goes away.
    let answer = move |request| tokio::spawn(Arc::clone(&proxy).answer(request, client.clone()));
    let connection = builder.serve_connection(TokioIo::new(stream), service_fn(answer));
    shutdown.watch(connection).await.map_err(|error| anyhow::anyhow!(error))
}
