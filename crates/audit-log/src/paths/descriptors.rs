//! Whether a system call's relative names begin at the working directory, or at a folder that it has open.

use crate::Record;
use crate::system_call::{AARCH64, I386, RISCV64, X86_64};

/// No memory is mapped below this, so a lower argument is no name's address. `AT_FDCWD` is negative, and so far higher.
const LOWEST_ADDRESS: u64 = 0x1_0000;

#[derive(Default, Clone, Copy)]
pub(super) struct Descriptors {
    /// For the name that a rename or a link starts from.
    pub(super) for_old_name: bool,
    pub(super) for_new_name: bool,
}

impl Descriptors {
    pub(super) fn read(call: &Record<'_>) -> Self {
        let number = |name, base| call.field(name).and_then(|field| field.in_base(base));
        let is_descriptor = |register| number(register, 16).is_some_and(|value| value < LOWEST_ADDRESS);
        let (old, new) = match (number("arch", 16).unwrap_or(0), number("syscall", 10).unwrap_or(0)) {
            // renameat, linkat and renameat2
            (X86_64, 264 | 265 | 316) | (I386, 302 | 303 | 353) | (AARCH64 | RISCV64, 38 | 37 | 276) => ("a0", "a2"),
            // symlinkat
            (X86_64, 266) | (I386, 304) | (AARCH64 | RISCV64, 36) => ("a1", "a1"),
            // connect and bind, whose descriptor is a socket's
            (X86_64, 42 | 49) | (I386, 362 | 361) | (AARCH64 | RISCV64, 203 | 200) => return Self::default(),
            _ => ("a0", "a0"),
        };
        Self { for_old_name: is_descriptor(old), for_new_name: is_descriptor(new) }
    }

    pub(super) fn any(self) -> bool {
        self.for_old_name || self.for_new_name
    }
}
