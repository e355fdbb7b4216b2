//! `custos-admin set`.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::roster::Parameters;
use custos_evidence::terms::Placement;
use custos_evidence::{Address, Name};
use custos_host::cli::terminal::{self, duration, note};
use custos_host::cli::text;

use crate::commands::signing::{KeyOption, change_roster_and_terms, warn_of_shortfalls};
use crate::commands::{keyring, placement};
use crate::folder::Folder;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true))]
pub(crate) struct Options {
    /// Change this node only. It then no longer follows the fleet's parameters
    #[arg(long)]
    node: Option<Name>,
    /// T: the time between a node's rounds of audits
    #[arg(long, group = "changes", value_parser = text::parse_duration)]
    period: Option<Duration>,
    /// w: how many peers a node challenges in each round
    #[arg(long, group = "changes")]
    fanout: Option<u32>,
    /// µ: how long an auditor waits for a response. It must be shorter than the period
    #[arg(long, group = "changes", value_parser = text::parse_duration)]
    timeout: Option<Duration>,
    /// r: how many peers keep a copy of each block. Raising it has old blocks copied too
    #[arg(long, group = "changes")]
    replicas: Option<u32>,
    /// How long a node may stay away after a clean shutdown before it is reported
    #[arg(long, group = "changes", value_parser = text::parse_duration)]
    shutdown_grace: Option<Duration>,
    /// How blocks get their holders. For lot, every member has to be running a release that can follow
    #[arg(long, group = "changes", conflicts_with = "node", ignore_case = true, value_parser = placement::parser())]
    placement: Option<Placement>,
    /// Whether new blocks are encrypted, so that only readers can read them. Earlier ones stay as they are
    #[arg(long, group = "changes", conflicts_with = "node", ignore_case = true, value_parser = keyring::parser())]
    encryption: Option<bool>,
    /// How many sites a block's holders are to span. Raising it has old blocks copied too
    #[arg(long, value_name = "N", group = "changes", conflicts_with = "node", value_parser = placement::min_sites_parser())]
    min_sites: Option<u32>,
    /// Where the node stands, such as a data centre
    #[arg(long, value_name = "NAME", group = "changes", requires = "node")]
    site: Option<Name>,
    /// Take the node's site away. The nodes that have none count as one site
    #[arg(long, group = "changes", requires = "node", conflicts_with = "site")]
    no_site: bool,
    /// Let the node follow the fleet's parameters again
    #[arg(long, group = "changes", requires = "node")]
    reset: bool,
    /// Where peers dial the node from now on. May be repeated
    #[arg(long = "address", value_name = "HOST:PORT", group = "changes", requires = "node")]
    addresses: Vec<Address>,
    #[command(flatten)]
    key: KeyOption,
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let Options { node, period, fanout, timeout, replicas, shutdown_grace, reset, addresses, key, .. } = options;
    let Options { placement, min_sites, site, no_site, encryption: encrypts, .. } = options;
    let changes_terms = placement.is_some() || encrypts.is_some() || min_sites.is_some() || site.is_some();
    let change = |old: Parameters| {
        let new = Parameters {
            period_ms: period.map_or(old.period_ms, millis),
            fanout: fanout.unwrap_or(old.fanout),
            timeout_ms: timeout.map_or(old.timeout_ms, millis),
            replicas: replicas.unwrap_or(old.replicas),
            shutdown_grace_ms: shutdown_grace.map_or(old.shutdown_grace_ms, millis),
        };
        new.check().map(|()| new)
    };
    let mut epoch_before = None;
    let readiness = if placement == Some(Placement::Lot) || encrypts == Some(true) {
        placement::ask_readiness(folder)?
    } else {
        None
    };
    let changed = change_roster_and_terms(folder, key, |roster, terms| {
        if changes_terms {
            let terms = placement::terms_of(roster, terms);
            terms.min_sites = min_sites.unwrap_or(terms.min_sites);
            terms.sites.extend(node.clone().zip(site));
            epoch_before = terms.encryption.keyring.current();
            // This goes first, since a log that draws lots is known to be able to.
            match encrypts {
                Some(true) => keyring::switch_on(roster, terms, readiness.as_ref())?,
                Some(false) => keyring::switch_off(terms),
                None => {}
            }
            match placement {
                Some(Placement::Lot) => placement::begin_lots(roster, terms, readiness.as_ref())?,
                Some(Placement::FirstCome) => placement::end_lots(terms),
                None => {}
            }
        }
        if let Some((terms, name)) = terms.as_mut().zip(node.as_ref()).filter(|_| no_site) {
            terms.sites.remove(name);
        }
        let fleet_wide = roster.parameters;
        let Some(node) = node.as_ref().map(|name| roster.node_mut(name)).transpose()? else {
            roster.parameters = change(fleet_wide)?;
            return Ok(());
        };
        let own = node.parameters.filter(|_| !reset);
        let new = change(own.unwrap_or(fleet_wide))?;
        node.parameters = Some(new).filter(|new| own.is_some() || *new != fleet_wide);
        if !addresses.is_empty() {
            node.addresses = addresses;
        }
        Ok(())
    })?;
    let Some(signed) = changed else {
        note("It is so already; nothing changed.");
        return Ok(());
    };
    let (fleet, version) = (&signed.fleet, signed.fleet.roster().version);
    let site = node.as_ref().and_then(|name| Some(format!("{name} stands at {}. ", fleet.site_of(name)?)));
    let (whose, parameters) = node
        .map_or(("the fleet".into(), fleet.roster().parameters), |name| (name.to_string(), fleet.parameters(&name)));
    note(format_args!("The roster is at version {version}, and {whose} has {}.", describe(&parameters)));
    if changes_terms || no_site {
        note(format_args!("{}The fleet has its {}.", site.unwrap_or_default(), placement::describe_fleet(fleet)));
    }
    if encrypts == Some(true) && fleet.current_epoch() != epoch_before {
        keyring::tell_of_epoch(fleet);
        let readers = fleet.roster().readers.iter().filter(|reader| !reader.revoked).map(|reader| &reader.name);
        note(format_args!(
            "Only these readers can read new blocks, and none with release 0.1: {}. If their keys and the fleet key are \
             all lost, so are those blocks. Blocks from before stay plain.",
            terminal::list(readers, 20)
        ));
    }
    let apart: Vec<_> = fleet.active_nodes().filter(|node| node.parameters.is_some()).map(|node| &node.name).collect();
    if !apart.is_empty() {
        note(format_args!("With parameters of their own: {}.", terminal::list(apart, 20)));
    }
    warn_of_shortfalls(fleet);
    Ok(())
}

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn describe(parameters: &Parameters) -> String {
    let (period, timeout) = (duration(parameters.period()), duration(parameters.timeout()));
    format!("T = {period}, w = {}, µ = {timeout}, r = {}", parameters.fanout, parameters.replicas)
}
