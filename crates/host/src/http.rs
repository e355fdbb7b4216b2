//! `/metrics` and `/health`: one request a connection, and nothing that changes anything.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

pub trait Monitored: Send + Sync + 'static {
    fn metrics(&self) -> Result<String>;
    /// What is wrong, if anything.
    fn troubles(&self) -> Result<Vec<String>>;
}

/// Call it before anything is committed, so that a port in use costs no unclean start.
pub fn bind(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let bind = |address| {
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}; choose another `http`"))
    };
    address.map(bind).transpose()
}

pub fn serve(listener: TcpListener, daemon: impl Monitored) {
    let daemon = Arc::new(daemon);
    thread::spawn(move || {
        for stream in listener.incoming() {
            match (stream, Arc::clone(&daemon)) {
                (Ok(stream), daemon) if Arc::strong_count(&daemon) <= MAX_CONNECTIONS + 1 => {
                    let _ = thread::Builder::new().spawn(move || answer(stream, &*daemon));
                }
                (Ok(_), _) => {}
                // Out of descriptors, most likely. Trying again at once would spin.
                (Err(_), _) => thread::sleep(Duration::from_millis(100)),
            }
        }
    });
}

fn answer(mut stream: TcpStream, daemon: &dyn Monitored) -> std::io::Result<()> {
    let request = read_request(&mut stream);
    let route = request.as_ref().map(|(method, path)| (method.as_str(), path.split('?').next().unwrap_or_default()));
    let answered = match route {
        None => Ok(("400 Bad Request", "That is no request.\n".into())),
        Some(("GET" | "HEAD", "/metrics")) => daemon.metrics().map(|text| ("200 OK", text)),
        Some(("GET" | "HEAD", "/health")) => daemon.troubles().map(|troubles| match troubles.is_empty() {
            true => ("200 OK", "ok\n".into()),
            false => ("503 Service Unavailable", crate::terminal::harmless(&troubles.join("\n")) + "\n"),
        }),
        Some(("GET" | "HEAD", _)) => Ok(("404 Not Found", "There are /metrics and /health.\n".into())),
        Some(_) => Ok(("405 Method Not Allowed", "Use GET.\n".into())),
    };
    let (status, body) = answered.unwrap_or_else(|error| ("500 Internal Server Error", format!("{error:#}\n")));
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n\
         Allow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all((head + if matches!(route, Some(("HEAD", _))) { "" } else { &body }).as_bytes())
}

/// The method and the path.
fn read_request(stream: &mut TcpStream) -> Option<(String, String)> {
    let (deadline, mut bytes, mut size) = (Instant::now() + PATIENCE, vec![0; MAX_REQUEST_BYTES], 0);
    loop {
        stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        size += stream.read(&mut bytes[size..]).ok().filter(|read| *read > 0)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes[..size]).ok()?.is_complete() {
            return Some((request.method?.into(), request.path?.into()));
        }
    }
}
