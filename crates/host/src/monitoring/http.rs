//! `/metrics`, `/health` and the collector's page: one request a connection, and nothing that changes anything.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::os::{descriptors, listen};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
const LINGER: Duration = Duration::from_secs(2);

const PLAIN: &str = "text/plain; version=0.0.4; charset=utf-8";
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";
const OTHER_NAME: &str =
    "On loopback this page answers only to localhost or an IP address. A proxy must send one as Host.\n";

pub trait Monitored: Send + Sync + 'static {
    fn metrics(&self) -> Result<String>;
    /// What is wrong, if anything.
    fn troubles(&self) -> Result<Vec<String>>;
    /// The HTML at `/`, if this daemon has any for that query.
    fn page(&self, _query: &str) -> Option<Result<String>> {
        None
    }
}

impl<T: Monitored> Monitored for Arc<T> {
    fn metrics(&self) -> Result<String> {
        T::metrics(self)
    }

    fn troubles(&self) -> Result<Vec<String>> {
        T::troubles(self)
    }

    fn page(&self, query: &str) -> Option<Result<String>> {
        T::page(self, query)
    }
}

/// Call it before anything is committed, so that a port in use costs no unclean start.
pub fn bind(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let bind = |address| {
        listen::tcp(address).with_context(|| format!("cannot listen on {address}; choose another `http` address"))
    };
    address.map(bind).transpose()
}

pub fn serve(listener: TcpListener, daemon: impl Monitored) {
    let daemon = Arc::new(daemon);
    thread::spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                // Out of descriptors, most likely. Trying again at once would spin.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let Some(place) = descriptors::MONITORS.admit(&stream) else { continue };
            let daemon = Arc::clone(&daemon);
            let _ = thread::Builder::new().spawn(move || {
                let _place = place;
                answer(stream, &*daemon)
            });
        }
    });
}

fn answer(mut stream: TcpStream, daemon: &dyn Monitored) -> std::io::Result<()> {
    let (request, is_loopback) = (read_request(&mut stream), stream.local_addr()?.ip().to_canonical().is_loopback());
    let routed = request
        .as_ref()
        .map_or(Ok(("400 Bad Request", PLAIN, "That is no request.\n".into())), |it| route(it, is_loopback, daemon));
    let (status, kind, body) =
        routed.unwrap_or_else(|error| ("500 Internal Server Error", PLAIN, format!("{error:#}\n")));
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nX-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\n\
         Content-Security-Policy: {POLICY}\r\nAllow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all((head + if request.is_some_and(|it| it.method == "HEAD") { "" } else { &body }).as_bytes())?;
    linger(stream)
}

/// Closing a socket with unread input resets the connection, and the client may then never see the reply.
fn linger(mut stream: TcpStream) -> std::io::Result<()> {
    stream.shutdown(Shutdown::Write)?;
    let deadline = Instant::now() + LINGER;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        stream.set_read_timeout(Some(left))?;
        if stream.read(&mut [0; 4096])? == 0 {
            break;
        }
    }
    Ok(())
}

/// The status, the type and the body.
fn route(request: &Request, is_loopback: bool, daemon: &dyn Monitored) -> Result<(&'static str, &'static str, String)> {
    let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
    let plain = |status, text: &str| (status, PLAIN, text.to_owned());
    Ok(match path {
        _ if !matches!(request.method.as_str(), "GET" | "HEAD") => plain("405 Method Not Allowed", "Use GET.\n"),
        "/metrics" => ("200 OK", PLAIN, daemon.metrics()?),
        "/health" => match daemon.troubles()?.join("\n").as_str() {
            "" => plain("200 OK", "ok\n"),
            troubles => plain("503 Service Unavailable", &(crate::cli::terminal::harmless(troubles) + "\n")),
        },
        // Or a web site could point its own name at this host, and have a browser here read the page to it.
        "/" if is_loopback && !request.has_plain_host => plain("403 Forbidden", OTHER_NAME),
        "/" if let Some(page) = daemon.page(query) => ("200 OK", "text/html; charset=utf-8", page?),
        _ => plain("404 Not Found", "There is no such page or node. There are /metrics and /health.\n"),
    })
}

struct Request {
    method: String,
    target: String,
    has_plain_host: bool,
}

fn read_request(stream: &mut TcpStream) -> Option<Request> {
    let (deadline, mut bytes, mut size) = (Instant::now() + PATIENCE, vec![0; MAX_REQUEST_BYTES], 0);
    loop {
        stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        size += stream.read(&mut bytes[size..]).ok().filter(|read| *read > 0)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes[..size]).ok()?.is_complete() {
            let mut hosts = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("host"));
            let has_plain_host = hosts.all(|host| is_plain_host(&String::from_utf8_lossy(host.value)));
            return Some(Request { method: request.method?.into(), target: request.path?.into(), has_plain_host });
        }
    }
}

fn is_plain_host(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or_default();
    name.starts_with('[') || name.eq_ignore_ascii_case("localhost") || name.parse::<std::net::Ipv4Addr>().is_ok()
}
