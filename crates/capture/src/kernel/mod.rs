//! The hooks and the maps in the kernel.

mod buffer;
mod hooks;
mod pins;
pub(crate) mod requirements;
mod settings;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::EbpfLoader;
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::links::PinnedLink;
use buffer::Buffer;
pub(crate) use pins::Pins;
use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_gettime};
use settings::Settings;

use crate::config::{Calls, Config};

/// The maps that the helper uses. The programs keep the others alive.
const PINNED_MAPS: [&str; 8] = ["settings", "words", "events", "bell", "paths", "logs", "cgroups", "users"];

/// The first seven are in `bpf/shared.h` too.
#[derive(Clone, Copy)]
pub(crate) enum Word {
    IsAsleep,
    Dropped,
    Probes,
    Helper,
    HelperSince,
    Node,
    NodeSince,
    BufferId,
    Gaps,
    /// As far as the other end has them safe.
    DroppedAndTold,
    GapsTold,
}

pub(crate) struct Kernel {
    pub(crate) buffer: Buffer,
    pub(crate) hook_count: usize,
    bell: RingBuf<MapData>,
    words: Array<MapData, u64>,
    settings: Array<MapData, Settings>,
    /// As last written.
    expected: Settings,
    _hooks: Vec<PinnedLink>,
    _pins: Pins,
}

impl Kernel {
    /// Goes on with the hooks and the buffer that are there, under these settings.
    pub(crate) fn attach(dir: &Path, programs: &[u8], config: &Config) -> Result<Self> {
        ensure_capabilities()?;
        let pins = Pins::lock(dir)?;
        let kept = pins.open_hooks(programs);
        let is_new = kept.is_none();
        let hooks = match kept {
            Some(hooks) => hooks,
            None => load(&pins, programs, config)?,
        };
        let map = |name| anyhow::Ok(Map::from_map_data(pins.open_map(name)?)?);
        settings::set_names(&mut map("paths")?.try_into()?, &config.ignore.paths, &config.only.paths)?;
        settings::set_names(&mut map("cgroups")?.try_into()?, &config.ignore.cgroups, &config.only.cgroups)?;
        settings::set_names(&mut map("logs")?.try_into()?, &[], &config.logs)?;
        settings::set_users(&mut map("users")?.try_into()?, config)?;
        let mut kernel = Self {
            buffer: Buffer::open(&pins.open_map("events")?)?,
            hook_count: hooks.len(),
            bell: map("bell")?.try_into()?,
            words: map("words")?.try_into()?,
            settings: map("settings")?.try_into()?,
            expected: [0; _],
            _hooks: hooks,
            _pins: pins,
        };
        if kernel.word(Word::BufferId)? == 0 {
            kernel.set_word(Word::BufferId, u64::from_ne_bytes(custos_host::random()?) | 1)?;
        } else if is_new {
            kernel.note_gap()?;
        }
        if kernel.buffer.capacity() != u64::from(config.buffer_bytes) {
            let size = bytesize::ByteSize(kernel.buffer.capacity());
            tracing::warn!("the buffer keeps its {size} until `systemctl restart custos-capture-hooks`");
        }
        kernel.leave_out(Word::Helper, Word::HelperSince, std::process::id())?;
        kernel.record(config, &config.calls).map(|()| kernel)
    }

    pub(crate) fn record(&mut self, config: &Config, calls: &Calls) -> Result<()> {
        self.expected = settings::encode(config, calls, u32::from_ne_bytes(custos_host::random()?))?;
        Ok(self.settings.set(0, self.expected, 0)?)
    }

    /// Says whether someone else had changed the settings.
    pub(crate) fn restore_settings(&mut self) -> Result<bool> {
        let has_changed = self.settings.get(&0, 0)? != self.expected;
        if has_changed {
            self.settings.set(0, self.expected, 0)?;
        }
        Ok(has_changed)
    }

    /// The sysctl `kernel.ftrace_enabled` can switch them off without a word.
    pub(crate) fn do_hooks_run(&self) -> Result<bool> {
        let before = self.word(Word::Probes)?;
        std::fs::File::open("/").context("cannot open /")?;
        Ok(self.word(Word::Probes)? != before)
    }

    pub(crate) fn note_gap(&mut self) -> Result<()> {
        self.set_word(Word::Gaps, self.word(Word::Gaps)? + 1)
    }

    pub(crate) fn leave_out_node(&mut self, process: u32) -> Result<()> {
        self.leave_out(Word::Node, Word::NodeSince, process)
    }

    /// [`Kernel::bell`] then becomes readable at the next event.
    pub(crate) fn arm_bell(&mut self) -> Result<()> {
        while self.bell.next().is_some() {}
        self.set_word(Word::IsAsleep, 1)?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub(crate) fn word(&self, word: Word) -> Result<u64> {
        Ok(self.words.get(&(word as u32), 0)?)
    }

    pub(crate) fn set_word(&mut self, word: Word, value: u64) -> Result<()> {
        Ok(self.words.set(word as u32, value, 0)?)
    }

    fn leave_out(&mut self, id: Word, since: Word, process: u32) -> Result<()> {
        self.set_word(id, process.into())?;
        self.set_word(since, monotonic().as_nanos() as u64)
    }
}

/// The clock that events carry.
pub(crate) fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

fn ensure_capabilities() -> Result<()> {
    let held = rustix::thread::capabilities(None)?.effective;
    let is_enough =
        held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON) || held.contains(CapabilitySet::SYS_ADMIN);
    ensure!(is_enough, "this takes CAP_BPF and CAP_PERFMON; run it as root, or use custos-capture.service");
    Ok(())
}

fn load(pins: &Pins, programs: &[u8], config: &Config) -> Result<Vec<PinnedLink>> {
    let survey = requirements::survey()?;
    survey.warnings().for_each(|warning| tracing::warn!("{warning}"));
    pins.make_room_for_maps()?;
    let mut loader = EbpfLoader::new();
    // The notes of each thread are in a kind of map that aya can make, but not read.
    loader.btf(Some(&survey.types)).allow_unsupported_maps().map_max_entries("events", config.buffer_bytes);
    PINNED_MAPS.iter().for_each(|name| _ = loader.map_pin_path(name, pins.map_path(name)));
    let mut loaded = loader.load(programs).context("cannot load the programs into this kernel")?;
    for hook in &survey.present {
        hook.load(&mut loaded, &survey.types)
            .with_context(|| format!("the kernel refuses the hook on {}", hook.target))?;
    }
    pins.replace_hooks(programs, |dir| {
        let mut hooks = survey.present.iter();
        hooks.try_for_each(|hook| {
            hook.attach(&mut loaded, dir).with_context(|| format!("cannot attach to {}", hook.target))
        })
    })?;
    pins.open_hooks(programs).context("the hooks have gone again")
}
