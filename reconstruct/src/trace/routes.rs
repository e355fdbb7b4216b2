//! Whether a connection from one host can have reached another.
//!
//! The caller's record has only the address that it dialled, and the login only the one that it came from. So each
//! address has to be tied to its host: by the roster, by the user, or else by a record of always going together.

use std::collections::HashMap;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result};
use custos_evidence::Name;
use rusqlite::params;

use super::facts::{Client, Facts, Login};
use super::joining::GRACE_MICROS;

/// So many connections and logins are compared, and nearly all must have their counterpart within this time.
const SAMPLE: usize = 20;
/// Fewer may be chance.
const LEAST_PAIRS: usize = 3;
const SAMPLE_MICROS: i64 = 86_400_000_000;
const USUAL_LOGIN_MICROS: i64 = 10_000_000;
const LEAST_AGREEMENT: f64 = 0.9;

/// `NODE=IP`.
#[derive(Clone)]
pub(super) struct Owner(Name, IpAddr);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// Both addresses are known to be those hosts'.
    Known,
    /// One or both are not, and only the times tie them to those hosts.
    ByTiming,
}

pub(super) struct Routes<'a> {
    facts: Facts<'a>,
    /// Each address, and the nodes that have it.
    owners: HashMap<String, Vec<String>>,
    skew: i64,
    /// By the caller, the address that it dialled, the host of the login, and the address that this came from.
    agreements: HashMap<[String; 4], bool>,
}

impl<'a> Routes<'a> {
    pub(super) fn new(facts: Facts<'a>, told: &[Owner], skew: i64) -> Result<Self> {
        let listed = facts.all("SELECT node, address FROM _addresses", [], |row| row.try_into())?;
        let told = told.iter().map(|Owner(node, address)| (node.to_string(), address.to_string()));
        let mut owners = HashMap::<String, Vec<String>>::new();
        listed.into_iter().chain(told).for_each(|(node, address)| owners.entry(address).or_default().push(node));
        Ok(Self { facts, owners, skew, agreements: HashMap::new() })
    }

    /// The hosts of the case that have the address, as `host` sees it.
    pub(super) fn owners_of(&self, address: &str, host: &str) -> Vec<String> {
        match address.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => vec![host.into()],
            _ => self.owners.get(address).cloned().unwrap_or_default(),
        }
    }

    pub(super) fn between(&mut self, client: &Client, login: &Login) -> Result<Option<Route>> {
        let Some(from) = &login.address else { return Ok(None) };
        let (callers, called) = (self.owners_of(from, &login.node), self.owners_of(&client.address, &client.node));
        let fits = |owners: &[String], node| owners.is_empty() || owners.contains(node);
        if !fits(&callers, &client.node) || !fits(&called, &login.node) {
            return Ok(None);
        }
        if !callers.is_empty() && !called.is_empty() {
            return Ok(Some(Route::Known));
        }
        let key = [&client.node, &client.address, &login.node, from].map(String::clone);
        let agrees = match self.agreements.get(&key) {
            Some(agrees) => *agrees,
            None => {
                let has_other_address =
                    callers.is_empty() && self.has_come_from_known_address(&client.node, &login.node)?;
                let agrees = !has_other_address && self.go_together(&key, client.micros)?;
                *self.agreements.entry(key).or_insert(agrees)
            }
        };
        Ok(agrees.then_some(Route::ByTiming))
    }

    fn has_come_from_known_address(&self, caller: &String, host: &str) -> Result<bool> {
        for (address, _) in self.owners.iter().filter(|(_, owners)| owners.contains(caller)) {
            let sql = "SELECT 1 FROM _logins WHERE node = ? AND address = ?";
            if self.facts.first(sql, [host, address], |_| Ok(()))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the caller's connections to that address and the host's logins from that one come in pairs.
    fn go_together(&self, [caller, dialled, host, from]: &[String; 4], near: i64) -> Result<bool> {
        let connections = "FROM _ssh s CROSS JOIN _events e ON e.id = s.event CROSS JOIN _trails t ON t.id = e.trail \
            WHERE s.address = ?2 AND t.node = ?1";
        let logins = "FROM _logins l LEFT JOIN _processes p ON p.id = l.process WHERE l.node = ?3 AND l.address = ?4";
        // The beginning of sshd's process is nearer to the connection than the login is.
        let arrival = "coalesce(p.forked, iif(p.basis = 'exec', p.micros, l.micros))";
        let sql = format!(
            "SELECT min(
                (SELECT (count(*) >= {LEAST_PAIRS}) * avg(EXISTS (SELECT 1 {logins} AND l.micros BETWEEN at - ?7 AND at + ?7 + {GRACE_MICROS}
                        AND {arrival} BETWEEN at - ?7 AND at + ?8))
                    FROM (SELECT s.micros AS at {connections} AND s.micros BETWEEN ?5 AND ?6 LIMIT {SAMPLE})),
                (SELECT (count(*) >= {LEAST_PAIRS}) * avg(EXISTS (SELECT 1 {connections} AND s.micros BETWEEN at - ?8 AND at + ?7))
                    FROM (SELECT {arrival} AS at {logins} AND l.micros BETWEEN ?5 AND ?6 LIMIT {SAMPLE})))"
        );
        let (since, until) = (near.saturating_sub(SAMPLE_MICROS), near.saturating_add(SAMPLE_MICROS));
        let values = params![caller, dialled, host, from, since, until, self.skew, self.skew + USUAL_LOGIN_MICROS];
        let share: Option<f64> = self.facts.first(&sql, values, |row| row.get(0))?.flatten();
        Ok(share.is_some_and(|share| share >= LEAST_AGREEMENT))
    }
}

impl FromStr for Owner {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts =
            text.split_once('=').and_then(|(node, address)| Some((node, address.trim().parse::<IpAddr>().ok()?)));
        let (node, address) = parts.context("write a node and its IP address, as in db-1=10.0.0.13")?;
        Ok(Self(node.trim().parse()?, address.to_canonical()))
    }
}
