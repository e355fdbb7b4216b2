//! What a destination is told, as the JSON of Custos and as Alertmanager's.

use std::time::Duration;

use custos_evidence::Digest;
use custos_host::cli::terminal::time;
use custos_report::{Alert, AlertState};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::commands::watching::alerts::AlertJson;

/// Alertmanager ends an alert at the time that it was given. So one does not end merely because the collector is down.
const OPEN_ALERT_LASTS: Duration = Duration::from_secs(30 * 86_400);
const TEST_LASTS: Duration = Duration::from_secs(300);

/// `docs/operations.md` describes the fields.
pub(crate) struct Notice {
    pub(crate) json: Value,
    lasts: Duration,
}

#[derive(Serialize)]
struct Line {
    version: Option<Value>,
    fleet: Option<Value>,
    text: Option<Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Notice {
    pub(crate) fn of(alert: &Alert, fleet: &Digest) -> Self {
        let mut json = json!(AlertJson::from(alert.clone()));
        json["version"] = json!(1);
        json["fleet"] = json!(fleet);
        json["text"] = json!(format!("Custos {}", headline(alert)));
        Self { json, lasts: OPEN_ALERT_LASTS }
    }

    /// It has every field, so that it passes the same filters and templates.
    pub(crate) fn test(fleet: &Digest) -> Self {
        let detail = "this is a test, and nothing is wrong";
        let json = json!({
            "version": 1, "fleet": fleet, "text": format!("Custos test notice: {detail}"), "id": 0, "kind": "test",
            "severity": "info", "node": "collector", "generation": 1, "state": "open", "blocks": [], "detail": detail,
            "reporters": [], "raised": time(custos_host::now()), "closed": null,
        });
        Self { json, lasts: TEST_LASTS }
    }

    /// It begins with the version, the fleet and the text, which a syslog that cuts long messages then keeps.
    pub(crate) fn line(&self) -> String {
        let mut rest = self.json.as_object().cloned().unwrap_or_default();
        let [version, fleet, text] = ["version", "fleet", "text"].map(|key| rest.remove(key));
        serde_json::to_string(&Line { version, fleet, text, rest }).unwrap_or_default()
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.json["closed"].is_null()
    }

    /// One element of what `POST /api/v2/alerts` takes. The labels are the same when it ends, so that it ends that alert.
    pub(crate) fn for_alertmanager(&self) -> Value {
        let json = &self.json;
        let ends =
            if self.is_raised() { json!(time(custos_host::now().plus(self.lasts))) } else { json["closed"].clone() };
        json!({
            "labels": {
                "alertname": format!("custos-{}", json["kind"].as_str().unwrap_or_default()),
                "kind": json["kind"], "severity": json["severity"], "node": json["node"], "fleet": json["fleet"],
                "generation": json["generation"].to_string(), "id": json["id"].to_string(),
            },
            "annotations": {"summary": json["text"], "description": json["detail"]},
            "startsAt": json["raised"],
            "endsAt": ends,
        })
    }
}

pub(crate) fn headline(alert: &Alert) -> String {
    let news = match alert.state {
        AlertState::Open => &alert.detail,
        AlertState::Resolved(_) => "resolved",
        AlertState::Acknowledged(_) => "acknowledged",
    };
    format!("alert {}, {} on {}: {news}", alert.id, alert.kind.name(), alert.node)
}
