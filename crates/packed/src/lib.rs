//! Reads log files that a rotation has compressed.
