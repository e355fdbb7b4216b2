//! Where a record's fields begin and end.
//!
//! The kernel writes `name=value` with spaces between. A program's message follows in `msg='…'`, and is as loose as
//! its author liked. auditd may then add its own names for ids, after the byte 0x1d.

use crate::field::{Field, Form};
use crate::split_at_byte;

const ENRICHMENT: u8 = 0x1d;
/// That byte as rsyslog writes it.
const ESCAPED_ENRICHMENT: &[u8] = b"#035";
/// Without a limit, each of many open braces would search the whole record.
const MAX_BRACED_BYTES: usize = 2048;

pub(crate) struct Fields<'a> {
    kind: &'a str,
    rest: &'a [u8],
    /// While `rest` is a program's message, what follows that.
    after_message: Option<&'a [u8]>,
    /// The last word, if it was no field.
    word_before: &'a [u8],
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    fn next(&mut self) -> Option<Field<'a>> {
        loop {
            self.rest = skip_blanks(self.rest);
            if self.rest.is_empty() {
                self.rest = self.after_message.take()?;
                continue;
            }
            let word_before = std::mem::take(&mut self.word_before);
            let end = self.rest.iter().position(|byte| is_blank(*byte) || *byte == b'=').unwrap_or(self.rest.len());
            let word;
            (word, self.rest) = self.rest.split_at(end);
            match self.rest {
                [b'=', b'\'', message @ ..] if word == b"msg" => self.enter(message),
                [b'=', value @ ..] => {
                    self.rest = value;
                    return Some(self.take_value(self.name(word_before, word)));
                }
                _ => {
                    self.word_before = word;
                    if let Some(field) = self.take_decision(word_before, word) {
                        return Some(field);
                    }
                }
            }
        }
    }
}

impl<'a> Fields<'a> {
    pub(crate) fn new(kind: &'a str, body: &'a [u8]) -> Self {
        Self { kind, rest: body, after_message: None, word_before: &[] }
    }

    /// A message may hold quotes of its own, so it ends at the last one. One that was cut short has none.
    fn enter(&mut self, rest: &'a [u8]) {
        self.rest = rest;
        if self.after_message.is_some() {
            return;
        }
        let limit = memchr::memchr(ENRICHMENT, rest).unwrap_or(rest.len());
        let is_end = |at: &usize| rest.get(at + 1).is_none_or(|next| !next.is_ascii_lowercase());
        let (message, after) = match memchr::memrchr_iter(b'\'', &rest[..limit]).find(is_end) {
            Some(quote) => (&rest[..quote], &rest[quote + 1..]),
            None => rest.split_at(limit),
        };
        self.rest = message;
        self.after_message = Some(after);
    }

    fn name(&self, word_before: &[u8], word: &'a [u8]) -> &'a [u8] {
        match (word_before, word) {
            // Before Linux 3.14 it was `old auid=… new auid=…`.
            (b"old", b"auid") if self.kind == "LOGIN" => b"old-auid",
            (b"old", b"ses") if self.kind == "LOGIN" => b"old-ses",
            _ => word.strip_prefix(b"(").unwrap_or(word),
        }
    }

    /// SELinux gives no names to the parts of `avc:  denied  { read write }`. These are auparse's.
    fn take_decision(&mut self, word_before: &[u8], word: &'a [u8]) -> Option<Field<'a>> {
        match (word_before, word) {
            _ if !matches!(self.kind, "AVC" | "USER_AVC") => None,
            (b"avc:" | b"uavc:", b"denied" | b"granted") => {
                Some(Field { name: b"seresult", value: word, form: Form::Bare })
            }
            (b"denied" | b"granted", b"{") => {
                let permissions;
                (permissions, self.rest) = split_at_brace(self.rest)?;
                Some(Field { name: b"seperms", value: permissions, form: Form::List })
            }
            _ => None,
        }
    }

    fn take_value(&mut self, name: &'a [u8]) -> Field<'a> {
        let enclosed = match self.rest {
            [b'"', inner @ ..] => split_at_byte(inner, b'"'),
            [b'{', inner @ ..] => split_at_brace(inner),
            _ => None,
        };
        if let Some((value, rest)) = enclosed {
            self.rest = rest;
            return Field { name, value, form: Form::Quoted };
        }
        let form = Form::of_unquoted(self.kind, name);
        let mut length = word_length(self.rest);
        if self.may_have_spaces(name, form, &self.rest[..length]) {
            length += plain_words_length(&self.rest[length..]);
        }
        let value;
        (value, self.rest) = self.rest.split_at(length);
        Field { name, value: self.without_punctuation(value), form }
    }

    /// Programs write `op=adding user`, and so did old kernels. Words after a number belong to the next field, as in
    /// `old=1 by auid=0`.
    fn may_have_spaces(&self, name: &[u8], form: Form, first_word: &[u8]) -> bool {
        let is_free_text = name == b"op" || (self.after_message.is_some() && name != b"res");
        let is_digit = if form == Form::Encoded { u8::is_ascii_hexdigit } else { u8::is_ascii_digit };
        is_free_text
            && !matches!(first_word, b"?" | b"(null)")
            && !self.without_punctuation(first_word).iter().all(|byte| is_digit(byte) || *byte == b'-')
    }

    /// Old programs wrote `acct=root : exe="…" (hostname=?, addr=?, terminal=cron res=success)`.
    fn without_punctuation(&self, value: &'a [u8]) -> &'a [u8] {
        let count = |mark: u8| memchr::memchr_iter(mark, value).count();
        match value {
            [kept @ .., b','] => kept,
            // The end of an IPv6 address.
            [.., b':', b':'] => value,
            [kept @ .., b':'] if self.after_message.is_some() => kept.trim_ascii_end(),
            [kept @ .., b')'] if count(b')') > count(b'(') => kept,
            [kept @ .., b'"'] if count(b'"') == 1 && !kept.is_empty() => kept,
            _ => value,
        }
    }
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | 0 | ENRICHMENT)
}

fn skip_blanks(mut rest: &[u8]) -> &[u8] {
    loop {
        rest = match rest {
            [first, after @ ..] if is_blank(*first) => after,
            _ if begins_enrichment(rest) => &rest[ESCAPED_ENRICHMENT.len()..],
            _ => return rest,
        };
    }
}

/// auditd's own names are in capitals.
fn begins_enrichment(rest: &[u8]) -> bool {
    rest.strip_prefix(ESCAPED_ENRICHMENT).and_then(<[u8]>::first).is_some_and(u8::is_ascii_uppercase)
}

fn word_length(rest: &[u8]) -> usize {
    let is_end = |at: &usize| is_blank(rest[*at]) || (rest[*at] == b'#' && begins_enrichment(&rest[*at..]));
    (0..rest.len()).find(is_end).unwrap_or(rest.len())
}

/// Up to the end of the last word before the next field.
fn plain_words_length(rest: &[u8]) -> usize {
    let mut length = 0;
    loop {
        let start = length + rest[length..].iter().take_while(|byte| **byte == b' ').count();
        let word = &rest[start..start + word_length(&rest[start..])];
        if word.is_empty() || word.contains(&b'=') {
            return length;
        }
        length = start + word.len();
    }
}

fn split_at_brace(inner: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(b'}', &inner[..inner.len().min(MAX_BRACED_BYTES)])?;
    Some((inner[..end].trim_ascii(), &inner[end + 1..]))
}
