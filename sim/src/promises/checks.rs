//! The six promises, checked against what really happened.

use std::collections::BTreeSet;
use std::time::Duration;

use custos_enclave::Gate;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Encoder, Entry, GapCause, Verifier};

use custos_evidence::note::Note;
use custos_evidence::{Error, Span};
use custos_report::{Alert, AlertKind, RangeState};

use crate::world::World;
use crate::world::host::{Host, OwnFiles, Written};
use crate::world::keys::Keys;

/// Less than the smallest step of a clock.
const LONGEST_COMMIT_WAIT: Duration = Duration::from_secs(75);

/// Who is not simply an honest host.
#[derive(Default)]
pub(crate) struct Cast {
    pub(crate) liar: Option<usize>,
    pub(crate) dead: Option<usize>,
    /// The only member whose clock is ever wrong.
    pub(crate) clock: usize,
    /// The host whose own log the intruder has been at, and what was done there.
    pub(crate) taken: Option<usize>,
    pub(crate) altered: BTreeSet<u64>,
    pub(crate) snapshot: Option<OwnFiles>,
    pub(crate) has_rolled_back: bool,
    /// What can make a host seem silent.
    pub(crate) has_bad_links: bool,
    pub(crate) were_down: BTreeSet<usize>,
}

pub(crate) struct Broken {
    pub(crate) text: String,
    /// Otherwise more time may mend it.
    pub(crate) is_final: bool,
}

macro_rules! require {
    ($holds:expr, $when:ident, $($text:tt)*) => {
        if !$holds {
            return Err(Broken { text: format!($($text)*), is_final: matches!(When::$when, When::Always) });
        }
    };
}

enum When {
    Always,
    Eventually,
}

pub(crate) fn check(world: &mut World, cast: &Cast, keys: &Keys) -> Result<(), Broken> {
    let alerts = world.collector.alerts_ever();
    let mut watermarks = Vec::new();
    for (index, host) in world.hosts.iter_mut().enumerate() {
        let progress = host.daemon.as_mut().and_then(|daemon| daemon.enclave.progress().ok());
        let has_resumed = progress.as_ref().is_some_and(|it| it.pending == 0) || cast.dead == Some(index);
        require!(has_resumed, Eventually, "promise 4: {} has not resumed logging", host.id);
        watermarks.push(progress.map_or(0, |progress| progress.watermark));
    }
    let scene = Scene { world, cast, alerts };
    scene.nobody_is_framed()?;
    for (index, host) in world.hosts.iter().enumerate() {
        scene.nothing_expires_early(host)?;
        scene.replicated_blocks_come_back(index, host, watermarks[index])?;
        scene.changes_are_found(index, host)?;
        scene.losses_are_named(index, host)?;
    }
    (0..world.hosts.len()).try_for_each(|index| verifies_offline(world, index, keys))?;
    if world.hosts.iter().any(|host| !host.expired.is_empty()) {
        world.tell("expiry", "some blocks have expired".into());
    }
    Ok(())
}

struct Scene<'a> {
    world: &'a World,
    cast: &'a Cast,
    alerts: Vec<Alert>,
}

impl Scene<'_> {
    fn nobody_is_framed(&self) -> Result<(), Broken> {
        let (Cast { liar, taken, dead, .. }, fleet) = (self.cast, &self.world.roster.fleet);
        for Alert { kind, node, detail, .. } in &self.alerts {
            let index = self.world.index_of(&node.name);
            let is_deserved = match kind {
                AlertKind::Tampered => index == *taken && !self.cast.altered.is_empty(),
                AlertKind::Fork => index == *taken && self.cast.has_rolled_back,
                // Two holders of two can be the liar and the dead host.
                AlertKind::Missing => {
                    index == *taken || (liar.and(*dead).is_some() && fleet.replicas_for(&node.name) < 3)
                }
                AlertKind::ReplicaLost => index == *liar,
                AlertKind::RecordsDropped | AlertKind::SourceRewritten => false,
                AlertKind::Unresponsive => {
                    self.cast.has_bad_links || index.is_some_and(|it| self.cast.were_down.contains(&it))
                }
                AlertKind::UncleanRestart | AlertKind::UnderReplicated => true,
            };
            require!(
                is_deserved,
                Always,
                "promises 4 and 6: {} was raised on {node} without cause: {detail}",
                kind.name()
            );
            if matches!(kind, AlertKind::Tampered | AlertKind::Fork) {
                let dossier =
                    self.world.collector.report.as_ref().map(|report| report.dossier(node)).unwrap_or_default();
                let shows = |it: &custos_evidence::finding::Finding| {
                    it.verify(fleet, &mut Default::default()).is_ok_and(|it| it.kind.name() == kind.name())
                };
                // The only witness may have died before the report was lost.
                require!(
                    dossier.findings.iter().any(shows) || dead.is_some(),
                    Eventually,
                    "promise 6: nothing proves {} on {node}",
                    kind.name()
                );
            }
        }
        Ok(())
    }

    fn nothing_expires_early(&self, host: &Host) -> Result<(), Broken> {
        let expired = || {
            self.world.hosts.iter().flat_map(|holder| &holder.expired).filter(|(it, _)| it.unchecked().node == host.id)
        };
        let keep = Duration::from_millis(self.world.roster.fleet.roster().retention.keep_ms().unwrap_or(u64::MAX));
        for (header, at) in expired() {
            // A block is as old as its last record, which may have waited for a full disk.
            let is_old = host.truth.iter().any(|it| it.header == *header && it.at + keep <= *at + LONGEST_COMMIT_WAIT);
            require!(is_old, Always, "promise 3: block {} of {} expired early", header.unchecked().number, host.id);
        }
        let reported =
            self.states(host).into_iter().rfind(|(_, state)| *state == RangeState::Expired).map(|(it, _)| it.last());
        let is_true = reported <= expired().map(|(header, _)| header.unchecked().number).max();
        require!(is_true, Always, "promise 5: the report calls blocks of {} expired that are not", host.id);
        Ok(())
    }

    fn replicated_blocks_come_back(&self, index: usize, host: &Host, watermark: u64) -> Result<(), Broken> {
        let (replicas, id) = (self.world.roster.fleet.replicas_for(&host.id.name), &host.id);
        for block in host.truth.iter().filter(|block| !self.has_expired(host, block)) {
            let (number, copies) = (number(block), self.copies(block));
            let signed = |holder: &&Host| {
                holder.notes.iter().flatten().any(|note| {
                matches!(&**note, Note::Receipt { receipt, .. } if receipt.unchecked().origin == *id && receipt.unchecked().blocks.contains(number))
            })
            };
            if self.cast.taken != Some(index) {
                let signers = self.world.hosts.iter().filter(signed).count();
                require!(
                    number > watermark || signers >= replicas,
                    Always,
                    "promise 3: block {number} of {id} counts as replicated with {signers} receipts"
                );
                require!(
                    copies > 0 || self.honest_holders().filter(signed).count() == 0,
                    Always,
                    "promise 3: block {number} of {id} does not come back"
                );
                let wanted =
                    replicas - usize::from(self.cast.liar.is_some_and(|liar| signed(&&self.world.hosts[liar])));
                let is_beyond_help = self.cast.dead == Some(index) && copies == 0;
                require!(
                    copies >= wanted || is_beyond_help,
                    Eventually,
                    "promise 3: block {number} of {id} stays at {copies} copies"
                );
            }
        }
        Ok(())
    }

    fn changes_are_found(&self, index: usize, host: &Host) -> Result<(), Broken> {
        if self.cast.taken != Some(index) {
            return Ok(());
        }
        let is_fork_found = self.is_raised(host, &[AlertKind::Fork], None);
        let current = |block: &&Written| {
            host.truth.iter().rfind(|it| number(it) == number(block)).is_some_and(|it| it.header == block.header)
        };
        for block in host.truth.iter().filter(|block| !self.has_expired(host, block)) {
            let (number, header) = (number(block), block.header.unchecked());
            let is_undone = host.truth.last().is_some_and(|last| number > self::number(last)) || !current(&block);
            let is_found = self.is_raised(host, &[AlertKind::Tampered, AlertKind::Missing], Some(number));
            let is_safe = self.copies(block) > 0;
            // The threat model leaves out a rollback of blocks that no surviving peer ever got.
            require!(
                !(is_undone && is_safe) || is_fork_found,
                Eventually,
                "promise 1: the rollback of block {number} of {} is not found",
                header.node
            );
            let is_at_risk = self.is_raised(host, &[AlertKind::UnderReplicated, AlertKind::Fork], None);
            let were_holders_bad = self.cast.dead.is_some() && is_at_risk;
            require!(
                is_undone || is_safe || is_found || is_fork_found || were_holders_bad,
                Eventually,
                "promise 1: block {number} of {} is gone without a finding",
                header.node
            );
        }
        Ok(())
    }

    fn losses_are_named(&self, index: usize, host: &Host) -> Result<(), Broken> {
        let (id, states) = (&host.id, self.states(host));
        if self.cast.dead == Some(index) {
            require!(
                self.world.roster.fleet.active(id).is_none(),
                Eventually,
                "promise 5: the death of {id} is not reported"
            );
            return Ok(());
        }
        for block in host.truth.iter().filter(|_| self.cast.taken != Some(index)) {
            let state = states.iter().find(|(blocks, _)| blocks.contains(number(block))).map(|(_, state)| *state);
            let is_settled = matches!(state, Some(RangeState::Replicated | RangeState::Expired));
            require!(is_settled, Eventually, "promise 5: the report has block {} of {id} as {state:?}", number(block));
            let is_raised = self.is_raised(host, &[AlertKind::UncleanRestart], Some(number(block)));
            require!(
                is_raised == block.follows_a_crash,
                Eventually,
                "promise 5: block {} of {id} and the alerts differ about a crash",
                number(block)
            );
        }
        let conditions = self
            .world
            .collector
            .report
            .as_ref()
            .map(|report| report.view(&self.world.roster.fleet.roster().nodes[index], 0, &self.world.roster.fleet));
        let open = conditions
            .into_iter()
            .flatten()
            .flat_map(|view| view.conditions)
            .next()
            .filter(|_| self.cast.taken != Some(index));
        require!(open.is_none(), Eventually, "promise 4: {open:?} stays open on {id}");
        Ok(())
    }

    /// The hosts that are alive and keep what they sign for.
    fn honest_holders(&self) -> impl Iterator<Item = &Host> {
        let is_honest = |(index, _): &(usize, _)| ![self.cast.liar, self.cast.dead].contains(&Some(*index));
        self.world.hosts.iter().enumerate().filter(is_honest).map(|(_, host)| host)
    }

    fn copies(&self, block: &Written) -> usize {
        let place = (block.header.unchecked().node.clone(), number(block));
        let has_it = |host: &&Host| {
            host.replicas.get(&place).is_some_and(|all| all.iter().any(|it| it.encoded() == block.encoded))
        };
        self.honest_holders().filter(has_it).count()
    }

    fn states(&self, host: &Host) -> Vec<(Span, RangeState)> {
        let fleet = &self.world.roster.fleet;
        let views = self
            .world
            .collector
            .report
            .as_ref()
            .zip(fleet.node(&host.id.name))
            .map(|(it, node)| it.view(node, 0, fleet));
        let ranges = views.into_iter().flatten().flat_map(|view| view.ranges);
        ranges.filter_map(|range| Some((Span::new(range.first, range.last)?, range.state))).collect()
    }

    fn has_expired(&self, host: &Host, block: &Written) -> bool {
        let mut expired =
            self.world.hosts.iter().flat_map(|holder| &holder.expired).map(|(header, _)| header.unchecked());
        expired.any(|last| last.node == host.id && last.number >= number(block))
    }

    fn is_raised(&self, host: &Host, kinds: &[AlertKind], block: Option<u64>) -> bool {
        let covers = |alert: &Alert| block.is_none_or(|block| alert.blocks.iter().any(|blocks| blocks.contains(block)));
        self.alerts.iter().any(|alert| alert.node == host.id && kinds.contains(&alert.kind) && covers(alert))
    }
}

/// A random range of the log, from whoever serves it, verifies with the fleet's id alone and is what was written.
fn verifies_offline(world: &mut World, index: usize, keys: &Keys) -> Result<(), Broken> {
    let (roster, id) = (world.roster_of(crate::world::COLLECTOR), world.hosts[index].id.clone());
    let end = world.hosts[index].truth.iter().map(number).max().unwrap_or(1);
    let first = world.random.u64(1..=end);
    let mut pieces = Vec::new();
    for blocks in (first..=world.random.u64(first..=end)).filter_map(Span::single) {
        let verify = |bytes: Vec<u8>| {
            VerifiedBlock::verify(&bytes, &id, blocks.first(), &roster.fleet, &mut Default::default()).ok()
        };
        let block =
            (0..world.hosts.len()).find_map(|holder| world.served(holder, &id, blocks.first()).and_then(verify));
        let is_written = |block: &VerifiedBlock| world.hosts[index].truth.iter().any(|it| is_same(it, block));
        require!(
            block.as_ref().is_none_or(is_written),
            Always,
            "promise 1: an altered block {blocks} of {id} verifies"
        );
        pieces.push((blocks, block));
    }
    let entries = pieces.iter().map(|(blocks, block)| match block {
        Some(block) => Entry::Block(block.encoded()),
        None => Entry::Gap { blocks: *blocks, cause: GapCause::NoCopy },
    });
    let (mut encoder, preamble) = Encoder::begin();
    let opening = [Entry::Roster(&roster.encoded), Entry::Log { node: id.clone(), first }];
    let mut framed: Vec<_> = opening.into_iter().chain(entries).map(|entry| encoder.entry(&entry)).collect();
    let verify = || {
        framed.push(encoder.seal("reader".parse()?, world.true_time(), &keys.reader));
        let mut verifier = Verifier::begin(&preamble, keys.fleet.public().fleet_id())?;
        framed.iter().try_for_each(|entry| verifier.entry(&entry[4..]).map(drop))?;
        Ok::<_, Error>(verifier.finish()?.0.logs.iter().map(|log| log.blocks).sum::<u64>())
    };
    let (verified, fetched) = (verify(), pieces.iter().filter(|(_, block)| block.is_some()).count() as u64);
    require!(verified == Ok(fetched), Always, "promise 2: a bundle of {id} from block {first} gives {verified:?}");
    Ok(())
}

/// By the records, since one body can be compressed in several ways.
fn is_same(written: &Written, block: &VerifiedBlock) -> bool {
    let body = |encoded| {
        let block: custos_evidence::block::Block<'_> = custos_evidence::encoding::decode(encoded).ok()?;
        custos_evidence::block::decompress(block.compressed_body, block.header.unchecked().body.length as usize).ok()
    };
    written.header == *block.signed_header() && body(&written.encoded) == body(block.encoded())
}

fn number(block: &Written) -> u64 {
    block.header.unchecked().number
}
