#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod copies;
mod expiry;
mod holders;
mod notes;
mod silence;

use std::time::Duration;

use custos_evidence::audit::{Accusation, Loss, Offer};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::repair::Repair;
use custos_evidence::retention::{Expiry, Term};
use custos_evidence::{Name, Span, Timestamp};
use custos_protocol::wire::{NoteBatch, Observation};
use custos_report::{AlertKind, AlertState, Notices, Now, RangeState, Report, SpotCheck, SpotCheckResult, Task};
use custos_testkit::{TIME, TestFleet, name, span};

/// A fleet at the default T = 10 s and µ = 3 s, and its report, in virtual time. Node 0 is the one under test.
struct World {
    mesh: TestFleet,
    report: Report,
    seconds: u64,
    is_reachable: bool,
    repairs: Vec<Repair>,
    handed_on: Vec<(Name, u64)>,
}

impl World {
    fn new(nodes: usize, replicas: u32) -> Self {
        let (mesh, report) =
            (TestFleet::of_peers(nodes, replicas), Report::new(Default::default(), Default::default(), 1));
        Self { mesh, report, seconds: 0, is_reachable: true, repairs: Vec::new(), handed_on: Vec::new() }
    }

    /// Node 0's start block is replicated, and the time after its start in which silence is ignored is over.
    fn settled(nodes: usize, replicas: u32) -> Self {
        let mut world = Self::new(nodes, replicas);
        (1..=replicas as usize).for_each(|auditor| world.audit(auditor));
        world.pass(15);
        world
    }

    fn now(&self) -> Now {
        // The wall clock runs backwards, to show that nothing waits on it.
        Now { wall: Timestamp(TIME.0 - self.seconds), monotonic: Duration::from_secs(self.seconds) }
    }

    fn send(&mut self, sender: usize, notes: Vec<Note>, observations: Vec<Observation>) -> usize {
        let (sender, now) = (&self.mesh.nodes[sender].id, self.now());
        let from = self.report.cursor(sender);
        self.report.handle_batch(sender, NoteBatch { from, to: from, notes, observations }, &self.mesh.fleet, now).len()
    }

    fn audit(&mut self, auditor: usize) {
        let (response, receipt) = self.mesh.audit(auditor, 0);
        let note = receipt.map(|receipt| Note::Receipt {
            last: self.mesh.nodes[0].header(receipt.unchecked().blocks.last()),
            receipt,
        });
        assert_eq!(self.send(auditor, note.into_iter().collect(), vec![Observation::Head(response.head)]), 0);
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.seconds += 1;
            let now = self.now();
            for task in self.report.poll(&self.mesh.fleet, now) {
                if let Task::Repair(repair) = &task {
                    self.repairs.push(repair.clone());
                }
                if let Task::HandOn(to, expiry) = &task {
                    self.handed_on.push((to.name.clone(), expiry.last_block()));
                }
                let Task::Probe(id) = task else { continue };
                let index = self.mesh.nodes.iter().position(|node| node.id == id).unwrap();
                let head = self.mesh.nodes[index]
                    .enclave
                    .sign_head([1; 16], TIME)
                    .ok()
                    .filter(|_| index != 0 || self.is_reachable);
                self.report.handle_probe(&id, &[1; 16], head, &self.mesh.fleet, now);
            }
        }
    }

    /// An accusation by node 1, and the nodes chosen as its witnesses.
    fn accusation(&mut self) -> (Accusation, Vec<usize>) {
        let accusation = self.mesh.challenge(1, 0, None);
        let index = |name: &Name| self.mesh.nodes.iter().position(|node| node.id.name == *name).unwrap();
        let witnesses = accusation.unchecked().witnesses(&self.mesh.fleet).into_iter().map(index).collect();
        (accusation, witnesses)
    }

    fn report_silence(&mut self, accusation: &Accusation, reporters: &[usize]) {
        reporters
            .iter()
            .for_each(|&node| assert_eq!(self.send(node, vec![], vec![Observation::Silence(accusation.clone())]), 0));
        self.pass(1);
    }

    fn confirm_silence(&mut self) {
        let (accusation, witnesses) = self.accusation();
        self.report_silence(&accusation, &[1, witnesses[0], witnesses[1]]);
    }

    /// Node 0's alerts, and whether each is open.
    fn alerts(&mut self) -> Vec<(AlertKind, bool)> {
        let about_node_0 = self.report.alerts().all().filter(|alert| alert.node.name.as_str() == "n0");
        about_node_0.map(|alert| (alert.kind, alert.state == AlertState::Open)).collect()
    }

    fn ranges(&self, exact: usize) -> Vec<(u64, u64, RangeState, usize)> {
        let view = self.report.view(&self.mesh.fleet.roster().nodes[0], exact, &self.mesh.fleet).remove(0);
        view.ranges.iter().map(|range| (range.first, range.last, range.state, range.holders.len())).collect()
    }
}
