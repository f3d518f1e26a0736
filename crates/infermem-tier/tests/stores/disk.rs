use infermem_tier::{DiskStore, conformance};

#[test]
fn it_conforms() {
    let (root, mut names) = (tempfile::tempdir().unwrap(), 0..);
    conformance::run(|budget_bytes| {
        let dir = root.path().join(names.next().unwrap().to_string());
        DiskStore::open(dir, budget_bytes as u64).unwrap()
    });
}
