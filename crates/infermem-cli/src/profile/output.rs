//! A report's file, opened before the program runs so that a long run is never wasted.

use std::{
    fs::{self, File, Metadata},
    io::{self, BufWriter, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

/// Dropped unwritten, it leaves things as they were.
pub struct Output {
    path: PathBuf,
    file: File,
    before: Metadata,
    is_placeholder: bool,
}

impl Output {
    pub fn open(path: &Path) -> Result<Self> {
        let is_placeholder = fs::symlink_metadata(path).is_err();
        let opened = File::options().append(true).create(true).open(path).and_then(|file| {
            Ok(Self { path: path.into(), before: file.metadata()?, file, is_placeholder })
        });
        opened.with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.before.is_file() && identity(&self.before) == identity(&other.before)
    }

    /// Whether it is also our output, as with `/dev/stdout`, and so holds more than the report.
    fn is_standard_stream(&self) -> bool {
        [io::stdout().as_fd(), io::stderr().as_fd()].iter().any(|stream| {
            let stream = stream.try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
            stream.is_ok_and(|stream| identity(&stream) == identity(&self.before))
        })
    }

    pub fn write(mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.is_placeholder = false;
        let write = || {
            // By name, since the program may have removed or replaced the file.
            if self.before.is_file() && !self.is_standard_stream() {
                self.file = File::create(&self.path)?;
            }
            let mut out = BufWriter::new(&self.file);
            content(&mut out)?;
            out.flush()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_placeholder {
            // At worst an empty file remains.
            let _ = fs::remove_file(&self.path);
        }
    }
}
