//! `[[routes]]`: which requests give rows of a table, and where each column's value comes from.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use custos_invariants::{Row, Stage};
use hyper::header::HeaderName;
use hyper::{HeaderMap, Method};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value;

/// The gateway fills these in.
const OWN_COLUMNS: [&str; 4] = ["time", "began", "exchange", "client"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RouteTable {
    method: String,
    path: String,
    table: String,
    stage: Option<String>,
    each: Option<String>,
    #[serde(default)]
    columns: BTreeMap<String, Value>,
}

pub(super) struct Route {
    method: Method,
    /// `None` stands for any name.
    path: Vec<Option<String>>,
    pub(super) table: String,
    pub(super) stage: Stage,
    each: Option<Field>,
    columns: Vec<(String, Field)>,
}

enum Field {
    Constant(Value),
    /// With a JSON pointer.
    Body(Stage, String),
    Item(String),
    Path(usize),
    Header(HeaderName),
    Hashed(Box<Field>),
}

pub(super) struct Seen<'a> {
    pub(super) path: &'a [String],
    pub(super) headers: &'a HeaderMap,
    pub(super) request: &'a Value,
    pub(super) response: &'a Value,
}

impl RouteTable {
    /// `tables` has the schema's columns.
    pub(super) fn into_route(self, tables: &BTreeMap<String, Vec<String>>) -> Result<Route> {
        let table = self.table.trim();
        let known = tables.get(table).with_context(|| format!("the SQL has no table {table:?}"))?;
        let names = Vec::from_iter(self.path.trim().split('/').filter(|name| !name.is_empty()));
        let stage = match self.stage.as_deref().unwrap_or("response").trim().to_lowercase().as_str() {
            "request" => Stage::Request,
            "response" => Stage::Response,
            other => bail!("`stage` is \"request\" or \"response\", not {other:?}"),
        };
        let column = |(name, typed): (String, Value)| {
            ensure!(known.contains(&name), "the table {table} has no column {name:?}");
            ensure!(!OWN_COLUMNS.contains(&name.as_str()), "the gateway fills in {name:?} itself; remove it");
            let field = match typed {
                Value::String(typed) => Field::parse(&typed, &names).with_context(|| format!("the column {name}"))?,
                constant => Field::Constant(constant),
            };
            ensure!(self.each.is_some() || !matches!(field.source(), Field::Item(_)), "the column {name} needs `each`");
            Ok((name, field))
        };
        let route = Route {
            method: self.method.trim().to_uppercase().parse().context("`method` is one such as \"POST\"")?,
            path: names.iter().map(|name| (!name.starts_with('{')).then(|| name.to_string())).collect(),
            table: table.into(),
            stage,
            each: self.each.as_deref().map(|each| Field::parse(each, &names)).transpose().context("`each`")?,
            columns: self.columns.into_iter().map(column).collect::<Result<_>>()?,
        };
        ensure!(
            stage == Stage::Response || !route.reads(Stage::Response),
            "at the stage \"request\" there is no response yet"
        );
        Ok(route)
    }
}

impl Route {
    pub(super) fn fits(&self, method: &Method, path: &[String]) -> bool {
        let fits = |(wanted, name): (&Option<String>, &String)| wanted.as_ref().is_none_or(|wanted| wanted == name);
        self.method == method && self.path.len() == path.len() && self.path.iter().zip(path).all(fits)
    }

    pub(super) fn reads(&self, body: Stage) -> bool {
        let mut fields = self.each.iter().chain(self.columns.iter().map(|(_, field)| field));
        fields.any(|field| matches!(field.source(), Field::Body(stage, _) if *stage == body))
    }

    pub(super) fn rows(&self, seen: &Seen<'_>) -> impl Iterator<Item = Row> {
        let items = match self.each.as_ref().map(|each| each.value(seen, &Value::Null)) {
            None => vec![Value::Null],
            Some(Value::Array(items)) => items,
            Some(Value::Null) => Vec::new(),
            Some(single) => vec![single],
        };
        let row =
            |item: Value| self.columns.iter().map(|(name, field)| (name.clone(), field.value(seen, &item))).collect();
        items.into_iter().map(row)
    }
}

impl Field {
    /// `path` has the names of the route's path, as they are typed.
    fn parse(typed: &str, path: &[&str]) -> Result<Self> {
        if let Some(inner) = typed.trim().strip_prefix("sha256 ") {
            return Ok(Self::Hashed(Self::parse(inner, path)?.into()));
        }
        let (source, rest) = typed.trim().split_once(':').unwrap_or_default();
        let pointer = || {
            ensure!(
                rest.is_empty() || rest.starts_with('/'),
                "a JSON pointer begins with a slash, as in \"{source}:/{rest}\""
            );
            Ok(rest.to_owned())
        };
        Ok(match source.to_lowercase().as_str() {
            "request" => Self::Body(Stage::Request, pointer()?),
            "response" => Self::Body(Stage::Response, pointer()?),
            "item" => Self::Item(pointer()?),
            "path" => {
                let place = path.iter().position(|name| *name == format!("{{{rest}}}"));
                Self::Path(place.with_context(|| format!("the path has no {{{rest}}}"))?)
            }
            "header" => Self::Header(rest.trim().parse().context("that is no header's name")?),
            "text" => Self::Constant(rest.into()),
            _ => bail!("{typed:?} must begin with request:, response:, item:, path:, header: or text:"),
        })
    }

    fn source(&self) -> &Self {
        if let Self::Hashed(inner) = self { inner.source() } else { self }
    }

    fn value(&self, seen: &Seen<'_>, item: &Value) -> Value {
        let at = |document: &Value, pointer: &str| document.pointer(pointer).cloned().unwrap_or_default();
        match self {
            Self::Constant(value) => value.clone(),
            Self::Body(Stage::Request, pointer) => at(seen.request, pointer),
            Self::Body(Stage::Response, pointer) => at(seen.response, pointer),
            Self::Item(pointer) => at(item, pointer),
            Self::Path(place) => seen.path.get(*place).cloned().into(),
            Self::Header(name) => seen.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes())).into(),
            Self::Hashed(inner) => match inner.value(seen, item) {
                Value::Null => Value::Null,
                Value::String(text) => hex::encode(digest(&SHA256, text.as_bytes())).into(),
                other => hex::encode(digest(&SHA256, other.to_string().as_bytes())).into(),
            },
        }
    }
}
