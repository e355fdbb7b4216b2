//! What `init`, `set` and `enrol` do to the terms.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use custos_evidence::roster::Roster;
use custos_evidence::terms::{MAX_MIN_SITES, Placement, Terms};
use custos_evidence::{Fleet, Name};
use custos_host::cli::terminal::{count, list, note};
use custos_host::fleet::enrol_file::EnrolFile;
use custos_host::os::control;
use custos_report::Readiness;

use crate::folder::{ControlRequest, Folder};

pub(crate) fn parser() -> impl TypedValueParser<Value = Placement> {
    let parse = |text: String| if text.eq_ignore_ascii_case("lot") { Placement::Lot } else { Placement::FirstCome };
    PossibleValuesParser::new([Placement::Lot, Placement::FirstCome].map(Placement::name)).map(parse)
}

pub(crate) fn min_sites_parser() -> impl TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_MIN_SITES))
}

/// A fleet that has none so far stays first-come.
pub(crate) fn terms_of<'a>(roster: &Roster, terms: &'a mut Option<Terms>) -> &'a mut Terms {
    terms.get_or_insert_with(|| Terms::new(roster.first_key.fleet_id(), Placement::FirstCome))
}

/// Only a running collector knows which release each member has, and how far each log has come.
pub(crate) fn ask_readiness(folder: &Folder) -> Result<Option<Readiness>> {
    let ask = || folder.ask(&ControlRequest::Readiness).context("the collector has to be of this release");
    control::is_daemon_running(&folder.0).then(ask).transpose()
}

pub(crate) fn begin_lots(roster: &Roster, terms: &mut Terms, readiness: Option<&Readiness>) -> Result<()> {
    ensure_all_can_follow("lots", roster, terms, readiness)?;
    terms.placement = Placement::Lot;
    terms.is_chosen = true;
    terms.begin_lots(readiness.iter().flat_map(|it| it.beginnings.iter().cloned()).collect(), roster);
    // Any of them may be drawn now, for any log.
    terms.encryption.plain_nodes.clear();
    Ok(())
}

/// The releases that can follow lots are those that can follow encryption.
pub(crate) fn ensure_all_can_follow(
    what: &str,
    roster: &Roster,
    terms: &Terms,
    readiness: Option<&Readiness>,
) -> Result<()> {
    let heard_from = BTreeSet::from_iter(readiness.iter().flat_map(|it| &it.beginnings).map(|(node, _)| node));
    let nodes = roster.nodes.iter().filter(|node| node.is_active() && !terms.lots.contains_key(&node.id()));
    let mut unable: Vec<&Name> = nodes.filter(|node| !heard_from.contains(&node.id())).map(|it| &it.name).collect();
    let has_other_collectors = roster.collectors.iter().filter(|party| !party.revoked).count() > 1;
    ensure!(
        readiness.is_some() || (unable.is_empty() && (!has_other_collectors || terms.placement == Placement::Lot)),
        "the collector has to be running, because it knows which members can follow {what}; start `custos-admin run`"
    );
    let is_collector = |name: &&Name| roster.collectors.iter().any(|party| party.name == **name);
    unable.extend(readiness.iter().flat_map(|it| &it.unable).filter(is_collector));
    if !unable.is_empty() {
        bail!(
            "nothing changed, because these members are not known to be able to follow {what}: {}. Upgrade and start \
             them, or revoke them; the collector hears of each within half a minute",
            list(unable, 50)
        );
    }
    Ok(())
}

pub(crate) fn end_lots(terms: &mut Terms) {
    terms.placement = Placement::FirstCome;
    terms.is_chosen = true;
    terms.lots.clear();
}

/// Gives the nodes that have just been put into `roster` their sites, their lots and their encryption.
pub(crate) fn admit(files: &[EnrolFile], roster: &Roster, terms: &mut Option<Terms>) -> Result<()> {
    let mut beginnings = BTreeMap::new();
    for file in files {
        let id = &file.request.unchecked().node;
        if let Some(site) = &file.site {
            terms_of(roster, terms).sites.insert(id.name.clone(), site.clone());
        }
        let context = || format!("cannot enrol {id}");
        let Some(terms) = terms else { continue };
        if terms.placement_for(file.draws_lots).with_context(context)? == Placement::Lot {
            beginnings.insert(id.clone(), 1);
        }
        terms.encryption.admit(&id.name, file.draws_lots).with_context(context)?;
    }
    if let Some(terms) = terms {
        terms.begin_lots(beginnings, roster);
    }
    Ok(())
}

/// It would refuse all notes from a node that has any lot among them, and could check no encrypted block.
pub(crate) fn check_older_collector(terms: Option<&Terms>) -> Result<()> {
    ensure!(
        terms.is_none_or(|terms| terms.placement == Placement::FirstCome
            && terms.seats.is_empty()
            && terms.encryption.keyring.current().is_none()),
        "this collector's release cannot read lots or check encrypted blocks; upgrade it, and repeat its `custos-admin init`"
    );
    Ok(())
}

pub(crate) fn warn_of_first_comers(fleet: &Fleet) {
    let is_by_lot = fleet.terms().is_some_and(|terms| terms.placement == Placement::Lot);
    let outside = fleet.active_nodes().filter(|node| is_by_lot && fleet.lots_begin(&node.id()).is_none());
    let names = Vec::from_iter(outside.map(|node| &node.name));
    if !names.is_empty() {
        note(format_args!(
            "These nodes were made by a release that cannot draw lots, so their logs are first-come and they are outside \
             the pool: {}. Upgrade them, and then run `custos-admin set --placement lot`.",
            list(names, 20)
        ));
    }
}

pub(crate) fn describe(placement: Placement, min_sites: u32, has_sites: bool, epoch: Option<u32>) -> String {
    let how = if placement == Placement::Lot { "by lot" } else { "first-come" };
    let sites = has_sites.then(|| format!(", in at least {}", count(min_sites.into(), "site")));
    let encrypted = epoch.map_or("not encrypted".into(), |epoch| format!("encrypted to epoch {epoch}"));
    format!("blocks placed {how}{}, and {encrypted}", sites.unwrap_or_default())
}

pub(crate) fn placement_of(fleet: &Fleet) -> Placement {
    fleet.terms().map_or(Placement::FirstCome, |terms| terms.placement)
}

pub(crate) fn has_sites(fleet: &Fleet) -> bool {
    fleet.terms().is_some_and(|terms| !terms.sites.is_empty())
}

pub(crate) fn describe_fleet(fleet: &Fleet) -> String {
    describe(placement_of(fleet), fleet.min_sites(), has_sites(fleet), fleet.current_epoch().map(|epoch| epoch.number))
}
