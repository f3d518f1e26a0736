//! What every public type promises. These are checked as they compile.

fn is_shareable<T: Send + Sync + std::fmt::Debug>() {}

fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn public_types_are_send_sync_and_debug() {
    use infermem_wire::*;
    use std::fs::File;

    is_shareable::<Decoder>();
    is_shareable::<Encoder>();
    is_shareable::<Ext>();
    is_shareable::<FrameReader<File>>();
    is_shareable::<FrameWriter<File>>();
    is_shareable::<Limits>();
    is_shareable::<Map>();
    is_shareable::<Message>();
    is_shareable::<Tensor>();
    is_shareable::<Value>();
    is_shareable::<WireDType>();
    is_error::<Error>();
    is_error::<FramingError>();
}
