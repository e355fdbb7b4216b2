//! Checking that every object is there, unchanged and in plain sight.

use anyhow::Result;
use custos_evidence::{Digest, Timestamp};
use serde::Serialize;

use crate::chain::{Archive, Run};
use crate::format::{index_key, pack_key, stamp_key};
use crate::time_stamp;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub object: String,
    pub fault: FaultKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    Absent,
    Changed,
    /// It is intact, behind a delete marker.
    Hidden,
    /// It is intact, under a newer version with other contents.
    Overwritten,
}

#[derive(Debug, Default, Serialize)]
pub struct Verified {
    pub runs: u64,
    pub packs: u64,
    pub bytes: u64,
    pub stamps: u64,
    pub faults: u64,
}

struct Verification<'a> {
    archive: &'a Archive,
    report: &'a mut dyn FnMut(Fault) -> Result<()>,
    sum: Verified,
}

/// Reads every run from `since` on. `remembered` is a run that is known to have been written, with its digest.
pub fn verify(
    archive: &Archive,
    since: Timestamp,
    remembered: Option<(u64, Digest)>,
    report: &mut dyn FnMut(Fault) -> Result<()>,
) -> Result<Verified> {
    let mut verification = Verification { archive, report, sum: Verified::default() };
    let latest = archive.latest.as_ref().map_or(0, |run| run.index().run);
    let last = remembered.map_or(latest, |(run, _)| run.max(latest));
    for number in archive.unusable.iter().filter(|number| **number > last) {
        verification.report_lost(index_key(*number))?;
    }
    let mut later: Option<Run> = None;
    for number in (1..=last).rev() {
        let Some(run) = archive.run(number)? else {
            verification.report_lost(index_key(number))?;
            later = None;
            continue;
        };
        if run.index().time < since {
            break;
        }
        let chained = later.as_ref().map(|later| later.index().previous);
        let mut expected = chained.into_iter().chain(remembered.filter(|it| it.0 == number).map(|it| it.1));
        match expected.any(|digest| digest != run.digest) {
            true => verification.report(index_key(number), FaultKind::Changed)?,
            false => verification.check_visibility(index_key(number), &run.digest)?,
        }
        verification.check_packs(&run)?;
        verification.check_stamp(&run, later.and_then(|later| later.index().previous_stamp))?;
        verification.sum.runs += 1;
        later = Some(run);
    }
    Ok(verification.sum)
}

impl Verification<'_> {
    fn check_packs(&mut self, run: &Run) -> Result<()> {
        for pack in &run.index().packs {
            let key = pack_key(&pack.digest);
            let contents = self.archive.store.get_pinned(&key, pack.version.as_deref(), None)?;
            self.sum.packs += 1;
            self.sum.bytes += contents.as_ref().map_or(0, |contents| contents.len() as u64);
            match contents.map(|contents| Digest::of(&[&contents])) {
                Some(digest) if digest == pack.digest => self.check_visibility(key, &digest)?,
                _ => self.report_lost(key)?,
            }
        }
        Ok(())
    }

    /// Whether the authority has signed it is for `openssl ts -verify` to say, with that authority's certificate.
    fn check_stamp(&mut self, run: &Run, expected: Option<Digest>) -> Result<()> {
        let key = stamp_key(run.index().run);
        let stamp = self.archive.store.oldest(&key, |stamp, _| {
            let digest = Digest::of(&[&stamp]);
            let is_of_this_run = time_stamp::read(&stamp).is_ok_and(|stamp| stamp.digest == run.digest);
            Ok((is_of_this_run && expected.is_none_or(|expected| expected == digest)).then_some(digest))
        })?;
        if let Some(digest) = stamp {
            self.sum.stamps += 1;
            return self.check_visibility(key, &digest);
        }
        let history = self.archive.store.history(&key)?;
        let has_existed = expected.is_some() || history.is_behind_delete_marker || !history.versions.is_empty();
        if has_existed { self.report_lost(key) } else { Ok(()) }
    }

    /// Of an object that has a good version.
    fn check_visibility(&mut self, key: String, digest: &Digest) -> Result<()> {
        let history = self.archive.store.history(&key)?;
        if history.is_behind_delete_marker {
            return self.report(key, FaultKind::Hidden);
        }
        let newest = if history.versions.len() > 1 { self.archive.store.objects.get(&key, None, None)? } else { None };
        if newest.is_some_and(|newest| Digest::of(&[&newest]) != *digest) {
            return self.report(key, FaultKind::Overwritten);
        }
        Ok(())
    }

    /// Of an object that has none.
    fn report_lost(&mut self, key: String) -> Result<()> {
        let is_absent = self.archive.store.history(&key)?.versions.is_empty();
        self.report(key, if is_absent { FaultKind::Absent } else { FaultKind::Changed })
    }

    fn report(&mut self, object: String, fault: FaultKind) -> Result<()> {
        self.sum.faults += 1;
        (self.report)(Fault { object, fault })
    }
}
