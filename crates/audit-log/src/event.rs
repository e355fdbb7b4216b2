//! What the records of one event say together.

use crate::logins::Notice;
use crate::paths::{Files, Item};
use crate::{Field, Record, Socket, calls};

/// The id of the login user and of the session, for a process that no login began.
pub const UNSET: u32 = u32::MAX;
const MAX_COMMAND_BYTES: usize = 4096;
/// What a `connect` gives that does not wait. It may well go on to succeed.
const IN_PROGRESS: i64 = -115;

#[derive(Default)]
pub struct Event {
    pub main: Main,
    pub files: Files,
    /// Each with the caller's number for its record.
    pub sockets: Vec<(i64, Socket)>,
    pub arguments: Vec<Piece>,
    pub notice: Option<Notice>,
    /// It has a LOGIN record, so its process has just been given a new session.
    pub begins_session: bool,
    pub is_boot: bool,
}

/// The fields of an event's SYSCALL record, or else of its first.
#[derive(Default)]
pub struct Main {
    /// `None` until a record is added.
    pub record: Option<i64>,
    pub is_system_call: bool,
    /// The call's name, on an architecture that is known here.
    pub call: Option<&'static str>,
    /// The call as the log has it: a name if that is enriched, and otherwise a number.
    pub written_call: Value,
    pub success: Option<bool>,
    pub exit: Value,
    pub pid: Value,
    pub ppid: Value,
    pub auid: Value,
    pub uid: Value,
    pub euid: Value,
    pub session: Value,
    pub exe: Value,
    /// The call's first three arguments.
    registers: [Option<u64>; 3],
}

/// A field's value. Nothing makes a log keep to numbers where they are due.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Value {
    #[default]
    Absent,
    /// `(null)` or `?`.
    Null,
    Number(i64),
    Text(String),
}

/// A piece of an argument of `execve`.
pub struct Piece {
    pub position: u32,
    pub piece: u32,
    pub bytes: Vec<u8>,
}

impl Event {
    /// Takes each record, with a number by which the caller knows it.
    pub fn add(&mut self, number: i64, record: &Record<'_>) {
        if self.main.record.is_none() || (record.kind == "SYSCALL" && !self.main.is_system_call) {
            self.main = Main::read(number, record);
        }
        self.files.add(number, record);
        match record.kind {
            "SOCKADDR" => self.sockets.extend(Socket::read(record).map(|socket| (number, socket))),
            "EXECVE" => self.arguments.extend(record.fields().filter_map(|field| field.argument()).map(|it| Piece {
                position: it.position,
                piece: it.piece,
                bytes: it.bytes.into(),
            })),
            "LOGIN" => self.begins_session = record.succeeded() != Some(false),
            "SYSTEM_BOOT" => self.is_boot = true,
            _ => self.notice = self.notice.take().or_else(|| Notice::read(record)),
        }
    }

    /// Whether its process has begun to run a program.
    pub fn is_exec(&self) -> bool {
        let is_call = matches!(self.main.call, Some("execve" | "execveat")) && self.main.success != Some(false);
        is_call || !self.arguments.is_empty()
    }

    /// The id of the process or thread that it made, as the caller's namespace numbers them.
    pub fn forked(&self) -> Option<u32> {
        let is_fork = matches!(self.main.call, Some("clone" | "clone3" | "fork" | "vfork"));
        self.main.exit.id().filter(|pid| is_fork && *pid > 0 && self.main.success == Some(true))
    }

    /// Whether it is a `connect` that succeeded, or may have.
    pub fn connects(&self) -> bool {
        self.main.call == Some("connect")
            && (self.main.success == Some(true) || self.main.exit == Value::Number(IN_PROGRESS))
    }

    /// What the call did to one of its files. `None` for the folder that holds one.
    pub fn action(&self, item: &Item) -> Option<&'static str> {
        let (call, [_, arguments @ ..]) = (self.main.call.unwrap_or_default(), self.main.registers);
        let action = calls::file_action(call, item.nametype.as_deref().unwrap_or_default(), arguments);
        // A rename also names the file that it replaces.
        let is_replaced = action == "rename-from" && item.is("DELETE") && !self.files.is_first_name(item);
        (!item.is("PARENT")).then_some(if is_replaced { "delete" } else { action })
    }

    /// The first 4 KiB of the command line, with spaces between its words.
    pub fn command(&self) -> Option<String> {
        if self.arguments.is_empty() {
            return self.files.title.as_ref().map(|title| title.replace('\0', " "));
        }
        let mut command = Vec::new();
        for Piece { position, piece, bytes } in &self.arguments {
            command.extend((*position > 0 && *piece == 0).then_some(b' '));
            command.extend(bytes.iter().take(MAX_COMMAND_BYTES.saturating_sub(command.len())));
        }
        command.truncate(MAX_COMMAND_BYTES);
        Some(String::from_utf8_lossy(&command).into())
    }
}

impl Main {
    fn read(number: i64, record: &Record<'_>) -> Self {
        let mut main = Self { record: Some(number), is_system_call: record.kind == "SYSCALL", ..Self::default() };
        let (mut arch, mut call_number) = (Value::Absent, Value::Absent);
        for field in record.fields() {
            let value = match field.name {
                [b'a', digit @ b'0'..=b'2'] => {
                    let register = &mut main.registers[usize::from(digit - b'0')];
                    *register = register.or_else(|| field.in_base(16));
                    continue;
                }
                b"arch" => &mut arch,
                b"syscall" => &mut call_number,
                b"SYSCALL" => &mut main.written_call,
                b"exit" => &mut main.exit,
                b"pid" => &mut main.pid,
                b"ppid" => &mut main.ppid,
                b"auid" => &mut main.auid,
                b"uid" => &mut main.uid,
                b"euid" => &mut main.euid,
                b"ses" => &mut main.session,
                b"exe" => &mut main.exe,
                _ => continue,
            };
            // The first of a name counts, because the kernel's fields come before those that a user's program wrote.
            if *value == Value::Absent {
                *value = Value::of(&field);
            }
        }
        let known = arch.text().zip(call_number.id());
        main.call = known.and_then(|(arch, call)| calls::name(arch, call as usize, main.registers[0]));
        if matches!(main.written_call, Value::Absent | Value::Null) {
            main.written_call = call_number;
        }
        main.success = record.succeeded();
        main
    }
}

impl Value {
    pub fn of(field: &Field<'_>) -> Self {
        if let Some(number) = field.number() {
            return Self::Number(number);
        }
        // A NUL parts a title's words.
        field.text().map_or(Self::Null, |text| Self::Text(String::from_utf8_lossy(&text).replace('\0', " ")))
    }

    /// As the id of a process, a user or a session. Old programs write -1 for [`UNSET`].
    pub fn id(&self) -> Option<u32> {
        match self {
            Self::Number(-1) => Some(UNSET),
            Self::Number(number) => u32::try_from(*number).ok(),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}
