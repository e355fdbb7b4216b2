//! Finding one node's blocks and notes, with few of the indexes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, Span, Window};
use custos_host::cli::terminal::note;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::chain::Archive;
use crate::format::{Chunk, Entry, Extent, Notes, Pack, Place, Stretch, covering, index_key, pack_key, reach};

const RUNS_IN_MEMORY: usize = 4096;

/// The archive, as far as it concerns one name. What it gives is not verified. What is lost, it names and passes over.
pub struct NodeArchive {
    archive: Arc<Archive>,
    name: Name,
    /// `None` for an index that is lost.
    runs: Mutex<BTreeMap<u64, Option<Arc<NodeRun>>>>,
    named_as_lost: Mutex<BTreeSet<String>>,
}

/// One index, by the node's generations.
struct NodeRun {
    packs: Vec<Pack>,
    own: BTreeMap<u32, Entry>,
    earlier: BTreeMap<u32, Extent>,
}

#[derive(Clone)]
struct Found {
    stretch: Stretch,
    run: Arc<NodeRun>,
    place: Place,
}

/// Where a window lies among the archived blocks of one log.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct WindowPlace {
    /// From the first block that the node dates in the window to the last.
    pub dated: Option<Span>,
    /// A block before the window and near it, or 0.
    pub before: u64,
    /// The same after it. `None` if the window may reach past the archive.
    pub after: Option<u64>,
}

impl NodeArchive {
    pub fn new(archive: Arc<Archive>, name: Name) -> Self {
        Self { archive, name, runs: Mutex::default(), named_as_lost: Mutex::default() }
    }

    /// Of every generation, the newest first.
    pub fn visit_notes(&self, mut visit: impl FnMut(Notes)) -> Result<()> {
        self.search(&|_, extent| extent.has_notes, &mut |run| {
            for place in run.own.values().filter_map(|entry| entry.notes) {
                self.read(run, &place)?.into_iter().for_each(&mut visit);
            }
            Ok(ControlFlow::Continue(()))
        })
    }

    /// The highest block's number, or 0.
    pub fn highest(&self, generation: u32) -> Result<u64> {
        let (mut highest, mut unread) = (0, Vec::from_iter(covering(0, self.last_run())));
        while let Some(number) = unread.pop() {
            let Some(run) = self.run(number)? else {
                unread.extend(covering(number - reach(number), number - 1));
                continue;
            };
            let extents =
                run.own.get(&generation).map(Entry::extent).into_iter().chain(run.earlier.get(&generation).copied());
            highest = extents.filter_map(|extent| Some(extent.stretch?.blocks.last())).fold(highest, u64::max);
        }
        Ok(highest)
    }

    /// The chunk with the lowest of `wanted` that the archive has, and that chunk's blocks. The chunk is `None` if it is lost.
    pub fn first_chunk(&self, generation: u32, wanted: Span) -> Result<Option<(Span, Option<Chunk>)>> {
        // Most often it is the first. Otherwise each look covers sixteen times more, so few indexes are read.
        let ends = std::iter::successors(Some(1u64), |count| count.checked_mul(16).filter(|_| *count < wanted.count()));
        for near in ends
            .filter_map(|count| Span::new(wanted.first(), wanted.last().min(wanted.first().saturating_add(count - 1))))
        {
            let mut lowest: Option<Found> = None;
            self.visit_chunks(
                generation,
                |stretch| stretch.blocks.overlap(near).is_some(),
                |found| {
                    lowest = lowest.take().into_iter().chain([found]).min_by_key(|it| it.stretch.blocks.first());
                    ControlFlow::Continue(())
                },
            )?;
            if let Some(Found { stretch, run, place }) = lowest {
                return Ok(Some((stretch.blocks, self.read(&run, &place)?)));
            }
        }
        Ok(None)
    }

    pub fn locate(&self, generation: u32, window: Window) -> Result<WindowPlace> {
        let mut touched: Option<Span> = None;
        self.visit_chunks(
            generation,
            |stretch| window.overlaps(stretch.times.since, stretch.times.until),
            |found| {
                touched = Some(touched.map_or(found.stretch.blocks, |blocks| blocks.hull(found.stretch.blocks)));
                ControlFlow::Continue(())
            },
        )?;
        let mut before = touched.map_or(0, |blocks| blocks.first() - 1);
        if touched.is_none() {
            self.visit_chunks(
                generation,
                |stretch| stretch.times.since < window.since,
                |found| {
                    before = found.stretch.blocks.last();
                    ControlFlow::Break(())
                },
            )?;
        }
        let rest = Span::new(touched.map_or(before, Span::last) + 1, self.highest(generation)?);
        let after = rest.map(|rest| self.first_chunk(generation, rest)).transpose()?.flatten();
        let dated = touched.map(|blocks| self.dated_within(generation, blocks, window)).transpose()?.flatten();
        Ok(WindowPlace { dated, before, after: after.map(|(blocks, _)| blocks.last()) })
    }

    /// It reads the chunks at the two ends.
    fn dated_within(&self, generation: u32, blocks: Span, window: Window) -> Result<Option<Span>> {
        let look = |number: u64| -> Result<(Span, Option<Span>)> {
            let single = Span::single(number).unwrap_or(blocks);
            let Some((all, chunk)) = self.first_chunk(generation, single)? else { return Ok((single, Some(single))) };
            // What is lost may be in the window, and has to show as a gap.
            let Some(chunk) = chunk else { return Ok((all, Some(all))) };
            let headers = chunk.blocks.iter().filter_map(|block| Some(StoredBlock::decode(block).ok()?.header));
            let dated = headers.filter(|it| window.overlaps(it.unchecked().body.earliest, it.unchecked().body.latest));
            Ok((
                all,
                dated.filter_map(|header| Span::single(header.unchecked().number)?.overlap(all)).reduce(Span::hull),
            ))
        };
        let (mut rest, mut first) = (Some(blocks), None);
        while let Some(unread) = rest.filter(|_| first.is_none()) {
            let (read, dated) = look(unread.first())?;
            first = dated;
            rest = Span::new(read.last() + 1, unread.last());
        }
        while let Some(unread) = rest {
            match look(unread.last())? {
                (_, Some(last)) => return Ok(first.map(|first| first.hull(last))),
                (read, None) => rest = Span::new(unread.first(), read.first() - 1),
            }
        }
        Ok(first)
    }

    /// The newest first.
    fn visit_chunks(
        &self,
        generation: u32,
        is_wanted: impl Fn(&Stretch) -> bool,
        mut visit: impl FnMut(Found) -> ControlFlow<()>,
    ) -> Result<()> {
        let may_have = |of: u32, extent: &Extent| of == generation && extent.stretch.as_ref().is_some_and(&is_wanted);
        self.search(&may_have, &mut |run| {
            let chunks = run.own.get(&generation).into_iter().flat_map(|entry| entry.chunks.iter().rev());
            let mut wanted = chunks.filter(|(stretch, _)| is_wanted(stretch));
            Ok(wanted.try_for_each(|&(stretch, place)| visit(Found { stretch, run: Arc::clone(run), place })))
        })
    }

    /// Visits the runs, the newest first, but for those whose sum has nothing that is wanted.
    fn search(
        &self,
        may_have: &dyn Fn(u32, &Extent) -> bool,
        visit: &mut dyn FnMut(&Arc<NodeRun>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut number = self.last_run();
        while number > 0 {
            let run = self.run(number)?;
            if run.as_ref().map(&mut *visit).transpose()?.is_some_and(|flow| flow.is_break()) {
                break;
            }
            let is_barren = run.is_some_and(|run| !run.earlier.iter().any(|(of, extent)| may_have(*of, extent)));
            number -= if is_barren { reach(number) } else { 1 };
        }
        Ok(())
    }

    fn last_run(&self) -> u64 {
        self.archive.latest.as_ref().map_or(0, |run| run.index().run)
    }

    fn run(&self, number: u64) -> Result<Option<Arc<NodeRun>>> {
        if let Some(known) = self.runs.lock().get(&number) {
            return Ok(known.clone());
        }
        let run = self.archive.run(number)?.map(|run| {
            let index = run.index();
            let own = index.logs.iter().filter(|(log, _)| log.name == self.name);
            let earlier = index.earlier.iter().filter(|(log, _)| log.name == self.name);
            Arc::new(NodeRun {
                packs: index.packs.clone(),
                own: own.map(|(log, entry)| (log.generation, entry.clone())).collect(),
                earlier: earlier.map(|(log, extent)| (log.generation, *extent)).collect(),
            })
        });
        if run.is_none() {
            self.name_as_lost(index_key(number));
        }
        let mut runs = self.runs.lock();
        if runs.len() >= RUNS_IN_MEMORY {
            runs.clear();
        }
        runs.insert(number, run.clone());
        Ok(run)
    }

    fn read<T: Serialize + DeserializeOwned>(&self, run: &NodeRun, place: &Place) -> Result<Option<T>> {
        let Some(pack) = run.packs.get(place.pack as usize) else { return Ok(None) };
        let part = self.archive.part(pack, place)?;
        if part.is_none() {
            self.name_as_lost(pack_key(&pack.digest));
        }
        Ok(part)
    }

    fn name_as_lost(&self, key: String) {
        if self.named_as_lost.lock().insert(key.clone()) {
            note(format_args!("The archive's {key} is absent or changed; `archive --verify` checks the rest."));
        }
    }
}
