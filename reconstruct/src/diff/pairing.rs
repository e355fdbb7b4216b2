//! Telling an edited line from one that was deleted and another that was inserted.

use std::collections::VecDeque;

use anyhow::Result;
use custos_audit_log::Record;

use super::lines::Line;

/// A line's edited form is looked for among so many.
const REACH: usize = 16;

/// Gives each line of either side once, in order: alone, or with its counterpart.
pub(super) fn pair(
    mut sealed: impl Iterator<Item = Result<Line>>,
    mut found: impl Iterator<Item = Result<Line>>,
    mut take: impl FnMut(Option<Line>, Option<Line>) -> Result<()>,
) -> Result<()> {
    let (mut old, mut new, mut is_first) = (VecDeque::new(), VecDeque::new(), true);
    loop {
        sealed.by_ref().take(REACH - old.len()).try_for_each(|line| line.map(|line| old.push_back(line)))?;
        found.by_ref().take(REACH - new.len()).try_for_each(|line| line.map(|line| new.push_back(line)))?;
        if old.is_empty() && new.is_empty() {
            return Ok(());
        }
        let is_one_for_one = std::mem::take(&mut is_first) && (old.len(), new.len()) == (1, 1);
        let places = (0..old.len()).flat_map(|one| (0..new.len()).map(move |other| (one, other)));
        let alike = places.filter(|&(one, other)| {
            is_one_for_one
                || old[one].was_written_as(&new[other])
                || is_alike(old[one].compared(), new[other].compared())
        });
        let nearest = alike.min_by_key(|(one, other)| one + other);
        let (deleted, inserted) = nearest.unwrap_or((old.len(), new.len()));
        old.drain(..deleted).try_for_each(|line| take(Some(line), None))?;
        new.drain(..inserted).try_for_each(|line| take(None, Some(line)))?;
        nearest.into_iter().try_for_each(|_| take(old.pop_front(), new.pop_front()))?;
    }
}

/// Audit records are all much alike, so there it takes the same event and type.
fn is_alike(one: &[u8], other: &[u8]) -> bool {
    if let Some((one, other)) = Record::parse(one).zip(Record::parse(other)) {
        return (one.kind, one.stamp.serial) == (other.kind, other.stamp.serial);
    }
    let prefix = one.iter().zip(other).take_while(|(a, b)| a == b).count();
    let suffix = one[prefix..].iter().rev().zip(other[prefix..].iter().rev()).take_while(|(a, b)| a == b).count();
    (prefix + suffix) * 2 >= one.len().max(other.len())
}
