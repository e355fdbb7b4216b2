//! Syslog and captured records from a VM, through a file that QEMU shares with it as an ivshmem device.
//!
//! The file is read and written, and never mapped. So nothing that is done to it can raise a signal here.

pub mod layout;
pub(crate) mod ring;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use layout::{HEAD_AT, ID_AT, MAGIC, TAIL_AT};
use ring::{Cursor, Header, Memory, Ring};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::capture::Pulse;
use crate::settings::VmSettings;
use crate::{Batch, Lines, Pace, Positions, Reader, Remark, Sink, saved_position, waiting};

const KEY: &[u8] = b"vm";
const MEMORY_BYTES: std::ops::RangeInclusive<u64> = 1 << 20..=1 << 30;
/// Each loss has a block committed, so a guest may cause only one in this time. The file is looked for as often.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Position {
    /// The host's boot, and the file's device and inode.
    file: (String, u64, u64),
    /// Random. It is in the memory too, and shows that the memory is still the same.
    id: u64,
    cursor: Cursor,
    /// The guest's own count, as far as it is sealed.
    dropped: u64,
    /// Holes that were given up, and are not reported yet.
    abandoned: u64,
}

pub(crate) struct Vm {
    settings: VmSettings,
    private: Vec<PathBuf>,
    shared: Option<(Shared, Ring)>,
    position: Option<Position>,
    /// The room that each ticket frees. Until then, a crash finds the messages there again.
    freed: VecDeque<(u64, u64)>,
    began: Instant,
    review_at: Instant,
    /// For the rate: when all that has been read would have been due.
    paid_until: Instant,
    /// Of `custos-capture` in the guest, and the count of its beats when that was last looked at.
    pulse: Pulse,
    beats: Option<u64>,
}

struct Shared {
    file: File,
    name: (String, u64, u64),
    bytes: u64,
}

impl Vm {
    pub(crate) fn open(settings: &VmSettings, positions: &Positions, private: &[PathBuf]) -> Result<Self> {
        let (settings, private, now) = (settings.clone(), private.to_vec(), Instant::now());
        let (shared, position, freed) = (None, saved_position(positions, KEY)?, VecDeque::new());
        Ok(Self {
            settings,
            private,
            shared,
            position,
            freed,
            began: now,
            review_at: now,
            paid_until: now,
            pulse: Pulse::default(),
            beats: None,
        })
    }

    /// Goes on where it was if the memory is the same, and else begins with what waits in it.
    fn attach(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let shared = Shared::open(&self.settings, &self.private)?;
        let (header, ring) = (Header::read(&shared)?, Ring::new(shared.bytes));
        let is_known = |known: &&mut Position| known.file == shared.name || (header.has_magic && header.id == known.id);
        if let Some(known) = self.position.as_mut().filter(is_known) {
            known.file.clone_from(&shared.name);
            self.freed.push_back((sink.seal(Batch::default().at(KEY, known))?, known.cursor.done()));
        } else {
            ensure!(header.has_magic || header.is_blank, "{} {NOT_OURS}", self.settings.memory.display());
            let cursor = Some(Cursor::at(header.tail)).filter(|cursor| ring.is_plausible(cursor, header.head));
            let position = shared.claim(cursor.filter(|_| header.has_magic))?;
            // Across a boot of the host, the memory goes with the VM.
            let was_missed = self.position.replace(position.clone()).is_some_and(|old| old.file.0 == position.file.0);
            let detail =
                format!("{} was replaced, with any messages that waited in it", self.settings.memory.display());
            let batch = if was_missed { Batch::of_loss(None, "memory-lost", detail) } else { Batch::default() };
            sink.seal(batch.at(KEY, &position))?;
        }
        self.shared = Some((shared, ring));
        Ok(())
    }

    fn read(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let (Some((shared, ring)), Some(position)) = (&mut self.shared, &mut self.position) else {
            return Ok(Pace::Idle);
        };
        let (header, now) = (Header::read(shared)?, Instant::now());
        let is_sound = header.has_magic && header.id == position.id && ring.is_plausible(&position.cursor, header.head);
        if !is_sound || self.paid_until > now + REVIEW_INTERVAL {
            return Ok(Pace::Idle);
        }
        while let Some((_, tail)) = self.freed.pop_front_if(|(ticket, _)| sink.is_committed(*ticket)) {
            shared.write(&tail.to_le_bytes(), TAIL_AT)?;
        }
        let (mut reached, mut lines) = (position.clone(), Lines::default());
        reached.abandoned += ring.take(shared, &mut reached.cursor, header.head, now - self.began, &mut lines)?;
        if reached == *position {
            return Ok(Pace::Idle);
        }
        let bytes = lines.records().map_or(0, |(_, bytes)| bytes.len() as u64);
        let cost = bytes.max(reached.cursor.next - position.cursor.next) as f64 / self.settings.bytes_per_second as f64;
        self.paid_until = self.paid_until.max(now) + Duration::from_secs_f64(cost);
        let ticket = sink.seal(Batch { records: lines.records(), ..Batch::default() }.at(KEY, &reached))?;
        self.freed.pop_back_if(|(last, _)| *last == ticket);
        self.freed.push_back((ticket, reached.cursor.done()));
        *position = reached;
        Ok(if position.cursor.next < header.head { Pace::Busy } else { Pace::Idle })
    }

    fn feel_pulse(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Some((shared, _)) = self.shared.as_ref().filter(|_| self.settings.capture) else { return Ok(()) };
        let beats = Header::read(shared)?.pulse;
        if self.beats.replace(beats).is_some_and(|before| before != beats) {
            self.pulse.beat();
        }
        Ok(self.pulse.check(sink)?)
    }

    fn report_losses(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let (Some((shared, ring)), Some(position)) = (&self.shared, &mut self.position) else { return Ok(()) };
        let header = Header::read(shared)?;
        if !header.has_magic || header.id != position.id || !ring.is_plausible(&position.cursor, header.head) {
            *position = shared.claim(None)?;
            self.freed.clear();
            let detail = "something other than the library wrote in the shared memory; it is begun anew";
            sink.seal(Batch::of_loss(None, "memory-damaged", detail.into()).at(KEY, position))?;
            return Ok(());
        }
        if header.dropped != position.dropped {
            let count = header.dropped.checked_sub(std::mem::replace(&mut position.dropped, header.dropped));
            let detail = "by the guest's own count: the shared memory was full or not ready, or they were over 64 KiB";
            sink.seal(Batch::of_loss(count, "guest-dropped", detail.into()).at(KEY, position))?;
        }
        if position.abandoned > 0 {
            let (count, detail) =
                (std::mem::take(&mut position.abandoned), "they were begun and never finished, or overwritten");
            sink.seal(Batch::of_loss(Some(count), "message-unfinished", detail.into()).at(KEY, position))?;
        }
        Ok(())
    }
}

impl Reader for Vm {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        if self.shared.is_none() {
            self.attach(sink)?;
        }
        let (path, is_time) = (self.settings.memory.clone(), self.review_at <= Instant::now());
        let mut read_and_review = || {
            let pace = self.read(sink)?;
            if is_time {
                self.review_at = Instant::now() + REVIEW_INTERVAL;
                self.report_losses(sink)?;
                self.feel_pulse(sink)?;
                let is_replaced = |(shared, _): &mut (Shared, Ring)| {
                    !fs::metadata(&path)
                        .is_ok_and(|it| (it.dev(), it.ino(), it.len()) == (shared.name.1, shared.name.2, shared.bytes))
                };
                self.shared.take_if(|shared| pace == Pace::Idle && is_replaced(shared));
            }
            anyhow::Ok(pace)
        };
        read_and_review().inspect_err(|_| self.shared = None).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The device has no way to call the host.
    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        waiting::readable([alarm], Duration::from_micros(self.settings.poll_us));
    }

    fn finish(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.report_losses(sink)
    }

    fn trouble(&self) -> Option<String> {
        let is_missed = self.settings.capture && !self.pulse.is_alive() && self.began.elapsed() > 3 * REVIEW_INTERVAL;
        is_missed.then(|| "custos-capture gives no sign of life; start the VM, and the helper in it".into())
    }
}

const NOT_OURS: &str = "holds something else, and is left alone; give the VM an empty file of its own";

pub(crate) fn check(settings: &VmSettings, private: &[PathBuf]) -> Result<Vec<Remark>> {
    if settings.memory.metadata().is_ok_and(|it| it.is_file() && it.len() == 0) {
        return Ok(vec![Remark::Warning("it is empty until QEMU starts the VM".into())]);
    }
    let shared = Shared::open(settings, private)?;
    let header = Header::read(&shared)?;
    ensure!(header.has_magic || header.is_blank, "{} {NOT_OURS}", settings.memory.display());
    let is_public = shared.file.metadata()?.mode() & 0o006 != 0;
    let warning =
        is_public.then(|| Remark::Warning("every user of this host can get at it; run `chmod o=` on it".into()));
    Ok([Remark::Fact(format!("it has {}", bytesize::ByteSize(shared.bytes)))].into_iter().chain(warning).collect())
}

impl Shared {
    fn open(settings: &VmSettings, private: &[PathBuf]) -> Result<Self> {
        let (path, flags) = (&settings.memory, OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC);
        let file = File::from(rustix::fs::open(path, flags, Mode::empty()).with_context(|| {
            format!(
                "make {} a plain file that both QEMU and the node may write, since it cannot be opened",
                path.display()
            )
        })?);
        let (metadata, real_path) = (file.metadata()?, path.canonicalize()?);
        ensure!(
            !private.iter().any(|dir| real_path.starts_with(dir)),
            "{} is in the node's own folder; use /run/custos",
            path.display()
        );
        ensure!(
            metadata.is_file() && metadata.len().is_power_of_two() && MEMORY_BYTES.contains(&metadata.len()),
            "{0} must have a power of two from 1 MiB to 1 GiB; QEMU gives an empty one its size",
            path.display()
        );
        let boot = crate::boot_id().to_owned();
        Ok(Self { file, name: (boot, metadata.dev(), metadata.ino()), bytes: metadata.len() })
    }

    /// With nothing `waiting`, the ring is begun anew.
    ///
    /// The library writes nothing until it finds the magic, so that it cannot harm another device's memory.
    fn claim(&self, waiting: Option<Cursor>) -> Result<Position> {
        // Far from every earlier position, so that no old entry passes for a new one.
        let anew = u64::from(u32::from_le_bytes(custos_host::random()?)) << 24;
        if waiting.is_none() {
            self.write([anew, 0].map(u64::to_le_bytes).as_flattened(), HEAD_AT as u64)?;
        }
        let cursor = waiting.unwrap_or(Cursor::at(anew));
        let id = u64::from_le_bytes(custos_host::random()?);
        self.write(&id.to_le_bytes(), ID_AT)?;
        self.write(&cursor.next.to_le_bytes(), TAIL_AT)?;
        self.write(MAGIC, 0)?;
        Ok(Position { file: self.name.clone(), id, cursor, dropped: 0, abandoned: 0 })
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }
}

impl Memory for Shared {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(bytes, offset)
    }
}
