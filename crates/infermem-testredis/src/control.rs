//! Just enough of a client to set a server up and to look into it. It shares no code with the
//! client under test, and keeps xtask quick to build.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};

/// Runs commands in turn, and gives the scalars in the last one's reply.
pub(crate) fn run(socket: &Path, commands: &[&[&str]]) -> Result<Vec<String>> {
    let mut stream = BufReader::new(UnixStream::connect(socket)?);
    stream.get_ref().set_read_timeout(Some(Duration::from_secs(30)))?;
    let mut reply = Vec::new();
    for command in commands {
        let args =
            String::from_iter(command.iter().map(|arg| format!("${}\r\n{arg}\r\n", arg.len())));
        stream.get_mut().write_all(format!("*{}\r\n{args}", command.len()).as_bytes())?;
        reply.clear();
        read(&mut stream, &mut reply)?;
    }
    Ok(reply)
}

fn read(stream: &mut BufReader<UnixStream>, scalars: &mut Vec<String>) -> Result<()> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    match line.trim_end().split_at_checked(1) {
        Some(("+" | ":", text)) => scalars.push(text.to_owned()),
        Some(("$" | "*", "-1")) => {}
        Some(("*", count)) => (0..count.parse()?).try_for_each(|_: usize| read(stream, scalars))?,
        Some(("$", len)) => {
            let mut bytes = vec![0; len.parse::<usize>()? + 2];
            stream.read_exact(&mut bytes)?;
            scalars.push(String::from_utf8_lossy(&bytes[..bytes.len() - 2]).into_owned());
        }
        _ => bail!("the server answered {line:?}"),
    }
    Ok(())
}
