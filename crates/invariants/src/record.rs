//! What a gateway seals: one JSON object on a line. `docs/gateway.md` describes the fields.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

const VERSION: u32 = 1;

pub type Row = Map<String, Value>;
/// By table.
pub type Rows = BTreeMap<String, Vec<Row>>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Record {
    Start {
        module: Module,
    },
    Rows {
        /// Random. A request and its response have the same.
        exchange: u64,
        /// The last record that was committed when the request came.
        began: u64,
        stage: Stage,
        /// The SHA-256 of the client's certificate.
        #[serde(skip_serializing_if = "Option::is_none")]
        client: Option<String>,
        rows: Rows,
    },
    Check {
        /// Every request that is still under way began at this record or later.
        horizon: u64,
        /// Again, for whoever lacks the start.
        #[serde(skip_serializing_if = "Option::is_none")]
        module: Option<Module>,
    },
    /// Requests have passed unsealed.
    Gap {
        requests: u64,
    },
    /// What the gateway itself has found. Nothing rests on it.
    Violations {
        count: u64,
        first: Vec<Violation>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Request,
    Response,
}

/// A module that is built in is only named, so a provider cannot weaken it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Module {
    Git,
    Webdav,
    Json { sql: String },
}

impl Module {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Git => "git",
            Self::Webdav => "webdav",
            Self::Json { .. } => "json",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Violation {
    pub invariant: String,
    /// Where it shows.
    pub record: u64,
    /// The earlier records that this one contradicts.
    pub evidence: Vec<u64>,
    pub details: Row,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

impl Record {
    /// With its newline.
    pub fn encode(&self) -> Result<String> {
        Ok(serde_json::to_string(&Versioned { version: VERSION, record: self })? + "\n")
    }

    pub fn decode(line: &[u8]) -> Result<Self> {
        let Versioned { version, record } = serde_json::from_slice(line)?;
        ensure!(version == VERSION, "it has version {version}; upgrade Custos");
        Ok(record)
    }
}
