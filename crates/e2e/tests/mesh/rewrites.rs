//! Followed files that are rotated, linked or rewritten, and what `diff` says of them.
