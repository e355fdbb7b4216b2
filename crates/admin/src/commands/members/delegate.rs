//! `custos-admin delegate`.

use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::delegation::{Delegate, NamePattern, Scope};
use custos_evidence::roster::Role;
use custos_evidence::{Name, Timestamp};
use custos_host::cli::terminal::{self, list, time};
use custos_host::cli::text;

use crate::commands::signing::{Joined, KeyOption, sign_next};
use crate::folder::Folder;

pub(crate) const LONGEST: Duration = Duration::from_secs(3660 * 86_400);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The names that it may enrol, with * for any characters, such as 'web-*'. Without it, the delegate is shown
    #[arg(long, value_name = "PATTERN", requires = "until")]
    names: Option<NamePattern>,
    /// A role that it may enrol. May be repeated [default: peer and logger]
    #[arg(long = "role", requires = "names", ignore_case = true, value_parser = text::role_parser())]
    roles: Vec<Role>,
    /// When it ends: a time from now such as 90d, a local one such as '2027-12-31 18:00', or one in UTC such as 2027-12-31T18:00:00Z
    #[arg(long, requires = "names", value_parser = |text: &str| custos_host::cli::when::parse_until(text, LONGEST))]
    until: Option<Timestamp>,
    /// Which collector [default: the first in the roster]
    #[arg(long, value_name = "NAME", requires = "names")]
    collector: Option<Name>,
    /// End the delegation now. Hosts that have joined stay
    #[arg(long, conflicts_with = "names")]
    revoke: bool,
    /// Leave out the hosts that have joined since the fleet key last signed, as after a theft of the delegate's key
    #[arg(long, requires = "revoke")]
    drop_joined: bool,
    #[command(flatten)]
    key: KeyOption,
}

pub(crate) fn run(
    folder: &Folder,
    Options { names, roles, until, collector, revoke, drop_joined, key }: Options,
) -> Result<()> {
    folder.config()?;
    let roles = if roles.is_empty() { vec![Role::Peer, Role::Logger] } else { roles };
    let scope = names.zip(until).map(|(names, expires)| Scope { names, roles, expires });
    if revoke || scope.is_some() {
        sign_next(
            folder,
            key.to("delegate"),
            None,
            if drop_joined { Joined::Drop } else { Joined::TakeOver },
            |roster, _, _| {
                if let Some(earlier) = roster.delegate().filter(|_| scope.is_some()) {
                    terminal::note(format_args!("This takes the place of the delegation for {}.", earlier.scope.names));
                }
                roster.delegates.iter_mut().for_each(|earlier| earlier.revoked = true);
                let Some(scope) = scope else { return Ok(()) };
                let active = || roster.collectors.iter().filter(|party| !party.revoked);
                let party = active().find(|party| collector.as_ref().is_none_or(|name| party.name == *name));
                let known = list(active().map(|party| &party.name), 20);
                let party = party.with_context(|| format!("the roster has no such collector; it has {known}"))?;
                roster.delegates.push(Delegate { name: party.name.clone(), key: party.key, revoked: false, scope });
                Ok(())
            },
        )?;
    }
    let roster = folder.roster()?;
    terminal::print(match roster.fleet.roster().delegate() {
        None => "There is no delegate, so every enrolment needs the fleet key.".into(),
        Some(Delegate { name, scope, .. }) if scope.expires < custos_host::now() => {
            format!("The delegation to {name} ended at {}.", time(scope.expires))
        }
        Some(Delegate { name, scope, .. }) => {
            format!("{name} may enrol {}. Run `custos-admin token` on its host.", describe(scope))
        }
    })
}

pub(crate) fn describe(Scope { names, roles, expires }: &Scope) -> String {
    let roles: Vec<_> = roles.iter().map(|role| role.name()).collect();
    format!("{names} as {} until {}", roles.join(" or "), time(*expires))
}
