//! A fleet of the released build, upgraded one host at a time.
