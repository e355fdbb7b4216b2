//! `custos-node init --token`: a new host enrols itself through the fleet's delegate.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use custos_evidence::pass::Purpose;
use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::{Name, SignedRoster};
use custos_host::cli::{terminal, text};
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::fleet::fleet_file::{FleetFile, read_roster_if_there, write_register, write_roster};
use custos_host::fleet::key_file;
use custos_host::fleet::token::Token;
use custos_host::os::control;
use custos_net::{Error, Net, Peer};
use custos_protocol::timing;
use custos_protocol::wire::{JoinReply, MAX_MESSAGE_BYTES, Request};

use crate::config::folder::Folder;

/// Hosts that share a token share its few connections, so a refused one is tried again for this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// `-` is standard input.
pub(crate) fn read_token(path: &Path, fleet_file: &FleetFile) -> Result<Token> {
    ensure!(
        !path
            .to_string_lossy()
            .to_lowercase()
            .strip_prefix("custos-token-")
            .is_some_and(|rest| rest.starts_with("1-") || rest.starts_with("2-")),
        "--token takes a file, or - for standard input, because every user of this host can read a command line"
    );
    let text = text::read(if path.as_os_str() == "-" { Path::new("/dev/stdin") } else { path })?;
    let token: Token = text.parse().with_context(|| format!("cannot use {} as --token", path.display()))?;
    ensure!(token.fleet == fleet_file.id(), "the token is for another fleet than --fleet");
    Ok(token)
}

pub(crate) fn run(folder: &Folder, token: &Token, fleet_file: FleetFile) -> Result<()> {
    let file = EnrolFile::read(&folder.0.join(ENROL_FILE))?;
    let request = &file.request;
    let (node, fleet_id) = (request.unchecked().node.clone(), fleet_file.id());
    let known = read_roster_if_there(&folder.0, &fleet_id).unwrap_or_default();
    let is_member = known.is_some_and(|it| it.fleet.member(&request.unchecked().transport_key).is_some());
    // A host with a pass may have been closed while it was away, and would not know.
    let was_enrolled = is_member && token.purpose.is_none();
    ensure!(
        token.purpose.is_none() || !folder.left_mark().exists(),
        "{node} has left, and its log is closed; run `custos-node recover`, and then this again"
    );
    let config = custos_net::Config {
        key: token.key(),
        listen: None,
        fleet_file: fleet_file.clone(),
        roster: None,
        roster_dir: None,
    };
    let roster = match custos_net::run(async {
        let net = Net::start(config)?.0;
        ask(token, async |delegate| ask_to_join(&net, delegate, &file).await).await.map(|roster| roster.into_vec())
    }) {
        Ok(roster) if !roster.is_empty() && !was_enrolled => {
            SignedRoster::open(roster, &fleet_id).context("the delegate's roster is not valid")?
        }
        Err(error) if !was_enrolled => {
            bail!("{error:#}. {node} is made, and joins when this is repeated with a token and flags that fit")
        }
        _ => {
            terminal::note(format_args!("{node} is enrolled already."));
            return Ok(());
        }
    };
    // A daemon that has started meanwhile keeps that file itself.
    if !control::is_daemon_running(&folder.0) {
        let roster = with_its_terms(roster, folder, token, fleet_file)?;
        write_roster(&folder.0, &roster)?;
        if !roster.encoded_register.is_empty() {
            write_register(&folder.0, &roster)?;
        }
    }
    terminal::note(match token.purpose {
        None => format!("Enrolled {node}."),
        Some(Purpose::Ephemeral) => format!("Enrolled {node}, as an ephemeral host."),
        Some(Purpose::Replace) => format!(
            "Enrolled {node}, as a logger. It holds no copies until `custos-admin set --node {} --role peer`.",
            node.name
        ),
    });
    Ok(())
}

/// A host that has had this name before is followed by its next generation.
pub(crate) fn next_generation(token: &Token, name: &Name, fleet_file: FleetFile) -> Result<u32> {
    let config = custos_net::Config { key: token.key(), listen: None, fleet_file, roster: None, roster_dir: None };
    let request = Request::NextGeneration { name: name.clone() };
    custos_net::run(async {
        let net = Net::start(config)?.0;
        ask(token, async |delegate| Ok(net.ask(delegate, &request, MAX_MESSAGE_BYTES, timing::WORK).await?.0)).await
    })
}

/// A node that began without them would give out its first blocks first-come, and so break its lots.
fn with_its_terms(
    roster: SignedRoster,
    folder: &Folder,
    token: &Token,
    fleet_file: FleetFile,
) -> Result<Arc<SignedRoster>> {
    let key = key_file::read_key(&folder.transport_key())?;
    let config = custos_net::Config { key, listen: None, fleet_file, roster: Some(roster), roster_dir: None };
    custos_net::run(async {
        let net = Net::start(config)?.0;
        if let Err(error) = net.pull(Peer { key: &token.delegate, addresses: &token.addresses }).await {
            tracing::debug!("the daemon has to ask for the terms: {error:#}");
        }
        net.roster().context("there is no roster")
    })
}

async fn ask<T>(token: &Token, once: impl AsyncFn(Peer<'_>) -> Result<Result<T, String>, Error>) -> Result<T> {
    let (delegate, began) = (Peer { key: &token.delegate, addresses: &token.addresses }, Instant::now());
    let place = terminal::list(&token.addresses, 8);
    loop {
        match once(delegate).await {
            Ok(reply) => return reply.map_err(|why| anyhow!("{why}")),
            Err(_) if custos_host::now() > token.scope.expires => {
                bail!("the token expired at {}; get a new one", terminal::time(token.scope.expires))
            }
            Err(_) if began.elapsed() < PATIENCE => {
                let [jitter] = custos_host::random()?;
                tokio::time::sleep(Duration::from_millis(100 + 4 * u64::from(jitter))).await;
            }
            Err(Error::Closed | Error::Denied(_)) => {
                bail!("the collector at {place} does not know the token; it was withdrawn or has expired")
            }
            Err(error) => bail!("no answer from the collector at {place}: {error}"),
        }
    }
}

async fn ask_to_join(net: &Net, delegate: Peer<'_>, file: &EnrolFile) -> Result<JoinReply, Error> {
    let ask = async |request| {
        let limit = MAX_ROSTER_BYTES + MAX_MESSAGE_BYTES;
        net.ask::<JoinReply>(delegate, &request, limit, timing::WORK).await.map(|(reply, _)| reply)
    };
    let plain = Request::Join(file.request.clone());
    if !file.draws_lots {
        return ask(plain).await;
    }
    let at_site = Request::JoinAt { enrolment: file.request.clone(), site: file.site.clone(), epoch: file.epoch };
    // A delegate of release 0.1 hangs up on this request, but so does one with too many connections, and it would take
    // the plain request for a node that cannot draw lots. A refusal of the roster shows that the connection is good.
    match ask(at_site.clone()).await {
        Err(Error::Closed) if matches!(ask(Request::Roster).await, Err(Error::Denied(_))) => match ask(at_site).await {
            Err(Error::Closed) => ask(plain).await,
            reply => reply,
        },
        reply => reply,
    }
}
