//! How a check says that a promise is broken.

pub(crate) struct Broken {
    pub(crate) text: String,
    /// Otherwise more time may mend it.
    pub(crate) is_final: bool,
}

pub(super) enum When {
    Always,
    Eventually,
}

macro_rules! require {
    ($holds:expr, $when:ident, $($text:tt)*) => {
        if !$holds {
            return Err(Broken { text: format!($($text)*), is_final: matches!(When::$when, When::Always) });
        }
    };
}
pub(super) use require;
