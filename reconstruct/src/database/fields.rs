//! An audit record's fields as JSON. They are read when a statement asks, since storing them would treble the database.

use custos_audit_log::{Field, Record};
use serde_json::{Map, Value};

/// A record of a mebibyte could otherwise have half a million.
const MAX_FIELDS: usize = 1024;

pub(super) fn of(line: &[u8]) -> Option<String> {
    let (record, mut fields) = (Record::find(line)?, Map::new());
    for field in record.fields().filter(|field| record.kind != "EXECVE" || field.argument().is_none()) {
        if fields.len() == MAX_FIELDS {
            break;
        }
        // The first of a name counts, because the kernel's fields come before those that a user's program wrote.
        fields.entry(String::from_utf8_lossy(field.name)).or_insert_with(|| as_json(&field));
    }
    Some(Value::Object(fields).to_string())
}

fn as_json(field: &Field<'_>) -> Value {
    if let Some(number) = field.number() {
        return number.into();
    }
    let Some(text) = field.text() else { return Value::Null };
    // A NUL parts a title's words, and 0x01 a rule's keys.
    let text = String::from_utf8_lossy(&text).replace('\0', " ");
    if field.name == b"key" { text.replace('\x01', ",").into() } else { text.into() }
}
