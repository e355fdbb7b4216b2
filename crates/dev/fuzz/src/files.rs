//! What the node reads back from its own disk.

use std::fs;
use std::path::Path;

use custos_evidence::block::Block;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::note::Note;
use custos_store::StateFile;
use tempfile::TempDir;

use crate::evidence::MESH;

thread_local!(static DIR: TempDir = tempfile::tempdir().unwrap());

/// Pieces of a segment. One with a kind gets a frame with good checksums, and any other is written as it is.
pub(crate) fn segment(input: &[u8]) -> bool {
    let Ok(pieces) = decode::<Vec<(u8, &[u8])>>(input) else { return false };
    DIR.with(|dir| custos_store::fuzzing::scan(dir.path(), &pieces)) > 0
}

pub(crate) fn segments() -> Vec<Vec<u8>> {
    MESH.with_borrow(|mesh| {
        let block: Block<'_> = decode(mesh.nodes[0].block(4)).unwrap();
        let (body, note) = (
            [&4u64.to_be_bytes(), block.compressed_body].concat(),
            Note::Finding(Finding::Dropped(block.header.clone())),
        );
        let preamble = b"custos-segment\n\x01".to_vec();
        vec![encode(&vec![
            (0u8, preamble),
            (1, body),
            (2, encode(&block.header)),
            (0, b"\xc5FRMtorn".into()),
            (3, encode(&note)),
        ])]
    })
}

pub(crate) fn state(input: &[u8]) -> bool {
    DIR.with(|dir| {
        fs::write(slot(dir.path()), input).unwrap();
        StateFile::open(dir.path()).is_ok_and(|state| state.is_some())
    })
}

pub(crate) fn states() -> Vec<Vec<u8>> {
    let dir = tempfile::tempdir().unwrap();
    StateFile::create(dir.path(), b"sealed").unwrap();
    vec![fs::read(slot(dir.path())).unwrap()]
}

/// Frames of a spool, and then bytes as they are. The whole input is also read as a tally.
pub(crate) fn spool(input: &[u8]) -> bool {
    let (frames, tail) = decode::<(Vec<_>, &[u8])>(input).unwrap_or((Vec::new(), input));
    DIR.with(|dir| custos_sources::fuzzing::spool(dir.path(), &frames, tail)) > 0
}

pub(crate) fn spools() -> Vec<Vec<u8>> {
    let record = |serial: u32| format!("type=SYSCALL msg=audit(1.2:{serial}): a0=1\n").into_bytes();
    vec![encode(&(vec![(0u64, 1u64, record(1)), (5, 1, record(9))], b"custos-spool\n\x01".as_slice()))]
}

fn slot(dir: &Path) -> std::path::PathBuf {
    dir.join("sealed.1")
}

/// A VM's shared memory: well-formed entries, and then bytes written anywhere.
pub(crate) fn ring(input: &[u8]) -> bool {
    let Ok((entries, noise)) = decode::<(Vec<_>, Vec<_>)>(input) else { return false };
    let records = custos_sources::fuzzing::ring(&entries, &noise);
    assert!(records.iter().all(|byte| *byte >= b' ' || *byte == b'\n'));
    !records.is_empty()
}

pub(crate) fn rings() -> Vec<Vec<u8>> {
    let entries: Vec<(u8, &[u8])> = vec![(0, b"<13>one\n"), (3, b"<13>two\nlines"), (0, b"")];
    vec![encode(&(entries, vec![(9000u16, b"noise".as_slice())]))]
}
