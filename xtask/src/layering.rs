//! Holds the crate map in `docs/architecture.md` against what cargo sees, and the layers in the
//! headers of `infermem-device` against what its files import.

use std::{collections::BTreeMap, fs, path::Path};

use crate::{cargo::root, members};

/// Each crate, and the crates of ours that it names.
type Layers = BTreeMap<String, Vec<String>>;

/// The first and third columns of the table's rows.
fn documented() -> Layers {
    let page = fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let names =
        |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<Vec<_>>();
    let full_name =
        |name: String| if name == "infermem" { name } else { format!("infermem-{name}") };
    let rows = page.lines().filter(|line| line.starts_with("| `infermem"));
    rows.map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        (names(cells[1]).remove(0), names(cells[3]).into_iter().map(full_name).collect())
    })
    .collect()
}

fn actual() -> Layers {
    let mut layers = Layers::new();
    for member in members::all().unwrap().iter().filter(|member| member.name != "xtask") {
        let ours = member.dependencies().filter(|d| d["kind"] != "dev" && d["path"].is_string());
        let names = ours.map(|dependency| dependency["name"].as_str().unwrap().to_owned());
        layers.insert(member.name.clone(), names.collect());
    }
    layers
}

fn violations(allowed: &Layers, actual: &Layers) -> Vec<String> {
    let mut found = Vec::new();
    for (name, dependencies) in actual {
        match allowed.get(name) {
            None => found.push(format!("{name} is not in the crate map")),
            Some(allowed) => {
                let forbidden =
                    dependencies.iter().filter(|dependency| !allowed.contains(dependency));
                found.extend(
                    forbidden.map(|dependency| format!("{name} must not depend on {dependency}")),
                );
            }
        }
    }
    found.extend(
        allowed
            .keys()
            .filter(|name| !actual.contains_key(*name))
            .map(|name| format!("{name} does not exist")),
    );
    found
}

#[test]
fn crates_depend_only_on_what_the_map_allows() {
    assert_eq!(violations(&documented(), &actual()), [""; 0]);
}

#[test]
fn a_dependency_against_the_map_is_caught() {
    let mut layers = actual();
    layers.get_mut("infermem-kv").unwrap().push("infermem-device".into());
    assert_eq!(
        violations(&documented(), &layers),
        ["infermem-kv must not depend on infermem-device"]
    );
}

/// The modules in the table of a file's header, each with its rank. Those joined by `+` share one.
fn module_ranks(header: &str) -> BTreeMap<&str, usize> {
    let cells = header.lines().filter_map(|line| line.strip_prefix("//! | `")?.split('|').next());
    let groups = cells.flat_map(|cell| cell.split(',')).enumerate();
    groups.flat_map(|(rank, group)| words(group).map(move |name| (name, rank))).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The first name of each path that follows `prefix` in `code`: `a` and `B` for `{a::{x, y}, B}`.
fn imports<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut names = Vec::new();
    for path in code.split(prefix).skip(1) {
        names.extend(words(path).next());
        let mut depth = 0;
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (0, _) => break,
                (1, ',') if !path[at + 1..].trim_start().starts_with('}') => {
                    names.extend(words(&path[at..]).next());
                }
                _ => {}
            }
        }
    }
    names
}

/// The Rust files at or under `path`, without their comments.
fn code_of(path: &Path) -> String {
    if path.is_dir() {
        let mut files = members::files(path).unwrap();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "rs"));
        return files.iter().map(|file| code_of(file)).collect();
    }
    let text = fs::read_to_string(path.with_extension("rs")).unwrap();
    text.lines().flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

/// The imports of later modules, among those that `parent` declares and reaches by `prefix`.
fn upward_imports(parent: &Path, prefix: &str) -> Vec<String> {
    let text = fs::read_to_string(parent).unwrap();
    let ranks = module_ranks(&text);
    // A name is a module, or is re-exported from one.
    let rank_of = |name: &str| {
        let mut exports =
            text.split("\npub use ").skip(1).filter_map(|rest| rest.split(';').next());
        let export = exports.find(|export| words(export).any(|word| word == name));
        let origin = export.and_then(|export| words(export).find_map(|word| ranks.get(word)));
        ranks.get(name).or(origin).copied()
    };
    let modules = text
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    let mut found = Vec::new();
    for module in modules {
        let rank = *ranks.get(module).unwrap_or_else(|| panic!("{module} is in no layer"));
        let code = code_of(&parent.with_file_name(module));
        let later = imports(&code, prefix).into_iter().filter(|name| rank_of(name) > Some(rank));
        found.extend(later.map(|name| format!("{module} -> {name}")));
    }
    found.dedup();
    found
}

#[test]
fn the_device_crate_imports_in_one_direction() {
    let source = root().join("crates/infermem-device/src");
    // The released `Backend::as_cuda` and `Op::Cuda` need this one.
    assert_eq!(upward_imports(&source.join("lib.rs"), "crate::"), ["backend -> cuda"]);
    assert_eq!(upward_imports(&source.join("cuda/mod.rs"), "super::"), [""; 0]);
}

#[test]
fn the_cuda_back_end_imports_no_private_module() {
    let source = root().join("crates/infermem-device/src");
    let (header, code) =
        (fs::read_to_string(source.join("lib.rs")).unwrap(), code_of(&source.join("cuda")));
    let (modules, mut names) = (module_ranks(&header), imports(&code, "crate::"));
    names.retain(|name| modules.contains_key(name));
    names.dedup();
    assert_eq!(names, ["backend"]);
}
