//! `custos-node feed`, both ends.
//!
//! After the request the command sends pieces, each after its length as four bytes, and an empty piece at the end.
//! The daemon answers with [`Progress`] lines until one says that it is done.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use custos_evidence::Name;
use custos_evidence::header::Flags;
use custos_host::cli::terminal;
use custos_host::os::control::Connection;
use custos_protocol::lifecycle::LogState;
use custos_sources::{Batch, Lines};
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use serde::{Deserialize, Serialize};

use crate::config::folder::Folder;
use crate::driver::requests::{ControlRequest, Wait};
use crate::driver::running::RunningNode;
use crate::ingest::recorder::Recorder;

const PIECE_BYTES: usize = 128 << 10;
/// Pieces that are waiting share the cost of a batch. More of them would not stay in the cache.
const MAX_PIECES_PER_BATCH: usize = 2;
/// While it waits, the daemon writes this often, which is also how it learns that the command has gone.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The name of the log that these records belong to, such as "audit"
    #[arg(long)]
    source: Name,
    /// What has to be true of the records before the command returns
    #[arg(long, value_enum, default_value = "committed", ignore_case = true)]
    wait: Wait,
    /// The file to seal [default: standard input]
    file: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    committed_bytes: u64,
    /// What the daemon is waiting for, if that may take a while.
    delay: Option<String>,
    done: bool,
}

pub(crate) fn send(folder: &Folder, Options { source, wait, file }: Options) -> Result<()> {
    let (input, label) = match file.filter(|path| path.as_os_str() != "-") {
        Some(path) => {
            ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
            let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            (file, path.display().to_string())
        }
        None => (File::from(io::stdin().as_fd().try_clone_to_owned()?), "standard input".into()),
    };
    let mut connection = ControlRequest::Feed { source, wait }.send_to(folder)?;
    // The daemon accepts or refuses first, so that a refusal takes nothing from a pipe.
    let mut progress: Progress = connection.read_reply()?;
    let (writer, (failures, failure)) = (connection.duplicate()?, mpsc::channel());
    thread::spawn(move || copy(input, writer, &failures));
    while !progress.done {
        let committed =
            || format!("the first {} of {label} are committed", terminal::count(progress.committed_bytes, "byte"));
        let next: Progress = connection.read_reply().map_err(|error| anyhow!("{error:#}; at least {}", committed()))?;
        if let Some(delay) = next.delay.as_ref().filter(|_| next.delay != progress.delay) {
            terminal::note(format_args!("Waiting: {delay}"));
        }
        progress = next;
    }
    match failure.try_recv() {
        Ok(error) => {
            bail!("cannot read {label} past byte {}: {error}; that much is committed", progress.committed_bytes)
        }
        Err(_) => Ok(()),
    }
}

fn copy(mut input: File, mut connection: Connection, failures: &mpsc::Sender<io::Error>) -> io::Result<()> {
    let (socket, mut piece) = (connection.stream().get_mut(), vec![0; 4 + PIECE_BYTES]);
    if input.metadata().is_ok_and(|it| it.is_file()) {
        hand_pages_over(&input, socket)?;
    }
    loop {
        let size = match input.read(&mut piece[4..]) {
            Ok(size) => size,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => failures.send(error).map_or(0, |()| 0),
        };
        piece[..4].copy_from_slice(&(size as u32).to_be_bytes());
        socket.write_all(&piece[..4 + size])?;
        if size == 0 {
            return socket.shutdown(Shutdown::Write);
        }
    }
}

/// Sends as much as it can without copying it. The pipe between tells each piece's length before it is sent.
fn hand_pages_over(file: &File, socket: &mut UnixStream) -> io::Result<()> {
    let Ok((from_pipe, into_pipe)) = io::pipe() else { return Ok(()) };
    let _ = fcntl_setpipe_size(&into_pipe, PIECE_BYTES);
    // The pages are the file's own, so a long queue takes no memory, and saves a wake-up for each piece.
    let _ = rustix::net::sockopt::set_socket_send_buffer_size(&*socket, 16 * PIECE_BYTES);
    while let Ok(size @ 1..) = splice(file, None, &into_pipe, None, PIECE_BYTES, SpliceFlags::empty()) {
        socket.write_all(&(size as u32).to_be_bytes())?;
        let left = size - splice(&from_pipe, None, &*socket, None, size, SpliceFlags::empty()).unwrap_or(0);
        let mut rest = vec![0; left];
        (&from_pipe).read_exact(&mut rest).and_then(|()| socket.write_all(&rest))?;
    }
    Ok(())
}

pub(crate) fn receive(node: &Arc<RunningNode>, source: &Name, wait: Wait, connection: &mut Connection) -> Result<()> {
    ensure!(!source.is_own_source(), "the source {source} is kept for the node's own events; choose another name");
    if let Some(roster) = node.net.roster() {
        let is_auditor = roster.fleet.active(&node.id).is_some_and(|me| !me.role.logs());
        ensure!(!is_auditor, "{} is an auditor, whose log nobody keeps; feed a peer or a logger", node.id);
    }
    let mut intake = Intake {
        node,
        recorder: Recorder::new(Arc::clone(node), true),
        connection,
        appended: VecDeque::new(),
        progress: Progress::default(),
    };
    intake.connection.reply(&intake.progress)?;
    let blocks = match intake.take_all(source) {
        Ok(Some(blocks)) => blocks,
        // An empty input makes no record, yet `fetch` must tell its source from a mistyped name.
        Ok(None) => {
            [node.logger.record_event(&serde_json::json!({"event": "empty-input", "source": source}), Flags::NONE)?; 2]
        }
        Err(error) => {
            let last = node.logger.hurry();
            let _ = intake.report(&node.logger.wait_for(|state| state.head() >= last, REPORT_INTERVAL), None);
            return Err(error);
        }
    };
    node.logger.hurry();
    intake.wait_until(|state| state.head() >= blocks[1], |_| Ok(None))?;
    if wait == Wait::Replicated {
        node.machine.tell(custos_protocol::node::Local::Awaited(blocks[1]));
        let state =
            intake.wait_until(|state| state.watermark >= blocks[1], |waited| replication_delay(node, waited))?;
        ensure!(state.highest_lost < blocks[0], "a block was lost or altered on this host before it was replicated");
    }
    intake.connection.reply(&Progress { done: true, ..intake.progress })
}

fn replication_delay(node: &RunningNode, waited: Duration) -> Result<Option<String>> {
    let Some(roster) = node.enrolled()? else { return Ok(Some("this node is not enrolled yet".into())) };
    let replicas = roster.fleet.replicas_for(&node.id.name);
    ensure!(replicas > 0, "the fleet has no other node that could hold a replica; enrol one");
    let is_slow = waited > roster.fleet.parameters(&node.id.name).period() * 3 + Duration::from_secs(10);
    Ok(is_slow.then(|| {
        format!("the records are committed, but not yet held by {}", terminal::count(replicas as u64, "peer"))
    }))
}

struct Intake<'a> {
    node: &'a RunningNode,
    recorder: Recorder,
    connection: &'a mut Connection,
    /// Each block that is not durable yet, and how many bytes of the input it holds.
    appended: VecDeque<(u64, u64)>,
    progress: Progress,
}

impl Intake<'_> {
    /// Gives the first and the last block that got records.
    fn take_all(&mut self, source: &Name) -> Result<Option<[u64; 2]>> {
        let (mut lines, mut blocks) = (Lines::default(), None::<[u64; 2]>);
        loop {
            // If the command dies, all that it had sent is sealed. So is a line whose end is long in coming.
            let waiting_bytes = rustix::io::ioctl_fionread(self.connection.stream().get_ref())? as usize;
            let is_quiet = waiting_bytes == 0 && self.is_quiet()?;
            self.recorder.arrived = Instant::now();
            let pieces = (waiting_bytes / (4 + PIECE_BYTES)).clamp(1, MAX_PIECES_PER_BATCH);
            let has_more = is_quiet || (0..pieces).all(|_| self.read_piece(&mut lines).unwrap_or(false));
            if !has_more || is_quiet {
                lines.finish();
            }
            if let Some((lengths, data)) = lines.records() {
                let block = self.append(source, lengths, data)?;
                blocks = Some([blocks.map_or(block, |[first, _]| first), block]);
                lines.drop_records();
            }
            if !has_more {
                return Ok(blocks);
            }
        }
    }

    /// Waits a second for input. If none comes, it uses the pause to say what is committed.
    fn is_quiet(&mut self) -> Result<bool> {
        let stream = self.connection.stream();
        stream.get_ref().set_read_timeout(Some(REPORT_INTERVAL))?;
        let is_quiet = stream.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        stream.get_ref().set_read_timeout(None)?;
        if is_quiet {
            let state = self.node.logger.state();
            let _ = self.report(&state, None);
        }
        Ok(is_quiet)
    }

    /// Says whether more may follow.
    fn read_piece(&mut self, lines: &mut Lines) -> Result<bool> {
        let mut size = [0; 4];
        self.connection.stream().read_exact(&mut size)?;
        let size = u32::from_be_bytes(size) as usize;
        ensure!(size <= PIECE_BYTES, "a piece is over the limit of {PIECE_BYTES} bytes");
        Ok(size > 0 && lines.read_from(self.connection.stream(), size)? == size)
    }

    fn append(&mut self, source: &Name, lengths: &[u8], data: &[u8]) -> Result<u64> {
        loop {
            let batch = Batch { records: Some((lengths, data)), ..Batch::default() };
            let block = self.recorder.append(source, &batch, REPORT_INTERVAL)?;
            match (block, self.appended.back_mut()) {
                (Some(block), Some((last, bytes))) if *last == block => *bytes += data.len() as u64,
                _ => {
                    self.appended.extend(block.map(|block| (block, data.len() as u64)));
                    let state = self.node.logger.state();
                    // A command that has gone still gets the rest of its input sealed.
                    let _ = self.report(&state, None);
                }
            }
            if let Some(block) = block {
                return Ok(block);
            }
        }
    }

    fn wait_until(
        &mut self,
        is_reached: impl Fn(&LogState) -> bool,
        delay: impl Fn(Duration) -> Result<Option<String>>,
    ) -> Result<LogState> {
        let began = Instant::now();
        loop {
            let state = self.node.logger.wait_for(&is_reached, REPORT_INTERVAL);
            if is_reached(&state) {
                return self.report(&state, None).map(|()| state);
            }
            self.report(&state, delay(began.elapsed())?)?;
        }
    }

    fn report(&mut self, state: &LogState, delay: Option<String>) -> Result<()> {
        while let Some((_, bytes)) = self.appended.pop_front_if(|(block, _)| *block <= state.head()) {
            self.progress.committed_bytes += bytes;
        }
        self.progress.delay = state.trouble.clone().or(delay);
        self.connection.reply(&self.progress)
    }
}
