//! What commands and monitors ask of the running collector.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, ensure};
use askama::Template;
use custos_evidence::delegation::NamePattern;
use custos_host::cli::terminal;
use custos_host::monitoring::http::Monitored;
use custos_host::os::control::Connection;
use custos_report::{MAX_SILENCES, Parting, Silence};
use serde_json::json;

use crate::collector::metrics;
use crate::collector::running::RunningCollector;
use crate::commands::watching::{alerts, report};
use crate::folder::ControlRequest;
use crate::history;
use crate::page::{self, NodePage, Overview};

const UNSAVED: &str = "it holds for now, but is lost if the collector stops before it can save";

pub(crate) fn obey(collector: &RunningCollector, request: ControlRequest, connection: &mut Connection) -> Result<()> {
    let (dir, notices) = (&collector.folder.0, &collector.delivery.notices);
    match request {
        ControlRequest::ReloadRoster => {
            collector.net.announce(collector.folder.roster()?);
            connection.reply(&())
        }
        ControlRequest::Report { node } => {
            node.iter().try_for_each(|name| collector.wake(name))?;
            let mut report = collector
                .with_report(move |report, fleet, now| report::compile(report, fleet, node.as_ref(), now))??;
            report.look_closer(&collector.roster()?.fleet, &collector.history)?;
            connection.reply(&report)
        }
        ControlRequest::Alerts { all } => {
            let alerts = collector.with_report(move |report, _, _| alerts::compile(report.alerts(), all))?;
            connection.reply(&alerts)
        }
        ControlRequest::Acknowledge { ids, by, reason } => {
            let unknown = |id| anyhow!("there is no alert {id}, so none was acknowledged");
            // Ids begin anew if the report is lost, so the record says what each one was.
            let describe = |&id: &u64| {
                let alert = collector.with_report(move |report, _, _| report.alerts().get(id).cloned())?;
                let alert = alert.ok_or_else(|| unknown(id))?;
                Ok(json!({"id": id, "kind": alert.kind, "node": alert.node.name}))
            };
            history::record(
                dir,
                "ack",
                &by,
                json!({"alerts": ids.iter().map(describe).collect::<Result<Vec<_>>>()?, "reason": reason}),
            )?;
            collector.with_report(move |report, _, now| report.acknowledge(&ids, now.wall))?.map_err(unknown)?;
            connection.reply(&collector.save_alerts().context(UNSAVED)?)
        }
        ControlRequest::Silence(silence) => {
            let roster = collector.roster()?;
            if let Some(name) = silence.node.as_ref().and_then(NamePattern::as_name) {
                ensure!(collector.folder.has_known(&name, &roster.fleet)?, "the roster has no node {name}");
            }
            history::record(dir, "silence", &silence.by, describe_silence(&silence))?;
            let id = notices
                .lock()
                .add_silence(silence)
                .with_context(|| format!("there are {MAX_SILENCES} silences already; lift some"))?;
            connection.reply(&collector.save_alerts().context(UNSAVED).map(|()| id)?)
        }
        ControlRequest::LiftSilence { id, by } => {
            let described =
                notices.lock().silences().find(|(other, _)| *other == id).map(|(_, it)| describe_silence(it));
            history::record(dir, "lift", &by, described.with_context(|| format!("there is no silence {id}"))?)?;
            ensure!(notices.lock().lift_silence(id).is_some(), "silence {id} has just ended by itself");
            connection.reply(&collector.save_alerts().context(UNSAVED)?)
        }
        ControlRequest::IssueToken(grant) => {
            let issued = collector.admission.lock().issue(grant, None)?;
            connection.reply(&issued)
        }
        ControlRequest::IssueTokenFor { grant, reason } => {
            let issued = collector.admission.lock().issue(grant, reason.as_deref())?;
            connection.reply(&issued)
        }
        ControlRequest::CloseHosts { hosts, by, reason } => {
            let partings = Vec::from_iter(hosts.into_iter().map(|host| (host, Parting::Revoked)));
            collector.admission.lock().close(&partings, &by, reason.as_deref())?;
            connection.reply(&())
        }
        ControlRequest::BlocksOlderThan(cutoff) => connection.reply(&collector.count_blocks_older_than(cutoff)?),
        ControlRequest::Reload => connection.reply(&collector.reload()?),
        ControlRequest::TestNotice { destination } => connection.reply(&collector.delivery.send_test(&destination)?),
        ControlRequest::WithdrawToken { id, by } => {
            collector.admission.lock().withdraw(id, &by)?;
            connection.reply(&())
        }
        ControlRequest::Tokens => {
            let grants = collector.admission.lock().grants();
            connection.reply(&grants)
        }
        ControlRequest::Readiness => connection.reply(&collector.machine.call(|machine, _| machine.readiness())?),
        ControlRequest::Silences => {
            let silences: Vec<_> = notices.lock().silences().map(|(id, silence)| (id, silence.clone())).collect();
            connection.reply(&silences)
        }
    }
}

fn describe_silence(Silence { node, kind, until, reason, .. }: &Silence) -> serde_json::Value {
    json!({"node": node, "kind": kind, "until": terminal::time(*until), "reason": reason})
}

pub(crate) struct Monitor(pub(crate) Arc<RunningCollector>);

impl Monitored for Monitor {
    fn metrics(&self) -> Result<String> {
        let can_save = self.0.can_save.load(Ordering::Relaxed);
        let delivery = Arc::clone(&self.0.delivery);
        let traffic = self.0.net.bytes_sent_and_received();
        self.0
            .with_report(move |report, fleet, now| metrics::render(report, &delivery, fleet, now, can_save, traffic))?
    }

    fn page(&self, query: &str) -> Option<Result<String>> {
        if let Some((_, name)) = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "node") {
            let name = name.parse().ok()?;
            let woken = self.0.wake(&name);
            let page = woken.and_then(|()| {
                self.0.with_report(move |report, fleet, now| NodePage::gather(&name, report, fleet, now))
            });
            let page = page.transpose()?;
            return Some(page.and_then(|page| Ok(page.render()?)));
        }
        let overview = self.0.with_report(Overview::gather);
        Some(overview.and_then(|overview| Ok(page::render(&overview, query)?)))
    }

    /// The collector's own. Alerts are the fleet's.
    fn troubles(&self) -> Result<Vec<String>> {
        let troubles = [
            (!self.0.can_save.load(Ordering::Relaxed), "cannot save the report"),
            (!self.0.net.is_enrolled(), "revoked"),
        ];
        let failing = self.0.delivery.failing.lock().clone().into_iter().map(|name| format!("cannot notify {name}"));
        Ok(troubles.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()).chain(failing).collect())
    }
}
