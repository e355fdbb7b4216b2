//! `custos-admin set`.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::delegation::NamePattern;
use custos_evidence::roster::{Parameters, Role, Roster};
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{Address, Fleet, Name};
use custos_host::cli::terminal::{self, duration, note};
use custos_host::cli::text;
use custos_report::Readiness;

use crate::commands::keys::keyring;
use crate::commands::members::addresses;
use crate::commands::signing::closing::{self, Closing};
use crate::commands::signing::{KeyOption, change_roster_and_terms, warn_of_shortfalls};
use crate::commands::terms::{placement, required_sources};
use crate::folder::Folder;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true))]
pub(crate) struct Options {
    /// Change only this node, or those that match a pattern such as 'web-*'. With parameters of its own, a node no longer follows the fleet's
    #[arg(long, value_name = "PATTERN")]
    node: Option<NamePattern>,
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
    /// A peer holds copies, and a logger does not. The copies of a node that becomes a logger are made anew elsewhere
    #[arg(long, group = "changes", requires = "node", ignore_case = true, value_parser = text::role_parser())]
    role: Option<Role>,
    /// Where peers dial the node from now on. May be repeated
    #[arg(long = "address", value_name = "HOST:PORT", group = "changes", requires = "node")]
    addresses: Vec<Address>,
    #[command(flatten)]
    sources: required_sources::Options,
    #[command(flatten)]
    closing: Closing,
    #[command(flatten)]
    key: KeyOption,
}

impl Options {
    fn changes_parameters(&self) -> bool {
        let Self { period, fanout, timeout, replicas, shutdown_grace, .. } = self;
        period.or(*timeout).or(*shutdown_grace).is_some() || fanout.or(*replicas).is_some() || self.reset
    }

    fn changes_nodes(&self) -> bool {
        self.changes_parameters()
            || self.site.is_some()
            || self.no_site
            || self.role.is_some()
            || !self.addresses.is_empty()
    }

    fn changes_placement(&self) -> bool {
        self.placement.is_some() || self.encryption.is_some() || self.min_sites.is_some() || self.site.is_some()
    }

    fn change_parameters(&self, old: Parameters) -> Result<Parameters> {
        let new = Parameters {
            period_ms: self.period.map_or(old.period_ms, millis),
            fanout: self.fanout.unwrap_or(old.fanout),
            timeout_ms: self.timeout.map_or(old.timeout_ms, millis),
            replicas: self.replicas.unwrap_or(old.replicas),
            shutdown_grace_ms: self.shutdown_grace.map_or(old.shutdown_grace_ms, millis),
        };
        Ok(new.check().map(|()| new)?)
    }

    fn change_terms(&self, roster: &Roster, terms: &mut Terms, readiness: Option<&Readiness>) -> Result<()> {
        terms.min_sites = self.min_sites.unwrap_or(terms.min_sites);
        // This goes first, since a log that draws lots is known to be able to.
        match self.encryption {
            Some(true) => keyring::switch_on(roster, terms, readiness)?,
            Some(false) => keyring::switch_off(terms),
            None => {}
        }
        match self.placement {
            Some(Placement::Lot) => placement::begin_lots(roster, terms, readiness)?,
            Some(Placement::FirstCome) => placement::end_lots(terms),
            None => {}
        }
        self.sources.apply(self.node.as_ref(), terms)
    }

    fn change_node(&self, name: &Name, fleet: &Fleet, roster: &mut Roster, terms: &mut Option<Terms>) -> Result<()> {
        if let Some(sites) = terms.as_mut().map(|terms| &mut terms.sites) {
            sites.retain(|other, _| !self.no_site || other != name);
            sites.extend(self.site.clone().map(|site| (name.clone(), site)));
        }
        addresses::ensure_free(name, &self.addresses, fleet.active_nodes(), |_| true)?;
        let fleet_wide = roster.parameters;
        let node = roster.node_mut(name)?;
        let own = node.parameters.filter(|_| !self.reset);
        let new = self.change_parameters(own.unwrap_or(fleet_wide))?;
        node.parameters = Some(new).filter(|new| own.is_some() || *new != fleet_wide);
        if !self.addresses.is_empty() {
            node.addresses.clone_from(&self.addresses);
        }
        let role = self.role.unwrap_or(node.role);
        ensure!(
            role.logs() || !node.role.logs(),
            "the fleet keeps no log of an auditor, so that of {name} would be given up; enrol an auditor under another name"
        );
        node.role = role;
        Ok(())
    }
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let (encrypts, mut epoch_before, mut names) = (options.encryption, None, Vec::new());
    let needs_all = options.placement == Some(Placement::Lot) || encrypts == Some(true);
    let readiness = if needs_all { placement::ask_readiness(folder)? } else { None };
    let changed = change_roster_and_terms(folder, options.key.clone().to("set"), |roster, terms| {
        let fleet = folder.roster()?.fleet;
        ensure!(
            options.placement != Some(Placement::FirstCome) || fleet.hosts().next().is_none(),
            "ephemeral and replaced hosts need lots, and these are in the fleet: {}",
            terminal::list(fleet.hosts().map(|host| &host.node.name), 20)
        );
        if options.changes_placement() || !options.sources.is_empty() {
            let terms = placement::terms_of(roster, terms);
            epoch_before = terms.encryption.keyring.current();
            options.change_terms(roster, terms, readiness.as_ref())?;
        }
        let Some(pattern) = &options.node else {
            roster.parameters = options.change_parameters(roster.parameters)?;
            return Ok(());
        };
        if !options.changes_nodes()
            && pattern.as_name().is_none()
            && !fleet.nodes().any(|node| pattern.matches(&node.name))
        {
            note(format_args!("No node that is in the fleet now matches {pattern}."));
        }
        if options.changes_nodes() || pattern.as_name().is_some() {
            names = chosen_nodes(pattern, options.changes_nodes(), &fleet)?;
        }
        ensure!(
            options.addresses.is_empty() || names.len() == 1,
            "--address is for one node, and {pattern} matches several"
        );
        for name in names.iter().filter(|_| options.changes_nodes()) {
            let pass = fleet.host(name).map(|host| host.pass.unchecked());
            ensure!(
                pass.is_none() || options.role.is_some(),
                "only the delegate vouches for the keys of {name}. If you have replaced that host, first give it its \
                 role with `set --node {name} --role ROLE`"
            );
            if closing::take_over(folder, pass, roster, terms, &options.closing)? {
                note(format_args!("The fleet key now vouches for the keys that the delegate gave {name}."));
            }
            options.change_node(name, &fleet, roster, terms)?;
        }
        Ok(())
    })?;
    let Some(signed) = changed else {
        note("It is so already; nothing changed.");
        return Ok(());
    };
    let (fleet, version) = (&signed.fleet, signed.fleet.roster().version);
    let (whose, parameters) = match names.as_slice() {
        [] => ("the fleet".into(), fleet.roster().parameters),
        [first, ..] => (first.to_string(), fleet.parameters(first)),
    };
    note(format_args!("The roster is at version {version}, and {whose} has {}.", describe(&parameters)));
    if names.len() > 1 {
        note(format_args!("It is for these nodes: {}.", terminal::list(&names, 50)));
    }
    if options.changes_placement() || options.no_site {
        let site = names.first().and_then(|name| Some(format!("{name} stands at {}. ", fleet.site_of(name)?)));
        note(format_args!("{}The fleet has its {}.", site.unwrap_or_default(), placement::describe_fleet(fleet)));
    }
    match options.role {
        Some(Role::Logger) => note(
            "As a logger, a node's copies no longer count. Leave it running until `report` shows every range as replicated again.",
        ),
        Some(role) => note(format_args!("The role is now {}.", role.name())),
        None => {}
    }
    if !options.sources.is_empty() {
        let all = fleet.terms().into_iter().flat_map(|terms| &terms.required_sources).map(required_sources::describe);
        note(format_args!(
            "Required sources: {}.",
            Some(terminal::list(all, 50)).filter(|it| !it.is_empty()).unwrap_or("none".into())
        ));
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

/// A name may be that of a revoked node. A pattern matches only active ones.
fn chosen_nodes(pattern: &NamePattern, must_be_listed: bool, fleet: &Fleet) -> Result<Vec<Name>> {
    if let Some(name) = pattern.as_name() {
        ensure!(
            !(must_be_listed && fleet.is_ephemeral(&name)),
            "{name} is ephemeral, so it is a logger with the fleet's parameters"
        );
        ensure!(fleet.node(&name).is_some(), "the roster has no node {name}; `custos-admin report` lists them");
        return Ok(vec![name]);
    }
    let matching = fleet.active_nodes().filter(|node| pattern.matches(&node.name) && !fleet.is_ephemeral(&node.name));
    let names = Vec::from_iter(matching.map(|node| node.name.clone()));
    ensure!(!names.is_empty(), "no node of the roster matches {pattern}; `custos-admin report` lists them");
    Ok(names)
}

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

pub(crate) fn describe(parameters: &Parameters) -> String {
    let (period, timeout) = (duration(parameters.period()), duration(parameters.timeout()));
    format!("T = {period}, w = {}, µ = {timeout}, r = {}", parameters.fanout, parameters.replicas)
}
