//! What a field's value means.

use std::borrow::Cow;

#[derive(Debug, Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a [u8],
    pub(crate) value: &'a [u8],
    pub(crate) form: Form,
}

/// How a value is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// In quotes or braces.
    Quoted,
    Bare,
    /// Without quotes, where a text would have them unless it is in hex.
    Encoded,
    /// Without quotes, in an application's own record, whose fields nobody has listed.
    Unlisted,
    /// SELinux's permissions, with spaces between them.
    List,
}

/// A piece of an argument of `execve`. Only a long one has several.
#[derive(Debug, PartialEq, Eq)]
pub struct Argument<'a> {
    pub position: u32,
    pub piece: u32,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> Field<'a> {
    /// `None` for the `(null)` and `?` that stand for no value.
    pub fn text(&self) -> Option<Cow<'a, [u8]>> {
        let decoded = match self.form {
            Form::Quoted => None,
            _ if matches!(self.value, b"(null)" | b"?") => return None,
            Form::Bare => None,
            Form::Encoded => hex::decode(self.value).ok().filter(|bytes| !self.is_plain_account(bytes)),
            Form::Unlisted => hex::decode(self.value).ok().filter(|bytes| self.is_surely_hex(bytes)),
            Form::List => {
                let words = self.value.split(|byte| *byte == b' ').filter(|word| !word.is_empty());
                Some(Vec::from_iter(words).join(&b','))
            }
        };
        Some(decoded.map_or(self.value.into(), Cow::Owned))
    }

    /// Registers, modes and capabilities are hex or octal, so they stay text.
    pub fn number(&self) -> Option<i64> {
        let is_other_base = matches!(
            self.name,
            [b'a', b'0'..=b'3'] | b"arch" | b"mode" | b"saddr" | b"fp" | b"fi" | b"pp" | b"pi" | b"pe" | b"pa"
        ) || self.name.starts_with(b"cap_")
            || self.name.starts_with(b"old_p");
        let may_be_number = match self.form {
            Form::Bare => true,
            Form::Unlisted => self.text().is_some_and(|text| *text == *self.value),
            Form::Quoted | Form::Encoded | Form::List => false,
        };
        // With a leading zero or a plus, the number would not print as it was written.
        let is_decimal = matches!(self.value, b"0" | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
        str::from_utf8(self.value).ok().filter(|_| may_be_number && is_decimal && !is_other_base)?.parse().ok()
    }

    /// For a register, an architecture or a mode, whose base the caller knows.
    pub fn in_base(&self, base: u32) -> Option<u64> {
        u64::from_str_radix(str::from_utf8(self.value).ok()?, base).ok()
    }

    /// Only for the fields of an EXECVE record.
    pub fn argument(&self) -> Option<Argument<'a>> {
        let name = str::from_utf8(self.name.strip_prefix(b"a")?).ok()?;
        let (position, piece) = name.strip_suffix(']').and_then(|name| name.split_once('[')).unwrap_or((name, "0"));
        let (position, piece) = (position.parse().ok()?, piece.parse().ok()?);
        let decoded = (self.form != Form::Quoted).then(|| hex::decode(self.value).ok()).flatten();
        Some(Argument { position, piece, bytes: decoded.map_or(self.value.into(), Cow::Owned) })
    }

    /// The earliest PAM wrote `result=Success`. In other records a `result` is a number, whose meaning varies.
    pub(crate) fn is_result(&self) -> bool {
        self.name == b"res" || (self.name == b"result" && self.number().is_none())
    }

    /// Old programs wrote a user such as `abba` or `1000` without quotes. libaudit's hex has capitals, and no NUL.
    fn is_plain_account(&self, decoded: &[u8]) -> bool {
        let is_lower_case = self.value.iter().any(u8::is_ascii_lowercase) && !decoded.contains(&b' ');
        matches!(self.name, b"acct" | b"grp" | b"new_group") && (is_lower_case || decoded.contains(&0))
    }

    /// Whether it is no id, and gives a text that had to be written in hex. A checksum gives no text.
    fn is_surely_hex(&self, decoded: &[u8]) -> bool {
        let may_be_id = self.value.len() <= "4294967295".len() && self.value.iter().all(u8::is_ascii_digit);
        let is_text = |text: &str| !text.contains(char::is_control) && (text.contains([' ', '"']) || !text.is_ascii());
        !may_be_id && str::from_utf8(decoded).is_ok_and(is_text)
    }
}

impl Form {
    /// Of a value without quotes, in a record of type `kind`. A text that users choose is written in quotes,
    /// or in hex if it holds a space, a quote, a control character or anything beyond ASCII.
    pub(crate) fn of_unquoted(kind: &str, name: &[u8]) -> Self {
        let is_decision = || kind == "AVC" || kind == "USER_AVC" || kind.starts_with("APPARMOR");
        match name {
            // Programs, files and rules
            b"comm" | b"ocomm" | b"exe" | b"cmd" | b"proctitle" | b"data" => Self::Encoded,
            b"cwd" | b"dir" | b"file" | b"name" | b"path" | b"watch" | b"key" | b"xattr" => Self::Encoded,
            // Accounts and packages
            b"acct" | b"grp" | b"new_group" | b"sw" | b"root_dir" => Self::Encoded,
            // Virtual machines, and what they are given or lose
            b"vm" | b"cgroup" | b"device" => Self::Encoded,
            _ if matches!(
                name.strip_prefix(b"old-").or_else(|| name.strip_prefix(b"new-")),
                Some(b"chardev" | b"disk" | b"fs" | b"net" | b"rng")
            ) =>
            {
                Self::Encoded
            }
            // SELinux and AppArmor
            b"invalid_context" | b"srawcon" | b"trawcon" => Self::Encoded,
            b"apparmor" | b"operation" | b"profile" | b"info" | b"requested_mask" | b"denied_mask" => Self::Encoded,
            b"peer" | b"target" | b"srcname" | b"label" | b"namespace" | b"execpath" if is_decision() => Self::Encoded,
            b"msg" if kind == "USER_TTY" => Self::Encoded,
            _ if kind == "TRUSTED_APP" => Self::Unlisted,
            _ => Self::Bare,
        }
    }
}
