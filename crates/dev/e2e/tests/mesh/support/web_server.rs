//! A stand-in for a web server, whose answers a test chooses.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub(crate) struct Request {
    /// Such as `POST /v1/logs`.
    pub(crate) line: String,
    pub(crate) authorization: Option<String>,
    pub(crate) body: Vec<u8>,
}

/// It serves until the test's process ends. `answer` gives the status and the body.
pub(crate) fn serve(address: &str, answer: impl FnMut(Request) -> (u16, Vec<u8>) + Send + 'static) {
    let (listener, answer) = (TcpListener::bind(address).unwrap(), Arc::new(Mutex::new(answer)));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (mut stream, answer) = (BufReader::new(stream), Arc::clone(&answer));
            std::thread::spawn(move || {
                while let Some(request) = read(&mut stream) {
                    let (status, body) = answer.lock().unwrap()(request);
                    let head = format!("HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n", body.len());
                    let _ = stream.get_mut().write_all(&[head.as_bytes(), &body].concat());
                }
            });
        }
    });
}

fn read(stream: &mut BufReader<TcpStream>) -> Option<Request> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        stream.read_until(b'\n', &mut head).ok().filter(|read| *read > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head).ok()?;
    let header = |name: &str| {
        let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| String::from_utf8_lossy(header.value).into_owned())
    };
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).ok()?;
    Some(Request {
        line: format!("{} {}", request.method?, request.path?),
        authorization: header("authorization"),
        body,
    })
}
