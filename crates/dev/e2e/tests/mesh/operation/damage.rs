//! Damaged files and exhausted resources, from which a daemon recovers by itself.

mod collector;
mod connections;
mod index;
