//! Tells an edited form of the sealed text from a log's next generation.
//!
//! A rotation that keeps no copy leaves a file with none of the sealed lines, but for a banner. An edit leaves some.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use custos_evidence::body::MAX_RECORD_BYTES;

use super::content::Content;
use super::mark::{Mark, Relation};
use super::recheck;
use super::sealed_text::{FIRST_SAMPLES, LAST_SAMPLES, LineKind, Sample, SealedText};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Likeness {
    /// All sealed lines are there, and begin at this offset.
    Intact {
        start: u64,
    },
    /// Some are there, and others are changed or gone.
    Edited,
    /// A few are there, which may be a banner, or all that has been written of the file so far.
    Slight,
    None,
}

pub(super) struct Comparison {
    pub(super) likeness: Likeness,
    /// Whether most of the sampled lines are there.
    pub(super) has_most: bool,
    /// Whether no sampled line is there that follows one which is not, and the last is not.
    pub(super) lacks_only_the_end: bool,
    /// In the new text.
    pub(super) lines: u64,
}

/// What one reading of the new text shows.
#[derive(Default)]
struct Survey {
    lines: u64,
    /// The numbers of the samples that it has.
    survivors: BTreeSet<u64>,
    /// The offset of the first sealed line.
    first_at: Option<u64>,
}

pub(super) fn compare(old: &Mark, content: &mut Content) -> io::Result<Comparison> {
    let begins_alike = old.shares_a_long_beginning(content)?;
    let samples = old.notes.sealed.as_ref().map_or(&[][..], |sealed| &sealed.samples);
    let survey = Survey::of(content, samples)?;
    content.rewind()?;
    let likeness = match &old.notes.sealed {
        // The position is from a release that kept only the fingerprint.
        None if old.relation(content)? == Relation::Continues => Likeness::Intact { start: 0 },
        None if begins_alike => Likeness::Edited,
        None => Likeness::None,
        Some(sealed) if sealed.length == 0 => Likeness::None,
        Some(sealed) => match if sealed.start == 0 { Some(0) } else { survey.first_at } {
            Some(start) if has_at(content, start, sealed)? => Likeness::Intact { start },
            _ => survey.likeness(sealed, begins_alike),
        },
    };
    content.rewind()?;
    let leading = samples.iter().take_while(|sample| survey.survivors.contains(&sample.number)).count();
    let lacks_only_the_end = leading == survey.survivors.len() && leading < samples.len();
    Ok(Comparison {
        likeness,
        has_most: survey.survivors.len() * 2 > samples.len(),
        lacks_only_the_end,
        lines: survey.lines,
    })
}

fn has_at(content: &mut Content, start: u64, sealed: &SealedText) -> io::Result<bool> {
    let mut text = SealedText::beginning_at(start);
    while text.length < sealed.length {
        if !recheck::read_on(&mut text, content, start + sealed.length)? {
            return Ok(false);
        }
    }
    Ok(text.is_same_text(sealed))
}

impl Survey {
    fn of(content: &mut Content, samples: &[Sample]) -> io::Result<Self> {
        let (mut survey, mut offset) = (Self::default(), 0);
        loop {
            let bytes = content.read_at(offset, MAX_RECORD_BYTES)?;
            let is_last = bytes.len() < MAX_RECORD_BYTES;
            let whole = memchr::memrchr(b'\n', &bytes).filter(|_| !is_last).map_or(bytes.len(), |at| at + 1);
            for line in bytes[..whole].split_inclusive(|byte| *byte == b'\n') {
                for sample in Sample::find(samples, line) {
                    survey.survivors.insert(sample.number);
                    survey.first_at = survey.first_at.or((sample.number == 0).then_some(offset));
                }
                survey.lines += 1;
                offset += line.len() as u64;
            }
            if is_last {
                return Ok(survey);
            }
        }
    }

    fn likeness(&self, sealed: &SealedText, begins_alike: bool) -> Likeness {
        let mut counts = BTreeMap::<_, u32>::new();
        sealed.samples.iter().for_each(|sample| *counts.entry(sample.hash).or_default() += 1);
        // A line that the log repeats will be in the next generation too.
        let is_telling = |sample: &&Sample| sample.kind != LineKind::Heading && counts[&sample.hash] == 1;
        let telling: Vec<_> = sealed.samples.iter().filter(is_telling).collect();
        let survives = |sample: &&&Sample| self.survivors.contains(&sample.number);
        let (survivors, all) = (telling.iter().filter(survives).count(), sealed.samples.len());
        // Those at the very beginning may be a banner.
        let leading = telling.iter().take_while(survives).count();
        let timed = Vec::from_iter(telling.iter().filter(survives).filter(|sample| sample.kind != LineKind::Plain));
        // One line with a time may be a banner with the program's date, or may be logged again within its second.
        let is_telling_alone = |sample: &Sample| match sample.number {
            ..FIRST_SAMPLES => sample.kind == LineKind::Stamped,
            number => number + LAST_SAMPLES < sealed.lines,
        };
        let is_edited = timed.len() >= 2
            || timed.iter().any(|sample| is_telling_alone(sample))
            || (survivors >= 2 && survivors * 2 > all)
            || (survivors > leading && survivors * 4 >= all)
            || (begins_alike && telling.len() == all);
        match is_edited {
            true => Likeness::Edited,
            false if self.survivors.is_empty() => Likeness::None,
            false => Likeness::Slight,
        }
    }
}
