//! Going from step to step.
//!
//! Nearly everything on a host touches something that everything else has touched. So the walk stays inside a session,
//! and leaves it only through a login, or through a file that a process ran or was told to read.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Result;
use custos_audit_log::event::UNSET;
use custos_audit_log::program;
use custos_host::cli::terminal::list;

use super::builder::{Builder, MAX_EACH};
use super::facts::{Facts, Login, Process, Touch};
use super::graph::{Key, Trace};
use super::joining::{Joined, Joiner};
use super::routes::Routes;
use super::start::Start;
use super::{Direction, Settings};

const PACKAGE_MANAGERS: [&str; 9] = ["dpkg", "rpm", "dnf", "dnf5", "microdnf", "yum", "zypper", "apk", "pacman"];
const MAX_SKEW_MICROS: u128 = 86_400_000_000;

pub(super) struct Walk<'a> {
    graph: Builder<'a>,
    joiner: Joiner<'a>,
    pending: VecDeque<Task>,
    /// For each process, the event up to which its causes were sought, and the one from which its effects were.
    sought_until: HashMap<i64, i64>,
    sought_since: HashMap<i64, i64>,
    /// By their records.
    logins_followed: HashSet<i64>,
    logins_on_the_way: Vec<Login>,
}

enum Task {
    Causes { of: Process, until: i64 },
    Effects { of: Process, since: i64 },
    Session(Login),
}

pub(super) fn tree(facts: Facts<'_>, process: Process, max_steps: usize) -> Result<Trace> {
    let (mut graph, mut child) = (Builder { facts, trace: Trace::default(), max_steps }, process.clone());
    graph.trace.start = graph.process(&process)?;
    while let Some(parent) =
        child.parent.filter(|it| graph.trace.place_of(&Key::Process(*it)).is_none() && graph.has_room())
    {
        let parent = facts.process(parent)?;
        graph.descent(&parent, &child)?;
        child = parent;
    }
    let mut pending = VecDeque::from([process]);
    while let Some(parent) = pending.pop_front() {
        for child in facts.children(&parent, 0, max_steps)? {
            if graph.trace.place_of(&Key::Process(child.id)).is_none() && graph.has_room() {
                graph.descent(&parent, &child)?;
                pending.push_back(child);
            }
        }
    }
    Ok(graph.trace.sorted())
}

impl<'a> Walk<'a> {
    pub(super) fn new(facts: Facts<'a>, settings: &Settings) -> Result<Self> {
        anyhow::ensure!(settings.clock_skew.as_micros() <= MAX_SKEW_MICROS, "--clock-skew is at most a day");
        let skew = settings.clock_skew.as_micros() as i64;
        Ok(Self {
            graph: Builder { facts, trace: Trace::default(), max_steps: settings.limit.max_steps as usize },
            joiner: Joiner::new(facts, Routes::new(facts, &settings.address, skew)?, skew),
            pending: VecDeque::new(),
            sought_until: HashMap::new(),
            sought_since: HashMap::new(),
            logins_followed: HashSet::new(),
            logins_on_the_way: Vec::new(),
        })
    }

    pub(super) fn follow(mut self, Start { process, event, record }: Start, direction: Direction) -> Result<Trace> {
        self.graph.trace.start = self.graph.process(&process)?;
        if event.is_none() {
            let text = format!(
                "Record {record} is no audit record. Its process is inferred from its process id and its time."
            );
            self.graph.trace.leave_open(text);
        }
        self.graph.trace.record = Some(record);
        if direction != Direction::Forward {
            self.pending.push_back(Task::Causes { of: process.clone(), until: event.unwrap_or(i64::MAX) });
            self.run()?;
        }
        if direction == Direction::Whole {
            self.pending.extend(std::mem::take(&mut self.logins_on_the_way).into_iter().map(Task::Session));
        }
        if direction != Direction::Backward {
            match self.graph.facts.login_of(&process)?.filter(|login| login.process == Some(process.id)) {
                Some(login) => {
                    self.graph.membership(&login, &process)?;
                    self.pending.push_back(Task::Session(login));
                }
                None => self.pending.push_back(Task::Effects { of: process, since: event.unwrap_or(0) }),
            }
            self.run()?;
        }
        Ok(self.graph.trace.sorted())
    }

    fn run(&mut self) -> Result<()> {
        while let Some(task) = self.pending.pop_front().filter(|_| self.graph.has_room()) {
            match task {
                Task::Causes { of, until } if self.sought_until.get(&of.id).is_none_or(|sought| *sought < until) => {
                    self.sought_until.insert(of.id, until);
                    self.find_origin(&of)?;
                    self.find_inputs(&of, until)?;
                }
                Task::Effects { of, since } if self.sought_since.get(&of.id).is_none_or(|sought| *sought > since) => {
                    self.sought_since.insert(of.id, since);
                    self.find_children(&of, since)?;
                    self.find_changes(&of, since)?;
                    self.find_connections(&of, since)?;
                }
                Task::Session(login) if self.logins_followed.insert(login.record) => {
                    for process in self.graph.facts.first_processes(&login, self.graph.max_steps)? {
                        if self.graph.has_room() {
                            self.graph.membership(&login, &process)?;
                            self.pending.push_back(Task::Effects { of: process, since: 0 });
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Its parent, or else the login that began its session.
    fn find_origin(&mut self, process: &Process) -> Result<()> {
        let facts = self.graph.facts;
        let (parent, login) = (process.parent.map(|id| facts.process(id)).transpose()?, facts.login_of(process)?);
        let is_inside = |parent: &Process, login: &Login| {
            let is_service = login.process == Some(parent.id) || (login.exe.is_some() && parent.exe == login.exe);
            parent.session == process.session && parent.basis != "named" && !is_service
        };
        match (parent, login) {
            (Some(parent), login) if login.as_ref().is_none_or(|login| is_inside(&parent, login)) => {
                self.graph.descent(&parent, process)?;
                self.pending.push_back(Task::Causes { of: parent, until: process.event });
            }
            (_, Some(login)) => {
                self.graph.membership(&login, process)?;
                if self.logins_on_the_way.iter().all(|known| known.record != login.record) {
                    self.find_caller(&login)?;
                    self.logins_on_the_way.push(login);
                }
            }
            _ => {
                if let Some(session) = process.session.filter(|session| *session != UNSET) {
                    let node = facts.cite(process.record)?.node;
                    let text =
                        format!("The login of session {session} on {node} is not here. Fetch from an earlier time.");
                    self.graph.trace.leave_open(text);
                }
            }
        }
        Ok(())
    }

    fn find_caller(&mut self, login: &Login) -> Result<()> {
        let Some(address) = &login.address else { return Ok(()) };
        let facts = self.graph.facts;
        let subject = format!("The login on {} from {address} ({})", login.node, facts.cite(login.record)?);
        let text = match self.joiner.client_of(login)? {
            Joined::To(client, reason) => {
                let caller = facts.process(client.process)?;
                self.graph.hop(&caller, &client, login, reason)?;
                self.pending.push_back(Task::Causes { of: caller, until: client.event });
                return Ok(());
            }
            Joined::OneOf(clients) => {
                format!(
                    "{subject} is not followed, since it cannot be told from others. It may have come from {}.",
                    self.graph.name_all(clients.iter().map(|it| it.record))?
                )
            }
            Joined::Nothing => match &self.joiner.routes.owners_of(address, &login.node)[..] {
                [] => format!(
                    "{subject} came from no host that the case knows by that address. If it is one, say so with --address."
                ),
                owners => format!(
                    "{subject} fits no recorded connection of {}. Its rules may not record them, or --clock-skew may be too small.",
                    list(owners, 3)
                ),
            },
        };
        self.graph.trace.leave_open(text);
        Ok(())
    }

    fn find_inputs(&mut self, process: &Process, until: i64) -> Result<()> {
        let facts = self.graph.facts;
        for used in facts.uses_by(process, until)?.iter().filter(|used| is_input(process, used)) {
            if let Some(change) =
                facts.change_before(used)?.filter(|it| it.process != process.id && self.graph.has_room())
            {
                let writer = facts.process(change.process)?;
                if is_package_manager(&writer) {
                    let (path, record) = (&change.path, self.graph.name_all([change.record])?);
                    let text = format!(
                        "A package manager installed {path} ({record}). If you doubt that package, trace that record."
                    );
                    self.graph.trace.leave_open(text);
                    continue;
                }
                self.graph.handover(&writer, &change, process, used)?;
                self.pending.push_back(Task::Causes { of: writer, until: change.event });
            }
        }
        Ok(())
    }

    fn find_children(&mut self, process: &Process, since: i64) -> Result<()> {
        for child in self.graph.facts.children(process, since, self.graph.max_steps)? {
            // Whoever restarts sshd is not behind every later login.
            if child.session.zip(process.session).is_none_or(|(one, other)| one == other) && self.graph.has_room() {
                self.graph.descent(process, &child)?;
                self.pending.push_back(Task::Effects { of: child, since: 0 });
            }
        }
        Ok(())
    }

    fn find_changes(&mut self, process: &Process, since: i64) -> Result<()> {
        let facts = self.graph.facts;
        let changes = facts.changes_by(process, since, MAX_EACH + 1)?;
        self.graph.note_if_cut(changes.len(), process, "changed more files")?;
        for change in changes.iter().take(MAX_EACH) {
            if !self.graph.has_room() {
                break;
            }
            self.graph.change(process, change)?;
            let leaves_content = change.leaves_content() && !change.is_guess && !is_package_manager(process);
            let uses = if leaves_content { facts.uses_after(change, MAX_EACH + 1)? } else { Vec::new() };
            self.graph.note_if_cut(uses.len(), process, "changed a file that had more uses")?;
            for used in uses.iter().take(MAX_EACH).filter(|used| used.process != process.id) {
                let user = facts.process(used.process)?;
                if is_input(&user, used) && self.graph.has_room() {
                    self.graph.handover(process, change, &user, used)?;
                    self.pending.push_back(Task::Effects { of: user, since: used.event });
                }
            }
        }
        Ok(())
    }

    fn find_connections(&mut self, process: &Process, since: i64) -> Result<()> {
        let facts = self.graph.facts;
        let (clients, connects) = (facts.clients_of(process, since)?, facts.connects_of(process, since, MAX_EACH + 1)?);
        self.graph.note_if_cut(connects.len(), process, "made more connections")?;
        for connect in connects.iter().take(MAX_EACH) {
            let address = custos_audit_log::logins::usual_address(&connect.address);
            if clients.iter().all(|it| (&it.address, it.port) != (&address, connect.port)) && self.graph.has_room() {
                self.graph.connection(process, connect)?;
            }
        }
        for client in &clients {
            if !self.graph.has_room() {
                break;
            }
            self.graph.connection(process, &client.into())?;
            match self.joiner.login_of(client)? {
                Joined::To(login, reason) => {
                    self.graph.hop(process, client, &login, reason)?;
                    self.pending.push_back(Task::Session(login));
                }
                Joined::OneOf(logins) => {
                    let own = self.graph.name_all([client.record])?;
                    let choices = self.graph.name_all(logins.iter().map(|it| it.record))?;
                    self.graph.trace.leave_open(format!(
                        "The connection at {own} is not followed, since it cannot be told from others. Its login may be {choices}."
                    ));
                }
                Joined::Nothing => {}
            }
        }
        Ok(())
    }
}

/// Every program reads files such as /etc/passwd, which tie it to nobody. It was told to read those on its command line.
fn is_input(process: &Process, used: &Touch) -> bool {
    let name = used.path.rsplit('/').next().unwrap_or_default();
    let names_it = |command: &String| command.split([' ', '/', '=', '<']).any(|word| word == name);
    used.action != "read" || process.command.as_ref().is_some_and(names_it)
}

/// Whoever upgrades a host is not behind all that its programs do afterwards.
fn is_package_manager(process: &Process) -> bool {
    let Some(name) = process.exe.as_deref().and_then(|exe| program(exe.as_bytes())) else { return false };
    // dnf and yum are scripts.
    let script = process.command.as_deref().filter(|_| name.contains("python")).and_then(|it| it.split(' ').nth(1));
    PACKAGE_MANAGERS.contains(&script.and_then(|script| program(script.as_bytes())).unwrap_or(name))
}
