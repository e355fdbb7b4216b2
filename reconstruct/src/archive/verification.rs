//! `archive --verify`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use custos_archive::{Archive, Fault, FaultKind, Store, Verified};
use custos_client::archived;
use custos_evidence::SecretKey;
use custos_host::cli::terminal::{Outcome, count, note, print, print_json, time};
use custos_host::cli::when::{Calendar, Edge};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster_if_there};
use serde_json::json;

use super::Options;
use super::head_file::HeadFile;

pub(super) fn run(options: &Options, store: Store, key: &SecretKey) -> Result<Outcome> {
    let read_time = |typed| Calendar::new(None)?.read(typed, Edge::Beginning).context("cannot use that as --since");
    let since = options.since.as_deref().map(read_time).transpose()?.map(|(time, _)| time).unwrap_or_default();
    let dir = &options.reader.dir;
    let head = HeadFile::of(dir, &store.address)?.read()?;
    let archive = match head {
        // Then it is a finding, and no mistake, if no run is left.
        Some(_) => {
            let id = FleetFile::read(&dir.join(FLEET_FILE))?.id();
            let roster = read_roster_if_there(dir, &id)?;
            Archive::open_however_damaged(Arc::new(store), Some(id), roster.as_ref().map(|it| &*it.fleet))?
        }
        None => archived::open(store, dir, key)?.archive,
    };
    let mut report = |fault: Fault| match options.json {
        true => print_json(&fault),
        false => print(format_args!("{} {}", fault.object, describe(fault.fault))),
    };
    let sums = custos_archive::verify(&archive, since, head.as_ref().map(|head| (head.run, head.digest)), &mut report)?;
    let Verified { runs, packs, bytes, stamps, faults } = sums;
    ensure!(runs > 0 || faults > 0, "the archive has no run since then");
    let last = archive.latest.as_ref().map(|run| (run.index().run, time(run.index().time), run.digest));
    if options.json {
        let last = last.map(|(run, time, digest)| json!({"run": run, "time": time, "digest": digest}));
        print_json(&json!({"version": 1, "checked": sums, "last": last}))?;
        return Ok(Outcome::finding_if(faults > 0));
    }
    let verdict = if faults == 0 { "VERIFIED".into() } else { format!("FAULTY: {}", count(faults, "fault")) };
    let amounts =
        [(runs, "run"), (packs, "pack"), (bytes, "byte"), (stamps, "time stamp")].map(|(it, noun)| count(it, noun));
    print(format_args!("{verdict}. Read {}.", amounts.join(", ")))?;
    last.into_iter().try_for_each(|(run, time, digest)| {
        print(format_args!("The last run is {run}, of {time}. Its SHA-256 is {digest}."))
    })?;
    if faults > 0 {
        note(
            "Put back what is absent or changed from a copy. With none, begin a new archive while the holders still have those blocks.",
        );
    }
    if head.is_none() {
        note(
            "This reader has not written to that archive, so it cannot tell whether later runs are gone. Check that time.",
        );
    }
    Ok(Outcome::finding_if(faults > 0))
}

fn describe(fault: FaultKind) -> &'static str {
    match fault {
        FaultKind::Absent => "is absent",
        FaultKind::Changed => "is changed",
        FaultKind::Hidden => "is hidden behind a delete marker. It is intact, and `fetch` still finds it",
        FaultKind::Overwritten => "is overwritten. Its first version is intact, and `fetch` still finds that",
    }
}
