//! What every public type promises. These are checked as they compile.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_hooks::*;

    is_shareable::<Hooks>();
    is_shareable::<Registration>();
    is_error::<InstallError>();
}
