//! The node's Prometheus metrics and its health, both made from its status.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use custos_host::monitoring::http::Monitored;
use custos_host::monitoring::metrics::Exposition;
use custos_protocol::coverage::SourceFault;
use custos_sources::Input;

use crate::driver::running::RunningNode;
use crate::ingest::source_worker::InputStatus;
use crate::ingest::sources::Sources;
use crate::status;

pub(crate) struct Monitor {
    pub(crate) node: Arc<RunningNode>,
    pub(crate) sources: Arc<Sources>,
}

impl Monitored for Monitor {
    fn metrics(&self) -> Result<String> {
        let (status, mut out) = (status::gather(&self.node, &self.sources)?, Exposition::new("custos_node"));
        for (name, help, value) in [
            ("enrolled", "1 while the roster lists this node.", u64::from(status.enrolled)),
            ("roster_version", "The version of the roster in use, or 0.", status.roster_version.unwrap_or(0)),
            ("committing", "1 unless commits are failing.", u64::from(status.commit_error.is_none())),
            ("keeping_replicas", "1 unless writes of replicas are failing.", u64::from(status.replica_error.is_none())),
            ("declined_origins", "Peers whose blocks it has no room for.", status.declined.len() as u64),
            ("pending_records", "Records that are taken and not yet committed.", status.pending_records),
            ("unreplicated_blocks", "Committed blocks with fewer than r receipts.", status.unreplicated_blocks),
            ("log_bytes", "The size of its own blocks on disk.", status.log_bytes),
            ("replica_bytes", "The size of its peers' blocks on disk.", status.replica_bytes),
        ] {
            out.gauge(name, help, [("", value)]);
        }
        for (name, help, value) in [
            ("blocks", "Committed blocks of this generation.", status.blocks),
            ("audits_answered", "Audits of this node.", status.audits_answered),
            ("audits_made", "Audits by this node.", status.audits_made),
            ("audits_unanswered", "Audits by this node that got no answer.", status.audits_unanswered),
            ("sent_bytes", "Bytes sent to other members.", status.bytes_sent),
            ("received_bytes", "Bytes received from other members.", status.bytes_received),
        ] {
            out.counter(name, help, [("", value)]);
        }
        let since = status.seconds_since_collector_contact.map(|seconds| ("", seconds));
        out.gauge(
            "collector_contact_age_seconds",
            "Since a collector last took its notes. Absent until one has.",
            since,
        );
        status.protection.iter().for_each(|protection| protection.expose(&mut out));
        let by_source = |value: fn(&InputStatus) -> u64| {
            let mut sums = BTreeMap::<_, u64>::new();
            status.inputs.iter().for_each(|input| *sums.entry(input.source.as_str()).or_default() += value(input));
            sums
        };
        out.labelled_by("source");
        out.counter(
            "records",
            "Committed records.",
            status.sources.iter().map(|(name, records)| (name.as_str(), *records)),
        );
        out.counter("drops", "Times that records were lost before they were sealed.", by_source(|input| input.drops));
        out.gauge("failing_inputs", "Inputs that have trouble.", by_source(|input| u64::from(input.error.is_some())));
        out.finish()
    }

    fn troubles(&self) -> Result<Vec<String>> {
        let status = status::gather(&self.node, &self.sources)?;
        let reads_audit =
            status.inputs.iter().any(|input| input.reads == Input::Auditd.to_string() && input.error.is_none());
        let kernel = reads_audit.then(|| status::coverage::look_at_auditing(self.sources.spool()).0).flatten();
        let own = [
            (kernel == Some(SourceFault::AuditingOff)).then(|| "the kernel's auditing is off".into()),
            (kernel == Some(SourceFault::PluginStarved)).then(|| "auditd passes the plugin no records".into()),
            status::describe_declined(&status),
            status.protection.and_then(|it| it.adaptive?.error).map(|error| format!("adaptive auditing: {error}")),
            status.cut_off.then(|| status::CUT_OFF.into()),
            (!status.enrolled).then(|| "not enrolled".into()),
            status.commit_error.map(|error| format!("cannot commit: {error}")),
            status.replica_error.map(|error| format!("cannot keep replicas: {error}")),
        ];
        let inputs = status.inputs.into_iter().filter_map(|input| Some(format!("{}: {}", input.source, input.error?)));
        Ok(own.into_iter().flatten().chain(inputs).collect())
    }
}
