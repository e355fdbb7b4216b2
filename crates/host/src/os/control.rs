//! The Unix socket through which commands ask a running daemon. Each message is one line of JSON.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::os::descriptors::COMMANDS;
use crate::os::files::Lock;

const SOCKET_FILE: &str = "control.sock";
pub const LOCK_FILE: &str = "daemon.lock";
const MAX_REQUEST_BYTES: u64 = 64 << 10;
const MAX_REPLY_BYTES: u64 = 1 << 30;
/// A script may run a command right after it has started the daemon.
const WAIT_FOR_DAEMON: Duration = Duration::from_secs(3);
const WAIT_FOR_STARTING_DAEMON: Duration = Duration::from_secs(60);
const WAIT_FOR_REPLY: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
struct Opening<T> {
    version: u32,
    request: T,
}

/// One daemon at a time may use a folder.
pub fn lock_folder(dir: &Path) -> Result<Lock> {
    // A daemon that was just killed may hold the lock for a moment longer, and so does a command that looks for one.
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match Lock::try_take(&dir.join(LOCK_FILE))? {
            Some(lock) => return Ok(lock),
            None if Instant::now() < deadline => thread::sleep(Duration::from_millis(20)),
            None => bail!("another daemon is already using {}; stop it, or give this one its own --dir", dir.display()),
        }
    }
}

/// Serves each connection on a thread of its own. A socket left by an earlier daemon is replaced; the lock shows
/// that it is stale.
pub fn serve<T: DeserializeOwned>(
    dir: &Path,
    _: &Lock,
    handle: impl Fn(T, &mut Connection) -> Result<()> + Send + Sync + 'static,
) -> Result<Listening> {
    let path = dir.join(SOCKET_FILE);
    let _ = fs::remove_file(&path);
    let listener = through_short_path(dir, SOCKET_FILE, UnixListener::bind)
        .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener))
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    let handle = Arc::new(handle);
    thread::spawn(move || {
        for stream in listener.incoming() {
            let Ok(stream) = stream else {
                // Out of descriptors, most likely. Trying again at once would spin.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            let mut connection = Connection(BufReader::new(stream));
            let Some(place) = COMMANDS.admit(connection.0.get_ref()) else {
                connection.refuse(&too_busy());
                continue;
            };
            let handle = Arc::clone(&handle);
            let _ = thread::Builder::new().spawn(move || {
                let _place = place;
                if let Err(error) = connection.read_request().and_then(|request| handle(request, &mut connection)) {
                    connection.refuse(&error);
                }
            });
        }
    });
    Ok(Listening(path))
}

fn too_busy() -> anyhow::Error {
    match COMMANDS.size() {
        most if COMMANDS.taken() >= most => anyhow!("the daemon is serving {most} commands already; try again"),
        _ => anyhow!("the daemon is short of file descriptors; try again, or raise its limit on open files"),
    }
}

/// Removes the socket when dropped.
pub struct Listening(PathBuf);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Sends a request and gives its one reply. `daemon` is the command that starts the daemon, for the error message.
pub fn ask<R: DeserializeOwned>(dir: &Path, daemon: &str, request: &impl Serialize) -> Result<R> {
    let mut connection = Connection::open(dir, daemon, request)?;
    connection.0.get_ref().set_read_timeout(Some(WAIT_FOR_REPLY))?;
    connection.read_reply()
}

pub fn is_daemon_running(dir: &Path) -> bool {
    dir.join(LOCK_FILE).exists() && matches!(Lock::try_take(&dir.join(LOCK_FILE)), Ok(None))
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(dir: &Path, daemon: &str, request: &impl Serialize) -> Result<Self> {
        let began = Instant::now();
        let stream = loop {
            match through_short_path(dir, SOCKET_FILE, UnixStream::connect) {
                Ok(stream) => break stream,
                Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    bail!("cannot reach the daemon in {}: {error}; run this as the daemon's user", dir.display())
                }
                Err(_) if !dir.is_dir() => bail!("there is no folder {}; check --dir", dir.display()),
                Err(_) if began.elapsed() < WAIT_FOR_DAEMON => {}
                Err(_) if began.elapsed() < WAIT_FOR_STARTING_DAEMON && is_daemon_running(dir) => {}
                Err(_) => bail!("no daemon is running in {0}; start it with `{daemon} --dir {0}`", dir.display()),
            }
            thread::sleep(Duration::from_millis(20));
        };
        let mut connection = Self(BufReader::new(stream));
        if let Err(error) = connection.write_line(&Opening { version: 1, request }) {
            // A daemon that is too busy says so and hangs up, without waiting for the request.
            let _ = connection.0.get_ref().shutdown(Shutdown::Write);
            let refusal = connection.read_line::<Result<(), String>>(MAX_REQUEST_BYTES).ok().and_then(Result::err);
            return Err(refusal.map_or(error, anyhow::Error::msg));
        }
        Ok(connection)
    }

    pub fn reply(&mut self, reply: &impl Serialize) -> Result<()> {
        self.write_line(&Ok::<_, String>(reply))
    }

    pub fn read_reply<R: DeserializeOwned>(&mut self) -> Result<R> {
        self.read_line::<Result<R, String>>(MAX_REPLY_BYTES)?.map_err(anyhow::Error::msg)
    }

    /// For a request that is followed by raw bytes.
    pub fn stream(&mut self) -> &mut BufReader<UnixStream> {
        &mut self.0
    }

    /// A second handle, so that one thread can write while another reads.
    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self(BufReader::new(self.0.get_ref().try_clone()?)))
    }

    fn read_request<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.0.get_ref().set_read_timeout(Some(WAIT_FOR_REPLY))?;
        let opening: Opening<serde_json::Value> = self.read_line(MAX_REQUEST_BYTES)?;
        self.0.get_ref().set_read_timeout(None)?;
        let request = serde_json::from_value(opening.request).ok().filter(|_| opening.version == 1);
        request.context("the daemon does not know this request; restart it so that both are of one release")
    }

    fn refuse(&mut self, error: &anyhow::Error) {
        let _ = self.write_line(&Err::<(), _>(format!("{error:#}")));
    }

    fn write_line(&mut self, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line).map_err(|_| anyhow!("the daemon closed the connection"))
    }

    fn read_line<T: DeserializeOwned>(&mut self, limit: u64) -> Result<T> {
        let mut line = Vec::new();
        match self.0.by_ref().take(limit).read_until(b'\n', &mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the daemon does not answer; is it frozen, or its disk stuck?")
            }
            _ => ensure!(line.len() as u64 != limit, "the message is over the limit of {limit} bytes"),
        }
        ensure!(line.ends_with(b"\n"), "the daemon stopped before it answered");
        serde_json::from_slice(&line).context("the message is not what this release expects")
    }
}

/// A socket's path may have only 107 bytes, so it is named through a descriptor of its folder.
pub fn through_short_path<T>(
    dir: &Path,
    name: &str,
    open: impl FnOnce(PathBuf) -> std::io::Result<T>,
) -> std::io::Result<T> {
    let direct = dir.join(name);
    if direct.as_os_str().len() < 100 {
        return open(direct);
    }
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into())
}
