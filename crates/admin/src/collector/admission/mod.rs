//! The collector as the fleet's delegate: the tokens that it has issued, and the hosts that come with them.

mod register;
mod tokens;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use custos_evidence::delegation::{Delegate, Scope};
use custos_evidence::enrolment::Enrolment;
use custos_evidence::pass::Purpose;
use custos_evidence::roster::{MAX_ROSTER_BYTES, Node};
use custos_evidence::terms::{Newcomer, Terms};
use custos_evidence::{Fleet, Name, PublicKey, SecretKey, SignedRoster};
use custos_host::cli::terminal;
use custos_host::fleet::fleet_file::ROSTER_FILE;
use custos_host::os::files;
use custos_net::Net;
use custos_report::Joiner;
use serde_json::{Value, json};

use self::tokens::Tokens;
use crate::commands::keys::keyring;
use crate::commands::members::{addresses, delegate};
use crate::folder::{Folder, ROSTER_LOCK_FILE};
use crate::grant::Grant;
use crate::history;

const MAX_TOKENS: usize = 10_000;

pub(crate) struct Admission {
    folder: Folder,
    net: Net,
    key: SecretKey,
    tokens: Tokens,
    /// The roster as of the last look, to notice a joined host that a newer one leaves out.
    seen: Option<Arc<SignedRoster>>,
}

impl Admission {
    pub(crate) fn open(folder: Folder, net: Net, key: SecretKey) -> Result<Self> {
        let tokens = Tokens::read(&folder.0)?;
        let admission = Self { folder, seen: net.roster(), net, key, tokens };
        admission.let_guests_in();
        Ok(admission)
    }

    pub(crate) fn grants(&self) -> Vec<(u64, Grant)> {
        self.tokens.grants.clone().into_iter().collect()
    }

    /// A token ends with the delegation at the latest.
    pub(crate) fn issue(&mut self, mut grant: Grant, reason: Option<&str>) -> Result<(u64, Grant)> {
        let roster = self.newest_roster()?;
        let allowed = &self.delegation(&roster.fleet)?.scope;
        ensure!(
            allowed.names.covers(&grant.scope.names)
                && (grant.purpose == Some(Purpose::Replace)
                    || grant.scope.roles.iter().all(|it| allowed.roles.contains(it))),
            "this collector may enrol only {}; ask for less, or widen that with `custos-admin delegate`",
            delegate::describe(allowed)
        );
        ensure!(
            grant.site.is_none() || roster.fleet.has_its_own_terms(),
            "this fleet has no terms to name sites in; run `custos-admin set --min-sites 2` first"
        );
        if let Some(purpose) = grant.purpose {
            self.check_grant_for_pass(purpose, grant.scope.names.as_name(), &roster.fleet)?;
        }
        ensure!(self.tokens.grants.len() < MAX_TOKENS, "there are {MAX_TOKENS} tokens already; withdraw some");
        grant.scope.expires = grant.scope.expires.min(allowed.expires);
        let (id, Scope { names, roles, expires }) = (self.tokens.issued + 1, &grant.scope);
        let what = json!({"token": id, "names": names, "roles": roles, "until": terminal::time(*expires), "hosts": grant.hosts, "site": grant.site, "purpose": grant.purpose, "reason": reason});
        history::record(&self.folder.0, "token", &grant.by, what)?;
        self.change(|tokens| (tokens.issued, _) = (id, tokens.grants.insert(id, grant.clone())))?;
        Ok((id, grant))
    }

    pub(crate) fn withdraw(&mut self, id: u64, by: &str) -> Result<()> {
        ensure!(self.tokens.grants.contains_key(&id), "there is no token {id}; `custos-admin token` lists them");
        history::record(&self.folder.0, "withdraw", by, json!({"token": id}))?;
        self.change(|tokens| drop(tokens.grants.remove(&id)))
    }

    /// `token` is the key that the host connected with. Gives the roster that lists the host, or nothing if the host was
    /// enrolled in another way, since anyone may have its request.
    pub(crate) fn join(&mut self, token: &PublicKey, joiner: &Joiner) -> Result<Vec<u8>> {
        let request = &joiner.enrolment;
        let (id, grant) = self.grant_of(token)?;
        let (Enrolment { node, role, addresses, .. }, now, purpose) =
            (request.unchecked(), custos_host::now(), grant.purpose);
        grant.scope.check(&node.name, *role, now).context("the token does not hold")?;
        let is_repeat = grant.joined.contains(&node.name);
        ensure!(is_repeat || purpose.is_some() || !grant.is_used_up(), "the token is used up; get another");

        if let Some((given, claimed)) = grant.site.as_ref().zip(joiner.site.as_ref()) {
            ensure!(given == claimed, "the token is for the site {given}, and not for {claimed}");
        }
        let site = grant.site.clone().or_else(|| joiner.site.clone());

        let _lock = files::Lock::wait_for(&self.folder.0.join(ROSTER_LOCK_FILE))?;
        let roster = self.newest_roster()?;
        self.delegation(&roster.fleet)?;
        if let Some(purpose) = purpose {
            return self.give_pass(id, purpose, joiner, site, &roster.fleet).map(|()| roster.encoded.clone());
        }
        ensure!(
            roster.fleet.listed(&node.name).is_some() || self.last_pass(&node.name, &roster.fleet)?.is_none(),
            "an ephemeral host has had the name {}; choose another --name",
            node.name
        );
        let Some(new) = roster.fleet.vet_join(request, now)? else {
            return Ok(if is_repeat { roster.encoded.clone() } else { Vec::new() });
        };
        keyring::check_first_epoch(joiner.epoch, roster.fleet.terms())?;
        addresses::ensure_free(&node.name, addresses, roster.fleet.active_nodes(), |_| true)?;
        let mut nodes = self.left_out_of(&roster.fleet);
        nodes.retain(|(other, _)| other.name != new.name);
        if let Some(terms) = roster.fleet.terms() {
            ensure!(
                roster.fleet.has_its_own_terms() || terms.placement_for(false).is_ok(),
                "the roster was signed without its terms, so no host can be given a seat; `custos-admin set --placement \
                 lot` signs both"
            );
            terms.placement_for(joiner.draws_lots)?;
            terms.encryption.check_admission(joiner.draws_lots)?;
        }
        nodes.push((new, Newcomer { name: node.name.clone(), role: *role, site, draws_lots: joiner.draws_lots }));
        let extended = self.extended(&roster, nodes)?;
        if !is_repeat {
            self.count_use(id, &node.name, json!({"token": id, "role": role, "addresses": addresses}))?;
        }
        tracing::info!("{node} joins with token {id}");
        let encoded = extended.encoded.clone();
        self.publish(extended).map(|()| encoded)
    }

    /// Forgets expired tokens, and signs hosts in again that joined while the fleet key was signing elsewhere.
    pub(crate) fn review(&mut self) -> Result<()> {
        let now = custos_host::now();
        if self.tokens.grants.values().any(|grant| grant.scope.expires < now) {
            self.change(|tokens| tokens.grants.retain(|_, grant| grant.scope.expires >= now))?;
        }
        let Some(current) = self.net.roster() else { return Ok(()) };
        if self.left_out_of(&current.fleet).is_empty() {
            self.seen = Some(current);
            return Ok(());
        }
        let _lock = files::Lock::wait_for(&self.folder.0.join(ROSTER_LOCK_FILE))?;
        let roster = self.newest_roster()?;
        let left_out = self.left_out_of(&roster.fleet);
        let names = terminal::list(left_out.iter().map(|(node, _)| &node.name), 20);
        self.seen = Some(Arc::clone(&roster));
        let extended = self.delegation(&roster.fleet).and_then(|_| self.extended(&roster, left_out));
        self.publish(
            extended
                .with_context(|| format!("the new roster lacks {names}, which had joined, so nobody audits them"))?,
        )
    }

    fn grant_of(&self, token: &PublicKey) -> Result<(u64, &Grant)> {
        let found = self.tokens.grants.iter().find(|(_, grant)| grant.key == *token);
        found.map(|(id, grant)| (*id, grant)).context("the token was withdrawn")
    }

    /// Call it before the host is let in, so that a crash cannot stretch a token.
    fn count_use(&mut self, token: u64, name: &Name, what: Value) -> Result<()> {
        history::record(&self.folder.0, "join", name.as_str(), what)?;
        self.change(|tokens| _ = tokens.grants.entry(token).and_modify(|grant| grant.count_use(name)))
    }

    fn left_out_of(&self, fleet: &Fleet) -> Vec<(Node, Newcomer)> {
        let Some(seen) = self.seen.as_ref().map(|seen| &seen.fleet) else { return Vec::new() };
        let with_terms = |node: &Node| {
            let known = seen.newcomers().iter().find(|newcomer| newcomer.name == node.name).cloned();
            (
                node.clone(),
                known.unwrap_or(Newcomer { name: node.name.clone(), role: node.role, site: None, draws_lots: false }),
            )
        };
        seen.joined().filter(|node| fleet.listed(&node.name).is_none()).map(with_terms).collect()
    }

    fn delegation<'a>(&self, fleet: &'a Fleet) -> Result<&'a Delegate> {
        let delegate = fleet.roster().delegate();
        let delegate = delegate.context("the roster has no delegate; `custos-admin delegate` names one")?;
        ensure!(delegate.key == self.key.public(), "the fleet's delegate is another collector, {}", delegate.name);
        let expires = delegate.scope.expires;
        (custos_host::now() <= expires).then_some(delegate).ok_or_else(|| {
            anyhow!("the delegation ended at {}; renew it with `custos-admin delegate`", terminal::time(expires))
        })
    }

    /// A command may have signed a roster that this daemon has not been told of yet.
    fn newest_roster(&self) -> Result<Arc<SignedRoster>> {
        let saved = files::read_limited(&self.folder.0.join(ROSTER_FILE), MAX_ROSTER_BYTES).ok();
        if self
            .net
            .roster()
            .is_none_or(|known| Some(&known.encoded) != saved.as_ref() || !known.fleet.has_its_own_terms())
        {
            self.folder.roster().into_iter().for_each(|saved| self.net.announce(saved));
        }
        self.net.roster().context("there is no roster")
    }

    fn extended(&self, roster: &SignedRoster, new: Vec<(Node, Newcomer)>) -> Result<SignedRoster> {
        let (nodes, newcomers): (Vec<_>, Vec<_>) = new.into_iter().unzip();
        let encoded = roster.fleet.with_joined(&roster.encoded, nodes, &self.key)?;
        let mut extended = SignedRoster::open(encoded, roster.fleet.id()).context("the roster would not be valid")?;
        if roster.fleet.has_its_own_terms() {
            let all = [roster.fleet.newcomers(), &newcomers].concat();
            let terms = Terms::sign_newcomers(&roster.encoded_terms, all, &self.key)?;
            extended.set_terms(terms).context("the terms would not be valid")?;
        } else if roster.fleet.terms().is_some() {
            extended.set_terms(roster.encoded_terms.clone()).context("the terms do not fit the roster")?;
        }
        Ok(extended)
    }

    fn publish(&mut self, roster: SignedRoster) -> Result<()> {
        custos_host::fleet::fleet_file::write_roster(&self.folder.0, &roster)?;
        // If a newer roster has come meanwhile, this one is not taken, and the next review has to know of it.
        self.seen = Some(Arc::new(roster.clone()));
        self.net.announce(roster);
        Ok(())
    }

    fn change(&mut self, change: impl FnOnce(&mut Tokens)) -> Result<()> {
        let mut tokens = self.tokens.clone();
        change(&mut tokens);
        tokens.write(&self.folder.0)?;
        self.tokens = tokens;
        self.let_guests_in();
        Ok(())
    }

    fn let_guests_in(&self) {
        self.net.set_guests(self.tokens.grants.values().map(|grant| grant.key).collect());
    }
}
