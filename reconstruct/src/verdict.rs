//! Says in plain words what an account proves, and what it does not.

use std::time::Duration;

use custos_evidence::attestation::Attested;
use custos_evidence::bundle::{Account, End, Gap, GapCause, LogAccount, Seal, SealedDrop, Verdict};
use custos_evidence::finding::Kind;
use custos_evidence::header::Flags;
use custos_evidence::proof::{Inclusion, Proof, Provenance};
use custos_evidence::roster::Backend;
use custos_evidence::{Digest, Timestamp};
use custos_host::cli::terminal::{count, list, one_line, time};

pub(crate) const BY_DELEGATE: &str = "with a join token: the fleet key has signed the delegate, and not yet this node";
const RECOVERED: &str = "holds records found unsigned after a crash; they rest on the host's word only";
/// Far longer than a block waits for its first audit at the default parameters.
const LATE_WITNESS: Duration = Duration::from_secs(600);
const NO_WITNESS: &str = "none: no auditor's receipt is here, so only the node's own key vouches for";

/// A label and a sentence.
pub(crate) type Line = (&'static str, String);

pub(crate) fn describe(account: &Account) -> String {
    let logs = account.logs.iter().map(|log| indented(title(log), lines(account, log)));
    [headline(account)].into_iter().chain(describe_window(account)).chain(logs).collect::<Vec<_>>().join("\n")
}

/// The first line, which has to be enough for whoever reads no other.
pub(crate) fn headline(account: &Account) -> String {
    let remarks = [
        Some(describe_verdict(account)),
        account.has_rewritten_source().then_some("A file that it follows was rewritten after its lines were sealed."),
        (account.has_unknown_end() && !account.is_empty())
            .then_some("The end is unknown: the node may have logged more than is here."),
    ];
    Vec::from_iter(remarks.into_iter().flatten()).join(" ")
}

fn describe_verdict(account: &Account) -> &'static str {
    let has_window = account.inquiry.is_some_and(|inquiry| inquiry.window.is_some());
    match account.verdict() {
        Verdict::Findings if account.is_empty() => {
            "FINDINGS: the node's own signature shows that it altered, lost or forked blocks."
        }
        Verdict::Findings => {
            "FINDINGS: the node signed every block here, and its own signature shows that it altered, lost or forked a part of its log."
        }
        Verdict::Expired => {
            "EXPIRED: older blocks were past the fleet's retention. Any block here is genuine, and no other is absent."
        }
        Verdict::Empty => "EMPTY: there is no block here, so nothing is proven.",
        Verdict::Incomplete if account.logs.iter().any(|log| !log.gaps.is_empty()) => {
            "INCOMPLETE: the blocks here are genuine, but others are absent."
        }
        Verdict::Incomplete if account.has_drops() => {
            "INCOMPLETE: every block is genuine, but the node says that records were lost before it could seal them."
        }
        Verdict::Incomplete => {
            "INCOMPLETE: every block is genuine, but what was asked for reaches past the last that is known of the node."
        }
        Verdict::Excerpt if has_window => {
            "EXCERPT: the blocks for the window are genuine, and none is absent from the first here to the last."
        }
        Verdict::Excerpt => "EXCERPT: the blocks here are genuine, but other blocks or key generations are left out.",
        Verdict::VerifiedWithCaveats if account.has_rewritten_source() => {
            "VERIFIED WITH CAVEATS: every block is genuine."
        }
        Verdict::VerifiedWithCaveats => {
            "VERIFIED WITH CAVEATS: every block is genuine, but the node did not always stop cleanly."
        }
        Verdict::Verified => "VERIFIED: every block is genuine, and none is absent up to the last one here.",
    }
}

pub(crate) fn describe_window(account: &Account) -> Option<String> {
    let window = account.inquiry?.window?;
    let asked = match window.since {
        Timestamp(0) => format!("Window: up to {}.", time(window.until)),
        since => format!("Window: {} to {}.", time(since), time(window.until)),
    };
    let (Some(first), Some(last)) = (account.logs.first(), account.logs.last()) else { return Some(asked) };
    let mut remarks = Vec::new();
    let (is_from_the_start, begins) = (first.first == 1 && first.node.generation == 1, first.times.map(|it| it.0));
    match begins.filter(|begins| *begins > window.since).map(time) {
        Some(_) if is_from_the_start && window.since.0 == 0 => {}
        Some(begins) if is_from_the_start => remarks.push(format!("The node's log begins only at {begins}.")),
        Some(begins) => remarks.push(format!("Nothing here is dated before {begins}.")),
        None => {}
    }
    if let Some(ends) = last.known_until().filter(|ends| *ends < window.until && !last.has_open_end) {
        remarks.push(format!("Nothing here speaks for the time after {} by the node's clock.", time(ends)));
    }
    remarks.extend(account.logs.iter().filter_map(|log| log.in_window.downtime).map(|(stop, start)| {
        format!(
            "The node was not always running from {} to {}, so records of that time may be dated later.",
            time(stop),
            time(start)
        )
    }));
    let is_plain = remarks.is_empty() && account.logs.len() == 1 && !first.in_window.may_have_records;
    if is_plain && !account.verdict().is_finding() {
        remarks.push("It was quiet: the node's own signatures show that no record reached it then.".into());
    }
    Some(Vec::from_iter([asked].into_iter().chain(remarks)).join(" "))
}

pub(crate) fn describe_seal(seal: &Seal, fleet: &Digest) -> String {
    format!("Fetched by {} at {}, from fleet {fleet}.", seal.reader, time(seal.time))
}

/// `warning` is what the maker of the proof knows besides.
pub(crate) fn describe_proof(proof: &Proof, provenance: Provenance, fleet: &Digest, warning: Option<&str>) -> String {
    let Inclusion { header, source, number, time: arrival, record, .. } = &proof.inclusion;
    let (header, receipts) = (header.unchecked(), proof.receipts.iter().map(|receipt| receipt.unchecked()));
    let witnesses = list(receipts.map(|it| format!("{} at {}", it.auditor.name, time(it.time))), 8);
    let mut lines = vec![
        ("Record", one_line(String::from_utf8_lossy(record).trim_end_matches('\n'))),
        ("Sealed", format!("at {} by the node's own clock, in block {}", time(*arrival), header.number)),
        ("Back end", describe_backend(provenance.backend, None)),
        (
            "Witnesses",
            if witnesses.is_empty() {
                format!("{NO_WITNESS} it. Whoever stole that key could have made this, even after a revocation")
            } else {
                format!("{witnesses}, each by its own clock")
            },
        ),
        ("Fleet", fleet.to_string()),
    ];
    lines.extend(provenance.is_by_delegate.then(|| ("Enrolled", BY_DELEGATE.into())));
    lines.extend(header.flags.has(Flags::RECOVERED).then(|| ("Caveat", format!("its block {RECOVERED}"))));
    let first_witnessed = proof.receipts.iter().map(|receipt| receipt.unchecked().time).min();
    if let Some(witnessed) = first_witnessed.filter(|witnessed| *witnessed > arrival.plus(LATE_WITNESS)) {
        lines.push((
            "Date",
            format!("no witness had it before {}, so an earlier date is the node's word only", time(witnessed)),
        ));
    }
    let word = if proof.has_caveats() { "VERIFIED WITH CAVEATS" } else { "VERIFIED" };
    let warning = warning.map(|warning| format!(" {warning}")).unwrap_or_default();
    indented(format!("{word}: {} sealed this as record {number} of {source}.{warning}", header.node), lines)
}

pub(crate) fn title(log: &LogAccount) -> String {
    let times =
        log.times.map(|(earliest, latest)| format!(", {} to {} by its own clock", time(earliest), time(latest)));
    match log.span() {
        Some(span) => format!("Log of {}: block {span}{}", log.node, times.unwrap_or_default()),
        None if log.findings.is_empty() => format!("Log of {}: no node that answered knows of any block.", log.node),
        None => format!("Log of {}:", log.node),
    }
}

fn indented(title: String, lines: Vec<Line>) -> String {
    [title].into_iter().chain(lines.into_iter().map(|(label, line)| format!("\n  {label:<11}{line}"))).collect()
}

pub(crate) fn lines(account: &Account, log: &LogAccount) -> Vec<Line> {
    let inquiry = account.inquiry.unwrap_or_default();
    let mut lines = Vec::new();
    let mut line = |label, text| lines.push((label, text));
    for (source, present) in log.sources.iter().filter(|(source, _)| !source.is_own_source()) {
        line("Source", format!("{source}: {}, numbered {}", count(present.records, "record"), present.numbers));
    }
    line("Back end", describe_backend(log.backend, log.attested.as_ref()));
    if log.is_by_delegate {
        line("Enrolled", BY_DELEGATE.into());
    }
    if log.blocks > 0 {
        line(
            "Witnesses",
            match log.witnesses.values().map(|witness| witness.block).max() {
                Some(highest) => format!("{} signed for copies, up to block {highest}", list(log.witnesses.keys(), 8)),
                None => format!("{NO_WITNESS} these blocks"),
            },
        );
        inquiry.compromised_at.into_iter().for_each(|at| line("Takeover", describe_compromise(log, at)));
    }
    log.gaps.iter().for_each(|gap| line("Gap", describe_gap(gap)));
    if log.has_open_end {
        let after = log.known_until().map_or(String::new(), |known| format!(" after {} by its own clock", time(known)));
        line("Gap", format!("unknown{after}: no peer heard more from the node"));
    }
    if let Some(expiry) = &log.expiry {
        let (witness, last) = (&expiry.receipt.unchecked().auditor.name, expiry.last_block());
        line(
            "Expiry",
            format!("the node and {witness} both signed that block {last} was there by {}", time(expiry.date())),
        );
    }
    for (source, records, blocks) in log.unplaced.iter().filter(|(source, ..)| !source.is_own_source()) {
        line("Absent", format!("{source} record {records}, somewhere in the gaps within block {blocks}"));
    }
    log.drops.iter().for_each(|drop| line("Dropped", describe_drop(drop)));
    for finding in log.findings.values().filter(|finding| finding.kind != Kind::RecordsDropped) {
        let label = if finding.kind.is_misconduct() { "Finding" } else { "Caveat" };
        line(label, format!("{}, block {}: {}", finding.kind.name(), finding.blocks, finding.detail));
    }
    log.recovered.iter().for_each(|block| line("Caveat", format!("block {block} {RECOVERED}")));
    log.span().into_iter().for_each(|span| line("End", describe_end(log, span.last(), account.end_of(log))));
    lines
}

fn describe_compromise(log: &LogAccount, at: Timestamp) -> String {
    let before = || log.witnesses.iter().filter_map(|(name, witness)| Some((witness.before_compromise?, name)));
    let Some((last, _)) = before().max() else {
        return format!(
            "no peer signed for any of these blocks before {}, so an intruder may have shaped them",
            time(at)
        );
    };
    let records = log.before_compromise.iter().filter(|(source, _)| !source.is_own_source());
    let records: String = records.map(|(source, last)| format!(", {source} record {last}")).collect();
    let names = list(before().filter(|(block, _)| *block == last).map(|(_, name)| name), 8);
    format!(
        "before {}, {names} had signed for the log up to block {last}{records}. An intruder may have shaped what follows",
        time(at)
    )
}

fn describe_end(log: &LogAccount, last: u64, end: End) -> String {
    match log.head.filter(|_| !log.is_closed()) {
        Some(head) if head.pending == 0 => {
            format!("the node signed at {} that block {last} was its latest", time(head.time))
        }
        Some(head) => format!(
            "the node signed at {} that block {last} was its latest, with {} still to commit",
            time(head.time),
            count(head.pending, "record")
        ),
        None if end == End::Left => format!("the node signed that it left the fleet with block {last}"),
        None if end == End::Closed => {
            format!("the node stopped, the administrator closed the log at block {last}, and no later one counts")
        }
        None if log.is_closed() => format!(
            "the administrator closed the log at block {last}, and no later one counts. Whether the node wrote more is unknown"
        ),
        None if end == End::NotAsked => format!("nothing after block {last} is here"),
        None => format!("open: whether the node wrote anything after block {last} is unknown"),
    }
}

pub(crate) fn describe_backend(backend: Backend, attested: Option<&Attested>) -> String {
    const AS_SOFTWARE: &str = "root on the host could alter a record until its block was committed, and not after";
    match (backend, attested) {
        (Backend::Software, _) => format!("software: {AS_SOFTWARE}"),
        (Backend::SgxDebug, _) => {
            format!("sgx-debug: root could read this enclave, so it counts as software; {AS_SOFTWARE}")
        }
        (Backend::SgxSimulation, _) => {
            format!("sgx-simulation: no hardware protected it, so it counts as software; {AS_SOFTWARE}")
        }
        (Backend::Sgx, None) => "sgx, by the administrator's word only: the quote is not here".into(),
        (Backend::Sgx, Some(Attested { measurement, signer, tcb_state, .. })) => format!(
            "sgx: root on the host could not alter a record once it had reached the enclave, short of undoing a whole \
             run that no peer saw. Intel's quote shows measurement {measurement}, signer {signer}, and TCB state {tcb_state} at enrolment"
        ),
    }
}

fn describe_drop(SealedDrop { block, time: noticed, event }: &SealedDrop) -> String {
    let noticed = format!("noticed at {} (block {block})", time(*noticed));
    let Some(event) = event else { return format!("records of an unnamed source, {noticed}") };
    let amount = event.records.map_or("an unknown number of records".into(), |records| count(records, "record"));
    // The node wrote these words, and must not be able to add a line to the verdict.
    let at_least = if event.cause == "serial-gap" { "at least " } else { "" };
    format!("{}: {at_least}{amount}, {noticed}: {} ({})", event.source, event.detail, event.cause).replace('\n', "\\n")
}

pub(crate) fn describe_gap(gap: &Gap) -> String {
    let cause = match gap.cause {
        GapCause::HolderOffline => "no node that answered holds it, and some did not answer",
        GapCause::NoCopy => "no node holds a good copy",
        GapCause::Expired => "expired under the roster's retention",
        GapCause::Unreadable => "the reader says that it cannot get the key from the node's envelope",
        GapCause::Lost => "the node declared it lost before it was replicated",
        GapCause::Tampered => "the node altered it before it was replicated",
    };
    let when = match (gap.after.map(time), gap.before.map(time)) {
        (Some(after), Some(before)) => format!(", between {after} and {before}"),
        (Some(after), None) => format!(", after {after}"),
        (None, Some(before)) => format!(", before {before}"),
        (None, None) => String::new(),
    };
    let records = gap.records.iter().filter(|(source, _)| !source.is_own_source());
    let records: String = records.map(|(source, numbers)| format!(", {source} record {numbers}")).collect();
    format!("block {}{records}{when}: {cause}", gap.blocks)
}
