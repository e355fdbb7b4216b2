//! `custos-node init`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use custos_enclave::Identity;
use custos_evidence::keyring::Epoch;
use custos_evidence::pass::Purpose;
use custos_evidence::roster::Role;
use custos_evidence::{Address, Digest, Name, NodeId};
use custos_host::cli::{terminal, text};
use custos_host::fleet::config::{self, CONFIG_FILE, DROP_IN_DIR};
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, ROSTER_FILE};
use custos_host::fleet::key_file;
use custos_host::os::control::LOCK_FILE;
use custos_host::os::{control, files};
use custos_store::{LOG_DIR, StateFile};

use crate::backend::{Kind, Maker, machine_id};
use crate::commands::join;
use crate::config::folder::{Folder, SPOOL_DIR, STATE_DIR};
use crate::config::{Config, usual_listen};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The fleet's public file, from `custos-admin init`
    #[arg(long, value_name = "FILE")]
    fleet: PathBuf,
    /// The node's name in the fleet [default: the name that the token replaces, or this host's]
    #[arg(long)]
    name: Option<Name>,
    /// Where to listen for peers [default: as a config.toml that is there says, or 0.0.0.0:7401]
    #[arg(long, value_name = "IP:PORT", value_parser = text::parse_listen)]
    listen: Option<SocketAddr>,
    /// Where peers dial this node [default: the listening address, with this host's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<Address>,
    /// A peer logs and audits. For centralized auditing, use loggers and auditors [default: peer, or logger with a token for an ephemeral or replaced host]
    #[arg(long, ignore_case = true, value_parser = text::role_parser())]
    role: Option<Role>,
    /// Where the node stands, such as a data centre. A block's holders are to span several sites
    #[arg(long, value_name = "NAME")]
    site: Option<Name>,
    /// Where the node's keys live
    #[arg(long, value_enum, default_value = "software", ignore_case = true)]
    backend: Kind,
    /// For a wiped host that takes its old name back: one more than its last generation in `custos-admin report`
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    generation: u32,
    /// Enrol at once, with a token from `custos-admin token` in this file, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "generation")]
    token: Option<PathBuf>,
}

pub(crate) struct NewNode {
    pub(crate) fleet: Digest,
    pub(crate) node: NodeId,
    pub(crate) role: Role,
    pub(crate) addresses: Vec<Address>,
    pub(crate) site: Option<Name>,
    pub(crate) epoch: Option<Epoch>,
    /// How far an earlier generation had read the sources.
    pub(crate) positions: Vec<u8>,
}

pub(crate) fn run(folder: &Folder, mut options: Options) -> Result<()> {
    let fleet_file = FleetFile::read(&options.fleet)?;
    let token = options.token.as_deref().map(|path| join::read_token(path, &fleet_file)).transpose()?;
    let for_a_pass = token.as_ref().filter(|token| token.purpose.is_some());
    let replaced =
        token.as_ref().filter(|it| it.purpose == Some(Purpose::Replace)).and_then(|it| it.scope.names.as_name());
    let own_name = || text::host_name().parse().context("give the node a name with --name");
    let name = options.name.clone().or(replaced).map_or_else(own_name, Ok)?;
    let role = options.role.unwrap_or(if for_a_pass.is_some() { Role::Logger } else { Role::Peer });
    // This host's clock may be wrong, so the delegate decides whether the token has expired.
    let fits = token.iter().try_for_each(|token| token.scope.check(&name, role, Default::default()));
    fits.context("nothing was made, because the token does not fit --name or --role")?;
    match for_a_pass {
        Some(token) if !has_keys(folder) => {
            options.generation = join::next_generation(token, &name, fleet_file.clone()).context("nothing was made")?;
        }
        // Its keys are those of `custos-node recover`, with the role that it had.
        Some(_) if options.role.is_none() => {
            options.role = Some(EnrolFile::read(&folder.0.join(ENROL_FILE))?.request.unchecked().role)
        }
        _ => {}
    }
    create(folder, &fleet_file, name, options.role.unwrap_or(role), options)?;
    token.map_or(Ok(()), |token| join::run(folder, &token, fleet_file))
}

/// Once the request exists the keys may be enrolled, so they are never made again.
fn has_keys(folder: &Folder) -> bool {
    let has = |name| folder.0.join(name).exists();
    let has_logged = has(ROSTER_FILE) || has(LOG_DIR);
    (has(ENROL_FILE) && (has(CONFIG_FILE) || has(STATE_DIR))) || (has(CONFIG_FILE) && has_logged)
}

fn create(folder: &Folder, fleet_file: &FleetFile, name: Name, role: Role, options: Options) -> Result<()> {
    let Options { listen, advertise, site, backend, generation, token, fleet: path, .. } = options;
    let epoch = fleet_file.epoch().with_context(|| format!("cannot use {}", path.display()))?;

    let (dir, enrol_path) = (&folder.0, folder.0.join(ENROL_FILE));

    let maker = backend.prepare()?;
    custos_host::os::process::become_owner_of(dir)?;

    let has_config = dir.join(CONFIG_FILE).exists();
    let configured =
        if has_config { Some(Config::read_before_init(folder)?.listen) } else { Config::of_drop_ins(folder)?.listen };
    let listen =
        config::choose_listen(listen, configured.filter(|_| listen.is_none() || !has_keys(folder)), usual_listen())?;
    let address = text::advertised(listen, advertise)?;
    if has_keys(folder) {
        folder.ensure_initialized()?;
        let listens_there = configured.is_none_or(|configured| configured == listen);
        let mut enrol_file = EnrolFile::read(&enrol_path)?;
        let earlier = enrol_file.request.unchecked();
        let is_moved = site.is_some() && enrol_file.site != site;
        // The site is not signed, so a slip can be put right until the node has had a roster.
        let may_move = !dir.join(ROSTER_FILE).exists();
        let settings = [
            ("--fleet", earlier.fleet == fleet_file.id()),
            ("--name", earlier.node.name == name),
            ("--generation", earlier.node.generation == generation || generation == 1),
            ("--listen", listens_there),
            ("--advertise", earlier.addresses == [address]),
            ("--role", earlier.role == role),
            ("--site", !is_moved || may_move),
            ("--backend", Kind::of(folder)? == backend),
        ];
        if let Some((flag, _)) = settings.iter().find(|(_, is_same)| !is_same) {
            let cure = match *flag {
                "--generation" => "`custos-node recover --generation N` makes that generation here",
                "--site" => "`custos-admin set --node NAME --site SITE` moves a node that is enrolled",
                _ => "choose another --dir, or, if that node was a slip and has logged nothing, empty this one",
            };
            bail!("{} already holds the node {}, made with another {flag}; {cure}", dir.display(), earlier.node);
        }
        machine_id::check(folder)?;
        if is_moved {
            enrol_file.site = site;
            enrol_file.write(&enrol_path)?;
        }
        let outcome = if has_config && is_moved {
            "its request now names that site"
        } else if has_config {
            "nothing changed"
        } else {
            Config::write(folder, listen, role).map(|()| "its configuration is back")?
        };
        terminal::note(format_args!("{} already holds {name}; {outcome}.", dir.display()));
        return Ok(());
    }

    files::claim_dir(dir, &[STATE_DIR, SPOOL_DIR, FLEET_FILE, LOCK_FILE, CONFIG_FILE, DROP_IN_DIR])?;
    let _lock = control::lock_folder(dir)?;
    let (fleet, node) = (fleet_file.id(), NodeId { name, generation });
    let new = NewNode {
        fleet,
        node: node.clone(),
        role,
        addresses: vec![address.clone()],
        site,
        epoch,
        positions: Vec::new(),
    };
    let enrol_file = make_keys(folder, maker, new)?;
    let place = enrol_file.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let label = enrol_file.request.unchecked().backend.name();
    fleet_file.write(&dir.join(FLEET_FILE))?;
    enrol_file.write(&enrol_path)?;
    if !has_config {
        Config::write(folder, listen, role)?;
    }
    let flag = if generation > 1 { " --recover" } else { "" };
    let next = token.is_none().then(|| format!(" Give {} to `custos-admin enrol{flag}`.", enrol_path.display()));
    terminal::note(format_args!(
        "Created {node}{place} on the {label} back end. Peers will dial it at {address}.{}",
        next.unwrap_or_default()
    ));
    if epoch.is_none() {
        terminal::note(format_args!(
            "Its {FLEET_FILE} has no key for encryption, so its blocks are plain unless and until the roster gives one."
        ));
    }
    Ok(())
}

/// Fills `state/`, and gives the request to enrol.
pub(crate) fn make_keys(folder: &Folder, maker: Maker, new: NewNode) -> Result<EnrolFile> {
    let NewNode { fleet, node, role, addresses, site, epoch, positions } = new;
    files::create_private_dir(&folder.state())?;
    let transport_key = key_file::read_or_create_key(&folder.transport_key())?.public();
    let (created, quote) = maker.create(folder, Identity { fleet, node, role, addresses, transport_key, epoch })?;
    let mut state = StateFile::create(&folder.state(), &created.sealed)?;
    if !positions.is_empty() {
        state.positions = positions;
        state.replace(&created.sealed)?;
    }
    machine_id::bind(folder).map(|()| EnrolFile::new(created.enrolment, quote, site, epoch))
}
