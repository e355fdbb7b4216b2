//! `check`, `reload` and `notify`: the collector's configuration, before and after it takes effect.

use std::path::Path;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_host::cli::terminal::{self, Outcome, count, list};
use custos_host::fleet::config::{self, CONFIG_FILE, DROP_IN_DIR};
use custos_host::os::control;

use crate::config::Config;
use crate::folder::{ControlRequest, Folder};
use crate::notify::notice::Notice;

#[derive(clap::Args)]
pub(crate) struct NotifyOptions {
    /// Send a test notice, and say whether it was taken
    #[arg(long, required = true)]
    test: bool,
    /// A destination of config.toml [default: all]
    #[arg(value_name = "NAME")]
    destinations: Vec<Name>,
}

pub(crate) fn check(folder: &Folder, file: Option<&Path>) -> Result<()> {
    let config: Config = match file {
        Some(file) => config::read_together(file, &config::drop_ins(&[folder.0.join(DROP_IN_DIR)])?)?,
        None => config::read(&folder.0, "custos-admin init")?,
    };
    let path = file.map_or(folder.0.join(CONFIG_FILE), Into::into);
    let destinations = count(config.notify.len() as u64, "destination");
    terminal::print(match config.notify.is_empty() {
        true => format!("{} is valid, with {destinations}. So nobody is told of alerts.", path.display()),
        false => format!("{} is valid, with {destinations}: {}.", path.display(), list(config.notify.keys(), 20)),
    })
}

pub(crate) fn reload(folder: &Folder) -> Result<()> {
    folder.ask::<Vec<String>>(&ControlRequest::Reload).map(|remarks| remarks.iter().for_each(terminal::note))
}

pub(crate) fn notify(folder: &Folder, NotifyOptions { destinations: chosen, .. }: NotifyOptions) -> Result<Outcome> {
    // A destination may be a command, and the folder's owner can write the file that names it.
    custos_host::os::process::become_owner_of(&folder.0)?;
    let configured = folder.config()?.notify;
    ensure!(
        !configured.is_empty(),
        "{} names no destination, so nobody is told of alerts",
        folder.0.join(CONFIG_FILE).display()
    );
    if let Some(unknown) = chosen.iter().find(|name| !configured.contains_key(name)) {
        anyhow::bail!("there is no destination {unknown}; there are {}", list(configured.keys(), 20));
    }
    let mut has_failed = false;
    for (name, destination) in configured.iter().filter(|(name, _)| chosen.is_empty() || chosen.contains(name)) {
        // The running collector has its own proxy, certificates and sandbox, and those are what count.
        let sent = match control::is_daemon_running(&folder.0) {
            true => folder.ask(&ControlRequest::TestNotice { destination: name.clone() }),
            false => destination.send(&Notice::test(&folder.fleet_file()?.id())),
        };
        has_failed |= sent.is_err();
        terminal::print(sent.map_or_else(|error| format!("{name}: FAILED: {error:#}"), |()| format!("{name}: sent")))?;
    }
    Ok(Outcome::finding_if(has_failed))
}
