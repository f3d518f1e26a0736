//! Holds that any compatible versions of the published crates work together.
//!
//! A `#[doc(hidden)]` item may change in any release, so a crate that called one would need an exact
//! version of its owner. Here no crate that another can depend on has such an item at all.

use std::fs;

use crate::members;

/// The command's library is hidden as a whole: it exists for the benchmarks.
const MAY_HIDE: &str = "infermem-cli";

/// Whether source code has `doc(hidden)` outside its comments, under `cfg_attr` or not.
fn hides(source: &str) -> bool {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code: String = code.flat_map(str::split_whitespace).collect();
    let mut arguments = code.split("doc(").skip(1).filter_map(|rest| rest.split(']').next());
    arguments.any(|list| list.split([',', ')']).any(|argument| argument == "hidden"))
}

#[test]
fn no_published_crate_can_call_a_hidden_item_of_another() {
    let mut found = Vec::new();
    for member in members::published().unwrap() {
        assert!(member.dependencies().all(|it| it["name"] != MAY_HIDE), "{}", member.name);
        if member.name != MAY_HIDE {
            found.extend(members::files(&member.folder.join("src")).unwrap());
        }
    }
    found.retain(|file| hides(&String::from_utf8_lossy(&fs::read(file).unwrap())));
    assert!(found.is_empty(), "make the hidden items of {found:#?} public, or private");
}

#[test]
fn no_dependency_is_pinned_to_an_exact_version() {
    for member in members::all().unwrap() {
        for dependency in member.dependencies() {
            let (name, versions) = (&dependency["name"], dependency["req"].as_str().unwrap());
            let is_exact = versions.split(',').any(|bound| bound.trim_start().starts_with('='));
            assert!(!is_exact, "{} pins {name} to {versions}", member.name);
        }
    }
}

#[test]
fn each_spelling_of_a_hidden_item_is_caught() {
    for attribute in
        ["#[doc(hidden)]", "#![doc( hidden )]", "#[cfg_attr(unix, doc(inline,\n hidden))]"]
    {
        assert!(hides(&format!("{attribute}\npub mod a;")), "{attribute}");
    }
    assert!(!hides("/// Not `#[doc(hidden)]`.\n#[doc(inline)]\npub use a::hidden;"));
}
