//! Text in a page or a plot.

use std::fmt::{self, Display, Write};

use askama::filters::{Escaper, Html};

use crate::cli::terminal::harmless;

/// What every template escapes with; see a crate's `askama.toml`. Text shows as itself between tags and in a quoted
/// attribute, whatever it holds.
#[derive(Clone, Copy)]
pub struct AsText;

impl Escaper for AsText {
    fn write_escaped_str<W: Write>(&self, page: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(page, &harmless(text))
    }
}

/// The same, for a plot, which has no template.
pub struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, plot: &mut fmt::Formatter<'_>) -> fmt::Result {
        AsText.write_escaped_str(plot, &self.0.to_string())
    }
}
