//! `custos-admin restore`: the rest of an administrator's folder, from its keys and any member of the fleet.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::roster::Party;
use custos_evidence::{Address, Fleet, Member, PublicKey, SecretKey, SignedRoster};
use custos_host::READER_KEY_FILE;
use custos_host::cli::terminal::{count, note};
use custos_host::cli::text;
use custos_host::fleet::changes::Changes;
use custos_host::fleet::config::CONFIG_FILE;
use custos_host::fleet::fleet_file::{Contact, FLEET_FILE, FleetFile, read_roster, write_roster};
use custos_host::fleet::key_file::read_key;
use custos_host::os::control::lock_folder;
use custos_net::{Net, Peer};

use crate::commands::signing::{self, KeyOption};
use crate::config::Config;
use crate::folder::{COLLECTOR_KEY_FILE, Folder};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Any node or other collector that is running
    #[arg(long, value_name = "HOST:PORT")]
    from: Address,
    /// The fleet's public file, if the folder has neither that nor the fleet key
    #[arg(long, value_name = "FILE")]
    fleet: Option<PathBuf>,
    /// Where the collector listens [default: 0.0.0.0, with the port that nodes dial]
    #[arg(long, value_name = "IP:PORT", value_parser = text::parse_listen)]
    listen: Option<SocketAddr>,
    /// Where nodes are to dial it, if that has changed. This takes the fleet key
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<Address>,
    #[command(flatten)]
    key: KeyOption,
}

/// What tells this fleet's roster from one that the member has made up.
enum Anchor {
    File(FleetFile),
    /// It may have replaced the first key, or have been replaced.
    Key(PublicKey),
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let dir = &folder.0;
    ensure!(
        dir.join(COLLECTOR_KEY_FILE).exists(),
        "{} has no {COLLECTOR_KEY_FILE}; put the keys from your backup there first",
        dir.display()
    );
    let anchor = Anchor::find(folder, &options)?;
    custos_host::os::process::become_owner_of(dir)?;
    let lock = lock_folder(dir)?;
    let key = read_key(&dir.join(COLLECTOR_KEY_FILE))?;
    let roster = custos_net::run(fetch_roster(dir, &key, &options.from, anchor))?;
    let Some(Member::Collector(me)) = roster.fleet.member(&key.public()) else {
        bail!("the roster lists no collector with this {COLLECTOR_KEY_FILE}; was it revoked since the backup?");
    };
    let address = options.advertise.or(me.addresses.first().cloned()).context("give its address with --advertise")?;
    let has_moved = !me.addresses.contains(&address);

    if !dir.join(FLEET_FILE).exists() {
        write_fleet_file(dir, &roster.fleet)?;
    }
    if !dir.join(CONFIG_FILE).exists() {
        Config::write(dir, options.listen.unwrap_or((Ipv4Addr::UNSPECIFIED, address.port()).into()))?;
    }
    drop(lock);
    if has_moved {
        let moved = signing::change_roster(folder, options.key.to("restore"), |roster| {
            let mine = roster.collectors.iter_mut().filter(|party| party.key == key.public());
            mine.for_each(|party| party.addresses = vec![address.clone()]);
            Ok(())
        });
        moved.context("the folder is restored, but the collector still has its old address")?;
        write_fleet_file(dir, &folder.roster()?.fleet)?;
        note(format_args!("The collector has moved, so give new hosts the new {}.", dir.join(FLEET_FILE).display()));
    }
    describe(folder, &address)
}

impl Anchor {
    fn find(folder: &Folder, options: &Options) -> Result<Self> {
        let own = Some(folder.0.join(FLEET_FILE)).filter(|path| path.exists());
        if let Some(path) = own.as_ref().or(options.fleet.as_ref()) {
            return Ok(Self::File(FleetFile::read(path)?));
        }
        let path = options.key.path(folder);
        ensure!(
            path.exists(),
            "there is no {}, so nothing shows which fleet this is; give --key, or any node's {FLEET_FILE} with --fleet",
            path.display()
        );
        Ok(Self::Key(read_key(&path)?.public()))
    }

    fn open(&self, encoded: Vec<u8>) -> Result<SignedRoster> {
        let roster = SignedRoster::open_any(encoded)?;
        let first_key = roster.fleet.roster().first_key;
        // Each key in the line has signed either the next or the roster.
        let mut later_keys = roster.fleet.roster().successions.iter().map(|next| next.unchecked().key);
        let is_ours = match self {
            Self::File(file) => file.public_key == first_key,
            Self::Key(key) => *key == first_key || later_keys.any(|later| later == *key),
        };
        ensure!(is_ours, "it belongs to another fleet, or the key that you gave is not this fleet's");
        Ok(roster)
    }
}

/// Leaves the newest roster, terms and register, and the record of changes, in `dir`. Those that are there already count too, so no epoch is lost.
async fn fetch_roster(dir: &Path, key: &SecretKey, from: &Address, anchor: Anchor) -> Result<SignedRoster> {
    let shown = custos_net::roster_of_stranger(key, from)
        .await
        .and_then(|(member, encoded)| Ok((member, anchor.open(encoded)?)));
    let (member, shown) = shown.with_context(|| format!("no roster from {from}; try another node's address"))?;
    let id = *shown.fleet.id();
    if read_roster(dir, &id).is_err() {
        write_roster(dir, &shown)?;
    }
    let fleet_file = FleetFile::new(shown.fleet.roster().first_key, Vec::new(), None);
    let (roster, roster_dir) = (Some(read_roster(dir, &id)?), Some(dir.to_owned()));
    let config = custos_net::Config { key: key.clone(), listen: None, fleet_file, roster, roster_dir };
    let (net, _) = Net::start(config)?;
    net.pull(Peer { key: &member, addresses: slice::from_ref(from) }).await?;
    // That member may be behind the others.
    let newest = net.catch_up().await.context("there is no roster")?;
    net.pull_changes(&Changes::of(dir), Changes::versions(&newest.fleet).collect()).await;
    read_roster(dir, &id)
}

fn write_fleet_file(dir: &Path, fleet: &Fleet) -> Result<()> {
    let contact = |party: &Party| Some(Contact { address: party.addresses.first()?.clone(), transport_key: party.key });
    let contacts = fleet.active_collectors().filter_map(contact).collect();
    FleetFile::new(fleet.roster().first_key, contacts, fleet.current_epoch()).write(&dir.join(FLEET_FILE))
}

fn describe(folder: &Folder, address: &Address) -> Result<()> {
    let fleet = folder.roster()?.fleet;
    let epochs = fleet.keyring().and_then(|keyring| keyring.current()).map_or(0, |epoch| epoch.number);
    note(format_args!(
        "Restored fleet {}: roster version {}, with {} and {}.\n\
         Start the collector, which nodes dial at {address}. It rebuilds the report from them.\n\
         Join tokens are not restored, so issue new ones.",
        fleet.id(),
        fleet.roster().version,
        count(fleet.active_nodes().count() as u64, "node"),
        count(epochs.into(), "epoch"),
    ));
    if folder.config()?.notify.is_empty() {
        note(format_args!(
            "{} names no destination, so nobody is told of alerts.",
            folder.0.join(CONFIG_FILE).display()
        ));
    }
    let reader = read_key(&folder.0.join(READER_KEY_FILE)).ok();
    if !reader.is_some_and(|key| matches!(fleet.member(&key.public()), Some(Member::Reader(_)))) {
        note(format_args!(
            "The folder has no {READER_KEY_FILE} that the roster lists, so `fetch` needs a reader's own folder."
        ));
    }
    Ok(())
}
