//! What each package must say and hold.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::root,
    members::{Member, files},
};

const FIELDS: [&str; 6] =
    ["description", "license", "rust_version", "readme", "keywords", "categories"];
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
/// Besides the licences and `src`.
const FILES: [&str; 5] =
    ["README.md", "Cargo.toml", "Cargo.toml.orig", "Cargo.lock", ".cargo_vcs_info.json"];
const MAX_FILE_BYTES: u64 = 100 << 10;

pub fn check_metadata(member: &Member) -> Result<()> {
    let Member { name, metadata, .. } = member;
    for field in FIELDS {
        let value = &metadata[field];
        ensure!(value.is_string() || value[0].is_string(), "{name} has no {field}");
    }
    ensure!(
        member.features().next().is_none()
            || metadata["metadata"]["docs"]["rs"]["all-features"] == true,
        "{name} does not ask docs.rs for all its features"
    );
    Ok(())
}

/// Checks an unpacked package, and returns its size in bytes.
pub fn check_files(package: &Path) -> Result<u64> {
    for licence in LICENCES {
        // Where git makes no links, the file would hold the link's path instead.
        let text = fs::read(package.join(licence)).with_context(|| format!("no {licence}"))?;
        ensure!(text == fs::read(root().join(licence))?, "{licence} is not the repository's");
    }
    let mut total_bytes = 0;
    for path in files(package)? {
        let (name, len_bytes) = (path.strip_prefix(package)?, path.metadata()?.len());
        ensure!(
            name.starts_with("src") || FILES.iter().chain(&LICENCES).any(|file| name == *file),
            "{} does not belong in a package",
            name.display()
        );
        ensure!(
            len_bytes <= MAX_FILE_BYTES,
            "{} has {len_bytes} bytes, over the limit of {MAX_FILE_BYTES}",
            name.display()
        );
        total_bytes += len_bytes;
    }
    Ok(total_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_published_crate_has_its_metadata() {
        for mut member in crate::members::published().unwrap() {
            check_metadata(&member).unwrap();
            member.metadata["keywords"] = serde_json::json!([]);
            assert!(check_metadata(&member).is_err());
        }
    }

    #[test]
    fn a_stray_file_a_large_one_and_a_wrong_licence_are_caught() {
        let cases = [
            ("data.bin", 1, "belong"),
            ("src/a.rs", 1 << 20, "limit"),
            (LICENCES[1], 1, "not the"),
        ];
        for (name, len_bytes, complaint) in cases {
            let package = tempfile::tempdir().unwrap();
            fs::create_dir(package.path().join("src")).unwrap();
            for licence in LICENCES {
                fs::copy(root().join(licence), package.path().join(licence)).unwrap();
            }
            check_files(package.path()).unwrap();

            fs::write(package.path().join(name), vec![0; len_bytes]).unwrap();
            assert!(check_files(package.path()).unwrap_err().to_string().contains(complaint));
        }
    }
}
