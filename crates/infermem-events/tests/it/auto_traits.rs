//! What every public type promises. These are checked as they compile.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

#[cfg(feature = "zmq")]
fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_events::*;

    is_shareable::<Batch>();
    is_shareable::<BlockHasher>();
    is_shareable::<Digest>();
    is_shareable::<ExtraKey>();
    is_shareable::<KvEvent>();
    is_shareable::<Translator>();
}

#[cfg(feature = "zmq")]
#[test]
fn the_publisher_is_send_sync_and_debug() {
    use infermem_events::*;

    is_shareable::<Publisher>();
    is_shareable::<PublisherBuilder>();
    is_error::<PublishError>();
}
