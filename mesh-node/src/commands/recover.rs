//! `custos-node recover`: new keys under the old name, which is the paper's recovery.

use std::fs;

use anyhow::{Context, Result};
use custos_evidence::NodeId;
use custos_host::cli::terminal;
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster};
use custos_host::os::{control, files};
use custos_store::{StateFile, Store};

use crate::backend::Kind;
use crate::commands::init::{self, NewNode};
use crate::config::folder::{Folder, STATE_DIR};

pub(crate) fn run(folder: &Folder, generation: Option<u32>) -> Result<()> {
    let (dir, enrol_path) = (&folder.0, folder.0.join(ENROL_FILE));
    let old = EnrolFile::read(&enrol_path).context("for a wiped host, use `custos-node init --generation N`")?;
    let old = old.request.unchecked().clone();
    let maker = Kind::of_backend(old.backend).prepare()?;
    custos_host::os::process::become_owner_of(dir)?;
    let _lock = control::lock_folder(dir)?;
    let fleet_file = FleetFile::read(&dir.join(FLEET_FILE))?;
    let fleet = fleet_file.id();
    let roster = read_roster(dir, &fleet).ok();
    let epoch = match roster.as_ref().filter(|roster| roster.fleet.terms().is_some()) {
        Some(roster) => roster.fleet.current_epoch(),
        None => fleet_file.epoch().with_context(|| format!("cannot use {}", dir.join(FLEET_FILE).display()))?,
    };
    let listed = roster.as_ref().and_then(|roster| roster.fleet.node(&old.node.name)).map(|node| node.id().generation);
    let state = StateFile::open(&folder.state())?;
    let next_step = match roster.as_ref().is_some_and(|roster| roster.fleet.is_ephemeral(&old.node.name)) {
        true => "Repeat its `custos-node init --token`.".into(),
        false => format!("Give {} to `custos-admin enrol --recover`.", enrol_path.display()),
    };
    let is_waiting = old.node.generation > listed.unwrap_or(1) && state.is_some();
    if is_waiting && generation.is_none_or(|wanted| wanted == old.node.generation) {
        terminal::note(format_args!("{} is waiting to be enrolled; nothing changed. {next_step}", old.node));
        return Ok(());
    }

    let node = NodeId {
        name: old.node.name.clone(),
        generation: generation.unwrap_or(listed.unwrap_or(old.node.generation).saturating_add(1)),
    };
    let earlier = NodeId { generation: node.generation - 1, ..node.clone() };
    let last_header = Store::open(dir)?.log.highest_header(&earlier)?;
    if folder.state().exists() {
        let aside = (1..).map(|number| dir.join(format!("{STATE_DIR}.old-{number}"))).find(|path| !path.exists());
        let aside = aside.context("there is no free name")?;
        fs::rename(folder.state(), &aside)
            .and_then(|()| files::sync_dir(dir))
            .context("cannot move the old state aside")?;
        terminal::note(format_args!(
            "The old state is kept as {}. Remove it once the new one is enrolled.",
            aside.display()
        ));
    }
    let positions = state.map(|(state, _)| state.positions).unwrap_or_default();
    // With no site in the request, the node keeps the one that the terms have for it.
    let role =
        roster.as_ref().and_then(|roster| roster.fleet.listed(&old.node.name)).map_or(old.role, |node| node.role);
    let new = NewNode { fleet, node: node.clone(), role, addresses: old.addresses, site: None, epoch, positions };
    init::make_keys(folder, maker, new)?.after(last_header.as_ref()).write(&enrol_path)?;
    terminal::note(format_args!("Created {node}. It can log at once. {next_step}"));
    Ok(())
}
