//! What members send each other, and what a host sends its enclave.

use std::time::Duration;

use custos_enclave::{Batch, Boundary, Enclave, Gate, Refusal, Reply, Request as Call};
use custos_evidence::audit::{Offer, Response, Sighting};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::header::Flags;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_protocol::wire::{
    Dossier, Envelope, Gossip, Holdings, NoteBatch, Observation, Page, Receipts, Request, Verdict,
};
use custos_report::{AlertKind, Now, Report};
use custos_testkit::{TIME, TestPlatform, name, span};
use serde_bytes::Bytes;

use crate::evidence::MESH;

/// Any message. Whatever it holds, it must not get an honest node accused.
pub(crate) fn wire(input: &[u8]) -> bool {
    MESH.with_borrow(|mesh| {
        let (fleet, mut cache) = (&mesh.fleet, Default::default());
        let batch = decode(input).map(|batch| {
            let (mut report, now) =
                (Report::new(Default::default(), Default::default(), 1), Now { wall: TIME, monotonic: Duration::ZERO });
            report.handle_batch(&mesh.nodes[1].id, batch, fleet, now);
            report.poll(fleet, now);
            report.view(&fleet.roster().nodes[0], 2, fleet);
            assert!(
                report
                    .alerts()
                    .all()
                    .all(|it| matches!(it.kind, AlertKind::UncleanRestart | AlertKind::RecordsDropped))
            );
        });
        let dossier = decode::<Dossier>(input).map(|dossier| {
            assert!(
                dossier.findings.iter().flat_map(|it| it.verify(fleet, &mut cache)).all(|it| !it.kind.is_misconduct())
            );
        });
        let others = [
            decode::<Response>(input).map(|response| drop((response.offer.span(), response.verify(fleet, &mut cache)))),
            decode::<Page>(input).map(|page| _ = page.lack_from(page.count.into())),
            decode::<Envelope<Request>>(input).map(drop),
            decode::<Gossip>(input).map(drop),
            decode::<Verdict>(input).map(drop),
            decode::<Holdings>(input).map(drop),
        ];
        batch.is_ok() || dossier.is_ok() || others.iter().any(Result::is_ok)
    })
}

pub(crate) fn messages() -> Vec<Vec<u8>> {
    MESH.with_borrow_mut(|mesh| {
        let (challenge, receipt, last) =
            (mesh.challenge(1, 0, None), mesh.receipt(1, 0, span(1, 2)), mesh.nodes[0].header(2));
        let lot = mesh.nodes[0].close_lot();
        let (response, node) = (mesh.nodes[0].respond(&challenge), &mesh.nodes[0]);
        let findings = vec![
            Finding::BadBlock { response: response.clone(), number: 2, bytes: node.block(2).into() },
            Finding::Conflict(Sighting::Header(node.header(4)), Sighting::Head(response.head.clone())),
            Finding::Regression {
                quoted: Sighting::Header(last.clone()),
                challenge: challenge.unchecked().clone(),
                head: response.head.clone(),
            },
            Finding::Dropped(node.header(4)),
        ];
        let held = [
            Note::Receipt { receipt: receipt.clone(), last: last.clone() },
            Note::Expiry(Expiry { receipt: receipt.clone(), last }),
            Note::Lot(lot),
        ];
        let notes = held.into_iter().chain(findings.iter().cloned().map(Note::Finding));
        let observations = vec![Observation::Head(response.head.clone()), Observation::Silence(challenge.clone())];
        let batches = notes.map(|note| {
            encode(&NoteBatch { notes: vec![note], observations: observations.clone(), ..Default::default() })
        });
        let others = [
            encode(&Dossier { highest: None, findings: findings.clone(), omitted: 0 }),
            encode(&response),
            encode(&Page { count: 0, next_held: Some(7) }),
            encode(&Envelope { roster_revision: (0, 1), message: Request::Challenge(challenge.clone()) }),
            encode(&Envelope {
                roster_revision: (0, 1),
                message: Request::Blocks { origin: node.id.clone(), blocks: span(1, 9) },
            }),
            encode(&Gossip::Milestone(node.header(1))),
            encode(&Verdict {
                receipts: Receipts { held: Some(receipt.clone()), lost: None },
                next: Some(challenge.clone()),
            }),
            encode(&Holdings { receipts: vec![receipt], more_from: Some(3), load: 1 }),
        ];
        batches.chain(others).collect()
    })
}

/// Calls to an enclave that has been started. None may take its head back.
pub(crate) fn enclave(input: &[u8]) -> bool {
    let Ok(calls) = decode::<Vec<&Bytes>>(input) else { return false };
    let mut enclave = Enclave::new(TestPlatform(fastrand::Rng::with_seed(1)));
    MESH.with_borrow(|mesh| {
        enclave.start(Bytes::new(&mesh.nodes[0].sealed)).unwrap();
        enclave.set_roster(Bytes::new(&mesh.roster)).unwrap();
    });
    let (mut boundary, mut reply, mut head) = (Boundary::new(enclave), vec![0; 1 << 16], 0);
    let mut exchange = |call: &[u8]| {
        let size = boundary.exchange(call, &mut reply);
        decode::<Result<Reply, Refusal>>(reply.get(..size)?).ok()?.ok()
    };
    let refused = calls.iter().take(32).filter(|call| {
        let is_refused = exchange(call).is_none();
        let Some(Reply::Progress(progress)) = exchange(&encode(&Call::Progress {})) else {
            unreachable!("the enclave is stuck")
        };
        assert!(std::mem::replace(&mut head, progress.head) <= head && progress.watermark <= head);
        is_refused
    });
    refused.count() == 0
}

pub(crate) fn calls() -> Vec<Vec<u8>> {
    let (challenge, receipt, other) = MESH
        .with_borrow_mut(|mesh| (mesh.challenge(1, 0, None), mesh.receipt(1, 0, span(1, 2)), mesh.nodes[1].id.clone()));
    let batch = Batch { source: name("audit"), time: TIME, lengths: &[1, 2], data: b"abc" };
    let scripts = [
        vec![Call::Append { batch }, Call::Commit { flags: Flags::STOP }, Call::Confirm {}, Call::Reseal {}],
        vec![
            Call::Due { challenge: challenge.clone() },
            Call::Respond {
                challenge,
                offer: Offer::Blocks { first: 1, digests: vec![Default::default(); 2] },
                time: TIME,
            },
            Call::TakeReceipt { receipt },
        ],
        vec![Call::CloseLot { is_commit_stuck: false }, Call::ClosedLots { forget_up_to: 1 }],
        vec![Call::Invite {}, Call::DrawRound {}, Call::SignChallenge { target: other, known: None }],
    ];
    scripts.iter().map(|calls| encode(&calls.iter().map(encode).collect::<Vec<_>>())).collect()
}
