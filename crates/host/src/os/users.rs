//! The host's accounts.

use anyhow::{Context, Result};
use nix::unistd::User;

/// The id of a user whom a setting gives by name or by number.
pub fn user_id(typed: &str) -> Result<u32> {
    let by_name = || User::from_name(typed.trim()).ok().flatten().map(|user| user.uid.as_raw());
    let id = typed.trim().parse().ok().or_else(by_name);
    id.with_context(|| format!("this host has no user {typed:?}; mend the name, or write the number"))
}
