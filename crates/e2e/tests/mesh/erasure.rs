//! What a running daemon keeps of its erased keys.
