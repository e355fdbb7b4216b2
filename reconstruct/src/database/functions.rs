//! The functions that SQL can call, beside SQLite's own.

use anyhow::Result;
use custos_audit_log::{calls, program};
use custos_evidence::Timestamp;
use custos_host::cli::when::precise;
use parking_lot::Mutex;
use regex::bytes::Regex;
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::ValueRef;

use super::fields;
use crate::matcher::Matcher;

pub(super) fn teach(database: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    database.create_scalar_function("regexp", 2, flags, |call| {
        let compile = |pattern: ValueRef<'_>| -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            Ok(Regex::new(pattern.as_str()?)?)
        };
        let pattern = call.get_or_create_aux(0, compile)?;
        Ok(match call.get_raw(1) {
            ValueRef::Null => None,
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(pattern.is_match(bytes)),
            ValueRef::Integer(number) => Some(pattern.is_match(number.to_string().as_bytes())),
            ValueRef::Real(number) => Some(pattern.is_match(number.to_string().as_bytes())),
        })
    })?;
    database.create_scalar_function("mentions", 2, flags, |call| {
        let compile = |text: ValueRef<'_>| -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            Ok(Matcher::new(text.as_str()?, false)?)
        };
        let matcher = call.get_or_create_aux(1, compile)?;
        Ok(call.get_raw(0).as_bytes().ok().map(|record| matcher.matches(record)))
    })?;
    database.create_scalar_function("syscall_name", 3, flags, |call| {
        let number = call.get_raw(1).as_i64().ok().and_then(|number| usize::try_from(number).ok());
        Ok(text(call, 0).zip(number).and_then(|(arch, number)| calls::name(arch, number, register(call, 2))))
    })?;
    database.create_scalar_function("_program", 1, flags, |call| {
        Ok(text(call, 0).and_then(|exe| program(exe.as_bytes())).map(String::from))
    })?;
    database.create_scalar_function("_time", 1, flags, |call| {
        Ok(call.get_raw(0).as_i64().ok().map(|micros| precise(Timestamp(micros.cast_unsigned()))))
    })?;
    // A statement often asks for several fields of one record.
    let latest = Mutex::new((Vec::new(), None));
    Ok(database.create_scalar_function("_fields", 1, flags, move |call| {
        let (line, mut latest) = (call.get_raw(0).as_bytes().unwrap_or_default(), latest.lock());
        if latest.0 != line {
            *latest = (line.to_vec(), fields::of(line));
        }
        Ok(latest.1.clone())
    })?)
}

fn text<'a>(call: &'a Context<'_>, place: usize) -> Option<&'a str> {
    call.get_raw(place).as_str().ok()
}

fn register(call: &Context<'_>, place: usize) -> Option<u64> {
    u64::from_str_radix(text(call, place)?, 16).ok()
}
