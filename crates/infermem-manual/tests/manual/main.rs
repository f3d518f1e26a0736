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
fn the_contents_link_to_every_page() {
    let contents = page::Page::read("docs/README.md".as_ref()).unwrap();
    let linked = Vec::from_iter(links::targets(&contents).map(|(_, to)| format!("docs/{to}")));
    let mut pages = page::manual().unwrap();
    pages.retain(|page| page.path.starts_with("docs") && page.path != contents.path);
    pages.retain(|page| linked.iter().all(|target| page.path != *target));
    assert_eq!(Vec::from_iter(pages.iter().map(|page| page.path.to_str().unwrap())), [""; 0]);
}
