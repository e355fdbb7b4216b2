//! A writer, a rotator and a reader that crashes, in every order that a seed gives.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use crate::rig::Rig;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Mode {
    Rename,
    CopyTruncate,
}

struct World {
    rig: Rig,
    random: fastrand::Rng,
    mode: Mode,
    packing: Option<&'static str>,
    banner: &'static str,
    writer: File,
    written: String,
    rotations: u32,
}

impl World {
    fn write(&mut self) {
        let count = if self.random.u8(..4) == 0 { self.random.usize(..200) } else { 1 };
        let is_new = self.writer.metadata().unwrap().len() == 0;
        let lines = (0..count).map(|index| format!("line {index} after byte {}\n", self.written.len()));
        let text: String = is_new.then(|| self.banner.to_owned()).into_iter().chain(lines).collect();
        // A generation with nothing but the banner cannot be told from a copy of the next.
        if count > 0 {
            self.writer.write_all(text.as_bytes()).unwrap();
            self.written += &text;
        }
    }

    fn reopen(&mut self) {
        self.writer = File::options().create(true).append(true).open(self.rig.path("app.log")).unwrap();
    }

    /// As logrotate does it with `delaycompress`. The reader gets a chance between any two steps.
    fn rotate(&mut self) {
        self.reopen();
        wait_for_the_next_tick();
        for age in (1..=self.rotations).rev() {
            let ending = self.packing.filter(|_| age > 1).unwrap_or("");
            self.rig.rename(&format!("app.log.{age}{ending}"), &format!("app.log.{}{ending}", age + 1));
            self.maybe_read();
        }
        if let Some(ending) = self.packing.filter(|_| self.rotations > 0) {
            pack(&self.rig, "app.log.2", ending);
        }
        self.rotations += 1;
        if self.mode == Mode::Rename {
            self.rig.rename("app.log", "app.log.1");
            self.maybe_read();
            self.rig.append("app.log", "");
        } else {
            let text = fs::read(self.rig.path("app.log")).unwrap();
            for part in text.chunks(text.len() / 2 + 1).chain([&[][..]]) {
                self.rig.append("app.log.1", part);
                self.maybe_read();
            }
            self.writer.set_len(0).unwrap();
        }
    }

    fn maybe_read(&mut self) {
        match self.random.u8(..8) {
            0 if self.rig.reader.is_some() => self.rig.read(),
            1 if self.rig.reader.is_some() => _ = self.rig.step(),
            _ => {}
        }
    }
}

/// The kernel stamps files with a coarse clock. Real rotations are further apart than that.
pub(crate) fn wait_for_the_next_tick() {
    let (probe, now) = (tempfile::tempfile().unwrap(), SystemTime::now());
    while (&probe).write(b"x").and_then(|_| probe.metadata()?.modified()).unwrap() <= now {
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn pack(rig: &Rig, name: &str, ending: &str) {
    let (text, mut packed) =
        (fs::read(rig.path(name)).unwrap(), File::create(rig.path(&format!("{name}{ending}"))).unwrap());
    if ending == ".gz" {
        flate2::write::GzEncoder::new(&mut packed, flate2::Compression::fast()).write_all(&text).unwrap();
    } else {
        zstd::stream::copy_encode(text.as_slice(), &mut packed, 1).unwrap();
    }
    packed.set_modified(fs::metadata(rig.path(name)).unwrap().modified().unwrap()).unwrap();
    fs::remove_file(rig.path(name)).unwrap();
}

fn play(seed: u64, mode: Mode) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rig = Rig::new(&format!("kind = 'file'\npaths = ['DIR/{}']", random.choice(["app.log", "*"]).unwrap()));
    let writer = File::options().create(true).append(true).open(rig.path("app.log")).unwrap();
    rig.read();
    rig.commit();
    wait_for_the_next_tick();
    let (packing, banner) =
        (random.choice([None, Some(".gz"), Some(".zst")]).unwrap(), random.choice(["", "#Fields: text\n"]).unwrap());
    let mut world = World { rig, random, mode, packing, banner, writer, written: String::new(), rotations: 0 };
    for _ in 0..60 {
        match world.random.u8(..20) {
            0..=7 => world.write(),
            8..=10 => world.rotate(),
            11..=12 => world.reopen(),
            13..=14 => world.rig.read(),
            15 => world.rig.commit(),
            16 => world.rig.crash(),
            _ => world.maybe_read(),
        }
    }
    let World { mut rig, written, .. } = world;
    rig.read_until(|rig| {
        rig.text().len() >= written.len() || !rig.losses().is_empty() || !written.starts_with(&rig.text())
    });
    rig.read();
    let same = rig.text().lines().zip(written.lines()).take_while(|(one, other)| one == other).count();
    let [got, wanted] = [rig.text(), written].map(|text| text.lines().nth(same).map(String::from));
    assert_eq!((got, rig.losses()), (wanted, vec![]), "seed {seed}, line {same}");
    assert_eq!(rig.sealed.replacements, [], "seed {seed}");
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("CUSTOS_SEEDS").map_or(150, |count| count.parse().unwrap())
}

#[test]
fn renaming_loses_and_repeats_nothing() {
    seeds().for_each(|seed| play(seed, Mode::Rename));
}

#[test]
fn copying_and_truncating_loses_and_repeats_nothing() {
    seeds().for_each(|seed| play(seed, Mode::CopyTruncate));
}
