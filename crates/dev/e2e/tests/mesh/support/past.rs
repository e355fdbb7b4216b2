//! A log's past, written straight into its holders' folders with the nodes' own keys. No daemon may be running.

use std::collections::BTreeMap;

use custos_enclave::{Batch, Enclave, Gate};
use custos_evidence::audit::Custody;
use custos_evidence::body::{Run, push_length};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::{Flags, Header, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, SignedRoster, Span, Statement, Timestamp};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_protocol::lifecycle::pack_body;
use custos_store::Store;
use custos_testkit::{TestPlatform, name};

use super::harness::Mesh;
use super::intruder::id;
use super::taken_node::stolen_enclave;

/// The origin must never run, since its own folder does not learn of this.
pub(crate) struct Past {
    origin: String,
    roster: SignedRoster,
    enclave: Enclave<TestPlatform>,
    holders: BTreeMap<Name, (Enclave<TestPlatform>, Store)>,
}

impl Past {
    pub(crate) fn of(mesh: &Mesh, origin: &str) -> Self {
        let fleet_id = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap().id();
        let roster = read_roster(&mesh.path("admin"), &fleet_id).unwrap();
        let enrolled = |node: &str| {
            let mut enclave = stolen_enclave(mesh, node).0;
            enclave.take_roster(&roster).unwrap();
            enclave
        };
        let holder =
            |node: &Name| (node.clone(), (enrolled(node.as_str()), Store::open(&mesh.path(node.as_str())).unwrap()));
        let holders = roster.fleet.auditors_of(&name(origin)).map(holder).collect();
        Self { origin: origin.into(), enclave: enrolled(origin), holders, roster }
    }

    /// One block of the source `audit` for each text, all in one lot. Gives its holders.
    pub(crate) fn add_lot(&mut self, texts: &[&[u8]], time: Timestamp) -> Vec<Name> {
        let blocks = Vec::from_iter(texts.iter().map(|text| self.commit(text, time)));
        let (first, last) = (blocks[0].0.unchecked(), &blocks[blocks.len() - 1].0);
        self.enclave.close_lot(false).unwrap();
        let lot = self.enclave.closed_lots(first.number - 1).unwrap().lots.pop().unwrap();
        let (fleet, origin) = (&self.roster.fleet, id(&self.origin));
        let drawn = fleet.first_holders(&origin.name, fleet.ranks(&origin, lot.draw()).unwrap());
        for holder in &drawn {
            let (enclave, store) = self.holders.get_mut(&holder.name).unwrap();
            blocks
                .iter()
                .for_each(|(header, body)| store.replicas.put(&StoredBlock { header: header.clone(), body }).unwrap());
            let custody = Custody::Held { before: first.previous, last: last.unchecked().digest() };
            let span = Span::new(first.number, last.unchecked().number).unwrap();
            let receipt = enclave.sign_receipt(last.unchecked().clone(), span, custody, time).unwrap();
            store.replicas.put_notes(&[Note::Lot(lot.clone()), Note::Receipt { receipt, last: last.clone() }]).unwrap();
        }
        drawn.into_iter().map(|holder| holder.name.clone()).collect()
    }

    pub(crate) fn finish(self) {
        for (_, store) in self.holders.into_values() {
            store.replicas.settle_index().unwrap();
            store.close_index().unwrap();
        }
    }

    pub(crate) fn commit(&mut self, text: &[u8], time: Timestamp) -> (SignedHeader, Vec<u8>) {
        let (source, mut lengths) = (name("audit"), Vec::new());
        text.split_inclusive(|byte| *byte == b'\n').for_each(|line| push_length(&mut lengths, line.len()));
        let numbers =
            self.enclave.append(Batch { source: source.clone(), time, lengths: &lengths, data: text }).unwrap();
        let committed = self.enclave.commit(Flags::NONE).unwrap();
        let mut body = committed.salt_key.to_vec();
        Run { source, first_number: numbers.first(), time, lengths: &lengths, data: text }.append_to(&mut body);
        let body = pack_body(&mut self.enclave, committed.header.unchecked(), &body).unwrap();
        self.enclave.confirm().unwrap();
        (committed.header, body)
    }
}

/// Another header with the same signature, which therefore fails. It is for what is stored and never checked.
pub(crate) fn forged(model: &SignedHeader, change: impl FnOnce(&mut Header)) -> SignedHeader {
    let (encoded, mut header) = (encode(model), model.unchecked().clone());
    let signature = &encoded[1 + encode(&header).len()..];
    change(&mut header);
    decode(&[&encoded[..1], &encode(&header), signature].concat()).unwrap()
}
