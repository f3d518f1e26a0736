//! A report's file, opened before the program runs so that a long run is never wasted.

use std::{
    fs::{self, File, Metadata},
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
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
        let (this, other) = (&self.before, &other.before);
        this.is_file() && (this.dev(), this.ino()) == (other.dev(), other.ino())
    }

    pub fn write(mut self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.is_placeholder = false;
        let write = || {
            // What began empty may be `/dev/stdout`, and hold the program's own output by now.
            if self.before.is_file() && self.before.len() > 0 {
                self.file.set_len(0)?;
            }
            let mut out = BufWriter::new(&self.file);
            content(&mut out)?;
            out.flush()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_placeholder {
            // At worst an empty file remains.
            let _ = fs::remove_file(&self.path);
        }
    }
}
