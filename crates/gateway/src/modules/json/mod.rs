//! Any API that speaks JSON. The settings say which fields of which routes become rows.

mod routes;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use custos_host::cli::text;
use custos_invariants::{Ledger, Rows, Stage};
use hyper::HeaderMap;
use hyper::http::{request, response};
pub(crate) use routes::RouteTable;
use routes::{Route, Seen};
use serde_json::Value;

use super::paths::segments;
use super::{Answer, MAX_BYTES_OF_ROWS, Module, Need, Refusal, Watch};

/// It is sealed as one record.
const MAX_SQL_BYTES: usize = 128 << 10;
/// What a row counts beside its values.
const ROW_BYTES: usize = 64;
const MAX_ROUTES: usize = 1024;
/// Parsed, JSON takes many times its size.
const MAX_BODY_BYTES: usize = 8 << 20;

pub(crate) struct Json {
    sql: String,
    routes: Vec<Arc<Route>>,
}

struct Exchange {
    routes: Vec<Arc<Route>>,
    path: Vec<String>,
    headers: HeaderMap,
    request: Value,
}

impl Json {
    pub(crate) fn new(file: &Path, routes: Vec<RouteTable>) -> Result<Self> {
        let sql = text::read(file)?;
        ensure!(sql.len() <= MAX_SQL_BYTES, "{} is over 128 KiB", file.display());
        let tables = Ledger::try_out(&custos_invariants::Module::Json { sql: sql.clone() });
        let tables = tables.with_context(|| format!("cannot use {}", file.display()))?;
        ensure!((1..=MAX_ROUTES).contains(&routes.len()), "the module json needs from 1 to {MAX_ROUTES} [[routes]]");
        let route = |(route, number): (RouteTable, u32)| {
            route.into_route(&tables).map(Arc::new).with_context(|| format!("route {number}"))
        };
        Ok(Self { sql, routes: routes.into_iter().zip(1..).map(route).collect::<Result<_>>()? })
    }
}

impl Module for Json {
    fn definition(&self) -> custos_invariants::Module {
        custos_invariants::Module::Json { sql: self.sql.clone() }
    }

    fn watch(&self, request: &request::Parts) -> Result<Option<Box<dyn Watch>>, Refusal> {
        let path = segments(request.uri.path())?;
        let routes = Vec::from_iter(self.routes.iter().filter(|route| route.fits(&request.method, &path)).cloned());
        let exchange = |routes| Exchange { routes, path, headers: request.headers.clone(), request: Value::Null };
        Ok((!routes.is_empty()).then(|| Box::new(exchange(routes)) as Box<dyn Watch>))
    }
}

impl Exchange {
    fn rows(&self, stage: Stage, response: &Value) -> Result<Rows, Refusal> {
        let seen = Seen { path: &self.path, headers: &self.headers, request: &self.request, response };
        let (mut rows, mut bytes) = (Rows::new(), 0);
        for route in self.routes.iter().filter(|route| route.stage == stage) {
            for row in route.rows(&seen) {
                bytes += ROW_BYTES + row.values().map(|value| value.to_string().len()).sum::<usize>();
                if bytes > MAX_BYTES_OF_ROWS {
                    return Err(Refusal::too_many_rows());
                }
                rows.entry(route.table.clone()).or_default().push(row);
            }
        }
        Ok(rows)
    }

    fn reads(&self, body: Stage) -> bool {
        self.routes.iter().any(|route| route.reads(body))
    }
}

impl Watch for Exchange {
    fn on_request(&mut self, body: &[u8], is_whole: bool) -> Result<Option<Rows>, Refusal> {
        if self.reads(Stage::Request) {
            if !is_whole && body.len() <= MAX_BODY_BYTES {
                return Ok(None);
            }
            self.request = parse(body)
                .ok_or_else(|| Refusal::of_request("the body must be JSON of at most 8 MiB, not compressed"))?;
        }
        self.rows(Stage::Request, &Value::Null).map(Some)
    }

    fn allows_redirect(&self) -> bool {
        !self.reads(Stage::Response)
    }

    fn need(&self, response: &response::Parts) -> Need {
        if response.status.is_success() && self.reads(Stage::Response) { Need::Whole } else { Need::Nothing }
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        let body = parse(answer.body)
            .ok_or_else(|| Refusal::of_response("the service's answer is no JSON of at most 8 MiB"))?;
        if answer.head.status.is_success() { self.rows(Stage::Response, &body) } else { Ok(Rows::new()) }
    }
}

fn parse(body: &[u8]) -> Option<Value> {
    match body.len() {
        0 => Some(Value::Null),
        1..=MAX_BODY_BYTES => serde_json::from_slice(body).ok(),
        _ => None,
    }
}
