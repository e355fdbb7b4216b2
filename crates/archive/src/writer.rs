//! Adding runs. A run counts only once its index is written, so one that is cut short leaves at most unused packs.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use custos_evidence::encoding::encode;
use custos_evidence::{Digest, NodeId, SecretKey, Signed};

use crate::chain::{Archive, Run};
use crate::format::{
    Chunk, Entry, Extent, Index, Membership, MembershipPlace, Notes, PACK_BYTES, PACK_MAGIC, Pack, Place, Stretch,
    covering, index_key, pack_key, reach, stamp_key,
};
use crate::store::Written;
use crate::time_stamp::Authority;

/// A lock ends, and an index must not rest on a pack whose lock ends much sooner than its own.
const MEMBERSHIP_REUSED_FOR: Duration = Duration::from_secs(86_400);
/// A long catching-up is cut into runs, so that a kill loses little.
const PACKS_PER_RUN: usize = 16;

pub struct Writer {
    archive: Archive,
    fleet: Digest,
    key: SecretKey,
    open_pack: Vec<u8>,
    packs: Vec<Pack>,
    logs: BTreeMap<NodeId, Entry>,
    pub bytes_written: u64,
}

impl Writer {
    pub fn new(archive: Archive, fleet: Digest, key: SecretKey) -> Self {
        Self { archive, fleet, key, open_pack: Vec::new(), packs: Vec::new(), logs: BTreeMap::new(), bytes_written: 0 }
    }

    pub fn latest(&self) -> Option<&Run> {
        self.archive.latest.as_ref()
    }

    /// The folder may have been unmounted or emptied since the last run.
    pub fn ensure_latest_is_there(&self) -> Result<()> {
        let Some(latest) = self.latest() else { return Ok(()) };
        let is_there = self.archive.run(latest.index().run)?.is_some_and(|found| found.digest == latest.digest);
        anyhow::ensure!(is_there, "run {} is no longer in {}", latest.index().run, self.archive.store.address);
        Ok(())
    }

    pub fn add_chunk(&mut self, log: &NodeId, stretch: Stretch, chunk: &Chunk) -> Result<()> {
        let place = self.add_part(&encode(chunk))?;
        self.logs.entry(log.clone()).or_default().chunks.push((stretch, place));
        Ok(())
    }

    pub fn add_notes(&mut self, log: &NodeId, notes: &Notes) -> Result<()> {
        let place = self.add_part(&encode(notes))?;
        self.logs.entry(log.clone()).or_default().notes = Some(place);
        Ok(())
    }

    pub fn is_run_full(&self) -> bool {
        self.packs.len() >= PACKS_PER_RUN
    }

    /// Whether a run would add anything.
    pub fn has_news(&self, membership: &Membership) -> bool {
        let digest = Digest::of(&[&encode(membership)]);
        !self.logs.is_empty() || self.latest().is_none_or(|run| run.index().membership.place.digest != digest)
    }

    pub fn finish_run(&mut self, membership: &Membership, progress: Vec<u8>) -> Result<()> {
        let (time, number) = (custos_host::now(), self.latest().map_or(1, |last| last.index().run + 1));
        let membership = self.add_membership(&encode(membership))?;
        self.close_pack()?;
        let stamp = self.archive.store.oldest(&stamp_key(number - 1), |stamp, _| Ok(Some(Digest::of(&[&stamp]))))?;
        let index = Index {
            fleet: self.fleet,
            signer: self.key.public(),
            run: number,
            time,
            previous: self.latest().map(|last| last.digest).unwrap_or_default(),
            previous_stamp: stamp,
            earlier: self.sum_up_before(number)?,
            packs: std::mem::take(&mut self.packs),
            membership,
            logs: std::mem::take(&mut self.logs),
            progress: progress.into(),
        };
        let signed = Signed::new(index, &self.key);
        let (key, encoded) = (index_key(number), encode(&signed));
        if self.archive.store.add(&key, &encoded)?.is_none() {
            if self.archive.run(number)?.is_some() {
                bail!("another archiver has written run {number}; run only one for each archive");
            }
            self.cover(&key, &encoded)?;
        }
        self.bytes_written += encoded.len() as u64;
        self.archive.latest = Some(Run::new(signed, &encoded));
        Ok(())
    }

    /// Has the latest index stamped, unless it is. That dates all runs before it too.
    pub fn stamp(&self, authority: &Authority) -> Result<()> {
        let Some(run) = self.latest() else { return Ok(()) };
        let key = stamp_key(run.index().run);
        if self.archive.store.history(&key)?.versions.is_empty() {
            self.archive.store.add(&key, &authority.stamp(&run.digest)?)?;
        }
        Ok(())
    }

    /// Of the latest index. `None` for a folder, or if the store does not say.
    pub fn is_locked(&self) -> Option<bool> {
        self.archive.store.objects.is_locked(&index_key(self.latest()?.index().run))
    }

    fn add_membership(&mut self, encoded: &[u8]) -> Result<MembershipPlace> {
        let (now, digest) = (custos_host::now(), Digest::of(&[encoded]));
        let last = self.latest().map(|run| &run.index().membership);
        if let Some(last) = last.filter(|it| it.place.digest == digest && now < it.written.plus(MEMBERSHIP_REUSED_FOR))
        {
            return Ok(last.clone());
        }
        let place = self.add_part(encoded)?;
        self.close_pack()?;
        Ok(MembershipPlace { pack: self.packs.last().context("there is no pack")?.clone(), place, written: now })
    }

    fn add_part(&mut self, part: &[u8]) -> Result<Place> {
        if self.open_pack.is_empty() {
            self.open_pack.extend(PACK_MAGIC);
        }
        let place = Place {
            pack: self.packs.len().try_into()?,
            offset: self.open_pack.len().try_into()?,
            length: part.len().try_into()?,
            digest: Digest::of(&[part]),
        };
        self.open_pack.extend(part);
        if self.open_pack.len() >= PACK_BYTES {
            self.close_pack()?;
        }
        Ok(place)
    }

    fn close_pack(&mut self) -> Result<()> {
        let contents = std::mem::take(&mut self.open_pack);
        if contents.is_empty() {
            return Ok(());
        }
        let digest = Digest::of(&[&contents]);
        let key = pack_key(&digest);
        let Written { version } =
            self.archive.store.add(&key, &contents)?.map_or_else(|| self.cover(&key, &contents), Ok)?;
        self.packs.push(Pack { digest, version });
        self.bytes_written += contents.len() as u64;
        Ok(())
    }

    /// Something else lies under that key, and may be locked. Readers pass over it.
    fn cover(&self, key: &str, contents: &[u8]) -> Result<Written> {
        self.archive.store.objects.put(key, contents, true)?.with_context(|| format!("cannot write {key}"))
    }

    fn sum_up_before(&self, number: u64) -> Result<BTreeMap<NodeId, Extent>> {
        let mut sum = BTreeMap::<NodeId, Extent>::new();
        let mut unread = Vec::from_iter(covering(number - reach(number), number - 1));
        while let Some(earlier) = unread.pop() {
            let Some(run) = self.archive.run(earlier)? else {
                tracing::warn!("{} is lost; `archive --verify` says what else is", index_key(earlier));
                unread.extend(covering(earlier - reach(earlier), earlier - 1));
                continue;
            };
            let Index { logs, earlier, .. } = run.index();
            let own = logs.iter().map(|(log, entry)| (log, entry.extent()));
            for (log, extent) in own.chain(earlier.iter().map(|(log, extent)| (log, *extent))) {
                sum.entry(log.clone()).or_default().add(extent);
            }
        }
        Ok(sum)
    }
}
