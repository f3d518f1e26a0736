//! What is logged.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use infermem_testredis::{Options, Server};

use crate::engine::{Engine, NUM_BLOCKS};
use crate::{PATIENCE, await_recovery, engine, patient};

#[test]
#[ignore = "needs a server"]
fn no_failure_logs_a_password() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    // For the whole process, since the tiers log on their own threads.
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
    tracing::subscriber::set_global_default(
        subscriber.with_writer(Arc::new(file.reopen()?)).finish(),
    )?;
    let options = Options { password: Some("right-hunter2".into()), has_tls: false };
    let mut server = Server::start_with(options)?;

    let mut stranger = Engine::new(patient(&server).password("wrong-hunter2").build()?, PATIENCE)?;
    let mut member = engine(&server)?;
    stranger.serve(0)?;
    let refused = stranger.flush().unwrap_err();
    member.serve_all(0..4)?;
    assert_eq!(member.serve(0)?, NUM_BLOCKS);
    for name in server.command(&["KEYS", "*"])? {
        server.command(&["APPEND", &name, "damage"])?;
    }
    assert_eq!(member.serve(1)?, 0);
    server.kill();
    member.serve(9)?;
    let lost = member.flush().unwrap_err();
    server.restart()?;
    await_recovery(&mut member, &server)?;

    let log = fs::read_to_string(file.path())?;
    for words in ["did not accept the user and password", "are damaged", "is down", "is back"] {
        assert!(log.contains(words), "nothing says {words:?} in:\n{log}");
    }
    let errors = format!("{refused} {refused:?} {lost} {lost:?}");
    for text in [log, errors, stranger.describe(), member.describe()] {
        assert!(!text.contains("hunter2"), "{text}");
    }
    Ok(())
}
