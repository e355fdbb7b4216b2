//! RFC 5424 messages with counted octets, over TCP or TLS.
//!
//! Syslog has no acknowledgement. A server closes a connection once it has read to its end, so that serves as one.
//! A second connection, opened before and still alive a moment after, shows that the server has not died meanwhile.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use custos_evidence::Address;
use custos_host::cli::when::precise;
use custos_web::Tls;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::json;

use super::{Destination, Document, Refused};

const PATIENCE: Duration = Duration::from_secs(30);
/// For the server to write out what it has read.
const SURVIVAL: Duration = Duration::from_secs(1);
const MAX_UNCONFIRMED_BYTES: usize = 32 << 20;
/// rsyslog cuts a message off at 8,096 bytes, unless it is told otherwise.
const DEFAULT_LIMIT: usize = 8000;
/// More than a part's own fields and its header take.
const PART_OVERHEAD_BYTES: usize = 512;
/// The facility `log audit`, with the severity `informational` or `warning`.
const PRIORITIES: [u8; 2] = [13 * 8 + 6, 13 * 8 + 4];

#[derive(Clone)]
pub(crate) struct SyslogAddress {
    address: Address,
    pub(crate) is_tls: bool,
}

pub(crate) struct Syslog {
    address: Address,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    limit: usize,
    /// It has been sent all of `unconfirmed`.
    connection: Option<Connection>,
    unconfirmed: Vec<u8>,
}

enum Connection {
    Tcp(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl FromStr for SyslogAddress {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().trim_end_matches('/').split_once("://") {
            Some((scheme @ ("tcp" | "tls"), address)) => {
                Ok(Self { address: address.parse()?, is_tls: scheme == "tls" })
            }
            _ => bail!("write tcp://HOST:PORT or tls://HOST:PORT; UDP would lose records"),
        }
    }
}

impl Syslog {
    pub(crate) fn new(
        SyslogAddress { address, is_tls }: SyslogAddress,
        tls: &Tls,
        limit: Option<usize>,
    ) -> Result<Self> {
        let host = address.as_str().rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']).to_owned();
        let tls = is_tls.then(|| anyhow::Ok((tls.for_streams()?, ServerName::try_from(host)?))).transpose()?;
        Ok(Self { address, tls, limit: limit.unwrap_or(DEFAULT_LIMIT), connection: None, unconfirmed: Vec::new() })
    }

    fn frame(&self, Document { id, json, label }: &Document<'_>, out: &mut Vec<u8>) -> Result<()> {
        let header = format!(
            "<{}>1 {} {} custos - - - ",
            PRIORITIES[usize::from(label.is_warning)],
            precise(label.time),
            label.node
        );
        let mut add = |message: &[u8]| {
            write!(out, "{} {header}", header.len() + message.len()).and_then(|()| out.write_all(message))
        };
        if header.len() + json.len() <= self.limit {
            return Ok(add(json)?);
        }
        let (mut rest, mut pieces) = (str::from_utf8(json)?, Vec::new());
        while !rest.is_empty() {
            // Escaping can double a piece.
            let (piece, after) = rest.split_at(rest.floor_char_boundary((self.limit - PART_OVERHEAD_BYTES) / 2));
            pieces.push(piece);
            rest = after;
        }
        for (piece, number) in pieces.iter().zip(1u32..) {
            let part = json!({"id": format!("{id}#{number}"), "type": "part", "part": number, "parts": pieces.len(), "piece": piece});
            add(&serde_json::to_vec(&part)?)?;
        }
        Ok(())
    }

    /// The one that is open, or else a new one that has been sent all that is unconfirmed.
    fn take_connection(&mut self) -> Result<Connection> {
        self.connection.take().map_or_else(
            || {
                let mut connection = self.connect()?;
                connection.write(&self.unconfirmed).map(|()| connection)
            },
            Ok,
        )
    }

    fn connect(&self) -> Result<Connection> {
        let mut tried = Err(ErrorKind::AddrNotAvailable.into());
        for address in self.address.as_str().to_socket_addrs()? {
            tried = tried.or_else(|_: std::io::Error| TcpStream::connect_timeout(&address, PATIENCE / 3));
        }
        let mut socket = tried?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let Some((config, name)) = &self.tls else { return Ok(Connection::Tcp(socket)) };
        let mut tls = ClientConnection::new(Arc::clone(config), name.clone())?;
        tls.complete_io(&mut socket)
            .context("TLS failed; check --ca, and that the server's certificate has this name")?;
        Ok(Connection::Tls(Box::new(StreamOwned::new(tls, socket))))
    }

    fn try_send(&mut self, messages: &[u8]) -> Result<()> {
        if self.unconfirmed.len() >= MAX_UNCONFIRMED_BYTES {
            self.try_confirm()?;
        }
        let mut connection = self.take_connection()?;
        connection.write(messages)?;
        self.unconfirmed.extend_from_slice(messages);
        self.connection = Some(connection);
        Ok(())
    }

    fn try_confirm(&mut self) -> Result<()> {
        if self.unconfirmed.is_empty() {
            return Ok(());
        }
        let mut old = self.take_connection()?;
        let mut new = self.connect()?;
        // A server that closed it of its own accord has not read all.
        anyhow::ensure!(!old.ends_within(Duration::from_millis(1))?, "it has closed the connection");
        old.close_our_side()?;
        anyhow::ensure!(old.ends_within(PATIENCE)?, "it is not reading");
        anyhow::ensure!(!new.ends_within(SURVIVAL)?, "it has closed the connection");
        self.unconfirmed = Vec::new();
        self.connection = Some(new);
        Ok(())
    }
}

impl Destination for Syslog {
    fn send(&mut self, _: &[u8], unsent: &mut Vec<Document<'_>>, _: &mut Vec<Refused>) -> Result<()> {
        let mut messages = Vec::new();
        unsent.iter().try_for_each(|document| self.frame(document, &mut messages))?;
        self.try_send(&messages).with_context(|| format!("cannot send to the syslog server {}", self.address))
    }

    fn confirm(&mut self) -> Result<()> {
        self.try_confirm().with_context(|| format!("cannot send to the syslog server {}", self.address))
    }
}

impl Connection {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(match self {
            Self::Tcp(socket) => socket.write_all(bytes),
            Self::Tls(stream) => stream.write_all(bytes).and_then(|()| stream.flush()),
        }?)
    }

    fn close_our_side(&mut self) -> Result<()> {
        if let Self::Tls(stream) = self {
            stream.conn.send_close_notify();
            stream.flush()?;
        }
        // A TLS server may have closed its side already.
        let _ = self.socket().shutdown(Shutdown::Write);
        Ok(())
    }

    /// Whether the server closes its side in that time. It is an error if it resets the connection.
    fn ends_within(&mut self, time: Duration) -> Result<bool> {
        self.socket().set_read_timeout(Some(time))?;
        let read = match self {
            Self::Tcp(socket) => socket.read(&mut [0]),
            Self::Tls(stream) => stream.read(&mut [0]),
        };
        match read.map_err(|error| (error.kind(), error)) {
            Ok(0) | Err((ErrorKind::UnexpectedEof, _)) => Ok(true),
            Ok(_) => bail!("it answers, which no syslog server does; check the port, and tcp:// or tls://"),
            Err((ErrorKind::WouldBlock | ErrorKind::TimedOut, _)) => Ok(false),
            Err((_, error)) => Err(error.into()),
        }
    }

    fn socket(&self) -> &TcpStream {
        match self {
            Self::Tcp(socket) => socket,
            Self::Tls(stream) => &stream.sock,
        }
    }
}
