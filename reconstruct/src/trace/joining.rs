//! Which connection on one host is which login on another.
//!
//! No record has both ends, since a `connect` does not say which port it got. So a pair is always inferred, and only if
//! nothing else fits as well: a wrong guess would accuse the wrong person.

use anyhow::Result;
use custos_audit_log::program;

use super::facts::{Client, Facts, Login};
use super::routes::{Route, Routes};
use super::ssh::Request;

/// How long sshd waits for a login unless it is told otherwise.
pub(super) const GRACE_MICROS: i64 = 120_000_000;
/// How long a busy host may take from a connection to the process for it.
const LAG_MICROS: i64 = 3_000_000;
/// Connections that are closer than this may overtake each other.
const LEAST_GAP_MICROS: i64 = 50_000;
/// Of connections and logins that could be each other's. Past it, none is chosen.
const MAX_CROWD: usize = 64;

pub(super) struct Joiner<'a> {
    facts: Facts<'a>,
    pub(super) routes: Routes<'a>,
    skew: i64,
}

pub(super) enum Joined<T> {
    /// With what that rests on.
    To(T, String),
    /// These fit equally well.
    OneOf(Vec<T>),
    Nothing,
}

/// Connections and logins, each of which could be the counterpart of another here.
#[derive(Default)]
struct Crowd {
    clients: Vec<Client>,
    logins: Vec<Login>,
    pairs: Vec<Pair>,
}

#[derive(Clone, Copy)]
struct Pair {
    client: usize,
    login: usize,
    route: Route,
    has_same_command: bool,
    is_by_order: bool,
}

impl<'a> Joiner<'a> {
    pub(super) fn new(facts: Facts<'a>, routes: Routes<'a>, skew: i64) -> Self {
        Self { facts, routes, skew }
    }

    pub(super) fn client_of(&mut self, login: &Login) -> Result<Joined<Client>> {
        let crowd = self.gather(Crowd { logins: vec![login.clone()], ..Crowd::default() })?;
        Ok(crowd.choose(|pair| pair.login == 0, |pair| crowd.clients[pair.client].clone()))
    }

    pub(super) fn login_of(&mut self, client: &Client) -> Result<Joined<Login>> {
        let crowd = self.gather(Crowd { clients: vec![client.clone()], ..Crowd::default() })?;
        Ok(crowd.choose(|pair| pair.client == 0, |pair| crowd.logins[pair.login].clone()))
    }

    /// Adds all that could be the counterpart of a member, and then of those.
    fn gather(&mut self, mut crowd: Crowd) -> Result<Crowd> {
        let (mut clients_asked, mut logins_asked) = (0, 0);
        while !crowd.is_too_large() {
            if let Some(client) = crowd.clients.get(clients_asked).cloned() {
                clients_asked += 1;
                let until = client.micros.saturating_add(GRACE_MICROS + self.skew);
                let latest_beginning = client.micros.saturating_add(LAG_MICROS + self.skew);
                for login in
                    self.facts.logins_between(client.micros.saturating_sub(self.skew), until, latest_beginning)?
                {
                    self.add_if_possible(&mut crowd, &client, &login)?;
                }
            } else if let Some(login) = crowd.logins.get(logins_asked).cloned() {
                logins_asked += 1;
                let (since, until) = self.when_dialled(&login);
                for client in self.facts.clients_between(since, until)? {
                    self.add_if_possible(&mut crowd, &client, &login)?;
                }
            } else {
                crowd.prefer_same_commands();
                crowd.pair_by_order();
                break;
            }
        }
        Ok(crowd)
    }

    /// sshd makes a process for each connection at once, while the login may wait for a password.
    fn when_dialled(&self, login: &Login) -> (i64, i64) {
        let (earliest, latest) = login.began.map_or((login.micros.saturating_sub(GRACE_MICROS), login.micros), |at| {
            (at.saturating_sub(LAG_MICROS), at)
        });
        (earliest.saturating_sub(self.skew), latest.saturating_add(self.skew))
    }

    fn add_if_possible(&mut self, crowd: &mut Crowd, client: &Client, login: &Login) -> Result<()> {
        let (since, until) = self.when_dialled(login);
        let has_ended_before = client.ended.is_some_and(|ended| ended < login.micros.saturating_sub(self.skew));
        if !(since..=until).contains(&client.micros) || has_ended_before || crowd.is_too_large() {
            return Ok(());
        }
        let is_ssh = client.exe.as_deref().and_then(|exe| program(exe.as_bytes())) == Some("ssh");
        let request = client.command.as_deref().filter(|_| is_ssh).map(Request::read).unwrap_or_default();
        if request.user.as_ref().zip(login.user.as_ref()).is_some_and(|(asked, got)| !asked.eq_ignore_ascii_case(got)) {
            return Ok(());
        }
        let Some(route) = self.routes.between(client, login)? else { return Ok(()) };
        let is_asked_for = crowd.logins.first().is_some_and(|first| first.record == login.record);
        if !is_asked_for && self.facts.is_told_better(login)? {
            return Ok(());
        }
        // Two sources of a host may have the same event.
        let client_place = place_in(&mut crowd.clients, client, |it| (it.node.clone(), it.micros, Some(it.pid)));
        let login_place = place_in(&mut crowd.logins, login, |it| (it.node.clone(), it.micros, it.pid));
        if crowd.pairs.iter().all(|pair| (pair.client, pair.login) != (client_place, login_place)) {
            let has_same_command = request.command.map_or(Ok(false), |command| self.facts.has_run(login, &command))?;
            crowd.pairs.push(Pair {
                client: client_place,
                login: login_place,
                route,
                has_same_command,
                is_by_order: false,
            });
        }
        Ok(())
    }
}

impl Crowd {
    fn is_too_large(&self) -> bool {
        self.clients.len() + self.logins.len() > MAX_CROWD
    }

    fn prefer_same_commands(&mut self) {
        let best = Vec::from_iter(self.pairs.iter().copied().filter(|pair| pair.has_same_command));
        self.pairs.retain(|pair| pair.has_same_command || !best.iter().any(|other| pair.competes_with(other)));
    }

    /// Connections arrive in the order in which they were made. That counts only if each has a login, and the clocks
    /// then differ by nearly the same each time.
    fn pair_by_order(&mut self) {
        let contested = Vec::from_iter(self.pairs.iter().copied().filter(|pair| !self.is_alone(pair)));
        let in_order = |members: Option<Vec<(i64, usize)>>| {
            let mut members = members?;
            members.sort_unstable();
            members.dedup();
            Some(members)
        };
        let clients = in_order(contested.iter().map(|it| Some((self.clients[it.client].micros, it.client))).collect());
        let logins = in_order(contested.iter().map(|it| Some((self.logins[it.login].began?, it.login))).collect());
        let Some((clients, logins)) = clients.zip(logins).filter(|(clients, logins)| clients.len() == logins.len())
        else {
            return;
        };
        let find = |(client, login): (&(i64, usize), &(i64, usize))| {
            contested
                .iter()
                .find(|pair| (pair.client, pair.login) == (client.1, login.1))
                .map(|pair| Pair { is_by_order: true, ..*pair })
        };
        let Some(ordered) = clients.iter().zip(&logins).map(find).collect::<Option<Vec<_>>>() else { return };
        let offsets = || clients.iter().zip(&logins).map(|(client, login)| login.0 - client.0);
        let spread = offsets().max().unwrap_or(0) - offsets().min().unwrap_or(0);
        // Several callers have several clocks.
        let is_one_way = ordered.windows(2).all(|two| {
            self.clients[two[0].client].node == self.clients[two[1].client].node
                && self.logins[two[0].login].node == self.logins[two[1].login].node
        });
        if is_one_way && clients.windows(2).all(|two| two[1].0 - two[0].0 > (2 * spread).max(LEAST_GAP_MICROS)) {
            self.pairs.retain(|pair| !ordered.iter().any(|other| pair.competes_with(other)));
            self.pairs.extend(ordered);
        }
    }

    fn is_alone(&self, pair: &Pair) -> bool {
        self.pairs.iter().filter(|other| pair.competes_with(other)).count() == 1
    }

    fn choose<T>(&self, is_asked: impl Fn(&Pair) -> bool, counterpart: impl Fn(&Pair) -> T) -> Joined<T> {
        match Vec::from_iter(self.pairs.iter().filter(|pair| is_asked(pair)))[..] {
            [] => Joined::Nothing,
            [only] if self.is_alone(only) && !self.is_too_large() => Joined::To(counterpart(only), only.reason()),
            ref several => Joined::OneOf(several.iter().map(|pair| counterpart(pair)).collect()),
        }
    }
}

impl Pair {
    fn competes_with(&self, other: &Self) -> bool {
        self.client == other.client || self.login == other.login
    }

    fn reason(&self) -> String {
        let addresses = match self.route {
            Route::Known => "by both addresses and the time",
            Route::ByTiming => "by the time, since connections to that address and logins from that one come in pairs",
        };
        let command = if self.has_same_command { ", and it ran the command that was sent" } else { "" };
        let rest =
            if self.is_by_order { "; several fit, and they are paired in their order" } else { "; no other fits" };
        format!("{addresses}{command}{rest}")
    }
}

fn place_in<T: Clone>(members: &mut Vec<T>, member: &T, identity: fn(&T) -> (String, i64, Option<u32>)) -> usize {
    members.iter().position(|known| identity(known) == identity(member)).unwrap_or_else(|| {
        members.push(member.clone());
        members.len() - 1
    })
}
