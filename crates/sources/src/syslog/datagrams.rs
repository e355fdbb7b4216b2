//! UDP and Unix datagrams: one message each.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use custos_evidence::body::MAX_RECORD_BYTES;
use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};

use super::sockets::Bound;
use super::{framing, seal_from, sender_ip};
use crate::{BATCH_BYTES, Batch, Endpoint, Lines, Pace, Positions, Reader, Sink, saved_position, waiting};

/// UDP cannot push back, so bursts wait in the kernel. It grants no more than `net.core.rmem_max`.
const KERNEL_BUFFER_BYTES: usize = 16 << 20;
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
const KEY: &[u8] = b"udp-drops";

pub(super) struct Datagrams {
    endpoint: Endpoint,
    bound: Bound,
    buffer: Vec<u8>,
    /// The kernel's name for the socket in this boot, and how many of its drops are sealed.
    drops: (String, u64),
    count_at: Option<Instant>,
}

impl Datagrams {
    pub(super) fn new(endpoint: &Endpoint, bound: Bound, positions: &Positions) -> Result<Self> {
        // systemd can grant more than that, and asking again would take it away.
        if !bound.outlives_the_node {
            let _ = sockopt::set_socket_recv_buffer_size(&bound.socket, KERNEL_BUFFER_BYTES);
        }
        let boot = crate::boot_id().to_owned();
        let name = format!("{} {}", rustix::fs::fstat(&bound.socket)?.st_ino, boot.trim());
        let saved = saved_position::<(String, u64)>(positions, KEY)?.filter(|(saved, _)| *saved == name);
        let (drops, buffer) = (saved.unwrap_or((name, 0)), vec![0; MAX_RECORD_BYTES]);
        Ok(Self { endpoint: endpoint.clone(), bound, buffer, drops, count_at: None })
    }

    fn receive(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let (mut lines, mut last_sender, mut total) = (Lines::default(), None::<IpAddr>, 0);
        let pace = loop {
            let (size, whole_size, sender) =
                match rustix::net::recvfrom(&self.bound.socket, &mut self.buffer[..], RecvFlags::TRUNC) {
                    Err(Errno::AGAIN | Errno::INTR) => break Ok(Pace::Idle),
                    Err(error) => break Err(error).with_context(|| format!("cannot receive on {}", self.endpoint)),
                    Ok(received) => received,
                };
            let sender = sender_ip(sender);
            if sender != last_sender {
                seal_from(std::mem::replace(&mut last_sender, sender), &mut lines, sink)?;
            }
            if size > 0 {
                framing::push_message(self.buffer[..size].to_vec(), &mut lines);
            }
            if whole_size > size {
                let detail =
                    format!("only the first {size} bytes of a message of {whole_size} on {} are kept", self.endpoint);
                sink.seal(Batch::of_loss(Some(1), "message-cut", detail))?;
            }
            self.count_at.get_or_insert_with(|| Instant::now() + COUNT_INTERVAL);
            // Empty messages count too, or a flood of them would keep this from returning.
            total += size + 16;
            if total >= BATCH_BYTES {
                break Ok(Pace::Busy);
            }
        };
        seal_from(last_sender, &mut lines, sink)?;
        pace
    }

    fn count_drops(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Endpoint::Udp(address) = self.endpoint else { return Ok(()) };
        let table = if address.is_ipv4() { "/proc/self/net/udp" } else { "/proc/self/net/udp6" };
        let text = std::fs::read_to_string(table).with_context(|| format!("cannot count drops from {table}"))?;
        let inode = self.drops.0.split(' ').next();
        let row = text.lines().find(|row| row.split_whitespace().nth(9) == inode);
        let Some(drops) = row.and_then(|row| row.split_whitespace().nth(12)?.parse::<i64>().ok()) else {
            return Ok(());
        };
        // The kernel's counter has 32 bits, and some kernels print it with a sign.
        let dropped = (drops as u32).wrapping_sub(self.drops.1 as u32);
        if dropped > 0 {
            self.drops.1 += u64::from(dropped);
            let detail =
                format!("the kernel had no room for them on {}; raise net.core.rmem_max, or use TCP", self.endpoint);
            sink.seal(Batch::of_loss(Some(dropped.into()), "socket-full", detail).at(KEY, &self.drops))?;
        }
        Ok(())
    }
}

impl Reader for Datagrams {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        if self.count_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.count_drops(sink)?;
        }
        self.receive(sink)
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        let patience = self.count_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        waiting::readable([self.bound.socket.as_fd(), alarm], patience);
    }

    fn finish(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if !self.bound.outlives_the_node {
            // From here on a Unix sender gets an error, and not a message that nobody will read.
            let _ = matches!(self.endpoint, Endpoint::Unix(_))
                .then(|| rustix::net::shutdown(&self.bound.socket, rustix::net::Shutdown::Read));
            super::drain(&self.endpoint.clone(), sink, |sink| self.receive(sink))?;
        }
        self.count_drops(sink)
    }
}
