//! `custos-admin token`.

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::delegation::{NamePattern, Scope};
use custos_evidence::pass::Purpose;
use custos_evidence::roster::{MAX_NODES, Role};
use custos_evidence::{Name, SecretKey, Timestamp};
use custos_host::cli::terminal::{self, count, list, note, table, time};
use custos_host::cli::text;
use custos_host::fleet::token::Token;

use crate::commands::members::delegate;
use crate::folder::{ControlRequest, Folder};
use crate::grant::Grant;
use crate::history;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("new"))]
pub(crate) struct Options {
    /// The names that it may enrol, with * for any characters, such as 'web-*'. Without it, tokens are listed
    #[arg(long, value_name = "PATTERN", group = "new")]
    names: Option<NamePattern>,
    /// Its hosts come and go. They join as loggers, stay out of the roster, and are closed when they have left or vanished
    #[arg(long, requires = "names")]
    ephemeral: bool,
    /// Let a rebuilt host take over this name, which had joined with a token, as its next generation
    #[arg(long, value_name = "NAME", group = "new", conflicts_with_all = ["roles", "hosts"])]
    replace: Option<Name>,
    /// A role that it may enrol. May be repeated [default: peer]
    #[arg(long = "role", requires = "names", ignore_case = true, value_parser = text::role_parser())]
    roles: Vec<Role>,
    /// When it ends: a time from now, a local one such as '2027-12-31 18:00', or one in UTC such as 2027-12-31T18:00:00Z
    #[arg(long, default_value = "1h", requires = "new", value_parser = |text: &str| custos_host::cli::when::parse_until(text, delegate::LONGEST))]
    until: Timestamp,
    /// How many hosts may join with it
    #[arg(long, default_value_t = 1, requires = "names", value_parser = clap::value_parser!(u32).range(1..))]
    hosts: u32,
    /// The site of the hosts that join with it. Without this, each host names its own
    #[arg(long, value_name = "NAME", requires = "new")]
    site: Option<Name>,
    /// For the record
    #[arg(long, requires = "new", value_parser = history::parse_reason)]
    reason: Option<String>,
    /// End this token now. Hosts that have joined stay
    #[arg(long, value_name = "ID", conflicts_with = "new")]
    withdraw: Option<u64>,
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let Options { names, ephemeral, replace, roles, until, hosts, site, reason, withdraw } = options;
    let by = history::user();
    let purpose = replace.as_ref().map(|_| Purpose::Replace).or(ephemeral.then_some(Purpose::Ephemeral));
    if let Some(names) = names.or(replace.map(Into::into)) {
        ensure!(ephemeral || hosts as usize <= MAX_NODES, "a roster holds at most {MAX_NODES} nodes; lower --hosts");
        let (seed, scope) =
            (custos_host::random()?, Scope { names, roles: roles_for(purpose, roles)?, expires: until });
        let key = SecretKey::from_seed(&seed).public();
        let grant = Grant { key, scope, site: site.clone(), hosts, joined: Vec::new(), by, purpose, joined_earlier: 0 };
        // A collector of release 0.1 would take no notice of the purpose, and does not know the other request.
        let request = match purpose.is_some() || reason.is_some() {
            true => ControlRequest::IssueTokenFor { grant, reason },
            false => ControlRequest::IssueToken(grant),
        };
        let (id, Grant { scope, .. }): (u64, _) = folder.ask(&request)?;
        let fleet = folder.roster()?.fleet;
        let is_delegate =
            |party: &&custos_evidence::roster::Party| fleet.roster().delegate().is_some_and(|it| it.key == party.key);
        let party = fleet.active_collectors().find(is_delegate).context("the roster has no delegate")?;
        let (delegate, addresses) = (party.key, party.addresses.clone());
        terminal::print(
            Token { seed, fleet: *fleet.id(), delegate, addresses, scope: scope.clone(), purpose }.to_text(),
        )?;
        let site = site.map(|site| format!(" at {site}")).unwrap_or_default();
        let does = match purpose {
            Some(Purpose::Replace) => format!("replaces {}{site} once, until {}", scope.names, time(scope.expires)),
            _ => {
                let hosts = count(hosts.into(), if ephemeral { "ephemeral host" } else { "host" });
                format!("enrols {hosts}{site} named {}", delegate::describe(&scope))
            }
        };
        note(format_args!(
            "Token {id} {does}. It is a secret, and is not shown again. Give it to `custos-node init --token FILE`."
        ));
    } else if let Some(id) = withdraw {
        folder.ask::<()>(&ControlRequest::WithdrawToken { id, by })?;
        note(format_args!("Token {id} is withdrawn."));
    } else {
        show(folder.ask(&ControlRequest::Tokens)?)?;
    }
    Ok(())
}

fn roles_for(purpose: Option<Purpose>, chosen: Vec<Role>) -> Result<Vec<Role>> {
    let are_loggers = chosen.iter().all(|role| *role == Role::Logger);
    Ok(match purpose {
        None if chosen.is_empty() => vec![Role::Peer],
        None => chosen,
        Some(Purpose::Ephemeral) if are_loggers => vec![Role::Logger],
        Some(Purpose::Ephemeral) => {
            bail!("an ephemeral host holds nobody's copies, so it is a logger; leave --role out")
        }
        // The host may be set up as it was before. Its pass makes it a logger all the same.
        Some(Purpose::Replace) => vec![Role::Logger, Role::Peer],
    })
}

fn show(grants: Vec<(u64, Grant)>) -> Result<()> {
    if grants.is_empty() {
        note("No token is valid. `custos-admin token --names PATTERN` makes one.");
        return Ok(());
    }
    let rows = grants.into_iter().map(|(id, grant)| {
        let used = format!("{} of {}", grant.uses(), grant.hosts);
        let Grant { scope, joined, by, purpose, .. } = grant;
        let roles = match purpose {
            None => list(scope.roles.iter().map(|role| role.name()), 3),
            Some(Purpose::Ephemeral) => "ephemeral".into(),
            Some(Purpose::Replace) => "replacement".into(),
        };
        [id.to_string(), scope.names.to_string(), roles, time(scope.expires), by, used, list(joined, 6)]
    });
    terminal::print(table(["ID", "NAMES", "ROLES", "UNTIL", "BY", "USED", "JOINED"], rows))
}
