//! Damaged files and exhausted resources, from which a daemon recovers by itself.
