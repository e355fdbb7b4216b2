//! Ephemeral hosts without daemons. Each has keys, an enclave core and connections of its own: it joins with the token,
//! logs a line, closes its log and hands it to its drawn holders. Nobody can dial one.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use custos_enclave::Identity;
use custos_evidence::audit::{Challenge, Offer};
use custos_evidence::block::transfer_digest;
use custos_evidence::header::Flags;
use custos_evidence::lot::Lot;
use custos_evidence::roster::{Node, Role};
use custos_evidence::{Digest, NodeId, SecretKey, Signed, SignedRoster};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_host::fleet::token::Token;
use custos_net::{Net, Peer};
use custos_protocol::wire::{JoinReply, MAX_MESSAGE_BYTES, Request, Verdict};
use custos_testkit::{TestNode, name, span};
use futures::{StreamExt, stream};

use super::harness::Mesh;

const AT_ONCE: usize = 32;
const WAIT: Duration = Duration::from_secs(60);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

pub(crate) struct PassingHosts {
    token: Token,
    fleet_file: FleetFile,
    roster: SignedRoster,
    /// Nothing listens on it, or on the ports above.
    address: std::net::SocketAddr,
}

impl PassingHosts {
    /// The file `token` has to be one for ephemeral hosts.
    pub(crate) fn of(mesh: &Mesh) -> Self {
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        Self {
            token: std::fs::read_to_string(mesh.path("token")).unwrap().parse().unwrap(),
            roster: read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap(),
            fleet_file,
            address: mesh.address("n1000").parse().unwrap(),
        }
    }

    pub(crate) fn name(number: usize) -> String {
        format!("n-passing-{number}")
    }

    pub(crate) fn assert_it_can_be_fetched(mesh: &Mesh, number: usize) {
        assert_eq!(mesh.fetch(&Self::name(number), "audit", 0).stdout, line_of(number).as_bytes());
    }

    pub(crate) fn come_and_go(&self, numbers: Range<usize>) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let guest = self.connect(self.token.key());
            let lives = stream::iter(numbers).map(|number| self.live(number, &guest));
            lives.buffer_unordered(AT_ONCE).collect::<()>().await;
        });
    }

    fn connect(&self, key: SecretKey) -> Net {
        let (fleet_file, roster) = (self.fleet_file.clone(), Some(self.roster.clone()));
        Net::start(custos_net::Config { key, listen: None, fleet_file, roster, roster_dir: None }).unwrap().0
    }

    async fn live(&self, number: usize, guest: &Net) {
        let id = NodeId { name: name(&Self::name(number)), generation: 1 };
        let (key, epoch) =
            (SecretKey::from_seed(&Digest::of(&[id.name.as_str().as_bytes()]).0), self.roster.fleet.current_epoch());
        let address = format!("{}:{}", self.address.ip(), self.address.port() + (number % 10_000) as u16);
        let identity = Identity {
            fleet: self.fleet_file.id(),
            node: id.clone(),
            role: Role::Logger,
            addresses: vec![address.parse().unwrap()],
            transport_key: key.public(),
            epoch,
        };
        let (mut host, enrolment) = TestNode::create(identity, number as u64);
        let delegate = Peer { key: &self.token.delegate, addresses: &self.token.addresses };
        let join = Request::JoinAt { enrolment, site: None, epoch };
        persist(async || {
            let (reply, _) = guest.ask::<JoinReply>(delegate, &join, MAX_MESSAGE_BYTES, WAIT).await?;
            reply.map(drop).map_err(|why| anyhow!(why))
        })
        .await;

        let net = self.connect(key);
        let roster = persist(async || {
            net.pull(delegate).await?;
            net.roster().filter(|roster| roster.fleet.active(&id).is_some()).context("it is not in the register")
        })
        .await;
        host.time = custos_host::now();
        host.start_under(&roster);
        host.log(&[line_of(number).as_bytes()]);
        host.append("custos", &[b"{\"event\":\"stop\"}\n"]);
        host.commit(Flags::STOP.with(Flags::CLOSED, true));
        host.close_lot();
        for lot in host.enclave.closed_lots(0).unwrap().lots {
            let fleet = &roster.fleet;
            let holders = fleet.first_holders(&id.name, fleet.ranks(&id, lot.draw()).unwrap());
            for (delivered, holder) in holders.into_iter().enumerate() {
                // Repair may make the other copies first. The host is then closed, and nobody answers it.
                persist(async || match deliver(&mut host, &lot, holder, &net).await {
                    Err(_) if delivered > 0 && net.pull(delegate).await.is_err() => Ok(()),
                    result => result,
                })
                .await;
            }
        }
    }
}

fn line_of(number: usize) -> String {
    format!("host {number} was here\n")
}

async fn deliver(host: &mut TestNode, lot: &Lot, holder: &Node, net: &Net) -> Result<()> {
    let blocks = span(1, host.blocks.len() as u64);
    let request = Request::Deliver { lot: Some(Box::new(lot.clone())), blocks };
    let (challenge, mut link) = net.ask::<Signed<Challenge>>(holder.into(), &request, MAX_MESSAGE_BYTES, WAIT).await?;
    let offer = Offer::Blocks { first: 1, digests: host.blocks.iter().map(|block| transfer_digest(block)).collect() };
    link.send(&host.enclave.respond(challenge, offer, custos_host::now())?).await?;
    for block in &host.blocks {
        link.send_bytes(block).await?;
    }
    link.receive::<Verdict>(MAX_MESSAGE_BYTES, WAIT).await?.receipts.held.map(drop).context("it got no receipt")
}

/// A holder may not have heard of the host yet, or be busy.
async fn persist<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> T {
    let began = Instant::now();
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) => assert!(began.elapsed() < WAIT * 3, "{error:#}"),
        }
        tokio::time::sleep(BETWEEN_TRIES).await;
    }
}
