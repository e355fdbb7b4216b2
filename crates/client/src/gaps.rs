//! Why blocks are absent.

use custos_evidence::Span;
use custos_evidence::bundle::GapCause;
use custos_evidence::finding::Kind;

/// Cuts a gap where its cause changes. `findings` are in order, and the blocks up to `expired` have expired.
pub fn explain(
    gap: Span,
    findings: impl Iterator<Item = (Span, Kind)>,
    expired: u64,
    is_anyone_offline: bool,
) -> Vec<(Span, GapCause)> {
    let unproven = if is_anyone_offline { GapCause::HolderOffline } else { GapCause::NoCopy };
    let without_finding = |first: u64, last: u64| {
        let parts = [(first, last.min(expired), GapCause::Expired), (first.max(expired + 1), last, unproven)];
        parts.into_iter().filter_map(|(first, last, cause)| Some((Span::new(first, last)?, cause)))
    };
    let (mut parts, mut next) = (Vec::new(), gap.first());
    for (blocks, kind) in findings {
        let cause = match kind {
            Kind::Tampered => GapCause::Tampered,
            Kind::Missing => GapCause::Lost,
            Kind::Fork | Kind::UncleanRestart | Kind::RecordsDropped | Kind::SourceRewritten => continue,
        };
        if let Some(proven) = Span::new(next, gap.last()).and_then(|rest| rest.overlap(blocks)) {
            parts.extend(without_finding(next, proven.first() - 1).chain([(proven, cause)]));
            next = proven.last() + 1;
        }
    }
    parts.extend(without_finding(next, gap.last()));
    parts
}
