//! `custos-admin token`.

use anyhow::{Context, Result};
use custos_evidence::delegation::{NamePattern, Scope};
use custos_evidence::roster::{MAX_NODES, Role};
use custos_evidence::{Name, SecretKey, Timestamp};
use custos_host::cli::terminal::{self, count, list, note, table, time};
use custos_host::cli::text;
use custos_host::fleet::token::Token;

use crate::commands::delegate;
use crate::folder::{ControlRequest, Folder};
use crate::grant::Grant;
use crate::history;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The names that it may enrol, with * for any characters, such as 'web-*'. Without it, tokens are listed
    #[arg(long, value_name = "PATTERN")]
    names: Option<NamePattern>,
    /// A role that it may enrol. May be repeated
    #[arg(long = "role", default_value = "peer", requires = "names", ignore_case = true, value_parser = text::role_parser())]
    roles: Vec<Role>,
    /// When it ends: a time from now, a local one such as '2027-12-31 18:00', or one in UTC such as 2027-12-31T18:00:00Z
    #[arg(long, default_value = "1h", requires = "names", value_parser = |text: &str| custos_host::cli::when::parse_until(text, delegate::LONGEST))]
    until: Timestamp,
    /// How many hosts may join with it
    #[arg(long, default_value_t = 1, requires = "names", value_parser = clap::value_parser!(u32).range(1..=MAX_NODES as i64))]
    hosts: u32,
    /// The site of the hosts that join with it. Without this, each host names its own
    #[arg(long, value_name = "NAME", requires = "names")]
    site: Option<Name>,
    /// End this token now. Hosts that have joined stay
    #[arg(long, value_name = "ID", conflicts_with = "names")]
    withdraw: Option<u64>,
}

pub(crate) fn run(folder: &Folder, Options { names, roles, until, hosts, site, withdraw }: Options) -> Result<()> {
    let by = history::user();
    if let Some(names) = names {
        let (seed, scope) = (custos_host::random()?, Scope { names, roles, expires: until });
        let grant = Grant {
            key: SecretKey::from_seed(&seed).public(),
            scope,
            site: site.clone(),
            hosts,
            joined: Vec::new(),
            by,
        };
        let (id, Grant { scope, .. }): (u64, _) = folder.ask(&ControlRequest::IssueToken(grant))?;
        let fleet = folder.roster()?.fleet;
        let is_delegate =
            |party: &&custos_evidence::roster::Party| fleet.roster().delegate().is_some_and(|it| it.key == party.key);
        let party = fleet.active_collectors().find(is_delegate).context("the roster has no delegate")?;
        let (delegate, addresses) = (party.key, party.addresses.clone());
        terminal::print(Token { seed, fleet: *fleet.id(), delegate, addresses, scope: scope.clone() }.to_text())?;
        note(format_args!(
            "Token {id} enrols {}{} named {}. It is a secret, and is not shown again. Give it to `custos-node init --token FILE`.",
            count(hosts.into(), "host"),
            site.map(|site| format!(" at {site}")).unwrap_or_default(),
            delegate::describe(&scope)
        ));
    } else if let Some(id) = withdraw {
        folder.ask::<()>(&ControlRequest::WithdrawToken { id, by })?;
        note(format_args!("Token {id} is withdrawn."));
    } else {
        show(folder.ask(&ControlRequest::Tokens)?)?;
    }
    Ok(())
}

fn show(grants: Vec<(u64, Grant)>) -> Result<()> {
    if grants.is_empty() {
        note("No token is valid. `custos-admin token --names PATTERN` makes one.");
        return Ok(());
    }
    let rows = grants.into_iter().map(|(id, Grant { scope, hosts, joined, by, .. })| {
        let (roles, used) =
            (list(scope.roles.iter().map(|role| role.name()), 3), format!("{} of {hosts}", joined.len()));
        [id.to_string(), scope.names.to_string(), roles, time(scope.expires), by, used, list(joined, 6)]
    });
    terminal::print(table(["ID", "NAMES", "ROLES", "UNTIL", "BY", "USED", "JOINED"], rows))
}
