//! Holds the crate map in `docs/architecture.md` against what cargo sees.

use std::collections::BTreeMap;

use crate::cargo::{Run, cargo, root};

/// Each crate, and the crates of ours that it names.
type Layers = BTreeMap<String, Vec<String>>;

/// The first and third columns of the table's rows.
fn documented() -> Layers {
    let page = std::fs::read_to_string(root().join("docs/architecture.md")).unwrap();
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
    let metadata = cargo("metadata --format-version 1 --no-deps").json().unwrap();
    let name = |item: &serde_json::Value| item["name"].as_str().unwrap().to_owned();
    let packages = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|package| package["name"] != "xtask");
    packages
        .map(|package| {
            let dependencies = package["dependencies"].as_array().unwrap().iter();
            let ours = dependencies.filter(|d| d["kind"] != "dev" && d["path"].is_string());
            (name(package), ours.map(name).collect())
        })
        .collect()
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
