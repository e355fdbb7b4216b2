//! Where things lie in a VM's shared memory, for the host and for `custos-capture`. `docs/formats.md` describes it.

pub const MAGIC: &[u8; 16] = b"custos-syslog\n\0\x01";
pub const HEADER_BYTES: u64 = 4096;
pub const ID_AT: u64 = 16;
pub const TAIL_AT: u64 = 24;
pub const HEAD_AT: usize = 64;
pub const DROPPED_AT: usize = 72;
pub const PULSE_AT: usize = 80;
/// Entries begin at multiples of this, which is also the size of their heads.
pub const ALIGNMENT: u64 = 16;
pub const MAX_MESSAGE_BYTES: u64 = 64 << 10;

/// Its first byte is zero, which no message has. So log text cannot imitate a head.
pub fn stamp(position: u64) -> u64 {
    (position / ALIGNMENT + 1) << 8
}

/// It only shows whether a copy was torn.
pub fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}
