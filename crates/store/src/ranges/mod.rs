//! The index of a shelf's closed segments: sorted files of ranges, which stay on the disk and are read when asked for.
//!
//! sled needs memory for every key that it has, so it keeps only the newest segment. Each closed segment gets a file here.
//! Four files of like size are merged into one, so a search looks at about ten, however many segments there are.

mod file;
mod listing;
mod pages;

use std::collections::BTreeMap;
use std::fs;
use std::io::BufWriter;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use custos_host::os::files::{self, Replacement};
use parking_lot::Mutex;

use self::file::RangeFile;
pub(crate) use self::listing::{Group, Listing, MAX_RANGE_BLOCKS, Place, Query};
use self::pages::Writer;
use crate::segments::SegmentId;

const FILES_PER_MERGE: usize = 4;

pub(crate) struct Ranges {
    dir: PathBuf,
    /// No segment is in two of them. `None` until they are loaded.
    files: Mutex<Option<Vec<Arc<RangeFile>>>>,
    merging: Mutex<()>,
}

/// A file that is durable, and that no search looks at yet.
pub(crate) struct Written(RangeFile);

impl Ranges {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, files: Mutex::default(), merging: Mutex::default() }
    }

    /// Forgets the files that are damaged, and the segments that are not `present`.
    pub(crate) fn check(&self, present: &[SegmentId]) -> Result<()> {
        let mut files = self.files.lock();
        let mut candidates = files.take().map_or_else(|| self.load(), Ok)?;
        // A crash in a merge leaves its result beside its parts.
        candidates.sort_by_key(|file| usize::MAX - file.segment_count());
        let kept = files.insert(Vec::new());
        for file in candidates {
            let is_superfluous =
                |id| file.is_damaged() || present.binary_search(&id).is_err() || size_in(kept, id).is_some();
            file.segments().into_iter().filter(|(id, _)| is_superfluous(*id)).for_each(|(id, _)| file.drop_segment(id));
            kept.push(file);
        }
        remove_empty(kept);
        Ok(())
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.files().iter().any(|file| file.is_damaged())
    }

    /// The size that the segment had when it was indexed here, if it is.
    pub(crate) fn size_of(&self, segment: SegmentId) -> Option<u64> {
        size_in(self.files.lock().as_ref()?, segment)
    }

    pub(crate) fn segment_from(&self, segment: SegmentId) -> Option<SegmentId> {
        self.files().iter().filter_map(|file| file.segment_from(segment)).map(|(id, _)| id).min()
    }

    /// The first `limit` things that `pick` makes of each file's answers.
    pub(crate) fn search<T>(
        &self,
        query: &Query,
        limit: usize,
        mut pick: impl FnMut(Listing) -> Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for file in self.files() {
            for picked in file.search(query.clone()).filter_map(|it| it.and_then(&mut pick).transpose()).take(limit) {
                found.push(picked?);
            }
        }
        Ok(found)
    }

    pub(crate) fn bytes(&self, query: &Query) -> Result<u64> {
        self.files().iter().map(|file| file.bytes(query)).sum()
    }

    /// `listings` has one for each block and note of the segment.
    pub(crate) fn write(&self, segment: SegmentId, size: u64, listings: Vec<Listing>) -> Result<Written> {
        self.write_file(vec![(segment, size)], listing::join_into_ranges(listings).into_iter().map(Ok))
    }

    pub(crate) fn add(&self, Written(file): Written) {
        let mut files = self.files.lock();
        let files = files.get_or_insert_default();
        file.segments()
            .into_iter()
            .filter(|(id, _)| size_in(files, *id).is_some())
            .for_each(|(id, _)| file.drop_segment(id));
        files.push(Arc::new(file));
        remove_empty(files);
    }

    pub(crate) fn forget(&self, segment: SegmentId) {
        if let Some(files) = self.files.lock().as_mut() {
            files.iter().for_each(|file| file.drop_segment(segment));
            remove_empty(files);
        }
    }

    pub(crate) fn merge_what_is_due(&self) -> Result<()> {
        let _one_at_a_time = self.merging.lock();
        while let Some(parts) = due_for_a_merge(self.files()) {
            let segments = Vec::from_iter(BTreeMap::from_iter(parts.iter().flat_map(|part| part.segments())));
            let Written(merged) = self.write_file(segments, in_order(&parts))?;
            let mut files = self.files.lock();
            let files = files.get_or_insert_default();
            // Segments may have gone meanwhile.
            for (id, _) in merged.segments() {
                if size_in(&parts, id).is_none() {
                    merged.drop_segment(id);
                }
            }
            // A search that has begun goes on in the parts, which stay open.
            for part in files.extract_if(.., |file| parts.iter().any(|part| Arc::ptr_eq(part, file))) {
                let _ = fs::remove_file(&part.path);
            }
            files.push(Arc::new(merged));
            remove_empty(files);
        }
        Ok(())
    }

    fn files(&self) -> Vec<Arc<RangeFile>> {
        self.files.lock().clone().unwrap_or_default()
    }

    /// Whatever else is in the folder is removed, such as what a crash left half written.
    fn load(&self) -> Result<Vec<Arc<RangeFile>>> {
        if !self.dir.is_dir() {
            let _ = fs::remove_file(&self.dir);
            return Ok(Vec::new());
        }
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.dir).with_context(|| format!("cannot read {}", self.dir.display()))? {
            let path = entry?.path();
            match Some(path.clone()).filter(|it| it.extension() == Some("ranges".as_ref())).and_then(RangeFile::open) {
                Some(file) => files.push(Arc::new(file)),
                None => drop(fs::remove_file(path)),
            }
        }
        Ok(files)
    }

    fn write_file(
        &self,
        segments: Vec<(SegmentId, u64)>,
        listings: impl Iterator<Item = Result<Listing>>,
    ) -> Result<Written> {
        files::create_private_dir(&self.dir)?;
        let path = self.dir.join(format!("{:016x}.ranges", u64::from_le_bytes(custos_host::random()?)));
        let replacement = Replacement::begin(&path, files::PRIVATE)?;
        let write = || {
            let mut writer = Writer::new(BufWriter::with_capacity(64 << 10, replacement.file()), segments);
            for listing in listings {
                writer.add(listing?)?;
            }
            anyhow::Ok(writer.finish()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        replacement.finish()?;
        RangeFile::open(path.clone()).map(Written).with_context(|| format!("cannot read {} back", path.display()))
    }
}

fn size_in(files: &[Arc<RangeFile>], segment: SegmentId) -> Option<u64> {
    files.iter().filter_map(|file| file.segment_from(segment)).find(|(id, _)| *id == segment).map(|(_, size)| size)
}

fn remove_empty(files: &mut Vec<Arc<RangeFile>>) {
    files.extract_if(.., |file| file.segment_count() == 0).for_each(|file| drop(fs::remove_file(&file.path)));
}

fn due_for_a_merge(files: Vec<Arc<RangeFile>>) -> Option<Vec<Arc<RangeFile>>> {
    let mut by_size = BTreeMap::<u32, Vec<_>>::new();
    for file in files.into_iter().filter(|file| !file.is_damaged()) {
        if file.is_mostly_dropped() {
            return Some(vec![file]);
        }
        by_size.entry(file.segment_count().max(1).ilog(FILES_PER_MERGE)).or_default().push(file);
    }
    by_size.into_values().find(|alike| alike.len() >= FILES_PER_MERGE)
}

fn in_order(files: &[Arc<RangeFile>]) -> impl Iterator<Item = Result<Listing>> {
    let mut sources = Vec::from_iter(files.iter().map(|file| file.search(Query::everything()).peekable()));
    std::iter::from_fn(move || {
        // An error comes before any listing.
        let heads = sources.iter_mut().filter_map(|source| Some((source.peek()?.as_ref().ok().copied(), source)));
        heads.min_by_key(|(listing, _)| *listing)?.1.next()
    })
}
