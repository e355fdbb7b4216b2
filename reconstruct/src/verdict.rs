//! Says in plain words what an account proves, and what it does not.

use custos_evidence::attestation::Attested;
use custos_evidence::bundle::{Account, Gap, GapCause, LogAccount, SealedDrop};
use custos_evidence::finding::Kind;
use custos_evidence::roster::Backend;
use custos_host::terminal::{Outcome, count, list, time};

pub(crate) fn outcome(account: &Account) -> Outcome {
    Outcome::finding_if(account.is_empty() || account.has_gaps() || account.has_drops() || account.has_misconduct())
}

pub(crate) fn describe(account: &Account) -> String {
    let mut lines = vec![headline(account).to_owned()];
    for log in &account.logs {
        describe_log(log, &mut lines);
    }
    lines.join("\n")
}

fn headline(account: &Account) -> &'static str {
    let has_caveat = |log: &LogAccount| {
        !log.recovered.is_empty() || log.findings.keys().any(|(_, kind)| *kind == Kind::UncleanRestart)
    };
    let is_only_expired = account.logs.iter().flat_map(|log| &log.gaps).all(|gap| gap.cause == GapCause::Expired);
    if account.has_gaps() && is_only_expired && !account.has_misconduct() && !account.has_drops() {
        "EXPIRED: older blocks were past the fleet's retention. Any block here is genuine, and no other is absent."
    } else if account.is_empty() {
        "EMPTY: there is no block here, so nothing is proven."
    } else if account.has_misconduct() {
        "FINDINGS: the blocks here are genuine, and the node's own signature shows that it altered, lost or forked others."
    } else if account.has_gaps() {
        "INCOMPLETE: the blocks here are genuine, but others are absent."
    } else if account.has_drops() {
        "INCOMPLETE: every block is genuine, but the node says that records were lost before it could seal them."
    } else if account.is_excerpt() {
        "EXCERPT: the blocks here are genuine, but earlier blocks or other key generations are left out."
    } else if account.logs.iter().any(has_caveat) {
        "VERIFIED WITH CAVEATS: every block is genuine, but the node did not always stop cleanly."
    } else {
        "VERIFIED: every block is genuine, and none is absent up to the last one here."
    }
}

fn describe_log(log: &LogAccount, lines: &mut Vec<String>) {
    let Some(span) = log.span() else {
        return lines.push(format!("Log of {}: no node that answered knows of any block.", log.node));
    };
    let times =
        log.times.map(|(earliest, latest)| format!(", {} to {} by its own clock", time(earliest), time(latest)));
    lines.push(format!("Log of {}: block {span}{}", log.node, times.unwrap_or_default()));
    let mut line = |label: &str, text: String| lines.push(format!("  {label:<11}{text}"));
    for (source, present) in log.sources.iter().filter(|(source, _)| !source.is_own_source()) {
        line("Source", format!("{source}: {}, numbered {}", count(present.records, "record"), present.numbers));
    }
    line("Back end", describe_backend(log));
    if log.is_by_delegate {
        line("Enrolled", "with a join token: the fleet key has signed the delegate, and not yet this node".into());
    }
    line(
        "Witnesses",
        match log.witnesses.values().max() {
            Some(highest) => format!("{} signed for copies, up to block {highest}", list(log.witnesses.keys(), 8)),
            None => "none: no auditor's receipt is here, so only the node's own key vouches for these blocks".into(),
        },
    );
    log.gaps.iter().for_each(|gap| line("Gap", describe_gap(gap)));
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
        let label = if finding.kind == Kind::UncleanRestart { "Caveat" } else { "Finding" };
        line(label, format!("{}, block {}: {}", finding.kind.name(), finding.blocks, finding.detail));
    }
    for block in &log.recovered {
        line(
            "Caveat",
            format!("block {block} holds records found unsigned after a crash; they rest on the host's word only"),
        );
    }
    line(
        "End",
        match log.head {
            Some(head) if head.pending == 0 => {
                format!("the node signed at {} that block {} was its last", time(head.time), span.last())
            }
            Some(head) => format!(
                "the node signed at {} that block {} was its last, with {} still to commit",
                time(head.time),
                span.last(),
                count(head.pending, "record")
            ),
            None if log.has_left() => format!("the node signed that it left the fleet with block {}", span.last()),
            None if log.is_closed() => {
                format!("the administrator closed the log at block {}, and no later one counts", span.last())
            }
            None => format!("open: whether the node wrote anything after block {} is unknown", span.last()),
        },
    );
}

fn describe_backend(log: &LogAccount) -> String {
    const AS_SOFTWARE: &str = "root on the host could alter a record until its block was committed, and not after";
    match (log.backend, &log.attested) {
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

fn describe_gap(gap: &Gap) -> String {
    let cause = match gap.cause {
        GapCause::HolderOffline => "no node that answered holds it, and some did not answer",
        GapCause::NoCopy => "no node holds a good copy",
        GapCause::Expired => "expired under the roster's retention",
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
