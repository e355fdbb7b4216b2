//! `custos-capture check`.

use anyhow::Result;
use custos_host::cli::terminal::{self, Outcome, count};

use crate::config::{Config, Destination};
use crate::kernel::requirements;

pub(crate) fn run(config: &Config) -> Result<Outcome> {
    let calls = |set: &crate::config::Calls| count(set.len() as u64, "system call");
    terminal::print(format_args!(
        "The settings are valid: {}, {}.",
        calls(&config.calls),
        count(config.logs.len() as u64, "log")
    ))?;
    if let Some(full) = &config.calls_after_a_sign {
        terminal::print(format_args!(
            "After a vital sign: {}, for {}.",
            calls(full),
            terminal::duration(config.quiet)
        ))?;
    }
    for log in config.logs.iter().filter_map(|log| Some((log, log.through_link()?))) {
        terminal::print(format_args!(
            "Warning: {} leads to {} by a link; name that in `logs`.",
            log.0,
            log.1.display()
        ))?;
    }
    match &config.destination {
        Destination::Node { socket, user } => {
            terminal::print(format_args!("A node that runs as {user} may fetch the records from {}.", socket.display()))
        }
        Destination::Host { memory } => {
            terminal::print(format_args!("Records go to the VM's host, through {}.", memory.display()))
        }
    }?;
    let survey = match requirements::survey() {
        Ok(survey) => survey,
        Err(lack) => return terminal::print(format_args!("Fault: {lack:#}.")).map(|()| Outcome::Finding),
    };
    survey.warnings().try_for_each(|warning| terminal::print(format_args!("Warning: {warning}.")))?;
    terminal::print(format_args!("This kernel has {} of the {} hooks.", survey.present.len(), survey.total()))?;
    Ok(Outcome::AllIsWell)
}
