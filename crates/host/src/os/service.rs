//! What a daemon tells systemd. Without systemd, none of it does anything.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::thread;

use sd_notify::NotifyState;

/// Says that the daemon serves, and from then on feeds the watchdog whenever `probe` returns.
///
/// `probe` must go through the daemon's locks and event loop, and not wait for the disk: a restart cures a deadlock,
/// but not a full disk.
pub fn ready(probe: impl Fn() + Send + 'static) {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    if let Some(limit) = sd_notify::watchdog_enabled() {
        thread::spawn(move || {
            loop {
                probe();
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
                thread::sleep(limit / 4);
            }
        });
    }
}

pub fn stopping() {
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
}

/// The variable is inherited, so it counts only while stderr is the stream that it names.
pub(crate) fn logs_to_journal() -> bool {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
        let stderr = std::fs::metadata("/proc/self/fd/2").map(|it| format!("{}:{}", it.dev(), it.ino()));
        stderr.is_ok_and(|stderr| std::env::var("JOURNAL_STREAM") == Ok(stderr))
    });
    *IS_JOURNAL
}
