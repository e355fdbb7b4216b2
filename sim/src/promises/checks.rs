//! Promises 1 to 6 and 8, checked against what really happened.

use std::time::Duration;

use custos_enclave::Gate;
use custos_evidence::block::{Block, compress};
use custos_evidence::bundle::{Encoder, Entry, GapCause, Verifier};
use custos_evidence::encoding::encode;
use custos_evidence::finding::Finding;
use custos_evidence::note::Note;
use custos_evidence::{Error, NodeId, Span};
use custos_report::{Alert, AlertKind, RangeState};

use super::broken::{Broken, When, require};
use super::cast::{Cast, Hold};
use super::explanations::{
    explains_declining, explains_failed_dials, explains_refusal, explains_silence, explains_too_few_copies,
};
use super::secrecy;
use crate::world::collector::Raised;
use crate::world::faults::Fault;
use crate::world::host::{Expired, Host, Written};
use crate::world::keys::Keys;
use crate::world::reader::Piece;
use crate::world::{COLLECTOR, World, name_of};

/// Less than the smallest step of a clock.
const LONGEST_COMMIT_WAIT: Duration = Duration::from_secs(75);

/// A holder that can reach the fleet has heard of a hold by then.
const WORD_OF_A_HOLD: Duration = Duration::from_secs(5);

/// Less than the time from a storm's last record to the first check.
const TIME_FOR_COPIES: Duration = Duration::from_secs(30);

pub(crate) fn check(world: &mut World, cast: &Cast, keys: &Keys) -> Result<(), Broken> {
    let alerts = world.collector.alerts_ever();
    let scene = Scene { world, cast, alerts };
    scene.nothing_is_refused_without_cause()?;
    scene.nobody_is_framed()?;
    scene.accusations_are_proven()?;
    scene.holds_are_kept()?;
    for (index, host) in world.hosts.iter().enumerate() {
        scene.nothing_expires_early(host)?;
        let watermark = scene.logging_goes_on(index, host)?;
        scene.replicated_blocks_come_back(index, host, watermark)?;
        scene.changes_are_found(index, host)?;
        scene.losses_are_named(index, host)?;
        secrecy::check(world, cast, index)?;
    }
    (0..world.hosts.len()).try_for_each(|index| fetches_and_verifies_offline(world, cast, index, keys))?;
    if world.hosts.iter().any(|host| !host.history.expired.is_empty()) {
        world.tell("expiry", "some blocks have expired".into());
    }
    let mut written = world.hosts.iter().flat_map(|host| &host.history.written);
    if written.any(|block| block.header.unchecked().is_encrypted()) {
        world.count("encryption");
    }
    if let Some(pages) = world.exercised.get("repair") {
        world.tell("repair", format!("{pages} pages were copied"));
    }
    Ok(())
}

struct Scene<'a> {
    world: &'a World,
    cast: &'a Cast,
    alerts: Vec<Alert>,
}

impl Scene<'_> {
    fn nothing_is_refused_without_cause(&self) -> Result<(), Broken> {
        for refusal in &self.world.refusals {
            let (by, at, detail) = (name_of(refusal.by), refusal.at.as_secs_f64(), &refusal.detail);
            require!(
                explains_refusal(self.world, refusal),
                Always,
                "no fault explains this on {by} at {at:.3} s, with {}: {detail}",
                refusal.peer.map_or("nobody".into(), name_of)
            );
        }
        Ok(())
    }

    /// Gives the host's watermark.
    fn logging_goes_on(&self, index: usize, host: &Host) -> Result<u64, Broken> {
        let unrecovered = host.history.unrecovered_records;
        require!(unrecovered == 0, Always, "promise 5: {} did not recover {unrecovered} unsigned records", host.id);
        let progress = host.logger().and_then(|mut logger| logger.enclave.progress().ok());
        if self.cast.gone == Some(index) {
            require!(progress.is_none(), Eventually, "promise 4: {} cannot leave", host.id);
        } else {
            let has_resumed = progress.as_ref().is_some_and(|progress| progress.pending == 0);
            require!(has_resumed, Eventually, "promise 4: {} has not resumed logging", host.id);
        }
        Ok(progress.map_or(0, |progress| progress.watermark))
    }

    fn holds_are_kept(&self) -> Result<(), Broken> {
        let Some(Hold { host, since }) = self.cast.hold else { return Ok(()) };
        let held = &self.world.hosts[host];
        // One that nobody tells of the hold goes by the roster that it has.
        let could_not_know = |at: Duration| {
            let is_cut_off = self.world.faults.struck(&[Fault::Partition, Fault::BadLinks], None, at, WORD_OF_A_HOLD);
            let is_untold = self.world.faults.struck(&[Fault::Down], Some(COLLECTOR), at, WORD_OF_A_HOLD);
            at < since + WORD_OF_A_HOLD || is_cut_off || is_untold
        };
        let mut deletions =
            self.expiries_of(held).map(|expired| expired.at).chain(held.history.trimmed.iter().copied());
        require!(deletions.all(could_not_know), Always, "promise 3: blocks of {} were deleted under a hold", held.id);
        Ok(())
    }

    fn nobody_is_framed(&self) -> Result<(), Broken> {
        let (Cast { liar, taken, has_died, .. }, fleet) = (self.cast, &self.world.roster.fleet);
        for Raised { alert: Alert { kind, node, detail, blocks, .. }, at, .. } in &self.world.collector.raised {
            let index = self.world.index_of(&node.name);
            let is_deserved = match kind {
                AlertKind::Tampered => index == *taken && !self.cast.altered.is_empty(),
                AlertKind::Fork => index == *taken && self.cast.has_rolled_back,
                // Two holders of two can be the dead host, and the liar or one whose receipt expired unheard.
                AlertKind::Missing => {
                    let is_unheard = index.is_some_and(|host| self.may_have_expired_unheard(host, blocks, *at));
                    index == *taken
                        || ((liar.is_some() || is_unheard) && *has_died && fleet.replicas_for(&node.name) < 3)
                }
                AlertKind::ReplicaLost => {
                    index == *liar || index.is_some_and(|host| explains_declining(self.world, host, *at, detail))
                }
                AlertKind::Unreachable => index.is_some_and(|host| explains_failed_dials(self.world, host, *at)),
                AlertKind::RecordsDropped
                | AlertKind::SourceRewritten
                | AlertKind::Unreadable
                | AlertKind::InvariantBroken
                | AlertKind::SourceFailing => false,
                AlertKind::Unresponsive => index.is_some_and(|host| explains_silence(self.world, host, *at)),
                AlertKind::UnderReplicated => index.is_some_and(|host| explains_too_few_copies(self.world, host, *at)),
                AlertKind::UncleanRestart => index.is_some_and(|host| {
                    let is_named = |block: &&Written| blocks.iter().any(|blocks| blocks.contains(number(block)));
                    self.world.hosts[host].history.written.iter().filter(is_named).any(|block| block.follows_a_crash)
                }),
            };
            require!(
                is_deserved,
                Always,
                "promises 4 and 6: {} was raised on {node} without cause: {detail}",
                kind.name()
            );
        }
        Ok(())
    }

    fn accusations_are_proven(&self) -> Result<(), Broken> {
        let (collector, fleet) = (&self.world.collector, &self.world.roster.fleet);
        let accusations =
            collector.raised.iter().filter(|it| matches!(it.alert.kind, AlertKind::Tampered | AlertKind::Fork));
        for Raised { alert: Alert { kind, node, .. }, at, findings } in accusations {
            let kind = kind.name();
            let proves = |it: &Finding| {
                it.verify(fleet, &mut Default::default()).is_ok_and(|it| it.node == *node && it.kind.name() == kind)
            };
            require!(findings.iter().any(proves), Always, "promise 6: nothing proves {kind} on {node}");
            // A collector that has lost a proof gets it back only from a witness. It may have been the only one itself.
            let is_witness = |host: &Host| {
                host.replicas.contents.borrow().notes().any(|note| matches!(note, Note::Finding(it) if proves(it)))
            };
            let was_down =
                self.world.faults.struck(&[Fault::Down], Some(COLLECTOR), self.world.now, self.world.now - *at);
            let is_beyond_help = was_down && !self.honest_holders().any(is_witness);
            require!(
                collector.findings_against(node).iter().any(proves) || is_beyond_help,
                Eventually,
                "promise 6: the proof of {kind} on {node} is lost"
            );
        }
        Ok(())
    }

    fn nothing_expires_early(&self, host: &Host) -> Result<(), Broken> {
        for Expired { last: header, at } in self.expiries_of(host) {
            let is_old = host.history.written.iter().any(|it| it.header == *header && self.is_past_its_term(it, *at));
            require!(is_old, Always, "promise 3: block {} of {} expired early", header.unchecked().number, host.id);
        }
        let reported = self.states(host).into_iter().filter(|(_, state)| *state == RangeState::Expired);
        let is_true = reported.map(|(blocks, _)| blocks.last()).all(|last| {
            host.history.written.iter().any(|block| number(block) == last && self.has_expired(host, block))
        });
        require!(is_true, Always, "promise 5: the report calls blocks of {} expired that are not", host.id);
        Ok(())
    }

    fn replicated_blocks_come_back(&self, index: usize, host: &Host, watermark: u64) -> Result<(), Broken> {
        let (replicas, id) = (self.world.roster.fleet.replicas_for(&host.id.name), &host.id);
        for block in host.history.written.iter().filter(|block| !self.has_expired(host, block)) {
            let (number, copies) = (number(block), self.copies(block));
            let signed = |holder: &&Host| has_signed_for(holder, block);
            if self.cast.taken != Some(index) {
                let signers = self.world.hosts.iter().filter(signed).count();
                require!(
                    number > watermark || signers >= replicas,
                    Always,
                    "promise 3: block {number} of {id} counts as replicated with {signers} receipts"
                );
                // A copy from an audit that broke off has no receipt, so no collector knows of it.
                let has_honest_receipt = self.honest_holders().any(|holder| signed(&holder));
                require!(
                    copies > 0 || !has_honest_receipt,
                    Always,
                    "promise 3: block {number} of {id} does not come back"
                );
                let wanted =
                    replicas - usize::from(self.cast.liar.is_some_and(|liar| signed(&&self.world.hosts[liar])));
                // With its origin dead, or its only holders the liar and the dead host, which must raise `missing`.
                let is_written_off = self.is_raised(host, &[AlertKind::Missing], Some(number));
                // A leave that a full disk has cut short ends like a death.
                let is_dead = self.cast.gone == Some(index) && !host.history.has_left;
                let is_beyond_help = (is_dead || (self.cast.has_died && is_written_off)) && !has_honest_receipt;
                require!(
                    copies >= wanted || is_beyond_help || self.is_new(block),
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
            host.history
                .written
                .iter()
                .rfind(|it| number(it) == number(block))
                .is_some_and(|it| it.header == block.header)
        };
        for block in host.history.written.iter().filter(|block| !self.has_expired(host, block)) {
            let (number, header) = (number(block), block.header.unchecked());
            let is_undone =
                host.history.written.last().is_some_and(|last| number > self::number(last)) || !current(&block);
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
            let were_holders_bad = self.cast.has_died && is_at_risk;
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
        if self.cast.gone == Some(index) {
            require!(
                self.world.roster.fleet.active(id).is_none(),
                Eventually,
                "promise 5: the death of {id} is not reported"
            );
            return Ok(());
        }
        if self.cast.taken == Some(index) {
            return Ok(());
        }
        for block in host.history.written.iter().filter(|block| !self.is_new(block)) {
            let state = states.iter().find(|(blocks, _)| blocks.contains(number(block))).map(|(_, state)| *state);
            let is_written_off = self.cast.has_died && self.is_raised(host, &[AlertKind::Missing], Some(number(block)));
            let is_settled = is_written_off || matches!(state, Some(RangeState::Replicated | RangeState::Expired));
            require!(is_settled, Eventually, "promise 5: the report has block {} of {id} as {state:?}", number(block));
            let is_raised = self.is_raised(host, &[AlertKind::UncleanRestart], Some(number(block)));
            require!(
                is_raised == block.follows_a_crash,
                Eventually,
                "promise 5: block {} of {id} and the alerts differ about a crash",
                number(block)
            );
        }
        // The liar and the dead host can be the only holders of a block that its origin has trimmed.
        let is_gone = |block: &Written| {
            let has_own_copy = host.log.contents.borrow().copies(id, number(block)).next().is_some();
            let has_honest_receipt = self.honest_holders().any(|holder| has_signed_for(holder, block));
            let is_unheard = self.cast.has_died
                && self.may_have_expired_unheard(index, Span::single(number(block)).as_slice(), self.world.now);
            self.is_raised(host, &[AlertKind::Missing], Some(number(block)))
                && (is_unheard || (!has_honest_receipt && !has_own_copy))
        };
        let has_lost_a_block = host.history.written.iter().any(is_gone);
        let fleet = &self.world.roster.fleet;
        let views = self.world.collector.report().map(|report| report.view(&fleet.roster().nodes[index], 0, fleet));
        let mut conditions = views.into_iter().flatten().flat_map(|view| view.conditions);
        // Only a write shows that a disk works again, and a calm fleet may bring none.
        let daemon = host.daemon.as_ref();
        let awaits_a_write = daemon.is_some_and(|daemon| daemon.process.machine.member().replica_error().is_some());
        let open = conditions.find(|kind| match kind {
            AlertKind::Missing => !has_lost_a_block,
            AlertKind::ReplicaLost => !awaits_a_write,
            _ => true,
        });
        require!(open.is_none(), Eventually, "promise 4: {open:?} stays open on {id}");
        Ok(())
    }

    /// The hosts that are there and keep what they sign for.
    fn honest_holders(&self) -> impl Iterator<Item = &Host> {
        honest_holders(self.world, self.cast)
    }

    fn copies(&self, block: &Written) -> usize {
        self.honest_holders().filter(|holder| has_copy(holder, block)).count()
    }

    fn expiries_of<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a Expired> {
        let all = self.world.hosts.iter().flat_map(|holder| &holder.history.expired);
        all.filter(|expired| expired.last.unchecked().node == host.id)
    }

    fn states(&self, host: &Host) -> Vec<(Span, RangeState)> {
        let fleet = &self.world.roster.fleet;
        let views =
            self.world.collector.report().zip(fleet.node(&host.id.name)).map(|(it, node)| it.view(node, 0, fleet));
        let ranges = views.into_iter().flatten().flat_map(|view| view.ranges);
        ranges.filter_map(|range| Some((Span::new(range.first, range.last)?, range.state))).collect()
    }

    /// A term here is a few minutes, and the collector can be away for most of one.
    fn may_have_expired_unheard(&self, host: usize, blocks: &[Span], at: Duration) -> bool {
        let expired = self.expiries_of(&self.world.hosts[host]).map(|it| it.last.unchecked().number).max();
        self.world.faults.struck(&[Fault::Down], Some(COLLECTOR), at, at)
            && blocks.iter().all(|blocks| Some(blocks.last()) <= expired)
    }

    fn has_expired(&self, host: &Host, block: &Written) -> bool {
        self.expiries_of(host).any(|expired| expired.last.unchecked().number >= number(block))
            || self.has_expired_on_the_liars_word(host, block)
    }

    /// Once a block is old, the liar's proof may come before the honest holders have got round to deleting it.
    fn has_expired_on_the_liars_word(&self, host: &Host, block: &Written) -> bool {
        let is_reported =
            |(blocks, state): &(Span, RangeState)| *state == RangeState::Expired && blocks.contains(number(block));
        self.cast.liar.is_some_and(|liar| has_signed_for(&self.world.hosts[liar], block))
            && self.is_past_its_term(block, self.world.now)
            && self.states(host).iter().any(is_reported)
    }

    /// A block is as old as its last record, which may have waited for a full disk.
    fn is_past_its_term(&self, block: &Written, at: Duration) -> bool {
        let keep = self.world.roster.fleet.roster().retention.keep_ms().map(Duration::from_millis);
        keep.is_some_and(|keep| block.at + keep <= at + LONGEST_COMMIT_WAIT)
    }

    /// Trimming and reading are logged, so a calm fleet still writes blocks.
    fn is_new(&self, block: &Written) -> bool {
        self.world.now < block.at + TIME_FOR_COPIES
    }

    fn is_raised(&self, host: &Host, kinds: &[AlertKind], block: Option<u64>) -> bool {
        let covers = |alert: &Alert| block.is_none_or(|block| alert.blocks.iter().any(|blocks| blocks.contains(block)));
        self.alerts.iter().any(|alert| alert.node == host.id && kinds.contains(&alert.kind) && covers(alert))
    }
}

fn honest_holders<'a>(world: &'a World, cast: &'a Cast) -> impl Iterator<Item = &'a Host> {
    let is_honest = |(index, _): &(usize, _)| ![cast.liar, cast.gone].contains(&Some(*index));
    world.hosts.iter().enumerate().filter(is_honest).map(|(_, host)| host)
}

fn has_copy(holder: &Host, block: &Written) -> bool {
    let replicas = holder.replicas.contents.borrow();
    replicas.copies(&block.header.unchecked().node, number(block)).any(|copy| **copy == *block.encoded)
}

fn has_signed_for(holder: &Host, block: &Written) -> bool {
    let header = block.header.unchecked();
    holder.history.signed_for.iter().any(|(origin, blocks)| *origin == header.node && blocks.contains(header.number))
}

/// A reader gets a random range of the log as it was written, and its bundle verifies with the fleet's id alone.
fn fetches_and_verifies_offline(world: &mut World, cast: &Cast, index: usize, keys: &Keys) -> Result<(), Broken> {
    let id = world.hosts[index].id.clone();
    let end = world.hosts[index].history.written.iter().map(number).max().unwrap_or(1);
    let first = world.random.u64(1..=end);
    let Some(wanted) = Span::new(first, world.random.u64(first..=end)) else { return Ok(()) };
    let pieces = world.fetch(&id, wanted);
    let written = &world.hosts[index].history.written;
    let mut fetched = 0;
    for piece in &pieces {
        match piece {
            Piece::Block(block) => {
                let number = block.header().number;
                let is_written = written
                    .iter()
                    .any(|it| it.header == *block.signed_header() && block.body().as_ref() == Ok(&it.body));
                require!(is_written, Always, "promise 1: an altered block {number} of {id} verifies");
                fetched += 1;
            }
            Piece::Unread(unread) => {
                require!(false, Always, "promise 3: block {} of {id} is {:?}", unread.header.number, unread.cause);
            }
            Piece::Gap(gap) => {
                let is_held = |block: &Written| {
                    honest_holders(world, cast).any(|holder| has_copy(holder, block) && has_signed_for(holder, block))
                };
                // Copies and receipts may have come while the fetch ran.
                let is_missed = written.iter().any(|block| gap.contains(number(block)) && is_held(block));
                require!(!is_missed, Eventually, "promise 3: a fetch misses block {gap} of {id}");
            }
        }
    }
    let entries = pieces.iter().filter_map(|piece| match piece {
        Piece::Block(block) => Some(Entry::Block(block.encoded())),
        Piece::Unread(_) => None,
        Piece::Gap(blocks) => Some(Entry::Gap { blocks: *blocks, cause: GapCause::NoCopy }),
    });
    let verified = bundle_and_verify(world, &id, first, entries.collect(), keys);
    require!(verified == Ok(fetched), Always, "promise 2: a bundle of {id} from block {first} gives {verified:?}");

    // A reader seals whatever it likes, so the verifier must not rely on that seal.
    let Some(Piece::Block(block)) = pieces.first() else { return Ok(()) };
    let mut body = block.body().unwrap_or_default();
    body.last_mut().into_iter().for_each(|byte| *byte ^= 1);
    let altered = encode(&Block { compressed_body: &compress(&body).unwrap_or_default(), ..block.as_block() });
    let verified = bundle_and_verify(world, &id, first, vec![Entry::Block(&altered)], keys);
    require!(verified.is_err(), Always, "promise 2: a bundle with an altered block {first} of {id} verifies");
    Ok(())
}

/// Gives the number of blocks that a stranger finds verified.
fn bundle_and_verify(
    world: &World,
    id: &NodeId,
    first: u64,
    entries: Vec<Entry<'_>>,
    keys: &Keys,
) -> Result<u64, Error> {
    let (mut encoder, preamble) = Encoder::begin();
    let opening = [Entry::Roster(&world.roster.encoded), Entry::Log { node: id.clone(), first }];
    let mut framed: Vec<_> = opening.into_iter().chain(entries).map(|entry| encoder.entry(&entry)).collect();
    framed.push(encoder.seal("reader".parse()?, world.true_time(), &keys.reader));
    let mut verifier = Verifier::begin(&preamble, keys.fleet.public().fleet_id())?;
    framed.iter().try_for_each(|entry| verifier.entry(&entry[4..]).map(drop))?;
    Ok(verifier.finish()?.0.logs.iter().map(|log| log.blocks).sum())
}

fn number(block: &Written) -> u64 {
    block.header.unchecked().number
}
