//! Puts a log's unread copies in the order in which they were written.
//!
//! Names come first, since no clock upsets them and packers do not all keep a file's time. But a counter may run
//! either way, and an hour comes round again. The copy that is known to be the oldest shows that.

use super::naming::Age;
use super::seen::Seen;

/// Oldest first, if names mean what they mostly do.
pub(super) fn by_name(copies: &mut [Seen]) {
    let form = |copy: &Seen| copy.age.as_ref().map(std::mem::discriminant);
    let is_one_form = copies.windows(2).all(|pair| form(&pair[0]) == form(&pair[1]));
    copies.sort_by_cached_key(|copy| {
        let numbers = super::naming::numbers(copy.path.as_os_str().as_encoded_bytes());
        (copy.age.clone().filter(|_| is_one_form), copy.modified, copy.identity.born, numbers)
    });
}

/// `copies` are in order [`by_name`]. `known` is the one among them that was being read, or was read last.
pub(super) fn correct(copies: &mut [Seen], known: Option<usize>) {
    let are_counted = copies.iter().all(|copy| matches!(copy.age, Some(Age::Counter(_))));
    let Some(index) = known else {
        if are_counted && is_newest_first(copies) {
            copies.reverse();
        }
        return;
    };
    let known = copies[index].clone();
    let is_newer = |copy: &Seen| {
        let is_born_later = copy.identity.born > known.identity.born && !copy.is_packed();
        copy.modified >= known.modified || is_born_later
    };
    if !copies[..index].iter().any(|copy| copy.length > 0 && is_newer(copy)) {
        return;
    }
    if are_counted && !copies[index + 1..].iter().any(is_newer) {
        copies.reverse();
    } else {
        copies.sort_by_key(|copy| (is_newer(copy), copy.identity != known.identity, copy.modified));
    }
}

fn is_newest_first(copies: &[Seen]) -> bool {
    let times: Vec<_> = copies.iter().map(|copy| copy.modified).collect();
    times.is_sorted_by(|one, next| one >= next) && times.first() > times.last()
}
