//! The pages of the manual.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser};

pub struct Page {
    /// Relative to [`root`].
    pub path: PathBuf,
    pub text: String,
}

impl Page {
    pub fn read(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), text: fs::read_to_string(root().join(path))? })
    }

    /// Its Markdown, with the line on which each part starts.
    pub fn events(&self) -> impl Iterator<Item = (usize, Event<'_>)> {
        let line_ends: Vec<_> = self.text.match_indices('\n').map(|(at, _)| at).collect();
        let events = Parser::new_ext(&self.text, Options::ENABLE_TABLES).into_offset_iter();
        events.map(move |(event, at)| (1 + line_ends.partition_point(|&end| end < at.start), event))
    }

    pub fn problem(&self, line: usize, cause: &str) -> String {
        format!("{}:{line}: {cause}", self.path.display())
    }
}

/// The workspace's folder.
pub fn root() -> PathBuf {
    let folder = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&folder).join("../..")
}

/// The README, the changelog and the pages in `docs/`.
pub fn manual() -> io::Result<Vec<Page>> {
    let mut paths = vec![PathBuf::from("README.md"), PathBuf::from("CHANGELOG.md")];
    for entry in fs::read_dir(root().join("docs"))? {
        paths.push(Path::new("docs").join(entry?.file_name()));
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
    paths.sort();
    paths.iter().map(|path| Page::read(path)).collect()
}
