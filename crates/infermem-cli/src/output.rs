//! Writing results so that a failure loses nothing, and a closed pipe is no error.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use tempfile::NamedTempFile;

/// Writes a line to standard output or standard error.
pub fn print(mut stream: impl Write, text: impl Display) -> Result<()> {
    allow_closed_pipe(writeln!(stream, "{text}")).context("cannot write the report")
}

/// Puts written results in their places, and then prints `summary`: to standard error if one of
/// them has taken standard output.
pub fn finish(results: [Option<Destination>; 2], summary: impl Display) -> Result<()> {
    let is_stdout_taken = results.iter().flatten().any(Destination::is_stdout);
    results.into_iter().flatten().try_for_each(Destination::commit)?;
    if is_stdout_taken { print(io::stderr(), summary) } else { print(io::stdout(), summary) }
}

/// Refuses two results that would go to one place. The error names `flags`.
pub fn ensure_apart(flags: &str, a: Option<&Destination>, b: Option<&Destination>) -> Result<()> {
    let is_shared = match (a.map(|a| &a.sink), b.map(|b| &b.sink)) {
        (Some(Sink::Stdout), Some(Sink::Stdout)) => true,
        (Some(Sink::File { target: a, .. }), Some(Sink::File { target: b, .. })) => a == b,
        _ => false,
    };
    ensure!(!is_shared, "{flags} name the same file");
    Ok(())
}

/// Where a result goes. A file stays as it was until the result is whole.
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
    File {
        target: PathBuf,
        staged: Option<NamedTempFile>,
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

    /// Refuses to replace `input`. The error names `flag`.
    pub fn ensure_keeps(&self, flag: &str, input: &Path) -> Result<()> {
        let Sink::File { target, .. } = &self.sink else { return Ok(()) };
        let input = if input == "-" { Path::new("/dev/stdin") } else { input };
        ensure!(resolve(input).ok().as_ref() != Some(target), "{flag} would replace the input");
        Ok(())
    }

    /// Writes a result that waits for no other, and puts it in its place.
    pub fn replace(mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.write(content)?;
        self.commit()
    }

    /// Writes the whole result, gzipped if the name ends in `.gz`, for [`finish`] to put in place.
    pub fn write(&mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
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
        let written = match &mut self.sink {
            Sink::Stdout => write(&mut io::stdout().lock()),
            Sink::Stream(file) => write(file),
            Sink::File { target, staged } => stage(target).and_then(|file| {
                let file = staged.insert(file).as_file_mut();
                write(file).and_then(|()| file.sync_all())
            }),
        };
        allow_closed_pipe(written).with_context(|| cannot_write(&self.path))
    }

    fn commit(self) -> Result<()> {
        if let Sink::File { target, staged: Some(file) } = self.sink {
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
        match File::options().append(true).open(path) {
            Ok(file) if !file.metadata()?.is_file() || is_ours(&file)? => {
                return Ok(Self::Stream(file));
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let target = resolve(path)?;
        // Only a trial, so that an interrupted run leaves no temporary file.
        drop(stage(&target)?);
        Ok(Self::File { target, staged: None })
    }
}

/// A new file beside `target`, with its permissions.
fn stage(target: &Path) -> io::Result<NamedTempFile> {
    let folder = target.parent().unwrap_or(target);
    // A plain temporary file would be private to its owner.
    let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    if let Ok(old) = fs::metadata(target) {
        file.as_file().set_permissions(old.permissions())?;
    }
    Ok(file)
}

/// Whether `file` is where our standard output or error goes, and so holds more than one result.
#[cfg(unix)]
fn is_ours(file: &File) -> io::Result<bool> {
    use std::os::{fd::AsFd, unix::fs::MetadataExt};

    let file = file.metadata()?;
    Ok([io::stdout().as_fd(), io::stderr().as_fd()].iter().any(|stream| {
        let stream = stream.try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
        stream.is_ok_and(|stream| (stream.dev(), stream.ino()) == (file.dev(), file.ino()))
    }))
}

#[cfg(not(unix))]
fn is_ours(_: &File) -> io::Result<bool> {
    Ok(false)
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
