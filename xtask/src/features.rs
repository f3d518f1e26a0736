//! `cargo xtask features`. A build of the workspace unifies features, and so hides a crate that
//! needs one which only its neighbours turn on.

use std::{fs, iter};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{Run, cargo},
    members::{self, Member},
};

pub fn run() -> Result<()> {
    let members = members::published()?;
    members.iter().try_for_each(check_documented)?;
    let mut num_builds = 0;
    for member in &members {
        for feature in iter::once("").chain(member.features()) {
            let name = format!("{} with [{feature}]", member.name);
            cargo("clippy --quiet --locked --no-default-features")
                .args(["--package", &member.name, "--features", feature, "--", "-D", "warnings"])
                .run()
                .with_context(|| name.clone())?;
            println!("ok      {name}");
            num_builds += 1;
        }
    }
    println!("features: {num_builds} builds of {} crates passed", members.len());
    Ok(())
}

/// Each feature has a comment in the manifest, and a row in the README.
fn check_documented(member: &Member) -> Result<()> {
    let read = |file| {
        fs::read_to_string(member.folder.join(file))
            .with_context(|| format!("cannot read {file} of {}", member.name))
    };
    let (manifest, readme) = (read("Cargo.toml")?, read("README.md")?);
    let section = manifest.split_once("[features]").unwrap_or_default().1;
    let lines: Vec<_> = section.lines().take_while(|line| !line.starts_with('[')).collect();
    for feature in member.features() {
        let (name, entry) = (&member.name, format!("{feature} ="));
        ensure!(
            lines.windows(2).any(|pair| pair[0].starts_with('#') && pair[1].starts_with(&entry)),
            "the feature {feature} has no comment in the manifest of {name}"
        );
        ensure!(
            readme.contains(&format!("\n| `{feature}` |")),
            "the feature {feature} has no row in the README of {name}"
        );
    }
    Ok(())
}

#[test]
fn every_feature_is_documented() {
    members::published().unwrap().iter().try_for_each(check_documented).unwrap();
}

#[test]
fn an_undocumented_feature_is_caught() {
    let mut member = members::published().unwrap().remove(0);
    member.metadata["features"]["secret"] = serde_json::json!([]);
    assert!(check_documented(&member).unwrap_err().to_string().contains("feature secret"));
}
