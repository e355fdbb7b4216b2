//! The Merkle tree of RFC 6962, section 2.1.

use alloc::vec::Vec;

use custos_leaf_hash::{GROUP, Hasher, Messages};

use crate::Digest;

/// So many leaves become a subtree at once. It is a power of two.
const BUNCH: usize = 256;

pub fn leaf_hash(leaf: &[u8]) -> Digest {
    Digest::of(&[&[0], leaf])
}

fn node_hash(left: &Digest, right: &Digest) -> Digest {
    Digest::of(&[&[1], &left.0, &right.0])
}

/// A growing tree that keeps its latest leaves, and of the others only the roots of complete subtrees.
#[derive(Debug, Clone, Default)]
pub struct Tree {
    hasher: Hasher,
    bunches: u64,
    /// One for each set bit of `bunches`.
    subtrees: Vec<Digest>,
    /// Fewer than a bunch.
    loose: Vec<Digest>,
}

impl Tree {
    pub(crate) fn with(hasher: Hasher) -> Self {
        Self { hasher, ..Self::default() }
    }

    pub fn push(&mut self, leaf_hash: Digest) {
        self.loose.push(leaf_hash);
        self.tie_if_full();
    }

    /// Hashes `count` messages, and adds them as leaves.
    pub(crate) fn extend<'a>(&mut self, mut count: usize, leaves: &mut impl Messages<'a>) {
        while count > 0 {
            let group = count.min(GROUP).min(BUNCH - self.loose.len());
            self.hasher.hash(group, leaves, &mut self.loose);
            self.tie_if_full();
            count -= group;
        }
    }

    pub fn size(&self) -> u64 {
        self.bunches * BUNCH as u64 + self.loose.len() as u64
    }

    pub fn root(&self) -> Digest {
        let from_the_right = self.root_of_loose().into_iter().chain(self.subtrees.iter().rev().copied());
        from_the_right.reduce(|right, left| node_hash(&left, &right)).unwrap_or_else(|| Digest::of(&[]))
    }

    fn tie_if_full(&mut self) {
        if let Some(root) = (self.loose.len() == BUNCH).then(|| self.root_of_loose()).flatten() {
            let keep = self.subtrees.len() - self.bunches.trailing_ones() as usize;
            let merged = self.subtrees.drain(keep..).rfold(root, |right, left| node_hash(&left, &right));
            self.subtrees.push(merged);
            self.bunches += 1;
            self.loose.clear();
        }
    }

    /// Level by level. A node with no neighbour moves up as it is.
    fn root_of_loose(&self) -> Option<Digest> {
        let (mut level, mut above) = (self.loose.clone(), Vec::with_capacity(self.loose.len().div_ceil(2)));
        while level.len() > 1 {
            let (pairs, odd) = level.as_chunks();
            self.hasher.hash_pairs(pairs, &mut above);
            above.extend(odd);
            level.clear();
            core::mem::swap(&mut level, &mut above);
        }
        level.pop()
    }
}

impl FromIterator<Digest> for Tree {
    fn from_iter<I: IntoIterator<Item = Digest>>(leaf_hashes: I) -> Self {
        let mut tree = Self::default();
        leaf_hashes.into_iter().for_each(|hash| tree.push(hash));
        tree
    }
}

/// The siblings on the way from leaf `index` to the root, lowest first.
pub fn inclusion_path(leaf_hashes: &[Digest], index: usize) -> Option<Vec<Digest>> {
    leaf_hashes.get(index)?;
    let (mut leaves, mut index, mut path) = (leaf_hashes, index, Vec::new());
    while leaves.len() > 1 {
        let (left, right) = leaves.split_at(left_size(leaves.len() as u64) as usize);
        let sibling;
        (leaves, sibling, index) =
            if index < left.len() { (left, right, index) } else { (right, left, index - left.len()) };
        path.push(sibling.iter().copied().collect::<Tree>().root());
    }
    path.reverse();
    Some(path)
}

/// The root that `path` leads to, or `None` if it has the wrong length for leaf `index` of `size`.
pub fn root_from_path(leaf_hash: Digest, index: u64, size: u64, path: &[Digest]) -> Option<Digest> {
    if index >= size {
        return None;
    }
    if size == 1 {
        return path.is_empty().then_some(leaf_hash);
    }
    let (sibling, below) = path.split_last()?;
    let left = left_size(size);
    Some(if index < left {
        node_hash(&root_from_path(leaf_hash, index, left, below)?, sibling)
    } else {
        node_hash(sibling, &root_from_path(leaf_hash, index - left, size - left, below)?)
    })
}

/// The roots of the largest subtrees that have none of the leaves at `indexes`, from left to right. Those must rise.
pub fn hidden_subtrees(leaf_hashes: &[Digest], indexes: &[u64]) -> Vec<Digest> {
    let (mut roots, mut pending) = (Vec::new(), Vec::from([(0, leaf_hashes, indexes)]));
    while let Some((first, leaves, indexes)) = pending.pop() {
        if indexes.is_empty() {
            roots.push(leaves.iter().copied().collect::<Tree>().root());
        } else if leaves.len() > 1 {
            let middle = left_size(leaves.len() as u64);
            let (left, right) = leaves.split_at(middle as usize);
            let (in_left, in_right) = indexes.split_at(indexes.partition_point(|index| *index < first + middle));
            pending.extend([(first + middle, right, in_right), (first, left, in_left)]);
        }
    }
    roots
}

/// The root of a tree of `size` leaves, from some with their indexes, and the [`hidden_subtrees`]. `None` unless the
/// indexes rise and lie in the tree, and each hash is needed.
pub fn root_from_leaves(leaves: &[(u64, Digest)], size: u64, hidden: &[Digest]) -> Option<Digest> {
    fn root(first: u64, size: u64, leaves: &[(u64, Digest)], hidden: &mut &[Digest]) -> Option<Digest> {
        match leaves {
            [] => hidden.split_off_first().copied(),
            [(_, hash), ..] if size == 1 => Some(*hash),
            _ => {
                let middle = left_size(size);
                let (left, right) = leaves.split_at(leaves.partition_point(|(index, _)| *index < first + middle));
                Some(node_hash(
                    &root(first, middle, left, hidden)?,
                    &root(first + middle, size - middle, right, hidden)?,
                ))
            }
        }
    }
    let (mut hidden, is_inside) = (hidden, leaves.last().is_some_and(|(index, _)| *index < size));
    let is_sound = is_inside && leaves.is_sorted_by(|one, next| one.0 < next.0);
    is_sound.then(|| root(0, size, leaves, &mut hidden))?.filter(|_| hidden.is_empty())
}

/// Whether `proof` shows that the tree `old` (size, root) is a prefix of the tree `new`.
pub fn is_consistent(old: (u64, Digest), new: (u64, Digest), proof: &[Digest]) -> bool {
    (1..=new.0).contains(&old.0) && both_roots(old.0, new.0, Some(old.1), proof) == Some((old.1, new.1))
}

/// `old_root` is given for as long as the old tree is the whole left edge, because the proof then leaves it out.
fn both_roots(old: u64, new: u64, old_root: Option<Digest>, proof: &[Digest]) -> Option<(Digest, Digest)> {
    if old == new {
        return match (old_root, proof) {
            (Some(root), []) | (None, &[root]) => Some((root, root)),
            _ => None,
        };
    }
    let (sibling, below) = proof.split_last()?;
    let left = left_size(new);
    if old <= left {
        both_roots(old, left, old_root, below).map(|(old, new)| (old, node_hash(&new, sibling)))
    } else {
        both_roots(old - left, new - left, None, below)
            .map(|(old, new)| (node_hash(sibling, &old), node_hash(sibling, &new)))
    }
}

/// The largest power of two below `size`, which is at least 2.
fn left_size(size: u64) -> u64 {
    1 << (size - 1).ilog2()
}
