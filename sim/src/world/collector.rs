//! The collector around the real report: notes, probes, spot checks and repairs.

use std::cell::Cell;
use std::rc::Rc;

use custos_enclave::Gate;
use custos_evidence::audit::Custody;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::encoding::{decode, encode, encoded_size};
use custos_evidence::note::{Cursor, Note};
use custos_evidence::repair::Repair;
use custos_evidence::{Fleet, NodeId, Span, Statement};
use custos_host::fleet_file::SignedRoster;
use custos_protocol::wire::NoteBatch;
use custos_report::{Action, Alert, AlertState, Now, Report, SpotCheck, SpotCheckResult};

use crate::world::{COLLECTOR, World};

pub(crate) struct Collector {
    pub(crate) roster: Rc<SignedRoster>,
    /// `None` while it is down.
    pub(crate) report: Option<Report>,
    /// The ledger is saved now and then, and the alerts at once.
    pub(crate) saved: Option<(Vec<u8>, Vec<u8>)>,
    /// The alerts of earlier runs, which people were told of even if the report was lost since.
    earlier_alerts: Vec<Alert>,
    runs: u64,
}

impl Collector {
    pub(crate) fn new(roster: Rc<SignedRoster>) -> Self {
        Self { roster, report: None, saved: None, earlier_alerts: Vec::new(), runs: 0 }
    }

    pub(crate) fn start(&mut self) -> Option<()> {
        let saved = self.saved.as_ref().map(|(ledger, alerts)| decode(ledger).ok().zip(decode(alerts).ok()));
        let ((ledger, expiries, watches), alerts) = saved.unwrap_or_else(|| Some(Default::default()))?;
        self.runs += 1;
        self.report.get_or_insert(Report::new(ledger, alerts, self.runs)).restore_expiries(expiries, watches);
        Some(())
    }

    pub(crate) fn save(&mut self) -> Option<()> {
        let report = self.report.as_mut()?;
        let ledger = [encode(report.ledger()), encode(report.expiries()), encode(report.watches())];
        self.saved = Some((ledger.concat(), encode(report.alerts())));
        Some(())
    }

    pub(crate) fn crash(&mut self) -> Option<()> {
        let mut report = self.report.take()?;
        self.earlier_alerts.extend(report.alerts().all().cloned());
        self.saved.as_mut().map(|(_, alerts)| *alerts = encode(report.alerts()))
    }

    pub(crate) fn alerts_ever(&mut self) -> Vec<Alert> {
        let current = self.report.iter_mut().flat_map(|report| report.alerts().all());
        self.earlier_alerts.iter().chain(current).cloned().collect()
    }
}

impl World {
    pub(crate) fn poll_collector(&mut self) -> Option<()> {
        for action in self.update_report(Report::poll)? {
            match action {
                Action::Probe(node) => self.probe(node),
                Action::HandOn(node, expiry) => self.index_of(&node.name).map(|to| {
                    self.send(COLLECTOR, to, move |world| world.hosts.get_mut(to)?.keep_note(Note::Expiry(*expiry)))
                }),
                Action::SpotCheck(check) => self.spot_check(check),
                Action::Repair(repair) => self.repair(repair),
            };
        }
        for alert in self.collector.report.as_mut()?.alerts().take_news() {
            let kind = if alert.state == AlertState::Open { alert.kind.name() } else { "resolved" };
            self.tell(
                kind,
                format!(
                    "alert {} on {}, block {:?}: {}",
                    alert.id,
                    alert.node,
                    alert.blocks.iter().map(Span::to_string).collect::<Vec<_>>(),
                    alert.detail
                ),
            );
        }
        Some(())
    }

    pub(crate) fn deliver_news(&mut self, me: usize) -> Option<()> {
        (!self.hosts.get(me)?.daemon.as_ref()?.observations.is_empty()).then(|| self.deliver_notes(me))?
    }

    pub(crate) fn deliver_notes(&mut self, me: usize) -> Option<()> {
        let host = self.hosts.get_mut(me)?;
        let (sender, observations) = (host.id.clone(), std::mem::take(&mut host.daemon.as_mut()?.observations));
        let from = self.collector.report.as_ref()?.cursor(&sender);
        let notes = host.notes.iter().skip(from.0[0] as usize).flatten().map(|note| Note::clone(note)).collect();
        if self.large.is_some() {
            let read = host.notes.iter_mut().take(from.0[0] as usize).rev();
            read.take_while(|note| note.is_some()).for_each(|note| *note = None);
        }
        let batch = NoteBatch { from, to: Cursor([host.notes.len() as u64, 0, 0]), notes, observations };
        if let Some(meter) = &mut self.meter {
            let bytes = encoded_size(&batch) as u64;
            (meter.bytes, meter.collector_bytes) = (meter.bytes + bytes, meter.collector_bytes + bytes);
            meter.collector_statements += (batch.notes.len() + batch.observations.len()) as u64;
        }
        self.send(me, COLLECTOR, move |world| {
            let refused = world.update_report(|report, fleet, now| report.handle_batch(&sender, batch, fleet, now))?;
            refused.first().map(|why| world.tell("refused note", format!("from {sender}: {why}")))
        });
        Some(())
    }

    fn probe(&mut self, node: NodeId) -> Option<()> {
        let (peer, nonce) = (self.index_of(&node.name)?, self.random.u128(..).to_be_bytes());
        let sign = move |world: &mut World| {
            let time = world.wall_clock(peer);
            world.hosts.get_mut(peer)?.daemon.as_mut()?.enclave.sign_head(nonce, time).ok()
        };
        self.ask(peer, sign, move |report, head, fleet, now| report.handle_probe(&node, &nonce, head, fleet, now))
    }

    fn spot_check(&mut self, check: SpotCheck) -> Option<()> {
        let (peer, origin, number) = (self.index_of(&check.holder.name)?, check.origin.clone(), check.block);
        let show = move |world: &mut World| {
            let (host, fleet) = (world.hosts.get(peer)?, &world.collector.roster.fleet);
            let block = host
                .read(&origin, number)
                .map(|it| VerifiedBlock::verify(it, &origin, number, fleet, &mut Default::default()));
            Some(match (block, host.expiry(&origin)) {
                (Some(Ok(block)), _) => SpotCheckResult::Good(Box::new(block.signed_header().clone())),
                (Some(Err(_)), _) => SpotCheckResult::Unreachable,
                (None, Some(expiry)) => SpotCheckResult::Expired(Span::single(number)?, Box::new(expiry.clone())),
                (None, None) => SpotCheckResult::Absent(Span::single(number)?),
            })
        };
        self.ask(peer, show, move |report, result, fleet, now| {
            report.handle_spot_check(check, result.unwrap_or(SpotCheckResult::Unreachable), fleet, now);
        })
    }

    fn repair(&mut self, repair: Repair) -> Option<()> {
        let (from, to, order) = (self.index_of(&repair.from.name)?, self.index_of(&repair.to.name)?, repair.clone());
        let copy = move |world: &mut World| {
            let is_cut = world.network.cut_off.contains(&from) != world.network.cut_off.contains(&to);
            world.hosts.get(from)?.daemon.as_ref().filter(|_| !is_cut)?;
            let numbers = order.runs.iter().flat_map(|run| run.numbers());
            let notes: Vec<_> =
                numbers.filter_map(|number| world.copy_block(from, to, &order.origin, number)).collect();
            if !notes.is_empty() {
                world.tell(
                    "repair",
                    format!("{} blocks of {} from {} to {}", notes.len(), order.origin, order.from, order.to),
                );
            }
            Some(notes)
        };
        self.ask(to, copy, move |report, notes, fleet, now| {
            report.handle_repair(&repair, notes.unwrap_or_default(), fleet, now)
        })
    }

    fn copy_block(&mut self, from: usize, to: usize, origin: &NodeId, number: u64) -> Option<Note> {
        let (bytes, time) = (self.served(from, origin, number)?, self.wall_clock(to));
        let host = self.hosts.get_mut(to)?;
        let block =
            VerifiedBlock::verify(&bytes, origin, number, &host.roster.fleet, &mut host.daemon.as_mut()?.cache).ok()?;
        let (header, last) = (block.header().clone(), block.signed_header().clone());
        host.keep_replica(Rc::new(block))?;
        let custody = Custody::Held { before: header.previous, last: header.digest() };
        let receipt = host.daemon.as_mut()?.enclave.sign_receipt(header, Span::single(number)?, custody, time).ok()?;
        let note = Note::Receipt { receipt, last };
        host.keep_note(note.clone()).map(|()| note)
    }

    /// `work` runs at the peer. `take` runs once: with its result, or with `None` when µ is over.
    fn ask<T: 'static>(
        &mut self,
        peer: usize,
        work: impl FnOnce(&mut Self) -> Option<T> + 'static,
        take: impl FnOnce(&mut Report, Option<T>, &Fleet, Now) + 'static,
    ) -> Option<()> {
        let (take, run) = (Rc::new(Cell::new(Some(take))), self.collector.runs);
        let end = move |world: &mut World, result| {
            let take = take.take().filter(|_| world.collector.runs == run)?;
            world.update_report(|report, fleet, now| take(report, result, fleet, now))
        };
        let on_time = end.clone();
        self.send(COLLECTOR, peer, move |world| {
            let result = work(world)?;
            world.send(peer, COLLECTOR, move |world| on_time(world, Some(result)));
            Some(())
        });
        self.after(self.roster.fleet.roster().parameters.timeout(), move |world| end(world, None));
        Some(())
    }

    fn update_report<T>(&mut self, change: impl FnOnce(&mut Report, &Fleet, Now) -> T) -> Option<T> {
        let now = Now { wall: self.wall_clock(COLLECTOR), monotonic: self.now };
        Some(change(self.collector.report.as_mut()?, &self.collector.roster.fleet, now))
    }
}
