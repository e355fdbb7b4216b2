//! Which program an `exe` is, wherever a distribution keeps it and whatever an upgrade has done to its file.

/// Below `/`, `/usr` or `/usr/local`.
const LIBRARY_FOLDERS: [&str; 3] = ["lib", "lib64", "libexec"];
/// Below one of those.
const HELPER_FOLDERS: [&str; 9] =
    ["openssh", "ssh", "misc", "systemd", "sudo", "sudo-rs", "cargo/bin", "polkit-1", "policykit-1"];
/// Packages of Nix and Guix whose programs have other names than they.
const SUITES: [&str; 11] = [
    "audit",
    "coreutils",
    "cronie",
    "linux-pam",
    "opendoas",
    "openssh",
    "polkit",
    "shadow",
    "sudo",
    "systemd",
    "util-linux",
];
const STORE_HASH_LENGTH: usize = 32;

/// The usual name of a program in one of the system's own folders. `None` for any other, whatever it is called.
pub fn program(exe: &[u8]) -> Option<&str> {
    let exe = str::from_utf8(exe).ok()?;
    let exe = exe.strip_suffix(" (deleted)").map_or(exe, without_upgrade_suffix);
    let (folder, file) = exe.strip_prefix('/')?.rsplit_once('/')?;
    let name = usual_name(file);
    let is_installed = is_system_folder(folder) || is_wrapper_folder(folder) || is_store_folder(folder, name);
    (is_installed && !name.is_empty()).then_some(name)
}

/// The names that rpm, dpkg and prelink give a file while they replace it.
fn without_upgrade_suffix(exe: &str) -> &str {
    let start_of_file = exe.rfind('/').unwrap_or(0);
    let suffix = [";", ".dpkg-", ".#prelink#"].iter().find_map(|mark| exe[start_of_file..].find(mark));
    suffix.map_or(exe, |at| &exe[..start_of_file + at])
}

fn usual_name(file: &str) -> &str {
    // Nix moves a program aside to put a script in its place.
    let file = file.strip_prefix('.').and_then(|it| it.strip_suffix("-wrapped")).unwrap_or(file);
    // Alternatives of which a distribution may have several.
    let file = [".shadow", ".util-linux"].iter().find_map(|maker| file.strip_suffix(maker)).unwrap_or(file);
    match file {
        "sshd-session" | "sshd-auth" => "sshd",
        "sudo-rs" | "sudo.ws" => "sudo",
        "su-rs" => "su",
        "crond" => "cron",
        "systemd-executor" => "systemd",
        other => other,
    }
}

fn is_system_folder(folder: &str) -> bool {
    is_folder_of_programs(["usr/local/", "usr/"].iter().find_map(|top| folder.strip_prefix(top)).unwrap_or(folder))
}

fn is_folder_of_programs(folder: &str) -> bool {
    match folder.split_once('/') {
        None => matches!(folder, "bin" | "sbin") || LIBRARY_FOLDERS.contains(&folder),
        Some((library, helpers)) => LIBRARY_FOLDERS.contains(&library) && HELPER_FOLDERS.contains(&helpers),
    }
}

/// Where NixOS and Guix keep what is setuid, since their stores cannot.
fn is_wrapper_folder(folder: &str) -> bool {
    matches!(folder, "run/wrappers/bin" | "run/setuid-programs" | "run/privileged/bin")
        || folder.strip_prefix("run/wrappers/wrappers.").is_some_and(|random| !random.contains('/'))
}

/// `nix/store/HASH-PACKAGE-VERSION/bin`, of a package that has such a program.
fn is_store_folder(folder: &str, program: &str) -> bool {
    let in_store = ["nix/store/", "gnu/store/"].iter().find_map(|store| folder.strip_prefix(store));
    let Some((item, inner)) = in_store.and_then(|it| it.split_once('/')) else { return false };
    let Some((hash, package)) = item.split_once('-') else { return false };
    let is_called = |name: &str| package.strip_prefix(name).is_some_and(|version| version.starts_with('-'));
    hash.len() == STORE_HASH_LENGTH
        && is_folder_of_programs(inner)
        && (is_called(program) || SUITES.into_iter().any(is_called))
}
