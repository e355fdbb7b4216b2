//! The text of an open file, packed or not.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use custos_packed::Packing;
use rustix::fs::SeekFrom;

use super::seen::{Seen, open_file};

/// So much of the text's beginning is hashed, and so much of what lies just before the place.
pub(super) const FINGERPRINT_BYTES: usize = 1024;

/// A writer that does not append goes on at its old offset after a truncation, which leaves a run of zeros at the
/// start. Nobody logged those. UTF-32 text begins with three zeros at most.
const SHORTEST_HOLE: u64 = 4;
/// Zeros that are really stored have to be read. Past so many, they count as text.
const MAX_ZEROS_READ: u64 = 64 << 20;

pub(super) struct Content {
    pub(super) seen: Seen,
    file: File,
    /// The length of the hole at the start.
    base: u64,
    packed: Option<Packed>,
}

/// It is read forwards only, but for its first bytes.
struct Packed {
    text: Box<dyn BufRead + Send>,
    head: Vec<u8>,
    window: Vec<u8>,
    window_offset: u64,
}

impl Content {
    /// It fails with `Interrupted` if the name leads to another file by now.
    pub(super) fn open(seen: &Seen, private: &[PathBuf]) -> io::Result<Self> {
        let file = match open_file(&seen.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(ErrorKind::Interrupted.into()),
            file => file?,
        };
        let now = Seen::of(&seen.path, &file.metadata()?).filter(|now| now.identity == seen.identity);
        let seen = Seen { age: seen.age.clone(), ..now.ok_or(ErrorKind::Interrupted)? };
        let real =
            fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).or_else(|_| seen.path.canonicalize())?;
        if private.iter().any(|folder| real.starts_with(folder)) {
            return Err(io::Error::other("it is one of the node's own files, and peers must not get those"));
        }
        // The live file is sealed as it is, whatever it begins with.
        let packed = if seen.age.is_some() { Packed::open(&file, &seen)? } else { None };
        let mut content = Self { seen, file, base: 0, packed };
        content.skip_hole()?;
        Ok(content)
    }

    pub(super) fn is_packed(&self) -> bool {
        self.packed.is_some()
    }

    /// Lets a packed file be read from its beginning again.
    pub(super) fn rewind(&mut self) -> io::Result<()> {
        if self.packed.is_some() {
            self.packed = Packed::open(&self.file, &self.seen)?;
        }
        Ok(())
    }

    /// Looks at the file again, and says whether it still has a name.
    pub(super) fn restat(&mut self) -> io::Result<bool> {
        let metadata = self.file.metadata()?;
        let now = Seen::of(&self.seen.path, &metadata).ok_or(ErrorKind::InvalidInput)?;
        self.seen = Seen { age: self.seen.age.take(), ..now };
        Ok(metadata.nlink() > 0)
    }

    /// Only while nothing has been taken from the file.
    pub(super) fn skip_hole(&mut self) -> io::Result<()> {
        if self.packed.is_none() {
            let (mut zeros, mut buffer) = (0, [0; 16 << 10]);
            for _ in 0..MAX_ZEROS_READ / buffer.len() as u64 {
                zeros = match rustix::fs::seek(&self.file, SeekFrom::Data(zeros)) {
                    Err(rustix::io::Errno::NXIO) => self.seen.length.max(zeros),
                    data => data.unwrap_or(zeros),
                };
                let size = self.file.read_at(&mut buffer, zeros)?;
                let more = buffer[..size].iter().take_while(|byte| **byte == 0).count();
                zeros += more as u64;
                if more < buffer.len() {
                    break;
                }
            }
            self.base = if zeros < SHORTEST_HOLE { 0 } else { zeros };
        }
        Ok(())
    }

    /// Up to `size` bytes. Fewer mean the end, as it was when the file was last looked at.
    pub(super) fn read_at(&mut self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        if let Some(packed) = &mut self.packed {
            return packed.read_at(offset, size);
        }
        let start = self.base.saturating_add(offset);
        let (mut bytes, mut filled) = (vec![0; self.seen.length.saturating_sub(start).min(size as u64) as usize], 0);
        while filled < bytes.len() {
            match self.file.read_at(&mut bytes[filled..], start + filled as u64)? {
                0 => bytes.truncate(filled),
                read => filled += read,
            }
        }
        Ok(bytes)
    }

    /// The text's length. A packed file is read to its end for that.
    pub(super) fn measure(&mut self) -> io::Result<u64> {
        let Some(packed) = &mut self.packed else { return Ok(self.seen.length.saturating_sub(self.base)) };
        loop {
            let offset = packed.end().saturating_sub(FINGERPRINT_BYTES as u64).max(packed.window_offset);
            if packed.slide(offset, crate::BATCH_BYTES)?.len() < crate::BATCH_BYTES {
                return Ok(packed.end());
            }
        }
    }
}

impl Packed {
    /// `None` for a file that is plain text.
    fn open(file: &File, seen: &Seen) -> io::Result<Option<Self>> {
        let mut start = [0; FINGERPRINT_BYTES];
        let size = file.read_at(&mut start, 0)?;
        let Some(packing) = Packing::of(&start[..size]) else {
            // Some formats have no mark to know them by, and a damaged file may have lost it.
            let is_text = start[..size].contains(&b'\n') && start[..size].iter().all(|byte| *byte >= b'\t');
            return match seen.has_packed_ending() && size > 0 && !is_text {
                true => Err(io::Error::other("it is neither text nor packed with gzip, zstd, xz or bzip2")),
                false => Ok(None),
            };
        };
        let mut file = file.try_clone()?;
        file.rewind()?;
        Self::new(packing.unpack(BufReader::new(file))?).map(Some)
    }

    fn new(text: impl Read + Send + 'static) -> io::Result<Self> {
        let mut text = Box::new(BufReader::new(text));
        let zeros = skip_zeros(&mut text)?;
        let window = vec![0; if zeros < SHORTEST_HOLE { zeros as usize } else { 0 }];
        let mut packed = Self { text, head: Vec::new(), window, window_offset: 0 };
        packed.head = packed.slide(0, FINGERPRINT_BYTES)?.to_vec();
        Ok(packed)
    }

    fn end(&self) -> u64 {
        self.window_offset + self.window.len() as u64
    }

    fn read_at(&mut self, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        if offset == 0 && size <= FINGERPRINT_BYTES {
            return Ok(self.head[..size.min(self.head.len())].to_vec());
        }
        self.slide(offset, size).map(<[u8]>::to_vec)
    }

    fn slide(&mut self, offset: u64, size: usize) -> io::Result<&[u8]> {
        let passed = offset.checked_sub(self.window_offset).ok_or(ErrorKind::NotSeekable)?;
        io::copy(
            &mut (&mut self.text).take(offset.saturating_sub(self.window_offset + self.window.len() as u64)),
            &mut io::sink(),
        )?;
        self.window.drain(..passed.min(self.window.len() as u64) as usize);
        self.window_offset = offset;
        (&mut self.text).take(size.saturating_sub(self.window.len()) as u64).read_to_end(&mut self.window)?;
        Ok(&self.window[..size.min(self.window.len())])
    }
}

fn skip_zeros(text: &mut impl BufRead) -> io::Result<u64> {
    let mut total = 0;
    loop {
        let zeros = text.fill_buf()?.iter().take_while(|byte| **byte == 0).count();
        if zeros == 0 || total >= MAX_ZEROS_READ {
            return Ok(total);
        }
        text.consume(zeros);
        total += zeros as u64;
    }
}

pub(super) fn unless_unreadable<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_passing(&error) => Err(error),
        result => Ok(result.ok()),
    }
}

/// Whether to try again, and not to give the file up.
pub(super) fn is_passing(error: &io::Error) -> bool {
    use rustix::io::Errno;
    error.kind() == ErrorKind::Interrupted
        || matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}
