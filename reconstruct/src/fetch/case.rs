//! `fetch --case`: a bundle of each of many nodes, a few at a time.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_client::ongoing::HostSweep;
use custos_client::reader::{Manner, Reader};
use custos_evidence::bundle::Inquiry;
use custos_evidence::{Name, Timestamp};
use custos_host::cli::terminal::{Outcome, count, list, note};
use custos_host::os::files::{self, Lock};
use futures::{StreamExt, stream};

use super::log::Progress;
use super::{Options, Target};
use crate::access::Access;
use crate::case::bundle_path;
use crate::case::manifest::{Listed, MANIFEST_FILE, MAX_BUNDLES, Manifest, sha256};
use crate::verdict;

/// Each has several pages under way.
const NODES_AT_ONCE: usize = 4;

pub(super) async fn fetch(access: &Access, options: &Options, inquiry: Inquiry, dir: &Path) -> Result<Outcome> {
    let (reader, asked) = (&access.reader, options.window_as_typed());
    let wanted = choose_nodes(reader, options, inquiry).await?;
    let is_new = !dir.join(MANIFEST_FILE).exists();
    if is_new {
        files::claim_dir(dir, &[".fetching"])?;
    }
    let _only_fetch = Lock::try_take(&dir.join(".fetching"))?.context("another fetch is adding to that case")?;
    let mut manifest = if is_new { Manifest::new(reader)? } else { Manifest::read(dir, reader.fleet().id())? };
    let mut due = Vec::new();
    for name in &wanted {
        let known = manifest.bundles.get(name).filter(|it| it.asked == asked && !it.has_gaps && !options.again);
        if known.map(|listed| listed.is_in_place(&bundle_path(dir, name))).transpose()? != Some(true) {
            due.push(name);
        }
    }
    let lacking = manifest.lacking.iter().chain(&wanted).filter(|name| !manifest.bundles.contains_key(*name));
    manifest.lacking = Vec::from_iter(BTreeSet::from_iter(lacking.cloned()));
    ensure!(
        manifest.bundles.len() + manifest.lacking.len() <= MAX_BUNDLES,
        "a case has at most {MAX_BUNDLES} nodes; use --node"
    );
    manifest.write(dir, reader)?;

    let fetch_one = async |name: &Name| {
        let (path, mut progress) = (bundle_path(dir, name), Progress::default());
        let account =
            super::fetch(access, options, Target { name, bundle: Some(&path) }, inquiry, &mut progress).await?;
        let has_gaps = account.has_gaps() || account.is_empty();
        anyhow::Ok((Listed { sha256: sha256(&path)?, asked: asked.clone(), has_gaps }, account))
    };
    let mut results =
        stream::iter(&due).map(async |name| (*name, fetch_one(name).await)).buffer_unordered(NODES_AT_ONCE);
    let (mut failed, mut has_finding) = (Vec::new(), false);
    while let Some((name, result)) = results.next().await {
        match result {
            Ok((listed, account)) => {
                note(format_args!("{name}: {}", verdict::headline(&account)));
                has_finding |= account.verdict().is_finding();
                manifest.bundles.insert(name.clone(), listed);
                manifest.lacking.retain(|other| other != name);
                manifest.write(dir, reader)?;
            }
            Err(error) => {
                note(format_args!("{name}: {error:#}"));
                failed.push(name);
            }
        }
    }
    if due.len() < wanted.len() {
        note(format_args!(
            "It had {} already; --again fetches those anew.",
            count((wanted.len() - due.len()) as u64, "node")
        ));
    }
    note(format_args!("The case in {} has {}.", dir.display(), count(manifest.bundles.len() as u64, "bundle")));
    ensure!(failed.is_empty(), "could not fetch {}; the same command tries those again", list(failed, 20));
    Ok(Outcome::finding_if(has_finding))
}

/// Hosts that have come and gone are among them, unless they came after the window.
async fn choose_nodes(reader: &Reader, options: &Options, inquiry: Inquiry) -> Result<BTreeSet<Name>> {
    let is_wanted = |name: &Name| options.all || options.nodes.iter().any(|pattern| pattern.matches(name));
    let logging = reader.fleet().nodes().filter(|node| node.role.logs());
    let mut names = BTreeSet::from_iter(logging.map(|node| node.name.clone()).filter(is_wanted));
    let has_a_pattern = options.all || options.nodes.iter().any(|pattern| pattern.as_name().is_none());
    let (mut sweep, until) = (HostSweep::default(), inquiry.window.map_or(Timestamp(u64::MAX), |window| window.until));
    while has_a_pattern && !reader.fleet().roster().delegates.is_empty() {
        let Some(hosts) = sweep.next_page(reader).await else {
            let cause = if reader.manner == Manner::Offline { "With --offline" } else { "With no collector" };
            note(format_args!("{cause}, a host that has come and gone is fetched only if --node names it."));
            break;
        };
        // The date is of a name's last generation, so an earlier one may be older.
        let may_matter = hosts.into_iter().filter(|(log, enrolled)| *enrolled <= until || log.generation > 1);
        names.extend(may_matter.map(|(log, _)| log.name).filter(is_wanted));
        if !sweep.is_under_way() || names.len() > MAX_BUNDLES {
            break;
        }
    }
    for pattern in &options.nodes {
        if let Some(name) = pattern.as_name().filter(|_| reader.manner == Manner::Offline) {
            names.insert(name);
        } else if let Some(name) = pattern.as_name().filter(|name| !names.contains(name)) {
            let mut knowing = reader.clone();
            knowing.recall(&name).await?;
            names.extend(knowing.fleet().node(&name).map(|_| name));
        }
        ensure!(names.iter().any(|name| pattern.matches(name)), "no node matches {pattern}");
    }
    Ok(names)
}
