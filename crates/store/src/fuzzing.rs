//! A way in for the fuzz targets.

use std::path::Path;

use custos_evidence::encoding::decode;
use custos_evidence::note::Note;

use crate::frame::{self, Kind};
use crate::segments::SegmentId;
use crate::shelf::{as_body, as_header};

/// Writes a segment of these pieces, framing those that have a kind. Gives the number of frames that decode.
pub fn scan(dir: &Path, pieces: &[(u8, &[u8])]) -> usize {
    let (id, mut bytes, mut framed) = (SegmentId { number: 1, salt: 7 }, Vec::new(), 0);
    for (kind, payload) in pieces {
        if let Some(kind) = [Kind::Body, Kind::Header, Kind::Note].into_iter().find(|it| *it as u8 == *kind) {
            bytes.extend(frame::head(kind, &[payload], id.salt));
            framed += 1;
        }
        bytes.extend(*payload);
    }
    let (mut found, mut decoded) = (0, 0);
    assert!(std::fs::write(id.path(dir), bytes).is_ok());
    let scanned = id.scan(dir, 0, |frame| {
        found += 1;
        decoded += usize::from(
            as_body(&frame).is_some() || as_header(&frame).is_some() || decode::<Note>(&frame.payload).is_ok(),
        );
    });
    assert!(scanned.is_err() || found >= framed, "damage has hidden an intact frame");
    decoded
}
