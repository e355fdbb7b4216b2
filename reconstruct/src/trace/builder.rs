//! A trace in the making: each kind of step, and each kind of link.

use anyhow::Result;
use custos_host::cli::terminal::list;

use super::facts::{Client, Connect, Facts, Login, Process, Touch};
use super::graph::{Key, Link, Step, Trace};
use super::steps;

/// Of one process's changed files, of its connections, and of those who use one file.
pub(super) const MAX_EACH: usize = 30;
pub(crate) const RAN: &str = "ran the file of";
const BY_PATH: &str = "the last recorded change to that path";

pub(super) struct Builder<'a> {
    pub(super) facts: Facts<'a>,
    pub(super) trace: Trace,
    pub(super) max_steps: usize,
}

impl Builder<'_> {
    pub(super) fn has_room(&mut self) -> bool {
        let has_room = self.trace.steps.len() < self.max_steps;
        if !has_room {
            self.trace.leave_open(format!("There may be more than these {} steps. Raise --max-steps.", self.max_steps));
        }
        has_room
    }

    pub(super) fn note_if_cut(&mut self, found: usize, process: &Process, what: &str) -> Result<()> {
        if found > MAX_EACH {
            let text = format!(
                "The process at {} {what} than the {MAX_EACH} here. `query` lists all.",
                self.name_all([process.record])?
            );
            self.trace.leave_open(text);
        }
        Ok(())
    }

    pub(super) fn name_all(&self, records: impl IntoIterator<Item = i64>) -> Result<String> {
        let names = records.into_iter().map(|record| self.facts.cite(record).map(|it| format!("{} {it}", it.node)));
        Ok(list(names.collect::<Result<Vec<_>>>()?, 8))
    }

    fn step(&mut self, key: Key, make: impl FnOnce(Facts<'_>) -> Result<Step>) -> Result<usize> {
        match self.trace.place_of(&key) {
            Some(place) => Ok(place),
            None => Ok(self.trace.add(key, make(self.facts)?)),
        }
    }

    pub(super) fn process(&mut self, process: &Process) -> Result<usize> {
        self.step(Key::Process(process.id), |facts| steps::of_process(facts, process))
    }

    fn login(&mut self, login: &Login) -> Result<usize> {
        self.step(Key::Login(login.record), |facts| steps::of_login(facts, login))
    }

    /// Links a step to the process behind it.
    fn act(&mut self, process: &Process, effect: usize, relation: &'static str) -> Result<usize> {
        let cause = self.process(process)?;
        self.trace.link(cause, effect, Link::recorded(relation));
        Ok(effect)
    }

    pub(super) fn descent(&mut self, parent: &Process, child: &Process) -> Result<usize> {
        let effect = self.process(child)?;
        self.act(parent, effect, if parent.pid == child.pid { "in the same process as" } else { "started by" })
    }

    pub(super) fn change(&mut self, process: &Process, change: &Touch) -> Result<usize> {
        let effect =
            self.step(Key::File(change.event, change.path.clone()), |facts| steps::of_change(facts, change))?;
        self.act(process, effect, "done by")
    }

    pub(super) fn connection(&mut self, process: &Process, connect: &Connect) -> Result<usize> {
        let effect = self.step(Key::Connection(connect.event), |facts| steps::of_connection(facts, connect))?;
        self.act(process, effect, "done by")
    }

    pub(super) fn membership(&mut self, login: &Login, process: &Process) -> Result<()> {
        let (cause, effect) = (self.login(login)?, self.process(process)?);
        self.trace.link(cause, effect, Link::recorded("in the session of"));
        Ok(())
    }

    pub(super) fn hop(&mut self, caller: &Process, client: &Client, login: &Login, reason: String) -> Result<()> {
        let (cause, effect) = (self.connection(caller, &client.into())?, self.login(login)?);
        self.trace.link(cause, effect, Link::inferred("came through", reason));
        Ok(())
    }

    pub(super) fn handover(&mut self, writer: &Process, change: &Touch, user: &Process, used: &Touch) -> Result<()> {
        let (cause, effect, record) =
            (self.change(writer, change)?, self.process(user)?, self.facts.cite(used.record)?);
        let relation = match used.action.as_str() {
            "execute" => RAN,
            "rename-from" => "moved the file of",
            _ => "read the file of",
        };
        self.trace.link(cause, effect, Link::inferred(relation, BY_PATH));
        let records = &mut self.trace.steps[effect].records;
        if records.iter().all(|cited| cited.id != record.id) {
            records.push(record);
        }
        Ok(())
    }
}

impl From<&Client> for Connect {
    fn from(client: &Client) -> Self {
        let Client { event, record, micros, port, .. } = *client;
        Self { event, record, micros, address: client.address.clone(), port }
    }
}
