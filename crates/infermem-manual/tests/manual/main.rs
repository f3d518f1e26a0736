//! The README and the pages in `docs/`: their Rust examples, and their links.

mod checks;
mod examples;
mod links;
mod page;

#[allow(dead_code, unsafe_code, unused_imports, unused_mut, unused_variables)]
#[allow(clippy::all, clippy::print_stdout, clippy::undocumented_unsafe_blocks)]
mod example {
    /// Stands for a value that the reader has, in an example that is only compiled.
    fn given<T>() -> T {
        panic!("an example that runs must make its own values")
    }

    include!(concat!(env!("OUT_DIR"), "/examples.rs"));
}

#[test]
fn relative_links_and_anchors_resolve() {
    let broken: Vec<_> = page::manual().unwrap().iter().flat_map(links::broken).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let mut pages = page::manual().unwrap();
    let readme = pages.remove(0);
    pages.retain(|page| links::targets(&readme).all(|(_, target)| page.path != *target));
    assert_eq!(Vec::from_iter(pages.iter().map(|page| page.path.to_str().unwrap())), [""; 0]);
}
