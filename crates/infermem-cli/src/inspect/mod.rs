//! `infermem inspect`: what is in a message that was saved one frame a file.

mod count;
mod files;
mod json;
mod message;
mod text;

use std::{io, path::PathBuf};

use anyhow::{Context, Result};

use self::message::Message;
use crate::output;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// A folder with the message's frames as 0.bin, 1.bin and so on
    dir: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let frames = files::read(&options.dir)?;
    let message = Message::decode(frames)
        .with_context(|| format!("cannot decode frame 0 of {}", options.dir.display()))?;
    let write = if options.json { json::write } else { text::write };
    output::Destination::open("-".as_ref())?.replace(|out| write(&message, out))?;
    for warning in message.warnings() {
        output::print(io::stderr(), format_args!("warning: {warning}"))?;
    }
    Ok(())
}
