//! `/metrics` and `/health`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use custos_host::monitoring::http::Monitored;
use custos_host::monitoring::metrics::Exposition;

use crate::proxy::Proxy;
use crate::sealing::{LACKS_RECORDS, Sealer, Status};

pub(crate) struct Monitor(pub(crate) Arc<Proxy>);

impl Monitored for Monitor {
    fn metrics(&self) -> Result<String> {
        let Proxy { sealer, requests, refusals, .. } = &*self.0;
        let (status, mut metrics) =
            (sealer.as_ref().map(Sealer::status).unwrap_or_default(), Exposition::new("custos_gateway"));
        for (name, help, value) in [
            ("requests", "Requests of clients", requests.load(Ordering::Relaxed)),
            ("refusals", "Requests that the gateway answered itself, with an error", refusals.load(Ordering::Relaxed)),
            ("unsealed_requests", "Requests that passed while the node was down", status.unsealed_requests),
            ("commits", "Commits that the node has made for the gateway", status.commits),
            ("violations", "Violations that the working database knows of", status.findings.violations),
        ] {
            metrics.counter(name, help, [("", value)]);
        }
        let is_sealing = sealer.is_some() && status.node_trouble.is_none();
        metrics.gauge("sealing", "1 while the node commits the gateway's records", [("", is_sealing.into())]);
        metrics.gauge("last_record", "The last record that is committed", [("", status.coverage.last)]);
        metrics.gauge("checked_record", "The last record that is checked", [("", status.coverage.checked)]);
        metrics.finish()
    }

    fn troubles(&self) -> Result<Vec<String>> {
        let Some(Status { node_trouble, coverage, findings, .. }) = self.0.sealer.as_ref().map(Sealer::status) else {
            return Ok(vec!["the module is \"none\", so nothing is sealed".into()]);
        };
        let troubles = [
            node_trouble,
            findings.lacks_records.then(|| LACKS_RECORDS.into()),
            coverage
                .blind_since
                .map(|since| format!("nothing is judged until the requests before record {since} are over, which after a start takes as long as `settle`")),
        ];
        Ok(troubles.into_iter().flatten().collect())
    }
}
