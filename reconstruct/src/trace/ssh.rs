//! What the command line of OpenSSH's client says of the login that it asks for.

/// The options that take a value.
const WITH_VALUE: &str = "BbcDEeFIiJLlmOoPpQRSWw";

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) user: Option<String>,
    pub(super) command: Option<String>,
}

impl Request {
    /// The arguments have spaces between them, so one with a space in it may be misread. The command then fits no
    /// session, which only loses a hint.
    pub(super) fn read(command_line: &str) -> Self {
        let (mut request, mut words, mut has_host) = (Self::default(), command_line.split(' ').skip(1), false);
        let mut is_through_another_host = false;
        while let Some(word) = words.next() {
            match word.strip_prefix('-') {
                Some(letters) => {
                    let Some(at) = letters.find(|letter| WITH_VALUE.contains(letter)) else { continue };
                    let (letter, attached) = letters[at..].split_at(1);
                    let value = if attached.is_empty() { words.next() } else { Some(attached) };
                    is_through_another_host |= letter == "J";
                    let in_option = value.and_then(|it| it.get(..5)?.eq_ignore_ascii_case("user=").then(|| &it[5..]));
                    let user = if letter == "l" { value } else { in_option.filter(|_| letter == "o") };
                    request.user = request.user.take().or(user.map(Into::into));
                }
                None if has_host => {
                    request.command = Some(Vec::from_iter([word].into_iter().chain(words)).join(" "));
                    break;
                }
                None => {
                    has_host = true;
                    let user = word.trim_start_matches("ssh://").rsplit_once('@').map(|(user, _)| user.into());
                    request.user = request.user.take().or(user);
                }
            }
        }
        // Ansible writes `User="deploy"`. What is still no plain name rules out no login.
        let is_plain = |user: &String| user.chars().all(|it| it.is_alphanumeric() || "._-@$".contains(it));
        request.user = request.user.map(|user| user.trim_matches(['"', '\'']).into()).filter(is_plain);
        if is_through_another_host { Self::default() } else { request }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_and_the_command_are_found_among_options() {
        let read = |line| {
            let Request { user, command } = Request::read(line);
            format!("{}|{}", user.unwrap_or_default(), command.unwrap_or_default())
        };
        assert_eq!(read("ssh -tti key@home a@db-1 -p 22 ls  -l x"), "a|ls  -l x");
        assert_eq!(read("/usr/bin/ssh -x -oForwardAgent=no -l b -s -- db-1 sftp"), "b|sftp");
        assert_eq!([read("ssh -o User=\"c\" db-1"), read("ssh -o User=${WHO} db-1")], ["c|", "|"]);
        assert_eq!(read("ssh -oUser=c d@db-1"), "c|");
        assert_eq!([read("ssh db-1"), read("ssh -J gate a@db-1 id"), read("ssh -é -o ééé")], ["|"; 3]);
    }
}
