//! `custos-admin init`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::enrolment::PartyKind;
use custos_evidence::roster::{MAX_ROSTER_BYTES, Parameters, Party, Roster};
use custos_evidence::terms::{DEFAULT_MIN_SITES, Placement, Terms};
use custos_evidence::{Address, Name, Signed, SignedRoster};
use custos_host::READER_KEY_FILE;
use custos_host::cli::{terminal, text};
use custos_host::fleet::changes::CHANGES_DIR;
use custos_host::fleet::config::{self, CONFIG_FILE, DROP_IN_DIR};
use custos_host::fleet::fleet_file::{Contact, FLEET_FILE, FleetFile, NEXT_TERMS_FILE, ROSTER_FILE, TERMS_FILE};
use custos_host::fleet::{joining, key_file};
use custos_host::os::control::LOCK_FILE;
use custos_host::os::files;

use crate::commands::keys::keyring;
use crate::commands::terms::placement;
use crate::commands::terms::set::millis;
use crate::config::{Config, usual_listen};
use crate::folder::{COLLECTOR_KEY_FILE, FLEET_KEY_FILE, Folder, ROSTER_LOCK_FILE};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where the collector listens [default: as a config.toml that is there says, or 0.0.0.0:7400]
    #[arg(long, value_name = "IP:PORT", value_parser = text::parse_listen)]
    listen: Option<SocketAddr>,
    /// Where nodes dial the collector [default: the listening address, with this host's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<Address>,
    /// T: the time between a node's rounds of audits
    #[arg(long, default_value = "10s", value_parser = text::parse_duration)]
    period: Duration,
    /// w: how many peers a node challenges in each round
    #[arg(long, default_value_t = Parameters::default().fanout)]
    fanout: u32,
    /// µ: how long an auditor waits for a response. It must be shorter than the period
    #[arg(long, default_value = "3s", value_parser = text::parse_duration)]
    timeout: Duration,
    /// r: how many peers keep a copy of each block
    #[arg(long, default_value_t = Parameters::default().replicas)]
    replicas: u32,
    /// How long a node may stay away after a clean shutdown before it is reported
    #[arg(long, default_value = "10m", value_parser = text::parse_duration)]
    shutdown_grace: Duration,
    /// How blocks get their holders: drawn by hidden lot, or the first r auditors to come, as in the paper [default: lot]
    #[arg(long, ignore_case = true, value_parser = placement::parser())]
    placement: Option<Placement>,
    /// Whether blocks are encrypted, so that only readers can read them, and their holders cannot [default: on]
    #[arg(long, ignore_case = true, value_parser = keyring::parser())]
    encryption: Option<bool>,
    /// How many sites a block's holders are to span, where the nodes name sites [default: 2]
    #[arg(long, value_name = "N", value_parser = placement::min_sites_parser())]
    min_sites: Option<u32>,
    /// Make no fleet, but a further collector for the fleet with this public file
    #[arg(long, value_name = "FILE", requires = "name", conflicts_with_all = ["period", "fanout", "timeout", "replicas", "shutdown_grace", "placement", "encryption", "min_sites"])]
    fleet: Option<std::path::PathBuf>,
    /// That collector's name
    #[arg(long, requires = "fleet")]
    name: Option<Name>,
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let configured = folder.early_config()?.map(|config| config.listen);
    let is_new = !folder.0.join(FLEET_FILE).exists();
    let listen = config::choose_listen(
        options.listen,
        configured.filter(|_| is_new || options.listen.is_none()),
        usual_listen(),
    )?;
    if let Some((fleet, name)) = options.fleet.as_ref().zip(options.name) {
        let (fleet_file, address) = (FleetFile::read(fleet)?, text::advertised(listen, options.advertise)?);
        custos_host::os::process::become_owner_of(&folder.0)?;
        joining::prepare(&folder.0, COLLECTOR_KEY_FILE, &fleet_file, PartyKind::Collector, name, Some(address))?;
        return if folder.0.join(CONFIG_FILE).exists() { Ok(()) } else { Config::write(&folder.0, listen) };
    }
    let parameters = Parameters {
        period_ms: millis(options.period),
        fanout: options.fanout,
        timeout_ms: millis(options.timeout),
        replicas: options.replicas,
        shutdown_grace_ms: millis(options.shutdown_grace),
    };
    parameters.check()?;
    let (dir, address) = (&folder.0, text::advertised(listen, options.advertise)?);

    custos_host::os::process::become_owner_of(dir)?;

    // The fleet file is written after the keys and the roster, so a folder without it holds an `init` that was cut short.
    let holds_a_fleet =
        || dir.join(FLEET_FILE).exists() && (dir.join(CONFIG_FILE).exists() || dir.join(COLLECTOR_KEY_FILE).exists());
    let keys = [FLEET_KEY_FILE, COLLECTOR_KEY_FILE, READER_KEY_FILE];
    // An `init` makes the lock's file before any key, so keys without it were put there.
    let is_a_backup = keys.iter().any(|key| dir.join(key).exists())
        && if holds_a_fleet() { !dir.join(ROSTER_FILE).exists() } else { !dir.join(ROSTER_LOCK_FILE).exists() };
    ensure!(
        !is_a_backup,
        "{} holds the keys of an existing fleet, and a new roster would know none of its nodes; run `custos-admin restore \
         --from HOST:PORT` with any node's address, or choose an empty --dir for a new fleet",
        dir.display()
    );
    if !holds_a_fleet() {
        ensure!(
            !dir.join(CHANGES_DIR).exists() && !dir.join("report").exists(),
            "{} has lost its {FLEET_FILE}; put back any node's copy, or run `custos-admin restore`",
            dir.display()
        );
        let others = [ROSTER_FILE, ROSTER_LOCK_FILE, TERMS_FILE, NEXT_TERMS_FILE, CONFIG_FILE, DROP_IN_DIR, LOCK_FILE];
        files::claim_dir(dir, &[&keys[..], &others].concat())?;
    }
    let has_config = dir.join(CONFIG_FILE).exists();
    let listens_elsewhere = configured.is_some_and(|configured| configured != listen);
    let _lock = files::Lock::wait_for(&dir.join(ROSTER_LOCK_FILE))?;
    if holds_a_fleet() {
        let roster = folder.roster()?;
        let is_at_address = roster.fleet.active_collectors().any(|party| party.addresses.contains(&address));
        let has_these_terms = options.placement.is_none_or(|it| it == placement::placement_of(&roster.fleet))
            && options.encryption.is_none_or(|it| it == roster.fleet.current_epoch().is_some())
            && options.min_sites.is_none_or(|it| it == roster.fleet.min_sites());
        if listens_elsewhere || !is_at_address || !has_these_terms || roster.fleet.roster().parameters != parameters {
            bail!(
                "{} already holds a fleet with another address or other parameters; repeat those, or choose another --dir",
                dir.display()
            );
        }
        let outcome = if has_config {
            "nothing changed"
        } else {
            Config::write(dir, listen).map(|()| "its configuration is back")?
        };
        terminal::note(format_args!("{} already holds this fleet; {outcome}.", dir.display()));
        return Ok(());
    }
    let old_roster = files::read_limited(&dir.join(ROSTER_FILE), MAX_ROSTER_BYTES).ok();
    ensure!(
        old_roster.is_none_or(|old| decode::<Signed<Roster>>(&old).is_ok_and(|old| old.unchecked().version == 1)),
        "{} has lost its {FLEET_FILE}; put back any node's copy, or run `custos-admin restore`",
        dir.display()
    );

    let key = |file: &str| key_file::read_or_create_key(&dir.join(file));
    let (fleet_key, collector, reader) =
        (key(FLEET_KEY_FILE)?, key(COLLECTOR_KEY_FILE)?.public(), key(READER_KEY_FILE)?.public());
    let mut roster = Roster::new(fleet_key.public(), parameters, custos_host::now());
    roster.collectors.push(Party {
        name: "collector".parse()?,
        key: collector,
        revoked: false,
        addresses: vec![address.clone()],
    });
    roster.readers.push(Party { name: "admin".parse()?, key: reader, revoked: false, addresses: Vec::new() });
    let mut terms = Terms {
        is_chosen: options.placement.is_some(),
        min_sites: options.min_sites.unwrap_or(DEFAULT_MIN_SITES),
        ..Terms::new(fleet_key.public().fleet_id(), options.placement.unwrap_or(Placement::Lot))
    };
    terms.encryption.is_on = options.encryption.unwrap_or(true);
    terms.encryption.is_chosen = options.encryption.is_some();
    if terms.encryption.is_on {
        keyring::begin_epoch(&mut terms, &roster)?;
    }
    let contacts = vec![Contact { address: address.clone(), transport_key: collector }];
    let fleet_file = FleetFile::new(fleet_key.public(), contacts, terms.encryption.keyring.current());
    let mut signed = SignedRoster::open(encode(&Signed::new(roster, &fleet_key)), &fleet_file.id())?;
    signed.set_terms(terms.sign(&signed.fleet, &fleet_key))?;
    custos_host::fleet::fleet_file::write_roster(dir, &signed)?;
    fleet_file.write(&dir.join(FLEET_FILE))?;
    if !has_config {
        Config::write(dir, listen)?;
    }
    terminal::note(format_args!(
        "Created fleet {}, whose collector nodes will dial at {address}.\n\
         Give {} to `custos-node init` on each host. Only changes to the roster need {}, so it can be kept offline.",
        fleet_file.id(),
        dir.join(FLEET_FILE).display(),
        dir.join(FLEET_KEY_FILE).display()
    ));
    if signed.fleet.keyring().is_some() {
        terminal::note(format_args!(
            "Logs are encrypted. Only {} and the readers, so far {}, can open them. Back the fleet key up now: if you \
             lose both it and every reader's key, the logs are lost for good.",
            dir.join(FLEET_KEY_FILE).display(),
            dir.join(READER_KEY_FILE).display()
        ));
    }
    Ok(())
}
