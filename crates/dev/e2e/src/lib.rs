//! The tests are in `tests/`. They run the three commands as real processes.
