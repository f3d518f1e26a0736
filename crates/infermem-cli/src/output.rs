//! Writing results so that a failure loses nothing, and a closed pipe is no error.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use tempfile::NamedTempFile;

/// Writes a line to standard output or standard error.
pub fn print(mut stream: impl Write, text: impl Display) -> Result<()> {
    allow_closed_pipe(writeln!(stream, "{text}")).context("cannot write the report")
}

/// Where a result goes. Dropped before [`commit`](Self::commit), it leaves a file as it was.
#[derive(Debug)]
pub struct Destination {
    path: PathBuf,
    sink: Sink,
}

#[derive(Debug)]
enum Sink {
    Stdout,
    /// A device or a pipe, which cannot be replaced.
    Stream(File),
    /// A file, which is written beside its target and then renamed.
    Staged {
        file: NamedTempFile,
        target: PathBuf,
    },
}

impl Destination {
    /// Fails at once if `path` cannot be written. `-` is standard output.
    pub fn open(path: &Path) -> Result<Self> {
        let sink = Sink::open(path).with_context(|| cannot_write(path))?;
        Ok(Self { path: path.into(), sink })
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.sink, Sink::Stdout)
    }

    /// Whether a commit would replace the file at `path`.
    pub fn replaces(&self, path: &Path) -> bool {
        let Sink::Staged { target, .. } = &self.sink else { return false };
        resolve(path).is_ok_and(|path| path == *target)
    }

    /// Writes the whole result, gzipped if the name ends in `.gz`.
    pub fn write(&self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let write = |sink: &mut dyn Write| {
            let mut out = BufWriter::new(sink);
            if self.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
                let mut gzip = BufWriter::new(GzEncoder::new(&mut out, Compression::default()));
                content(&mut gzip)?;
                gzip.into_inner()?.finish()?;
            } else {
                content(&mut out)?;
            }
            out.flush()
        };
        let written = match &self.sink {
            Sink::Stdout => write(&mut io::stdout().lock()),
            Sink::Stream(file) => write(&mut &*file),
            Sink::Staged { file, .. } => {
                write(&mut file.as_file()).and_then(|()| file.as_file().sync_all())
            }
        };
        allow_closed_pipe(written).with_context(|| cannot_write(&self.path))
    }

    /// Puts what was written in the file's place.
    pub fn commit(self) -> Result<()> {
        if let Sink::Staged { file, target } = self.sink {
            file.persist(target).map_err(io::Error::from).context(cannot_write(&self.path))?;
        }
        Ok(())
    }
}

impl Sink {
    fn open(path: &Path) -> io::Result<Self> {
        if ["-", "/dev/stdout", "/dev/fd/1"].iter().any(|name| path == *name) {
            return Ok(Self::Stdout);
        }
        // Opening it also refuses a read-only file, which a rename would replace.
        let permissions = match File::options().append(true).open(path) {
            Ok(file) if path == "/dev/stderr" || !file.metadata()?.is_file() => {
                return Ok(Self::Stream(file));
            }
            Ok(file) => Some(file.metadata()?.permissions()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let target = resolve(path)?;
        let folder = target.parent().unwrap_or(&target);
        // A plain temporary file would be private to its owner.
        let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        if let Some(permissions) = permissions {
            file.as_file().set_permissions(permissions)?;
        }
        Ok(Self::Staged { file, target })
    }
}

/// `path` with its links followed. Only its folder has to exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|error| {
        if path.to_string_lossy().ends_with(path::is_separator) {
            return Err(error);
        }
        let path = path::absolute(path)?;
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(error)?;
        Ok(fs::canonicalize(folder)?.join(name))
    })
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// A reader that has gone, as `head` does, had all that it wanted.
fn allow_closed_pipe(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
