//! The checks themselves catch what is wrong.

use std::{fs, process::Command};

use crate::{examples::functions, links, page::Page};

fn page(text: &str) -> Page {
    Page { path: "docs/new.md".into(), text: text.into() }
}

/// Builds and runs a page's examples. The error is what the step that failed printed.
fn test(text: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("examples.rs"), folder.path().join("examples"));
    fs::write(&source, functions(&page(text))?).unwrap();
    let run = |command: &mut Command| {
        let output = command.output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() { Ok(()) } else { Err(printed) }
    };
    run(Command::new(env!("RUSTC"))
        .args(["--test", "--edition=2024", "-o"])
        .args([&program, &source]))?;
    run(&mut Command::new(program))
}

#[test]
fn an_example_that_does_not_compile_fails_with_its_line() {
    let error = test("<!-- compile let x = 1u8; -->\n```rust\nx.missing();\n```").unwrap_err();
    assert!(error.contains("x.missing(); // docs/new.md:3"), "{error}");
}

#[test]
fn examples_run_unless_they_are_only_to_compile() {
    let printed = test(
        "```rust\n\"one\".parse::<u8>()?;\n```\n\
         <!-- run\nlet x = 1;\n...\nassert_eq!(x, 2);\n-->\n```rust\nlet x = x + 1;\n```\n\
         <!-- compile -->\n```rust\nassert!(false);\n```",
    )
    .unwrap_err();
    assert!(printed.contains("docs_new_md_1 ... FAILED"), "{printed}");
    assert!(printed.contains("1 passed; 1 failed"), "{printed}");
}

#[test]
fn a_block_or_comment_that_cannot_be_placed_is_refused() {
    for text in [
        "```rust,ignore\n```",
        "```rs\n```",
        "```\n```",
        "    indented();",
        "<!-- skip -->\n```rust\n```",
        "<!-- run -->\nProse.\n```rust\n```",
        "<!-- run -->\n```sh\n```",
        "<!-- run -->",
    ] {
        let error = functions(&page(&format!("# Title\n\n{text}"))).unwrap_err();
        assert!(error.starts_with("docs/new.md:3: "), "{text}: {error}");
    }
}

#[test]
fn broken_links_are_found() {
    let page = page(
        "# The `Host` tier, in short\n\
         [a](#the-host-tier-in-short) [b](../README.md#infermem) [c](../Cargo.toml)\n\
         [d](#host) [e](../README.md#missing) ![f](missing.svg)",
    );
    let missing = ["#host", "../README.md#missing", "missing.svg"];
    assert_eq!(links::broken(&page), missing.map(|m| format!("docs/new.md:3: {m} does not exist")));
}
