//! A temporary folder of inputs, and ways to run the command in it.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use serde_json::Value;
use tempfile::TempDir;

const COMMAND: &str = env!("CARGO_BIN_EXE_infermem");

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// The command, with `arguments` split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(COMMAND);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    /// The command in a shell, under `ulimit` with these flags.
    pub fn limited(&self, flags: &str, arguments: &str) -> Command {
        let (mut sh, script) =
            (Command::new("sh"), format!(r#"ulimit {flags} && exec "$0" {arguments}"#));
        sh.current_dir(&self.0).args(["-c", &script, COMMAND]);
        sh
    }

    /// What a run that must succeed prints.
    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        outputs(&mut self.command(arguments), 0).0
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, cause: &str) {
        let (stdout, stderr) = outputs(&mut self.command(arguments), 1);
        assert!(stdout.is_empty() && stderr.contains(cause), "{stderr}");
    }
}

/// Standard output and standard error of a run that must end with `code`.
#[track_caller]
pub fn outputs(command: &mut Command, code: i32) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}: {stderr}");
    (stdout, stderr)
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}
