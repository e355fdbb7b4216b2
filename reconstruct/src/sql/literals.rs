//! Times and numbers in quotes, where no column says how to compare them.
//!
//! SQLite takes a comparison's rules from a column. `max(time)` and `fields ->> 'uid'` have none, so it would compare a
//! time letter by letter, and never find 0 equal to '0'. Here the rules are written beside the value instead.

use anyhow::Result;

use crate::database::times::{self, COLLATION, Reader};

const EQUAL: &[&str] = &["=", "=="];
const UNEQUAL: &[&str] = &["<>", "!="];
const ORDERING: &[&str] = &["<", "<=", ">", ">=", "BETWEEN"];
/// After one of these, a value is only the beginning of what is compared.
const TIGHTER: &[&str] = &["||", "->", "->>", "*", "/", "%", "+", "-", "&", "|", "<<", ">>", "COLLATE"];
/// The id that the kernel writes for no login, and that auditd's tools and rules call `unset` or -1.
const UNSET: u32 = u32::MAX;
const LOGIN_IDS: &[&str] = &["auid", "session", "'auid'", "'ses'"];
const NUMERIC_COLUMNS: &[&str] = &["auid", "uid", "euid", "session", "pid", "ppid", "success"];
/// The longest first.
const LONG_OPERATORS: [&str; 10] = ["->>", "->", "<=", ">=", "<>", "!=", "==", "||", "<<", ">>"];

/// The same SQL, but that a quoted time compares as a moment, and a quoted number equals that number too.
pub(crate) fn loosen(sql: &str) -> String {
    let tokens = Tokens::of(sql);
    let mut pieces = Vec::from_iter(tokens.0.iter().map(|token| token.text.to_owned()));
    // For each open bracket, whether it is the list of an IN.
    let mut lists = Vec::new();
    for (at, token) in tokens.0.iter().enumerate() {
        match token.text {
            "(" => lists.push(tokens.is_before(at, 1, &["IN"]) && !tokens.is_after(at, &["SELECT", "WITH", "VALUES"])),
            ")" => drop(lists.pop()),
            _ => {}
        }
        if let Some(length) = tokens.length_of_unset_after(at) {
            pieces[at] = if tokens.is_one_of(at, EQUAL) { " IN (" } else { " NOT IN (" }.into();
            pieces[at + length] += &format!(", {UNSET})");
        }
        let (Some(value), quoted) = (token.quoted_text(), token.text) else { continue };
        let is_compared =
            [EQUAL, UNEQUAL, ORDERING].iter().any(|it| tokens.is_before(at, 1, it) || tokens.is_after(at, it));
        if has_time_of_day(value) && (is_compared || tokens.is_before(at, 1, &["AND"])) {
            pieces[at] = format!("{quoted} COLLATE {COLLATION}");
        } else if !is_integer(value)
            || tokens.length_of_unset_after(at.saturating_sub(1)).is_some()
            || tokens.is_after(at, TIGHTER)
            || tokens.is_after(at, ORDERING)
        {
            continue;
        } else if tokens.is_before(at, 1, EQUAL) || tokens.is_before(at, 1, UNEQUAL) {
            pieces[at - 1] = if tokens.is_before(at, 1, EQUAL) { " IN " } else { " NOT IN " }.into();
            pieces[at] = format!("({quoted}, {value})");
        } else if lists.last() == Some(&true)
            && tokens.is_before(at, 1, &["(", ","])
            && tokens.is_after(at, &[",", ")"])
        {
            pieces[at] = format!("{quoted}, {value}");
        } else if tokens.operator_of(at, ORDERING).is_some_and(|operator| tokens.follows_a_field(operator)) {
            pieces[at] = format!(" CAST({quoted} AS INTEGER)");
        }
    }
    tokens.0.iter().zip(pieces).map(|(token, piece)| format!("{}{piece}", token.space_before)).collect()
}

/// A note for each text that is held against a time and would mislead.
pub(crate) fn doubts(sql: &str) -> Result<Vec<String>> {
    let (tokens, reader) = (Tokens::of(sql), Reader::new()?);
    let doubt = |(at, token): (usize, &Token<'_>)| {
        let is_held_against = |columns: &[&str], operators: &[&str]| {
            tokens.operator_of(at, operators).is_some_and(|it| tokens.is_before(it, 1, columns))
        };
        let is_held = |operators: &[&str]| is_held_against(&["time", "witnessed"], operators);
        let Some(value) = token.quoted_text() else {
            let is_no_time = is_integer(token.text) && reader.as_stored(token.text).is_none();
            let is_year = token.text.len() == 4 && !tokens.is_after(at, &["-", "/"]);
            return (is_no_time && !is_year && [EQUAL, UNEQUAL, ORDERING].into_iter().any(is_held))
                .then(|| format!("{} is no time; write a date in quotes, or seconds since 1970.", token.text));
        };
        let is_name = !is_integer(value) && value != "unset";
        if is_name && [EQUAL, UNEQUAL].into_iter().any(|operators| is_held_against(NUMERIC_COLUMNS, operators)) {
            return Some(format!("'{value}' is compared with a column of numbers, and equals none; write its number."));
        }
        if is_held(&["LIKE", "GLOB"]) && has_time_of_day(value) && value.as_bytes()[10] == b' ' {
            return Some(format!(
                "A pattern sees a time as it is printed, so '{value}' needs a T in the place of its space."
            ));
        }
        let is_unreadable = !reader.is_time_or_its_beginning(value);
        (is_unreadable && [EQUAL, UNEQUAL, ORDERING].into_iter().any(is_held)).then(|| {
            format!(
                "'{value}' is no time, and is compared as a text; write '2026-03-04 15:30', in UTC or with an offset."
            )
        })
    };
    Ok(tokens.0.iter().enumerate().filter_map(doubt).collect())
}

fn has_time_of_day(text: &str) -> bool {
    text.split_at_checked("2026-03-04".len())
        .is_some_and(|(date, rest)| times::begins_as_stored(date) && rest.starts_with(['T', 't', ' ']))
}

fn is_integer(text: &str) -> bool {
    text.parse::<i64>().is_ok_and(|number| number.to_string() == text)
}

struct Tokens<'a>(Vec<Token<'a>>);

struct Token<'a> {
    /// With any comments.
    space_before: &'a str,
    /// Empty at the end of the SQL.
    text: &'a str,
}

impl<'a> Token<'a> {
    fn quoted_text(&self) -> Option<&'a str> {
        self.text.strip_prefix('\'')?.strip_suffix('\'')
    }
}

impl<'a> Tokens<'a> {
    fn of(mut sql: &'a str) -> Self {
        let mut tokens = Vec::new();
        while !sql.is_empty() {
            let (space_before, rest) = sql.split_at(sql.len() - without_space(sql).len());
            let text;
            (text, sql) = rest.split_at(token_length(rest));
            tokens.push(Token { space_before, text });
        }
        Self(tokens)
    }

    fn is_one_of(&self, at: usize, words: &[&str]) -> bool {
        self.0.get(at).is_some_and(|token| words.iter().any(|word| token.text.eq_ignore_ascii_case(word)))
    }

    /// Whether one of `words` stands so many tokens before `at`.
    fn is_before(&self, at: usize, distance: usize, words: &[&str]) -> bool {
        at.checked_sub(distance).is_some_and(|before| self.is_one_of(before, words))
    }

    fn is_after(&self, at: usize, words: &[&str]) -> bool {
        self.is_one_of(at + 1, words)
    }

    /// Where the operator stands that the value at `at` belongs to, if it is one of `operators`.
    fn operator_of(&self, at: usize, operators: &[&str]) -> Option<usize> {
        let is_upper_bound = self.is_before(at, 1, &["AND"]) && self.is_before(at, 3, &["BETWEEN"]);
        let distance = if is_upper_bound { 3 } else { 1 };
        let operator = at.checked_sub(distance).filter(|operator| self.is_one_of(*operator, operators))?;
        Some(operator - usize::from(self.is_before(operator, 1, &["NOT"])))
    }

    /// How many tokens the value has, if `operator` is that of `auid = 'unset'` or `auid <> -1`.
    fn length_of_unset_after(&self, operator: usize) -> Option<usize> {
        let is_equality = self.is_one_of(operator, EQUAL) || self.is_one_of(operator, UNEQUAL);
        let length = match self.is_after(operator, &["-"]) {
            true => self.is_after(operator + 1, &["1"]).then_some(2)?,
            false => self.is_after(operator, &["'unset'", "'-1'"]).then_some(1)?,
        };
        (is_equality && self.is_before(operator, 1, LOGIN_IDS) && !self.is_after(operator + length, TIGHTER))
            .then_some(length)
    }

    /// `value` of `audit_fields`, or `fields ->> 'name'`.
    fn follows_a_field(&self, operator: usize) -> bool {
        self.is_before(operator, 1, &["value"]) || self.is_before(operator, 2, &["->>"])
    }
}

fn without_space(mut sql: &str) -> &str {
    loop {
        sql = sql.trim_ascii_start();
        let comment =
            [("--", "\n"), ("/*", "*/")].into_iter().find_map(|(start, end)| Some((sql.strip_prefix(start)?, end)));
        let Some((comment, end)) = comment else { return sql };
        sql = comment.split_once(end).map_or("", |(_, after)| after);
    }
}

fn token_length(sql: &str) -> usize {
    let is_in_word = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$') || !letter.is_ascii();
    match sql.chars().next() {
        None => 0,
        Some(quote @ ('\'' | '"' | '`')) => {
            // A quote inside is written twice.
            let mut length = 0;
            while sql[length..].starts_with(quote) {
                length = sql[length + 1..].find(quote).map_or(sql.len(), |end| length + end + 2);
            }
            length
        }
        Some('[') => sql.find(']').map_or(sql.len(), |end| end + 1),
        Some(first) if is_in_word(first) => sql.find(|letter| !is_in_word(letter)).unwrap_or(sql.len()),
        Some(_) => LONG_OPERATORS.iter().find(|it| sql.starts_with(*it)).map_or(1, |it| it.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_value_that_is_compared_is_loosened() {
        for sql in [
            "SELECT '1', '2026-03-04 15:30', \"a = '1'\", [b = '1'] -- c = '1'\n/* d = '1' */ ",
            "SELECT 1 WHERE a = '1' || b AND c = '01' AND d = 'it''s = ''1''' AND e = x'31' AND time > '2026'",
            "SELECT 1 WHERE a IN (SELECT b, '1') AND c IN (f('1', '2')) AND text LIKE '2026-03-04 15:30' AND é = '",
        ] {
            assert_eq!(loosen(sql), sql);
        }
        assert_eq!(loosen("auid<>-1 OR auid='-1'"), "auid NOT IN (-1, 4294967295) OR auid IN ('-1', 4294967295)");
        assert_eq!(loosen("a='1'AND b not in('2','x')"), "a IN ('1', 1)AND b not in('2', 2,'x')");
    }

    #[test]
    fn a_text_that_is_held_against_a_time_and_is_none_gets_a_note() {
        let notes = |condition: &str| doubts(condition).unwrap().concat();
        assert!(notes("e.time NOT BETWEEN '2026-03-04' AND '03/05/2026'").starts_with("'03/05/2026' is no time"));
        assert!(notes("time > '2026-03-04 15:30 CET'").contains("is no time"));
        for time in ["'2026-12-8'", "'2026-13-45'", "2026-12-29", "1798500002000"] {
            assert!(notes(&format!("time > {time}")).contains("is no time"), "{time}");
        }
        assert!(notes("uid = 'root'").contains("write its number") && notes("auid = 'unset' OR uid = '0'").is_empty());
        assert!(notes("time LIKE '2026-03-04 15%'").contains("needs a T"));
        assert_eq!(notes("time > '2026-03' AND time < '2026-03-04 15:30' AND exe = 'x' AND time LIKE '%T15%'"), "");
    }
}
