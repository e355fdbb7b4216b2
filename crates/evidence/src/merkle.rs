//! The Merkle tree of RFC 6962, section 2.1.

use alloc::vec::Vec;

use crate::Digest;

pub fn leaf_hash(leaf: &[u8]) -> Digest {
    Digest::of(&[&[0], leaf])
}

fn node_hash(left: &Digest, right: &Digest) -> Digest {
    Digest::of(&[&[1], &left.0, &right.0])
}

/// A growing tree that keeps only the roots of its complete subtrees, one for each set bit of its size.
#[derive(Debug, Clone, Default)]
pub struct Tree {
    size: u64,
    subtrees: Vec<Digest>,
}

impl Tree {
    pub fn push(&mut self, leaf_hash: Digest) {
        let keep = self.subtrees.len() - self.size.trailing_ones() as usize;
        let merged = self.subtrees.drain(keep..).rfold(leaf_hash, |right, left| node_hash(&left, &right));
        self.subtrees.push(merged);
        self.size += 1;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn root(&self) -> Digest {
        let from_the_right = self.subtrees.iter().rev().copied();
        from_the_right.reduce(|right, left| node_hash(&left, &right)).unwrap_or_else(|| Digest::of(&[]))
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
