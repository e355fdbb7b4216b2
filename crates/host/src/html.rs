//! Text in a page.

use std::fmt::{self, Display, Write};

/// Shows as itself between tags and in a quoted attribute, whatever it holds.
pub struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::terminal::harmless(&self.0.to_string()).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            other => f.write_char(other),
        })
    }
}
